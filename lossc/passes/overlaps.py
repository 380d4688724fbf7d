"""Stores what overlapping windows share: costly terms and weights, and the sums along their lines.

A blur over K x K elements then takes 2 K terms for each.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lossc.ir.build import all_of, apply, const, convert, mask, product, total, unmask
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import fresh_indices, reduce, substitute, tabulate
from lossc.ir.linear import linear
from lossc.ir.nodes import Apply, Const, Index, Load, Node, Reduce, postorder
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import Program, rewrite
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
        sums = (_by_lines(fold, slide) for slide in slides if slide.overlap >= _LEAST_OVERLAP)
        if found := next(filter(None, sums), None):
            return found
    return _with_costly_parts_stored(fold, slides)


def _surface(root: Node) -> Iterator[Node]:
    return postorder([root], lambda node: isinstance(node, Apply))


def _slides(fold: Reduce) -> list[_Slide]:
    """From a read's first dimension on, so that the innermost sum runs along memory."""
    reads = (node for node in _surface(fold.body) if isinstance(node, Load))
    roots = [*(place for read in reads for place in read.subscripts), fold.body]
    found: dict[Index, _Slide] = {}
    for part in (part for root in roots for part in _surface(root) if part.kind == "int"):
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
    for node in _surface(fold.body):
        if isinstance(node, Apply) and not node.free.isdisjoint(fold.over):
            is_costly = PRIMITIVES[node.op].is_costly or not costly.isdisjoint(node.args)
            costly.update([node] * is_costly)
    stored: dict[Node, Node] = {}

    def is_open(node: Node) -> bool:
        is_filter = node is fold.body and getattr(node, "op", "") == "select"
        is_storable = node in costly and node.kind == "float" and not is_filter
        if is_storable and (read := _stored(node, fold, slides)):
            stored[node] = read
        return node in costly and node not in stored

    if not (list(postorder([fold.body], is_open)) and stored):
        return fold
    return reduce(fold.op, fold.over, rewrite([fold.body], lambda node: node, stored)[fold.body])


def _stored(node: Node, fold: Reduce, slides: list[_Slide]) -> Node | None:
    """A weight, or a function of the elements that takes no more room than they do."""
    if node.free.issubset(fold.over):
        return tabulate(node) if node.free.issubset(slide.own for slide in slides) else None
    own = [slide for slide in slides if slide.own in node.free]
    is_small = any(isinstance(part, Load) and part.free == node.free for part in _surface(node))
    is_shared = math.prod(slide.overlap for slide in own) >= _LEAST_OVERLAP
    found = _by_position(node, own) if is_small and is_shared else None
    return found and substitute(tabulate(found[0]), found[1])


def _by_lines(fold: Reduce, slide: _Slide) -> Node | None:
    """A sum over the slide's index alone, of stored sums over the others."""
    others = frozenset(fold.over) - {slide.own}
    conditions, term = unmask(fold.body, const(0.0))
    factors = _factors(term, slide, others)

    def part(is_inner: bool, *more: Node) -> Node:
        def chosen(nodes: Iterable[Node]) -> list[Node]:
            return [node for node in nodes if bool(node.free & others) == is_inner]

        value = convert(product([*chosen(factors), *more]), "float")
        return mask(all_of(chosen(conditions)), value)

    if not (found := _by_position(part(True), [slide])):
        return None
    line = _shared(reduce("sum", others, found[0]))
    return _shared(reduce("sum", [slide.own], part(False, substitute(tabulate(line), found[1]))))


def _factors(
    node: Node, slide: _Slide, others: frozenset[Index], depth: int = _DEEPEST
) -> list[Node]:
    """Those that lack the slide's indices, or the others, stay whole."""
    if not (depth and node.free & others and node.free & {slide.own, slide.mover}):
        return [node]
    match node:
        case Apply(op="mul", args=args):
            return [part for arg in args for part in _factors(arg, slide, others, depth - 1)]
        case Apply(op="neg", args=(x,)):
            return [const(-1.0), *_factors(x, slide, others, depth - 1)]
        case Apply(op="div", args=(x, divisor)) if divisor.free.isdisjoint({slide.own, *others}):
            parts = _factors(x, slide, others, depth - 1)
            first, *rest = sorted(parts, key=lambda part: bool(part.free & others))
            return [apply("div", first, divisor), *rest]
        case Apply(op="exp", args=(x,)) if slide.mover not in x.free:
            # A Gaussian. Each half is kept in range, though only their product may have been.
            addends = _addends(x, {slide.own, *others})
            own = total(each for each in addends if slide.own in each.free)
            if own.free.isdisjoint(others):
                peak = finite(reduce("peak", [slide.own], own))
                rest = total(each for each in addends if slide.own not in each.free)
                return [apply("exp", apply("sub", own, peak)), apply("exp", apply("add", rest, peak))]
    return [node]


def _addends(node: Node, bound: set[Index], depth: int = _DEEPEST) -> list[Node]:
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
