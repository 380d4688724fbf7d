"""Turns Lark's parse tree into the syntax tree."""

from __future__ import annotations

import inspect
import re
from typing import Any

from lark import Token, Tree, v_args
from lark.exceptions import VisitError
from lark.visitors import Transformer_NonRecursive

from lossc.grammar import syntax as s

MAX_EXPRESSION_DEPTH = 200


def _unquote(token: Token) -> str:
    if token.type == "DOCSTRING":  # taken as written, so that LaTeX survives
        return token[3:-3]
    return re.sub(r"""\\(["'\\])""", r"\1", token[1:-1])


def _shallow(expr: s.Expr) -> s.Expr:
    if expr.depth > MAX_EXPRESSION_DEPTH:
        raise expr.at.error(
            f"the expression is more than {MAX_EXPRESSION_DEPTH} operations deep",
            "name its parts in definitions",
        )
    return expr


@v_args(inline=True)
class TreeBuilder(Transformer_NonRecursive[Token, list[s.Item]]):
    """One method for each rule of the grammar."""

    def __init__(self, source: s.Source) -> None:
        super().__init__()
        self.source = source

    def build(self, tree: Tree[Token]) -> list[s.Item]:
        try:
            return self.transform(tree)
        except VisitError as error:
            raise error.orig_exc from None

    def _at(self, token: Token) -> s.Position:
        return s.Position(self.source, token.line or 1, token.column or 1)

    def _name(self, token: Token) -> s.Name:
        return s.Name(self._at(token), str(token))

    def _tuple(self, *parts: Any) -> tuple[Any, ...]:
        return parts

    parameters = helper_parameters = shape = binders = _tuple

    def start(self, *items: Any) -> list[Any]:
        return list(items)

    data = start

    def import_line(self, origin: Token, *names: tuple[s.Name, s.Name]) -> s.Import:
        is_path = origin.type == "STRING"
        text = _unquote(origin) if is_path else str(origin)
        return s.Import(self._at(origin), text, is_path, names)

    def imported(self, name: Token, alias: Token | None) -> tuple[s.Name, s.Name]:
        return self._name(name), self._name(alias or name)

    def block(self, keyword: Token, name: Token, parameters: Any, suite: Any) -> s.Block:
        return s.Block(keyword == "loss", self._name(name), parameters, *suite)

    def helper(self, name: Token, parameters: Any, suite: Any) -> s.Helper:
        return s.Helper(self._name(name), parameters, suite[1])

    def suite(self, doc: str | None, *body: s.Statement) -> tuple[str, tuple[s.Statement, ...]]:
        return inspect.cleandoc(doc or ""), body

    def text(self, token: Token) -> str:
        return _unquote(token)

    docstring = text

    def parameter(self, name: Token, type_: Token, shape: Any, default: Any) -> s.Parameter:
        return s.Parameter(self._name(name), self._name(type_), shape, default)

    def group(self, name: Token) -> s.Group:
        return s.Group(self._name(name))

    def argument(self, name: Token | None, value: Any) -> tuple[s.Name | None, Any]:
        return self._name(name) if name else None, value

    example_argument = helper_parameter = argument

    def statement(self, statement: s.Statement) -> s.Statement:
        return statement

    def definition(self, name: Token, binders: Any, value: s.Expr) -> s.Definition:
        return s.Definition(self._name(name), binders or (), value)

    def require(self, keyword: Token, condition: s.Expr, message: Token | None) -> s.Require:
        return s.Require(self._at(keyword), condition, _unquote(message) if message else None)

    def output(self, keyword: Token, *names: Token) -> s.Output:
        return s.Output(self._at(keyword), tuple(map(self._name, names)))

    def result(self, keyword: Token, value: s.Expr, per: Any, where: Any) -> s.Return:
        return s.Return(self._at(keyword), value, per, where)

    def binder(self, name: Token, extent: s.Expr | None) -> s.Binder:
        return s.Binder(self._name(name), extent)

    def example(self, keyword: Token, title: Token, call: Any, *wanted: Any) -> s.Example:
        return s.Example(self._at(keyword), _unquote(title), call[0], call[1], wanted)

    def example_call(self, name: Token, *arguments: Any) -> tuple[s.Name, tuple[Any, ...]]:
        return self._name(name), arguments

    def expectation(self, subject: Token, name: Token | None, value: s.Datum) -> s.Expectation:
        return s.Expectation(self._name(subject), self._name(name) if name else None, value)

    def conditional(self, then: s.Expr, keyword: Token, condition: s.Expr, other: s.Expr) -> s.Expr:
        return _shallow(s.Operation(self._at(keyword), "if", (then, condition, other)))

    def binary(self, left: s.Expr, operator: Token, right: s.Expr) -> s.Expr:
        return _shallow(s.Operation(self._at(operator), str(operator), (left, right)))

    def unary(self, operator: Token, operand: s.Expr) -> s.Expr:
        return _shallow(s.Operation(self._at(operator), str(operator), (operand,)))

    def comparison(self, *parts: Any) -> s.Expr:
        chain: s.Expr = self.binary(*parts[:3])
        for i in range(2, len(parts) - 1, 2):
            link = self.binary(*parts[i : i + 3])
            chain = _shallow(s.Operation(link.at, "and", (chain, link)))
        return chain

    def number(self, token: Token) -> s.Number:
        digits = token.replace("_", "")
        if not digits.isdigit():
            return s.Number(self._at(token), float(digits))
        if len(digits) > 40 or int(digits) >= 2**63:
            raise self._at(token).error("the integer does not fit 64 bits", "write it as a float")
        return s.Number(self._at(token), int(digits))

    def reference(self, name: Token, member: Token | None) -> s.Name:
        return s.Name(self._at(name), str(name), str(member) if member else None)

    def read(self, tensor: s.Name, *subscripts: s.Expr) -> s.Expr:
        return _shallow(s.Read(tensor.at, tensor, subscripts))

    def call(self, function: s.Name, *arguments: Any) -> s.Expr:
        return _shallow(s.Call(function.at, function, arguments))

    def loops(self, *binders: tuple[s.Binder, ...]) -> tuple[s.Binder, ...]:
        return sum(binders, ())

    def reduction(
        self, function: s.Name, body: s.Expr, binders: Any, _if: Any, condition: Any
    ) -> s.Expr:
        return _shallow(s.Reduction(function.at, function, body, binders, condition))
