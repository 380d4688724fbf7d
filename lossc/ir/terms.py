"""Python's operators over nodes, so that rules read as formulas."""

from __future__ import annotations

from collections.abc import Callable

from lossc.ir.build import apply, const
from lossc.ir.nodes import Node
from lossc.ir.primitives import Rule


def _node(operand: Term | float) -> Node:
    return operand.node if isinstance(operand, Term) else const(operand)


def _function(op: str, swapped: bool = False) -> Callable[..., Term]:
    def call(*operands: Term | float) -> Term:
        return Term(apply(op, *map(_node, reversed(operands) if swapped else operands)))

    return call


class Term:
    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __radd__ = _function("add"), _function("add", True)
    __sub__, __rsub__ = _function("sub"), _function("sub", True)
    __mul__, __rmul__ = _function("mul"), _function("mul", True)
    __truediv__, __rtruediv__ = _function("div"), _function("div", True)
    __lt__, __gt__ = _function("lt"), _function("lt", True)
    __le__, __ge__ = _function("le"), _function("le", True)
    __pow__, __neg__ = _function("pow"), _function("neg")


class _Primitives:
    def __getattr__(self, name: str) -> Callable[..., Term]:
        return _function(name.rstrip("_"))


def run_rule(rule: Rule, args: tuple[Node, ...]) -> tuple[Node, ...]:
    """The nodes that a rule from the table of primitives gives for these arguments."""
    result = rule(_Primitives(), *map(Term, args))
    return tuple(map(_node, result if isinstance(result, tuple) else (result,)))
