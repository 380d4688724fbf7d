"""Gives a logarithm back its quotients of the form (baseline + a sum of exponentials) / whole.

Dividing has turned that baseline into an exponential, which no longer bounds the sum's scale.
"""

from __future__ import annotations

from collections.abc import Callable

from lossc.ir.build import apply, const
from lossc.ir.nodes import Apply, Const, Node
from lossc.passes.weighted import DEEPEST, Splitter, Weighted, logarithm

_DEEPEST_FACTOR = 3
_SMALLEST = 1e-16  # a Hessian divides by its square
_HIGHEST_POWER = 2  # a higher one of the smallest would underflow
_EXPONENTS: dict[str, tuple[float, ...]] = {"mul": (1, 1), "div": (1, -1), "sqrt": (0.5,)}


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
        return self._replace(node, self._written.__getitem__)[0]

    def log_of_a_high_power(self, node: Node) -> Node | None:
        """Each share's logarithm by itself. Their signs stay with the other factors."""
        rest, powers = self._replace(node, lambda share: apply("sign", self._split(share).weight))
        if sum(abs(power) for _, power in powers) <= _HIGHEST_POWER:
            return None
        others = self.splitter.split(rest)
        found = logarithm(others) if others else apply("log", rest)
        for share, power in powers:
            weight, log = self._split(share)
            size = logarithm(Weighted(apply("abs", weight), log))
            found = apply("add", found, apply("mul", power, size))
        return found

    def _split(self, share: Node) -> Weighted:
        return self.splitter.split(self._written[share]) or Weighted(share, const(0.0))

    def _replace(
        self, node: Node, by: Callable[[Node], Node], power: float = 1, depth: int = _DEEPEST_FACTOR
    ) -> tuple[Node, list[tuple[Node, float]]]:
        """With the shares among its factors, and their powers."""
        if node in self._written:
            return by(node), [(node, power)]
        match node:
            case Apply(op="mul" | "div" | "sqrt") if depth:
                exponents = _EXPONENTS[node.op]
            case Apply(op="pow", args=(_, Const(value=exponent))) if depth:
                exponents = exponent, 0
            case _:
                return node, []
        pairs = zip(node.args, exponents, strict=True)
        found = [self._replace(arg, by, power * exponent, depth - 1) for arg, exponent in pairs]
        powers = [each for _, some in found for each in some]
        return apply(node.op, *(arg for arg, _ in found)) if powers else node, powers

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
