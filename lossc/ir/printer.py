"""Prints the IR in the notation of specs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from lossc.ir.build import identity
from lossc.ir.nodes import (
    Apply,
    Const,
    Cut,
    Index,
    Input,
    Load,
    Merged,
    Node,
    Product,
    Reduce,
    Scan,
    Symbol,
    Table,
    Tensor,
    in_order,
    postorder,
)
from lossc.ir.program import Program, Result

_ATOM = 10
_LONGEST_INLINE = 90
# fmt: off
_INFIX = {
    "or": ("or", 1), "and": ("and", 2),
    "lt": ("<", 4), "le": ("<=", 4), "eq": ("==", 4), "ne": ("!=", 4),
    "add": ("+", 5), "sub": ("-", 5),
    "mul": ("*", 6), "times": ("*", 6), "div": ("/", 6), "ratio": ("/", 6),
    "floordiv": ("//", 6), "mod": ("%", 6), "pow": ("**", 8),
}
# fmt: on


def show(node: Node, names: Mapping[Node, str] | None = None) -> str:
    """One expression on one line. Parts that are too long for that appear as temporaries."""
    return _Printer([node], names or {}, names_shared=False).text[node][0]


def show_change(before: Node, after: Node) -> str:
    """Below the temporaries that the two expressions need."""
    printer = _Printer([before, after], {}, names_shared=False)
    lines = [f"    {line}" for line in (*printer.lines, printer.text[before][0])]
    return "\n".join([*lines, f" -> {printer.text[after][0]}"])


def show_program(program: Program) -> str:
    printer = _Printer(program.roots, program.names, names_shared=True)
    lines = printer.lines

    def define(name: str, result: Result) -> None:
        lines.append(f"{name}{printer.brackets(result.indices)} = {printer.text[result.node][0]}")

    for number, result in enumerate(program.checks.values()):
        define(f"fault{number}", result)
    for name, result in program.results.items():
        define(name, result)
    lines += [f"{name} *= {printer.text[node][0]}" for name, node in program.corrections.items()]
    return "\n".join(lines)


class _Printer:
    def __init__(self, roots: list[Node], names: Mapping[Node, str], names_shared: bool) -> None:
        self.text: dict[Node, tuple[str, int]] = {}
        self.lines: list[str] = []
        self._letters: dict[Node, str] = {}
        self._taken: set[str] = set()
        nodes = list(postorder(roots))
        uses = Counter(roots) + Counter(child for node in nodes for child in node.children)
        for node in nodes:
            text, _ = self.text[node] = self._spell(node)
            is_shared = names_shared and uses[node] > 1 and len(text) > 24
            is_named = node in names and node not in roots and not isinstance(node, Load)
            if node.children and (
                isinstance(node, Tensor) or is_named or is_shared or len(text) > _LONGEST_INLINE
            ):
                self._define(node, names.get(node, "t"))

    def _unique(self, stem: str) -> str:
        name, number = stem, len(self._taken)
        while name in self._taken or name == "t":
            name, number = f"{stem}{number}", number + 1
        self._taken.add(name)
        return name

    def _define(self, node: Node, stem: str) -> None:
        name = self._unique(stem)
        read = name + self.brackets(in_order(node.free))
        self.lines.append(f"{read} = {self.text[node][0]}")
        self.text[node] = read, _ATOM

    def _index(self, index: Index) -> str:
        if index.size not in self._letters:
            symbols = [n.name for n in postorder([index.size]) if isinstance(n, Symbol)]
            self._letters[index.size] = self._unique((symbols or ["i"])[0].lower())
        return self._letters[index.size] + "'" * index.number

    def brackets(self, indices: Iterable[Index]) -> str:
        inside = ", ".join(map(self._index, indices))
        return f"[{inside}]" if inside else ""

    def _binders(self, indices: Iterable[Index]) -> str:
        return ", ".join(
            self._index(i) + ("" if isinstance(i.size, Symbol) else f" in range({show(i.size)})")
            for i in indices
        )

    def _at_least(self, node: Node, precedence: int) -> str:
        text, own = self.text[node]
        return text if own >= precedence else f"({text})"

    def _list(self, nodes: Iterable[Node]) -> str:
        return ", ".join(self.text[node][0] for node in nodes)

    def _spell(self, node: Node) -> tuple[str, int]:
        match node:
            case Const():
                return repr(node.value).lower(), 7 if node.value < 0 else _ATOM
            case Symbol() | Input():
                return node.name, _ATOM
            case Index():
                return self._index(node), _ATOM
            case Load():
                where = f"[{self._list(node.subscripts)}]" if node.subscripts else ""
                return self.text[node.tensor][0] + where, _ATOM
            case Reduce():
                body, condition = node.body, ""
                nothing = identity(node.op, node.kind)
                if isinstance(body, Apply) and body.op == "select" and body.args[2] is nothing:
                    condition = f" if {self._at_least(body.args[0], 1)}"
                    body = body.args[1]
                inside = f"{self.text[body][0]} for {self._binders(node.over)}{condition}"
                return f"{node.op}({inside})", _ATOM
            case Scan():
                way = ("before", "after") if node.exclusive else ("up to", "down to")
                reach = f"{way[node.reverse]} {self._index(node.index)}"
                if node.op == "discount":
                    term, factor = (self.text[arg][0] for arg in node.args)
                    return f"running_sum({term} {reach}, discounted by {factor})", _ATOM
                return f"running_{node.op}({self._list(node.args)} {reach})", _ATOM
            case Cut():
                among, k = self.text[node.among][0], self.text[node.body][0]
                return f"place_of_largest({among}{self.brackets(node.over)}, number {k})", _ATOM
            case Table():
                inside = f"{self.text[node.body][0]} at [{self._list(node.keys)}]"
                return f"table_{node.op}({inside} for {self._binders(node.over)})", _ATOM
            case Product(term=Node() as term):
                return f"{node.role}_pairing({show(term)}; {self._list(node.children)})", _ATOM
            case Product():
                return f"{node.role}_product({self._list(node.children)})", _ATOM
            case Merged():
                return f"merged_{node.op}({self._list(node.children)})", _ATOM
            case Apply():
                return self._spell_operation(node)
        raise AssertionError(type(node).__name__)

    def _spell_operation(self, node: Apply) -> tuple[str, int]:
        args = node.args
        if node.op in _INFIX:
            symbol, level = _INFIX[node.op]
            left = self._at_least(args[0], level + (level in (4, 8)))
            return f"{left} {symbol} {self._at_least(args[1], level + 1)}", level
        if node.op == "neg":
            return f"-{self._at_least(args[0], 7)}", 7
        if node.op == "not":
            return f"not {self._at_least(args[0], 3)}", 3
        if node.op == "select":
            then, condition = self._at_least(args[1], 1), self._at_least(args[0], 1)
            return f"{then} if {condition} else {self.text[args[2]][0]}", 0
        return f"{node.op}({self._list(args)})", _ATOM
