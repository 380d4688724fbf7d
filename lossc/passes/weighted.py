"""Splits an expression into weight * exp(log), where the weight may be zero or negative.

A term of weight zero never sets the scale, since it may be padding. Each split is exact for any
scale, so the gradient of a zero weight is right too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lossc.ir.build import all_of, apply, const, equals, mask, select, unmask
from lossc.ir.indexing import load, reduce, scan
from lossc.ir.nodes import Apply, Load, Node, Reduce, Scan, Table, postorder
from lossc.passes.logarithms import (
    NOTHING,
    Logarithms,
    as_far_as,
    is_shifted,
    subtract,
    table_like,
)

DEEPEST = 10  # shared subexpressions can make the terms of a deep formula countless
_FAR_TAIL, _TAIL_TERMS = 8.0, 16  # the next term is then below float64's rounding
_ZERO, _ONE = const(0.0), const(1.0)


class Weighted(NamedTuple):
    weight: Node
    log: Node

    @property
    def counts(self) -> Node:
        return apply("ne", self.weight, 0)

    def under(self, log: Node) -> Node:
        """Its value over exp(log)."""
        return apply("mul", self.weight, apply("exp", apply("sub", self.log, log)))


class Splitter:
    def __init__(self, logs: Logarithms) -> None:
        self.logs = logs
        self._settled: set[Node] = set()  # weights that have been shifted into range

    def split(self, node: Node, depth: int = DEEPEST) -> Weighted | None:
        """None if it has no exponential to take out."""
        if log := self.logs.log(node):
            return Weighted(_ONE, log)
        if node.kind != "float" or node in self._settled or not depth:
            return None
        found = (self._apply if isinstance(node, Apply) else self._fold)(node, depth - 1)
        if found and found.weight.children:
            self._settled.add(found.weight)
        return found

    def _operands(self, nodes: tuple[Node, ...], depth: int) -> list[Weighted]:
        """Empty if none has an exponential."""
        parts = [self.split(node, depth) for node in nodes]
        pairs = zip(parts, nodes, strict=True)
        return [part or Weighted(node, _ZERO) for part, node in pairs] if any(parts) else []

    def _apply(self, node: Node, depth: int) -> Weighted | None:
        assert isinstance(node, Apply)
        match node.op, node.args:
            case "neg", (x,) if part := self.split(x, depth):
                return Weighted(apply("neg", part.weight), part.log)
            case "per", (x, count) if part := self.split(x, depth):
                return Weighted(apply("per", part.weight, count), part.log)
            case "pow", (x, power) if part := self.split(x, depth):
                return Weighted(apply("pow", part.weight, power), apply("mul", power, part.log))
            case "sqrt", (x,) if part := self.split(x, depth):
                return Weighted(apply("sqrt", part.weight), apply("mul", 0.5, part.log))
            case "mul", _ if parts := self._operands(node.args, depth):
                a, b = parts
                return Weighted(apply("mul", a.weight, b.weight), apply("add", a.log, b.log))
            case "div", (x, whole) if parts := self._operands(node.args, depth):
                a, b = parts
                if b.weight is whole and x in postorder([whole]):
                    return None  # a share of a mixture, in which the roundings cancel
                return Weighted(apply("div", a.weight, b.weight), subtract(a.log, b.log))
            case "select", (kept, a, b) if parts := self._operands((a, b), depth):
                return Weighted(*(select(kept, *pair) for pair in zip(*parts, strict=True)))
            case "sub", (Apply(op="sigmoid", args=(a,)), Apply(op="sigmoid", args=(b,))):
                return _chance_between(b, a)
            case "erfc", (x,):
                return _normal_tail(x)
            case "expm1", (x,) if self.logs.may_overflow(node):
                is_large = apply("lt", 0, x)
                return Weighted(_distance_from_one(x, is_large), mask(is_large, x))
            # A mixture of chances cannot overflow, and splitting it would double their cost.
            case "add" | "sub", _ if self.logs.may_overflow(node):
                parts = self._operands(node.args, depth)
                return _sum_of_two(node.op, *parts) if parts else None
        return None

    def _fold(self, node: Node, depth: int) -> Weighted | None:
        match node:
            case Reduce(op="sum") if found := self._term(node.body, depth):
                kept, term = found
                peak = _finite(reduce("peak", node.over, _candidate(kept, term)))
                return Weighted(reduce("sum", node.over, mask(kept, term.under(peak))), peak)
            case Scan(op="sum") if found := self._term(node.args[0], depth):
                return _running_sum(node, *found)
            case Load(tensor=Table(op="set") as table) if part := self.split(table.body, depth):
                return Weighted(*(load(table_like(table, "set", x), node.subscripts) for x in part))
            case Load(tensor=Table(op="sum") as table) if not is_shifted(table):
                found = self._term(table.body, depth)
                return found and _histogram(node, table, *found)
        return None

    def _term(self, body: Node, depth: int) -> tuple[Node, Weighted] | None:
        conditions, value = unmask(body, _ZERO)
        term = self.split(value, depth)
        return term and (all_of(conditions), term)


def logarithm(part: Weighted) -> Node:
    match part.weight:
        case Apply(op="div", args=(one, divisor)) if equals(one, 1):
            log_weight = apply("neg", apply("log", divisor))
        case weight:
            log_weight = apply("log", weight)
    is_finite = isinstance(part.log, Apply) and part.log is _finite(part.log.args[-1])
    return apply("add", part.log if is_finite else mask(part.counts, part.log), log_weight)


def _finite(peak: Node) -> Node:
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


def _normal_tail(x: Node) -> Weighted:
    """Far out, erfc(x) is exp(-x ** 2) times an asymptotic series."""
    is_far, square = apply("lt", _FAR_TAIL, x), apply("mul", x, x)
    step: Node = apply("div", 0.5, square)
    series: Node = _ONE
    for odd in range(2 * _TAIL_TERMS - 1, 0, -2):
        series = apply("sub", 1.0, apply("mul", apply("mul", odd, step), series))
    far = apply("div", series, apply("mul", math.sqrt(math.pi), x))
    return Weighted(select(is_far, far, apply("erfc", x)), mask(is_far, apply("neg", square)))


def _sum_of_two(op: str, a: Weighted, b: Weighted) -> Weighted:
    """One exponential serves: that of the term which does not lead."""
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


def _running_sum(node: Scan, kept: Node, term: Weighted) -> Weighted:
    """Until a term counts, the level is the lowest of all: at -inf, gradients would be lost."""
    is_finite = apply("and", kept, apply("lt", apply("abs", term.log), math.inf))
    negated = _candidate(is_finite, Weighted(term.weight, apply("neg", term.log)))
    lowest = apply("neg", _finite(reduce("peak", [node.index], negated)))
    peak = scan("peak", node.index, _candidate(kept, term), reverse=node.reverse)
    level = apply("max", peak, lowest)
    step = mask(kept, apply("mul", term.weight, apply("exp", apply("gap", term.log, level))))
    total = scan("decay", node.index, step, level, reverse=node.reverse)
    return Weighted(as_far_as(node, total, _ZERO), as_far_as(node, level, _ZERO))


def _histogram(node: Load, table: Table, kept: Node, term: Weighted) -> Weighted:
    peaks = table_like(table, "peak", _candidate(kept, term))
    sums = table_like(table, "sum", mask(kept, term.under(_finite(load(peaks, table.keys)))))
    return Weighted(load(sums, node.subscripts), _finite(load(peaks, node.subscripts)))
