"""Splits an expression into weight * exp(log), where the weight may be zero or negative.

A term of weight zero never sets the scale, since it may be padding. It is still computed, for the
sake of its weight's gradient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from lossc.ir.build import TRUE, all_of, apply, const, equals, mask, select, unmask
from lossc.ir.indexing import load, reduce, scan
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Load,
    Node,
    Product,
    Reduce,
    Scan,
    Symbol,
    Table,
    elementwise,
    postorder,
)
from lossc.passes.logarithms import (
    NOTHING,
    Logarithms,
    is_shifted,
    log_of_product,
    subtract,
    table_like,
)

DEEPEST = 10  # shared subexpressions can make the terms of a deep formula countless
# Where erfc is about to underflow, and how many terms of its series reach the rounding from there.
_TAILS = {"float32": (8.0, 4), "float64": (24.0, 7)}
_FAR = 20.0  # beyond it, exp(-x) is lost beside exp(x) in float64 too
_LOW_POWER = 4  # near 1, the curvature of exp(p * log(x)) would cancel
_ZERO, _ONE = const(0.0), const(1.0)


class Weighted(NamedTuple):
    weight: Node
    log: Node

    @property
    def counts(self) -> Node:
        """A plain term always does, so that the scale never sinks far below it."""
        return TRUE if self.log is _ZERO else apply("ne", self.weight, 0)

    def under(self, log: Node) -> Node:
        """Its value over exp(log)."""
        return apply("mul", self.weight, apply("exp", apply("sub", self.log, log)))


class Splitter:
    """With `floored`, no sum is scaled up: beside a plain term that would gain nothing."""

    def __init__(self, logs: Logarithms, real: str) -> None:
        self.logs, self._tail = logs, _TAILS[real]
        self._settled: set[Node] = set()  # weights that it made, whose exponentials are in range

    def split(self, node: Node, depth: int = DEEPEST, floored: bool = False) -> Weighted | None:
        """None if it has no exponential to take out."""
        if log := self.logs.log(node):
            return Weighted(_ONE, log)
        if node.kind != "float" or node in self._settled or not depth:
            return None
        if depth < DEEPEST and runs_down_a_product(node):
            return None
        found = (
            self._apply(node, depth - 1, floored)
            if isinstance(node, Apply)
            else self._fold(node, depth - 1, floored)
        )
        if found:
            self._settled.add(found.weight)
        return found

    def beside_one(self, node: Node) -> Weighted | None:
        return self.split(node, DEEPEST - 1, floored=True)

    def _apply(self, node: Apply, depth: int, floored: bool) -> Weighted | None:
        split = functools.partial(self.split, depth=depth, floored=floored)
        match node.op, node.args:
            case "neg", (x,) if part := split(x):
                return Weighted(apply("neg", part.weight), part.log)
            case "gap", (zero, x) if zero is _ZERO and (part := split(x)):
                return Weighted(apply("gap", zero, part.weight), part.log)
            case "stop_gradient", (x,) if part := split(x):
                return Weighted(*(apply("stop_gradient", each) for each in part))
            case "per", (x, count) if part := split(x):
                return Weighted(apply("per", part.weight, count), part.log)
            case "pow", (x, power) if part := self.split(x, depth):
                own = Weighted(apply("pow", part.weight, power), _ZERO)
                own = _power(part.weight, power) if part.weight.free and is_data(power) else own
                return Weighted(own.weight, apply("add", own.log, apply("mul", power, part.log)))
            case "pow", (x, power) if _counts_dimensions(power) or is_data(power):
                return _power(x, power)
            case "sqrt", (x,) if part := split(x):
                return Weighted(apply("sqrt", part.weight), apply("mul", 0.5, part.log))
            case "mul", _ if parts := _filled(map(split, node.args), node.args):
                a, b = parts
                return Weighted(apply("mul", a.weight, b.weight), log_of_product(a.log, b.log))
            case "div", (x, whole) if parts := _filled(
                [split(x), self.split(whole, depth)], node.args
            ):
                a, b = parts
                if b.weight is whole and x in postorder([whole], lambda n: isinstance(n, Apply)):
                    return None  # a share of a mixture, in which the roundings cancel
                return Weighted(apply("div", a.weight, b.weight), subtract(a.log, b.log))
            case "select", (kept, *branches) if parts := _filled(map(split, branches), branches):
                return Weighted(*(select(kept, *pair) for pair in zip(*parts, strict=True)))
            case "sub", (Apply(op="sigmoid", args=(high,)), Apply(op="sigmoid", args=(low,))):
                return _chance_between(low, high)
            case "sub", (Apply(op="erfc", args=(low,)), Apply(op="erfc", args=(high,))):
                return _sum_of_two("sub", *(_normal_tail(x, *self._tail) for x in (low, high)))
            case "sub", (Apply(op="expm1", args=(a,)), Apply(op="expm1", args=(b,))):
                return _sum_of_two("sub", Weighted(_ONE, a), Weighted(_ONE, b))
            case "max", (Const() as floor, x) | (x, Const() as floor) if depth < DEEPEST - 1:
                log = floor.value > 0 and not self.logs.is_bounded(x) and self.logs.log(x)
                return Weighted(_ONE, apply("max", math.log(floor.value), log)) if log else None
            case "erfc", (x,):
                return _normal_tail(x, *self._tail)
            case "sinh" | "cosh", (x,):
                is_far, size = apply("lt", _FAR, apply("abs", x)), apply("abs", x)
                half = apply("mul", 0.5, apply("sign", x) if node.op == "sinh" else _ONE)
                return Weighted(select(is_far, half, node), mask(is_far, size))
            case "expm1", (x,) if self.logs.may_overflow(node):
                is_large = apply("lt", 0, x)
                return Weighted(_distance_from_one(x, is_large), mask(is_large, x))
            case "add" | "sub", _:
                return self._sum(node, depth, floored) or self._beside_a_mask(node, depth, floored)
        return None

    def _beside_a_mask(self, node: Apply, depth: int, floored: bool) -> Weighted | None:
        """Where an indicator leaves one term out, as in a zero-inflated chance, the other is alone."""
        for masked, other in (node.args, node.args[::-1]) if node.op == "add" else ():
            conditions = unmask(masked, _ZERO)[0]
            has_power = any(getattr(part, "op", "") == "pow" for part in elementwise(other))
            is_worth = conditions and has_power and self.logs.may_overflow(other)
            if is_worth and (part := self.split(other, depth, floored)):
                both = Weighted(node, _ZERO)
                return Weighted(
                    *(select(all_of(conditions), *p) for p in zip(both, part, strict=True))
                )
        return None

    def _sum(self, node: Apply, depth: int, floored: bool) -> Weighted | None:
        """Splitting doubles the cost, so it spares chances and a lone exponential beside a number."""
        exponentials = list(filter(self.logs.may_overflow, node.args))
        has_plain_term = len(exponentials) < len(node.args)
        if not exponentials or (has_plain_term and not has_fold(*exponentials)):
            return None
        found = [self.split(x, depth, floored or has_plain_term) for x in node.args]
        if not (all(found) or (any(found) and has_fold(*exponentials))):
            return None
        return _sum_of_two(node.op, *_filled(found, node.args))

    def _fold(self, node: Node, depth: int, floored: bool) -> Weighted | None:
        def term_of(body: Node) -> tuple[Node, Weighted] | None:
            conditions, value = unmask(body, _ZERO)
            term = self.split(value, depth, floored)
            return term and (all_of(conditions), term)

        def scale(peak: Node) -> Node:
            return finite(apply("max", peak, 0.0) if floored else peak)

        match node:
            case Reduce(op="sum") if found := term_of(node.body):
                kept, term = found
                peak = scale(reduce("peak", node.over, _candidate(kept, term)))
                return Weighted(reduce("sum", node.over, mask(kept, term.under(peak))), peak)
            case Scan(op="sum", exclusive=False) if found := term_of(node.args[0]):
                return _running_sum(node, *found, _ZERO if floored else _lowest(node, *found))
            case Load(tensor=Table(op="set") as table):
                part = self.split(table.body, depth, floored)
                return part and Weighted(
                    *(load(table_like(table, "set", x), node.subscripts) for x in part)
                )
            case Load(tensor=Table(op="sum") as table) if not is_shifted(table) and (
                found := term_of(table.body)
            ):
                kept, term = found
                peaks = table_like(table, "peak", _candidate(kept, term))
                sums = table_like(
                    table, "sum", mask(kept, term.under(scale(load(peaks, table.keys))))
                )
                return Weighted(load(sums, node.subscripts), scale(load(peaks, node.subscripts)))
        return None


def _filled(parts: Iterable[Weighted | None], nodes: Iterable[Node]) -> list[Weighted]:
    """With each node that was not split as its own weight. Empty if none was."""
    pairs = list(zip(parts, nodes, strict=True))
    is_any_split = any(part for part, _ in pairs)
    return [part or Weighted(node, _ZERO) for part, node in pairs] if is_any_split else []


def _power(base: Node, power: Node) -> Weighted:
    is_high = apply("lt", _LOW_POWER, apply("abs", power))
    is_moved = apply("and", is_high, apply("lt", 0, base))
    log = apply("mul", power, apply("log", base))
    return Weighted(select(is_moved, _ONE, apply("pow", base, power)), mask(is_moved, log))


def is_data(power: Node) -> bool:
    """As a count is, in a likelihood."""
    return any(isinstance(part, Load) for part in elementwise(power))


def _counts_dimensions(power: Node) -> bool:
    """True if it grows with a size, as in a density's normaliser, whose powers soon leave the range."""
    parts = list(postorder([power], lambda node: isinstance(node, Apply)))
    quotients = (part for part in parts if getattr(part, "op", "") in ("div", "per"))
    divisors = set(postorder(part.children[1] for part in quotients))
    sizes = {part for part in parts if isinstance(part, Symbol) and part.role != "option"}
    return bool(sizes - divisors) and not any(isinstance(part, Index) for part in parts)


