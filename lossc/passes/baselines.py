"""Gives a logarithm back its quotients of the form (baseline + a sum of exponentials) / whole.

Dividing has turned that baseline into an exponential, which no longer bounds the sum's scale.
"""

from __future__ import annotations

from lossc.ir.build import apply
from lossc.ir.nodes import Apply, Const, Node
from lossc.passes.weighted import DEEPEST, Splitter

_DEEPEST_FACTOR = 3
_SMALLEST = 1e-16  # a Hessian divides by its square


class Baselines:
    def __init__(self, splitter: Splitter) -> None:
        self.splitter = splitter
        self._written: dict[Node, Node] = {}

    def note(self, written: Apply, rewritten: Node) -> None:
        numerator = written.args[0]
        if self._has_one(numerator) and self.splitter.split(numerator, DEEPEST - 1):
            self._written[rewritten] = written

    def restored(self, node: Node, depth: int = _DEEPEST_FACTOR) -> Node:
        """Among factors only: beside an addend, a zero weight's gradient needs the divided form."""
        if node in self._written or not depth:
            return self._written.get(node, node)
        match node:
            case Apply(op="mul" | "div" | "sqrt") | Apply(op="pow", args=(_, Const())):
                args = tuple(self.restored(arg, depth - 1) for arg in node.args)
                return node if args == node.args else apply(node.op, *args)
        return node

    def _has_one(self, node: Node) -> bool:
        """Only a known number will do: beside a vanishing one, the scale has to sink."""
        found = False
        while isinstance(node, Apply) and node.op in ("add", "sub", "neg", "mul", "div", "per"):
            exponentials = [arg for arg in node.args if self.splitter.logs.may_overflow(arg)]
            if len(exponentials) != 1:
                return False
            if node.op in ("add", "sub"):
                if not any(
                    isinstance(arg, Const) and abs(arg.value) >= _SMALLEST for arg in node.args
                ):
                    return False
                found = True
            (node,) = exponentials
        return found and not isinstance(node, Apply)
