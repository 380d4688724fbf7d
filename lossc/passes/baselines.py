"""Gives a logarithm back its quotients of the form (baseline + a sum of exponentials) / whole.

Dividing has turned that baseline into an exponential, which no longer bounds the sum's scale.
"""

from __future__ import annotations

from lossc.ir.build import apply
from lossc.ir.nodes import Apply, Const, Node
from lossc.passes.weighted import DEEPEST, Splitter

_DEEPEST_FACTOR = 3
_SMALLEST = 1e-16  # a Hessian divides by its square
_HIGHEST_POWER = 2  # a higher one of the smallest would underflow


class Baselines:
    def __init__(self, splitter: Splitter) -> None:
        self.splitter = splitter
        self._written: dict[Node, Node] = {}

    def note(self, written: Apply, rewritten: Node) -> None:
        numerator = written.args[0]
        if self._has_baseline(numerator) and self.splitter.split(numerator, DEEPEST - 1):
            self._written[rewritten] = written

    def restored(self, node: Node) -> Node:
        """Among factors only: beside an addend, a zero weight's gradient needs the divided form."""
        found, power = self._restore(node, _DEEPEST_FACTOR)
        return found if power <= _HIGHEST_POWER else node

    def _restore(self, node: Node, depth: int) -> tuple[Node, float]:
        """With the power to which that raises the baselines."""
        if node in self._written:
            return self._written[node], 1
        match node:
            case Apply(op="mul" | "div" | "sqrt") if depth:
                times = 1.0
            case Apply(op="pow", args=(_, Const(value=exponent))) if depth:
                times = abs(exponent)
            case _:
                return node, 0
        args, powers = zip(*(self._restore(arg, depth - 1) for arg in node.args), strict=True)
        return node if args == node.args else apply(node.op, *args), times * sum(powers)

    def _has_baseline(self, node: Node) -> bool:
        sums: list[Apply] = []
        while isinstance(node, Apply):
            exponentials = [arg for arg in node.args if self.splitter.logs.may_overflow(arg)]
            if len(exponentials) != 1 or node.op not in ("add", "sub", "neg", "mul", "div", "per"):
                return False
            sums += [node] if node.op in ("add", "sub") else []
            (node,) = exponentials
        return bool(sums) and all(any(map(_cannot_vanish, each.args)) for each in sums)


def _cannot_vanish(node: Node) -> bool:
    """Beside a term that may, the sum's scale has to sink."""
    return isinstance(node, Const) and abs(node.value) >= _SMALLEST