def has_fold(*roots: Node) -> bool:
    """Outside their exponents."""
    nodes = postorder(
        roots, lambda node: isinstance(node, Apply | Load) and getattr(node, "op", "") != "exp"
    )
    return any(isinstance(node, Reduce | Scan | Table) for node in nodes)


def runs_down_a_product(node: Node) -> bool:
    """Waiting for the peak of such a sum would take the matrix product once more."""
    if not isinstance(node, Reduce):
        return False
    reads = (
        n for n in postorder([node], lambda n: not isinstance(n, Product)) if isinstance(n, Load)
    )
    return any(
        not place.free.isdisjoint(node.over)
        for read in reads
        if isinstance(read.tensor, Product)
        for place in read.tensor.across(1, read.subscripts)
    )


def logarithm(part: Weighted) -> Node:
    match part.weight:
        case Apply(op="div", args=(one, divisor)) if equals(one, 1):
            log_weight = apply("neg", apply("log", divisor))
        case weight:
            log_weight = apply("log", weight)
    return apply("add", mask(part.counts, part.log), log_weight)


def finite(peak: Node) -> Node:
    return select(apply("isinf", peak), _ZERO, peak)


def _candidate(kept: Node, term: Weighted) -> Node:
    return select(apply("and", kept, term.counts), term.log, NOTHING)


