"""Recognises a weight that changes by one factor with each step: a power, or an exponential."""

from __future__ import annotations

from typing import NamedTuple

from lossc.ir.build import apply, const, equals, mask, product, total
from lossc.ir.indexing import scan
from lossc.ir.nodes import Apply, Index, Node
from lossc.passes.pairings import unscaled

_LARGEST_DRIFT = 8.0  # over the whole line, so that terms stay in range


class Discount(NamedTuple):
    """The weight is (base * exp(drift)) ** steps."""

    steps: Node
    base: Node
    drift: Node = const(0.0)


def discounts(weight: Node, index: Index, reader: Index) -> list[Discount]:
    """The ways to read it, with a base that depends on neither index."""
    match weight:
        case Apply(op="pow", args=(base, Apply(op="float", args=(steps,)))):
            return [Discount(steps, base)] if base.free.isdisjoint([index, reader]) else []
        case Apply(op="exp", args=(exponent,)):
            rate: Node = const(1.0)
            if isinstance(exponent, Apply) and exponent.op == "neg":
                rate, (exponent,) = const(-1.0), exponent.args
            count, scales = unscaled(exponent, frozenset([index, reader]))
            for op, scale in scales:
                rate = apply(op, rate, scale)
            if isinstance(count, Apply) and count.op == "float":
                ways = (*count.args, rate), (apply("neg", *count.args), apply("neg", rate))
                return [_at_a_rate(steps, own, index.size) for steps, own in ways]
    return []


def discounted_scan(index: Index, term: Node, rates: list[Discount], reverse: bool) -> Node:
    base, drift = product(rate.base for rate in rates), total(rate.drift for rate in rates)
    if equals(drift, 0):
        return scan("discount", index, term, base, reverse=reverse)
    scale = apply("exp", apply("mul", drift, index if reverse else apply("neg", index)))
    scaled = apply("mul", term, scale)
    running = scan("discount", index, scaled, base, reverse=reverse)
    # The newest term is not rounded twice, so that a sum never falls below it.
    value = apply("add", term, apply("div", apply("gap", running, scaled), scale))
    return apply("sloped", value, running, apply("div", 1.0, scale))


def _at_a_rate(steps: Node, rate: Node, length: Node) -> Discount:
    """Each step would repeat the rounding of a base near 1, so the drift makes up for it."""
    base = apply("exp", rate)
    rounded = apply("stop_gradient", base)
    drift = apply("sub", apply("stop_gradient", rate), apply("log", rounded))
    is_small = apply("lt", apply("mul", apply("abs", drift), length), _LARGEST_DRIFT)
    return Discount(steps, base, mask(apply("and", is_small, apply("lt", 0.25, rounded)), drift))
