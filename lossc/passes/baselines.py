"""Gives a logarithm back its quotients of the form (baseline + a sum of exponentials) / whole.

Dividing has turned that baseline into an exponential, which no longer bounds the sum's scale.
"""

from __future__ import annotations

from lossc.ir.build import apply, const
from lossc.ir.nodes import Apply, Const, Node
from lossc.passes.logarithms import SMALLEST_NUMBER
from lossc.passes.weighted import DEEPEST, Splitter, Weighted, logarithm

_DEEPEST_FACTOR = 3
_HIGHEST_POWER = 2  # a higher one of the smallest would underflow


def _operands(node: Node) -> list[tuple[Node, float]]:
    """Those of which it is a product, with their powers."""
    match node:
        case Apply(op="mul" | "div", args=(a, b)):
            return [(a, 1), (b, 1 if node.op == "mul" else -1)]
        case Apply(op="sqrt", args=(x,)):
            return [(x, 0.5)]
        case Apply(op="pow", args=(x, Const(value=power))):
            return [(x, power)]
    return []


def _with_factors(node: Node, new: dict[Node, Node]) -> Node:
    if node in new:
        return new[node]
    assert isinstance(node, Apply)
    operands = [_with_factors(x, new) for x, _ in _operands(node)]
    return apply(node.op, *operands, *node.args[len(operands) :])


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
        return _with_factors(node, {x: self._written.get(x, x) for x, _ in self._factors(node)})

    def log_of_a_high_power(self, node: Node) -> Node | None:
        """Each factor's logarithm by itself, since any of them alone may leave the range."""
        factors = self._factors(node)
        if sum(abs(power) for x, power in factors if x in self._written) <= _HIGHEST_POWER:
            return None
        parts = {x: self._split(x) for x, _ in factors}
        signs = {x: apply("sign", part.weight) for x, part in parts.items()}
        found = apply("log", _with_factors(node, signs))
        for x, power in factors:
            size = logarithm(Weighted(apply("abs", parts[x].weight), parts[x].log))
            found = apply("add", found, apply("mul", power, size))
        return found

    def _split(self, node: Node) -> Weighted:
        return self.splitter.split(self._written.get(node, node)) or Weighted(node, const(0.0))

    def _factors(
        self, node: Node, power: float = 1, depth: int = _DEEPEST_FACTOR
    ) -> list[tuple[Node, float]]:
        """With their powers. What holds no share stays in one piece."""
        operands = _operands(node) if depth and node not in self._written else []
        found = [each for x, p in operands for each in self._factors(x, power * p, depth - 1)]
        return found if any(x in self._written for x, _ in found) else [(node, power)]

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
    return isinstance(node, Const) and abs(node.value) >= SMALLEST_NUMBER
