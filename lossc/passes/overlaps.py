"""Stores what overlapping windows share: costly terms and weights, and the sums along their lines.

A blur over K x K elements then takes 2 K terms for each.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lossc.ir.build import all_of, apply, const, mask, total, unmask
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import fresh_indices, rebuild, reduce, substitute, tabulate
from lossc.ir.linear import linear
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Load,
    Node,
    Reduce,
    elementwise,
    reads_data,
)
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import Program, rewrite
from lossc.passes.contractions import Factor, multiply
from lossc.passes.weighted import finite

_LEAST_OVERLAP = 4  # the windows that must share a value, for it to be worth storing
_DEEPEST = 6  # a formula shares its parts, and so may be vast when it is spelt out


class _Slide(NamedTuple):
    """A position `own + stride * mover`, of which the fold binds the first."""

    own: Index
    mover: Index
    stride: int

    @property
    def overlap(self) -> float:
        size = self.own.size
        return (size.value if isinstance(size, Const) else _LEAST_OVERLAP) / abs(self.stride)


def with_shared_overlaps(program: Program) -> Program:
    return program.rewrite(_shared, compared_sums(program))


def _shared(fold: Node) -> Node:
    if not (isinstance(fold, Reduce) and fold.kind == "float" and (slides := _slides(fold))):
        return fold
    if fold.op == "sum" and len(slides) > 1:
        # A pool's strided reads are gathers, so it adds down its columns first.
        pooled = [slide for slide in slides[-1:] if abs(slide.stride) > 1 and slide.overlap >= 1]
        shared = [slide for slide in slides if slide.overlap >= _LEAST_OVERLAP]
        sums = (_by_lines(fold, slide) for slide in (*pooled, *shared))
        if found := next(filter(None, sums), None):
            return found
    return _with_costly_parts_stored(fold, slides)


def _slides(fold: Reduce) -> list[_Slide]:
    """From a read's first dimension on, so that the innermost sum runs along memory."""
    reads = (node for node in elementwise(fold.body) if isinstance(node, Load))
    roots = [*(place for read in reads for place in read.subscripts), fold.body]
    found: dict[Index, _Slide] = {}
    for part in (part for root in roots for part in elementwise(root) if part.kind == "int"):
        steps = {i: n for i, n in linear(part).items() if isinstance(i, Index)}
        match sorted(steps, key=lambda index: index in fold.free):
            case [own, mover] if own in fold.over and mover in fold.free and abs(steps[own]) == 1:
                found.setdefault(own, _Slide(own, mover, steps[mover] * steps[own]))
    return list(found.values())


def _by_position(node: Node, slides: list[_Slide]) -> tuple[Node, dict[Index, Node]] | None:
    """The node in terms of positions, and those. None if it differs from window to window."""
    back: dict[Index, Node] = {}
    places: dict[Index, Node] = {}
    for own, mover, stride in slides:
        reach = apply("mul", abs(stride), apply("sub", mover.size, 1))
        start = total([apply("mul", stride, mover), reach if stride < 0 else const(0)])
        (position,) = fresh_indices([apply("add", own.size, reach)], {*node.free, *places, mover})
        back[own], places[position] = apply("sub", position, start), apply("add", own, start)
    moved = substitute(node, back)
    return (moved, places) if moved.free.isdisjoint(slide.mover for slide in slides) else None


def _with_costly_parts_stored(fold: Reduce, slides: list[_Slide]) -> Node:
    costly: set[Node] = set()
    for node in elementwise(fold.body):
        varies = not node.free.isdisjoint(fold.over)
        if varies and (_is_costly(node) or not costly.isdisjoint(node.children)):
            costly.add(node)
    is_filtered = getattr(fold.body, "op", "") == "select"  # which has to stay in sight
    storable = (n for n in costly if n.kind == "float" and not (is_filtered and n is fold.body))
    stored = {node: read for node in storable if (read := _stored(node, fold, slides))}
    return rebuild(fold, [rewrite([fold.body], lambda node: node, stored)[fold.body]])


def _is_costly(node: Node) -> bool:
    """As it will be once it is expanded."""
    match node:
        case Load():  # a gather, as in a warped image
            return reads_data(*node.subscripts)
        case Apply(op="pow", args=(_, Const(value=power))):
            return power % 1 != 0
        case Apply(op="sigmoid" | "log_sigmoid" | "softplus" | "logaddexp"):
            return True
    return isinstance(node, Apply) and PRIMITIVES[node.op].is_costly


