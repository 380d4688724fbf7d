"""Runs Lark over a spec, and words its syntax errors."""

from __future__ import annotations

import functools
import io
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken
from lark.indenter import DedentError, Indenter

from lossc.errors import SpecError
from lossc.grammar.syntax import Item, Position, Source
from lossc.grammar.tree import TreeBuilder

MAX_CHARACTERS = 1_000_000
MAX_BRACKET_DEPTH = 100

_HINTS = {
    "^": "a power is written a ** b",
    "@": "write a matrix product as sum(a[i, k] * b[k, j] for k)",
    "&": "write 'and'",
    "|": "write 'or', or abs(x) for an absolute value",
    "!": "write 'not'",
    "~": "write 'not'",
    ";": "put each statement on a line of its own",
    "\\": "lines join inside brackets: wrap the expression in ( )",
    '"': "close the string on the same line",
    "'": "close the string on the same line",
    ".": "there are no methods: write sum(x[i] for i), abs(x[i]) and so on",
    "=": "compare with ==; a name is defined once, at the start of a line",
}
_STATEMENTS = {
    "if": "a branch is an expression: a if condition else b",
    "for": "there are no loops: define y[i] = ..., or reduce as in sum(x[i] for i)",
    "assert": "write require condition",
}


class _Layout(Indenter):
    NL_type = "_NEWLINE"
    OPEN_PAREN_types = ["LPAR", "LSQB"]  # noqa: RUF012
    CLOSE_PAREN_types = ["RPAR", "RSQB"]  # noqa: RUF012
    INDENT_type = "_INDENT"
    DEDENT_type = "_DEDENT"
    tab_len = 8
    # With NAME always accepted, "iffy" is never read as the keyword "if".
    always_accept = ("_NEWLINE", "NAME")

    def __init__(self) -> None:
        super().__init__()
        self.line = 1
        self.open_brackets: list[Token] = []

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        self.open_brackets = []
        for token in super().process(self._note_lines(stream)):  # type: ignore[no-untyped-call]
            if token.type in self.OPEN_PAREN_types:
                self.open_brackets.append(token)
                if len(self.open_brackets) > MAX_BRACKET_DEPTH:
                    raise UnexpectedToken(token, set())  # type: ignore[no-untyped-call]
            yield token
            if token.type in self.CLOSE_PAREN_types:
                self.open_brackets.pop()

    def _note_lines(self, stream: Iterator[Token]) -> Iterator[Token]:
        for token in stream:
            self.line = token.end_line or 1
            yield token


@functools.cache
def _lark() -> tuple[Lark, _Layout]:
    layout = _Layout()
    grammar = Path(__file__).with_name("loss.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", postlex=layout), layout


def parse(text: str, file: str) -> list[Item]:
    """The blocks of a spec, in order."""
    text = io.StringIO(text.removeprefix("\ufeff"), newline=None).read()
    source = Source(file, textwrap.dedent(text) + "\n")
    if len(text) > MAX_CHARACTERS:
        raise Position(source, 1, 1).error(
            f"the spec is longer than {MAX_CHARACTERS:,} characters", "split it, and use imports"
        )
    return TreeBuilder(source).build(_parse_tree(source))


def _parse_tree(source: Source) -> Tree[Token]:
    lark, layout = _lark()
    try:
        return lark.parse(source.text)
    except UnexpectedCharacters as error:
        hint = _HINTS.get(error.char, "outside comments and strings, use Python's operators")
        at = Position(source, error.line, error.column)
        raise at.error(f"unexpected character {error.char!r}", hint) from None
    except UnexpectedToken as error:
        raise _unexpected(source, error, layout.open_brackets) from None
    except DedentError:
        raise Position(source, layout.line, 1).error(
            "this indentation matches no line above it",
            "indent a block's lines alike, with spaces or with tabs",
        ) from None


def _unexpected(source: Source, error: UnexpectedToken, brackets: list[Token]) -> SpecError:
    token, expected = error.token, error.expected
    at = Position(source, token.line or 1, token.column or 1)
    if len(brackets) > MAX_BRACKET_DEPTH:
        return at.error(
            f"brackets nest more than {MAX_BRACKET_DEPTH} deep", "name the parts in definitions"
        )
    if brackets and token.type in ("$END", "_DEDENT"):
        at = Position(source, brackets[-1].line or 1, brackets[-1].column or 1)
        return at.error(f"this '{brackets[-1]}' is never closed", "add the closing bracket")
    if token.type == "_INDENT":
        at = Position(source, token.end_line or 1, token.end_column or 1)
        return at.error("unexpected indentation", "a statement is one line; lines join in brackets")
    if "_INDENT" in expected:
        return at.error("expected an indented block", "indent the lines below the ':'")
    if token.type in ("$END", "_DEDENT"):
        return at.error("the block ends too early", "end it with a 'return', or an expected value")
    line = source.text.split("\n")[at.line - 1]
    found = "end of line" if token.type == "_NEWLINE" else f"'{token[:40]}'"
    if token == ":" and brackets and brackets[-1] == "[":
        hint = "there are no slices: name an index, as in x[n, c], and give it a range to narrow it"
    elif not brackets and (first := line.lstrip().partition(" ")[0]) in _STATEMENTS:
        hint = _STATEMENTS[first]
    elif token == "[" and line[: at.column - 1].endswith("]"):
        hint = "give all subscripts in one pair of brackets, as in x[n, c]"
    elif token == "[" and line[: at.column - 1].endswith(")"):
        hint = "only a name takes subscripts: define the tensor first, as in p[n, c] = ..."
    elif token.type == "COMPARE" and "FOR" in (error.accepts or ()):
        hint = "a filter follows the indices, as in: for c if c != y[n]"
    elif token == "=" and "COLON" in expected and brackets:
        hint = "a parameter needs a type, as in gamma: float = 2"
    elif token == "." and line[at.column - 1 :].startswith("..."):
        hint = "any number of dimensions is a group with a name, as in float[*N]"
    elif token == ")" and "ELSE" in expected and " for " in line:
        hint = (
            "a branch needs its 'else'; a reduction has one filter, so join conditions with 'and'"
        )
    elif re.match(r"(not +)?in\b", line[at.column - 1 :]) and "COMPARE" in expected:
        hint = "there is no test for membership: write y == 0 or y == 1"
    elif token == "," and " for " in line and re.search(r"\bin *\([^()]*$", line[: at.column - 1]):
        hint = "an index runs over a dimension or range(size): pass other values as a tensor"
    elif token in _HINTS:
        hint = _HINTS[token]
    elif brackets and brackets[-1].line != token.line and "NUMBER" not in expected:
        hint = f"is a comma missing, or the bracket that closes line {brackets[-1].line}?"
    else:
        hint = f"expected {_describe(error.accepts or expected)}"
    return at.error(f"unexpected {found}", hint)


def _describe(terminals: set[str]) -> str:
    if "NUMBER" in terminals:
        return "an expression"
    words = {"NAME": "a name", "STRING": "a string", "_NEWLINE": "the end of the line"}
    operators = {"PLUS", "MINUS", "STAR", "POWER", "DIVIDE", "COMPARE", "AND", "OR", "IF"}
    spelled = {t.name: f"'{t.pattern.value}'" for t in _lark()[0].terminals if t.name[0] != "_"}
    spelled |= words | dict.fromkeys(operators, "an operator") | {"DOCSTRING": "a docstring"}
    return " or ".join(sorted({spelled[name] for name in terminals if name in spelled}))