def _distance_from_one(x: Node, is_positive: Node) -> Node:
    """expm1(x) / max(exp(x), 1). `abs` would have no gradient at 0."""
    below = apply("expm1", select(is_positive, apply("neg", x), x))
    return select(is_positive, apply("neg", below), below)


def _chance_between(low: Node, high: Node) -> Weighted:
    """sigmoid(high) - sigmoid(low) is sigmoid(high) * sigmoid(-low) * (1 - exp(low - high))."""
    width = apply("gap", high, low)
    is_ordered = apply("lt", 0, width)
    ends = select(is_ordered, high, low), apply("neg", select(is_ordered, low, high))
    logs = (apply("log_sigmoid", end) for end in ends)
    return Weighted(_distance_from_one(width, is_ordered), apply("add", *logs))


def _normal_tail(x: Node, start: float, terms: int) -> Weighted:
    """Far out, erfc(x) is exp(-x ** 2) times an asymptotic series."""
    is_far, inverse = apply("lt", start, x), apply("div", 1.0, x)
    step = apply("mul", inverse, inverse)
    factors = [
        math.prod(0.5 - i for i in range(1, k + 1)) / math.sqrt(math.pi) for k in range(terms + 1)
    ]
    slopes = [-(2 * k + 1) * factor for k, factor in enumerate(factors)]
    value, slope = (_polynomial(step, each) for each in (factors, slopes))
    far = apply("sloped", apply("mul", inverse, value), x, apply("mul", step, slope))
    exponent = apply("neg", apply("mul", x, x))
    return Weighted(select(is_far, far, apply("erfc", x)), mask(is_far, exponent))