def _stored(node: Node, fold: Reduce, slides: list[_Slide]) -> Node | None:
    """A weight, or a function of the elements that takes no more room than they do."""
    if node.free.issubset(fold.over):
        return tabulate(node) if node.free.issubset(slide.own for slide in slides) else None
    own = [slide for slide in slides if slide.own in node.free]
    is_small = any(isinstance(part, Load) and part.free == node.free for part in elementwise(node))
    is_shared = math.prod(slide.overlap for slide in own) >= _LEAST_OVERLAP
    found = _by_position(node, own) if is_small and is_shared else None
    return found and substitute(tabulate(found[0]), found[1])


def _by_lines(fold: Reduce, slide: _Slide) -> Node | None:
    """A sum over the slide's index alone, of stored sums over the others."""
    others = frozenset(fold.over) - {slide.own}
    conditions, term = unmask(fold.body, const(0.0))
    factors = _factors(term, slide, others)

    def part(is_inner: bool, *more: Factor) -> Node:
        own = [factor for factor in factors if bool(factor[1].free & others) == is_inner]
        kept = all_of(test for test in conditions if bool(test.free & others) == is_inner)
        return mask(kept, multiply([*own, *more]))

    if not (found := _by_position(part(True), [slide])):
        return None
    line = substitute(tabulate(_shared(reduce("sum", others, found[0]))), found[1])
    return _shared(reduce("sum", [slide.own], part(False, ("mul", line))))


def _factors(
    node: Node, slide: _Slide, others: frozenset[Index], depth: int = _DEEPEST
) -> list[Factor]:
    """Those that lack the slide's indices, or the others, stay whole."""
    match node if depth and node.free & others and node.free & {slide.own, slide.mover} else None:
        case Apply(op="mul", args=args):
            return [part for arg in args for part in _factors(arg, slide, others, depth - 1)]
        case Apply(op="neg", args=(x,)):
            return [("mul", const(-1.0)), *_factors(x, slide, others, depth - 1)]
        case Apply(op="div", args=(x, divisor)) if divisor.free.isdisjoint({slide.own, *others}):
            return [*_factors(x, slide, others, depth - 1), ("div", divisor)]
        case Apply(op="exp", args=(x,)) if slide.mover not in x.free:
            return [("mul", part) for part in _gaussian_factors(x, slide.own, others) or [node]]
    return [("mul", node)]


def _gaussian_factors(exponent: Node, own: Index, others: frozenset[Index]) -> list[Node]:
    """Each half under its own peak, and the largest weight. The halves alone may leave the range."""
    bound = others | {own}
    addends = _addends(exponent, bound)
    first = total(each for each in addends if own in each.free)
    second = total(each for each in addends if each.free & others)
    # Data that a filter leaves out must not set a peak.
    reads = (part for part in elementwise(exponent) if isinstance(part, Load | Reduce))
    if first.free & others or any(read.free & bound for read in reads):
        return []
    shared = total(each for each in addends if each.free.isdisjoint(bound))
    largest = apply("sloped", reduce("max", exponent.free & bound, exponent), shared, 1.0)
    halves = (apply("sub", x, finite(reduce("peak", x.free & bound, x))) for x in (first, second))
    return [apply("exp", x) for x in (largest, *halves)]


def _addends(node: Node, bound: frozenset[Index], depth: int = _DEEPEST) -> list[Node]:
    if not (depth and isinstance(node, Apply) and node.kind == "float" and node.free & bound):
        return [node]
    match node.op, [_addends(arg, bound, depth - 1) for arg in node.args]:
        case "add", (left, right):
            return left + right
        case "sub", (left, right):
            return [*left, *(apply("neg", part) for part in right)]
        case "neg", (parts,):
            return [apply("neg", part) for part in parts]
        case "mul" | "div", (left, [scale]) if scale.free.isdisjoint(bound):
            return [apply(node.op, part, scale) for part in left]
        case "mul", ([scale], right) if scale.free.isdisjoint(bound):
            return [apply("mul", scale, part) for part in right]
    return [node]
