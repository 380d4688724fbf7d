"""Recognises a weight that takes one more factor with each step: a power, or an exponential."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from lossc.ir.build import (
    all_of,
    apply,
    const,
    convert,
    equals,
    in_range,
    mask,
    product,
    total,
    unmask,
)
from lossc.ir.indexing import scan, substitute
from lossc.ir.linear import difference, is_nonnegative, isolate, linear
from lossc.ir.nodes import Apply, Index, Node, Scan
from lossc.passes.pairings import unscaled

_LARGEST_DRIFT = 8.0  # over the whole line, so that terms stay in range


class Discount(NamedTuple):
    """The weight has a factor base * exp(drift) for each of its steps."""

    steps: Node
    base: Node
    drift: Node = const(0.0)
    nearest: Node | None = None  # the weight of the nearest term, if its own spelling costs more


def discounts(weight: Node, index: Index, reader: Index) -> list[Discount]:
    """The ways to read it, with a base that depends on neither index."""
    match weight:
        case Apply(op="pow", args=(base, Apply(op="float", args=(steps,)))):
            return [Discount(steps, base)] if base.free.isdisjoint([index, reader]) else []
        case Apply(op="exp", args=(exponent,)):
            rate, count = _rate_and_count(exponent, index, reader)
            if isinstance(count, Apply) and count.op == "float":
                ways = (*count.args, rate), (apply("neg", *count.args), apply("neg", rate))
                return [_at_a_rate(steps, own, index.size) for steps, own in ways]
    return []


def _rate_and_count(exponent: Node, index: Index, reader: Index) -> tuple[Node, Node]:
    rate: Node = const(1.0)
    if isinstance(exponent, Apply) and exponent.op == "neg":
        rate, (exponent,) = const(-1.0), exponent.args
    count, scales = unscaled(exponent, frozenset([index, reader]))
    for op, scale in scales:
        rate = apply(op, rate, scale)
    return rate, count


def stepwise(
    weight: Node, index: Index, reader: Index, last: Node, reverse: bool
) -> Discount | None:
    """For the exponential of a sum between the two indices, or a test that it counts nothing."""
    fold: Node | None = None
    match weight:
        case Apply(op="exp", args=(exponent,)):
            rate, fold = _rate_and_count(exponent, index, reader)
        case Apply(op="eq"):
            fold = count_of_none(weight)
    room = linear(last) if reverse else difference(index.size, last, -1)
    if not (fold and is_nonnegative(room) and (found := _step(fold, index, reader, reverse))):
        return None
    steps, step = found
    if weight.kind == "float":
        discount = _at_a_rate(steps, apply("mul", rate, step), index.size)
    else:
        discount = Discount(steps, convert(apply("eq", step, 0), "float"))
    first = substitute(steps, {index: last})
    before = substitute(discount.base, {index: apply("add", index, -1 if reverse else 1)})
    nearest = const(1.0) if equals(first, 0) else before if equals(first, 1) else None
    return discount._replace(nearest=nearest) if nearest else None


def count_of_none(test: Node) -> Scan | None:
    """The count that this compares with 0. Other terms than flags might cancel."""
    sides = itertools.permutations(test.children) if getattr(test, "op", "") == "eq" else ()
    for count, zero in sides:
        if isinstance(count, Scan) and equals(zero, 0):
            return count if equals(unmask(count.args[0], const(0, count.kind))[1], 1) else None
    return None


def _step(fold: Node, index: Index, reader: Index, reverse: bool) -> tuple[Node, Node] | None:
    """How many terms a sum between the two has, and the one that it gains with `index`'s next step.

    Such a sum is a scan along one of them, under a limit that has the other.
    """
    if not (isinstance(fold, Scan) and fold.op == "sum" and fold.index in (index, reader)):
        return None
    along, other = (index, reader) if fold.index is index else (reader, index)
    conditions, term = unmask(fold.args[0], const(0, fold.kind))
    limits = [test for test in conditions if other in test.free]
    own = mask(all_of(test for test in conditions if test not in limits), term)
    if len(limits) != 1 or other in own.free or not (end := _end(limits[0], along)):
        return None
    last = apply("add" if fold.reverse else "sub", along, int(fold.exclusive))
    ends = {not fold.reverse: last, end[0]: end[1]}
    if len(ends) < 2 or set(difference(ends[reverse], index)) - {None}:
        return None
    place = apply("add", ends[reverse], 1 if reverse else -1)
    steps = apply("add", apply("sub", ends[True], ends[False]), 1)
    return steps, mask(in_range(place, along.size), substitute(own, {along: place}))


def _end(test: Node, between: Index) -> tuple[bool, Node] | None:
    """Whether it is an upper limit, and the last place that it allows."""
    if not (isinstance(test, Apply) and test.op in ("lt", "le") and test.args[0].kind == "int"):
        return None
    solved = isolate(difference(test.args[1], test.args[0], -(test.op == "lt")), between)
    return solved and (solved[0] < 0, solved[1])


def discounted_scan(index: Index, term: Node, rates: list[Discount], reverse: bool) -> Node:
    base, drift = product(rate.base for rate in rates), total(rate.drift for rate in rates)
    if equals(drift, 0):
        return scan("discount", index, term, base, reverse=reverse)
    if index in drift.free:
        scale = apply("exp", apply("neg", scan("sum", index, drift, reverse=reverse)))
    else:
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
