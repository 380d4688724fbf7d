"""Reads from a test between two indices how it limits one of them, given the other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lossc.ir.build import all_of, apply, const, extent, select
from lossc.ir.comparisons import is_sum
from lossc.ir.linear import is_small, isolate
from lossc.ir.nodes import Apply, Index, Node, in_order, postorder, reads_data
from lossc.ir.windows import growing_with, margins

Shape = tuple[Node, ...]
_FAR = 2**40  # no sum of lesser numbers wraps around


class Limit(NamedTuple):
    """The index is at least `place`, or if it `is_end` below it. That lies from 0 to its size."""

    place: Node
    is_end: bool


class Match(NamedTuple):
    """An index's `key` must equal the `reader`'s `other`."""

    key: Node
    reader: Index
    other: Node


def limits(test: Node, index: Index) -> Iterator[Limit]:
    if not (isinstance(test, Apply) and test.op in ("lt", "le") and test.args[0].kind == "int"):
        return
    for margin in margins([test]):
        if (solved := isolate(margin, index)) and all(
            abs(n) < 2**16 for a, n in margin.items() if a
        ):
            size, is_end = extent(index.size), solved[0] < 0
            place = apply("min", apply("max", apply("add", solved[1], int(is_end)), 0), size)
            open_ = [atom or const(n) for atom, n in margin.items() if not is_small((atom, n))]
            is_near = all_of(apply("lt", *ends) for x in open_ for ends in ((-_FAR, x), (x, _FAR)))
            yield Limit(select(is_near, place, size if is_end else const(0)), is_end)


def match_of(test: Node, index: Index) -> Match | None:
    """Not of sums, whose last bits may depend on the kernel that adds them."""
    sides = test.args if isinstance(test, Apply) and test.op == "eq" else ()
    if not sides or any(isinstance(side, Index) for side in sides):
        return None
    for key, other in (sides, sides[::-1]):
        readers = other.free - key.free
        if index in key.free - other.free and len(readers) == 1:
            return (
                None
                if any(map(is_sum, postorder(sides)))
                else Match(key, next(iter(readers)), other)
            )
    return None


def _dims(sizes: Iterable[Node]) -> Counter[Node]:
    return Counter(dim for size in sizes for dim in growing_with(size) or [size])


def is_dense(test: Node, shapes: Iterable[Shape]) -> bool:
    """True if an array has an element for each of the test's points, which are all visited anyway."""
    own = _dims(index.size for index in test.free)
    return any(own <= _dims(shape) for shape in shapes)


def limited(nodes: Iterable[Node], shapes: list[Shape]) -> Iterator[tuple[Index, Shape]]:
    """The indices along which data may leave each reader few partners, and the readers' sizes."""
    for test in nodes:
        if test.kind == "bool" and len(test.free) > 1 and not is_dense(test, shapes):
            for index in in_order(test.free):
                if match_of(test, index) or any(is_data(x.place) for x in limits(test, index)):
                    yield index, _readers(test, index, shapes)


def _readers(test: Node, index: Index, shapes: list[Shape]) -> Shape:
    """Without the dimensions of a batch, which an array has beside the index's own."""
    own, whole = _dims([index.size]), _dims(each.size for each in in_order(test.free))
    arrays = [dims for dims in map(_dims, shapes) if own <= dims]
    return tuple(min((whole - dims for dims in [*arrays, own]), key=Counter.total).elements())


def is_data(place: Node) -> bool:
    """True unless it follows its indices step by step, as the edge of a triangle or a window does."""
    divides = (getattr(node, "op", "") == "floordiv" and node.free for node in postorder([place]))
    return reads_data(place) or any(divides)