def _polynomial(x: Node, factors: list[float]) -> Node:
    rest = apply("mul", x, _polynomial(x, factors[1:])) if factors[1:] else _ZERO
    return apply("add", factors[0], rest)


def _sum_of_two(op: str, a: Weighted, b: Weighted) -> Weighted:
    """One exponential serves: that of the term which does not lead."""
    if op == "sub" and a.weight is b.weight is _ONE:  # near exponents keep their digits
        has_scale = apply("or", *(apply("ne", term.log, NOTHING) for term in (a, b)))
        width = mask(has_scale, apply("gap", a.log, b.log))
        is_ordered = apply("lt", 0, width)
        return Weighted(_distance_from_one(width, is_ordered), select(is_ordered, a.log, b.log))
    a, b = _with_a_scale(a), _with_a_scale(b)
    gap = apply("sub" if equals(a.log, 0) or equals(b.log, 0) else "gap", a.log, b.log)
    if_higher, if_lower = (apply(join, a.counts, apply("not", b.counts)) for join in ("or", "and"))
    leads = apply("or", if_lower, apply("and", if_higher, apply("le", 0, gap)))
    scale = apply("exp", select(leads, apply("neg", gap), gap))
    first = apply("mul", a.weight, select(leads, _ONE, scale))
    second = apply("mul", b.weight, select(leads, scale, _ONE))
    return Weighted(apply(op, first, second), select(leads, a.log, b.log))


def _with_a_scale(term: Weighted) -> Weighted:
    """exp(-inf) becomes a zero weight, since nothing can be measured against it."""
    has_scale = apply("ne", term.log, NOTHING)
    return Weighted(mask(has_scale, term.weight), mask(has_scale, term.log))


def _lowest(node: Scan, kept: Node, term: Weighted) -> Node:
    """The level until a term counts. At -inf, the gradients of zero weights would be lost."""
    is_finite = apply("and", kept, apply("lt", apply("abs", term.log), math.inf))
    negated = _candidate(is_finite, Weighted(term.weight, apply("neg", term.log)))
    return apply("neg", finite(reduce("peak", [node.index], negated)))


def _running_sum(node: Scan, kept: Node, term: Weighted, lowest: Node) -> Weighted:
    peak = scan("peak", node.index, _candidate(kept, term), reverse=node.reverse)
    level = apply("max", peak, lowest)
    step = mask(kept, apply("mul", term.weight, apply("exp", apply("gap", term.log, level))))
    return Weighted(scan("decay", node.index, step, level, reverse=node.reverse), level)
