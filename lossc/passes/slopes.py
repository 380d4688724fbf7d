"""The slopes of elementwise nodes.

A slope by a divisor holds its square, which overflows at half the exponent. So a divisor gets the
slopes of its logarithm instead, by the exponents within it.
"""

from __future__ import annotations

import math
from collections.abc import Container

from lossc.ir.build import apply, const, equals, select
from lossc.ir.nodes import Apply, Const, Node
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.terms import run_rule
from lossc.passes.powers import is_a_product, slope_of_a_power
from lossc.passes.signs import is_a_sum_of_squares

_EXPONENTIALS = ("exp", "expm1", "sigmoid", "softplus", "sinh", "cosh")
_DEEPEST_EXPONENT = 6


class Slopes:
    """Only by the `active` nodes."""

    def __init__(self, active: Container[Node]) -> None:
        self.active = active

    def partials(self, node: Apply) -> list[tuple[Node, Node]]:
        """By each argument, but for a divisor."""
        rule = PRIMITIVES[node.op].partials
        assert rule is not None
        partials = list(run_rule(rule, node.args))
        if node.op == "pow" and not is_a_product(node.args[1]):
            partials[0] = slope_of_a_power(node)
        if _is_a_norm(node):  # squares may underflow where their bases do not, so no zero would win
            partials[0] = apply("div", 0.5, select(apply("eq", node, 0), const(math.inf), node))
        pairs = enumerate(zip(node.args, partials, strict=True))
        divisors = _negative_powers(node)
        return [pair for place, pair in pairs if pair[0] in self.active and place not in divisors]

    def divisors(self, node: Apply) -> list[tuple[Node, float]]:
        found = ((node.args[place], power) for place, power in _negative_powers(node).items())
        return [(divisor, power) for divisor, power in found if divisor in self.active]

    def of_log(self, divisor: Node, depth: int = _DEEPEST_EXPONENT) -> list[tuple[Node, Node]]:
        return [
            (part, const(1.0) if slope is divisor else _over(slope, divisor))
            for part, slope in self._slopes(divisor, depth)
        ]

    def _slopes(self, node: Node, depth: int) -> list[tuple[Node, Node]]:
        """By the exponents within it, and by what lies beside those."""
        if not (isinstance(node, Apply) and self._has_exponential(node, depth)):
            return [(node, const(1.0))]
        if node.op in _EXPONENTIALS:
            return self.partials(node)
        found = [
            (part, chain(partial, slope))
            for arg, partial in self.partials(node)
            for part, slope in self._slopes(arg, depth - 1)
        ]
        return found + [
            (part, chain(apply("mul", power, node), slope))
            for divisor, power in self.divisors(node)
            for part, slope in self.of_log(divisor, depth - 1)
        ]

    def _has_exponential(self, node: Node, depth: int) -> bool:
        if not (depth and isinstance(node, Apply) and node in self.active):
            return False
        within = (self._has_exponential(arg, depth - 1) for arg in node.args)
        return node.op in _EXPONENTIALS or any(within)


def chain(adjoint: Node, partial: Node) -> Node:
    """adjoint * partial. A reciprocal becomes a division, unless it is needed less often."""
    match partial:
        case Apply(op="div", args=(one, divisor)) if equals(one, 1):
            if not divisor.free < adjoint.free:
                return apply("ratio", adjoint, divisor)
    return apply("mul", adjoint, partial)


def _is_a_norm(node: Apply) -> bool:
    is_a_root = node.op == "sqrt" or (node.op == "pow" and equals(node.args[1], 0.5))
    return is_a_root and is_a_sum_of_squares(node.args[0])


def _over(a: Node, b: Node) -> Node:
    return apply("div" if equals(a, 1) else "ratio", a, b)


def _negative_powers(node: Apply) -> dict[int, float]:
    """The place of an argument that divides, with its power."""
    match node.op, node.args:
        case "div" | "ratio", _:
            return {1: -1.0}
        case "rsqrt", _:
            return {0: -0.5}
        case "pow", (_, Const(value=power)) if power < 0:
            return {0: power}
    return {}
