"""Finds the *span* of a loop over pairs: the steps outside which its filters keep nothing.

The filters stay as they are, so a span is right for any data. It is short where a group's elements
lie together, or segments come in order.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from lossc.ir.build import FALSE, apply, const, extent, identity, select
from lossc.ir.indexing import fresh_indices, load, scan, substitute, table, tabulate
from lossc.ir.limits import Limit, Match, is_data, is_dense, limits, match_of
from lossc.ir.nodes import Apply, Const, Index, Node, Reduce, Scan, Table, in_order, postorder
from lossc.ir.peaks import terms_under
from lossc.ir.printer import show
from lossc.ir.sorts import as_number, sort
from lossc.schedule.jobs import Job
from lossc.schedule.memory import Memory, Rows

_T = TypeVar("_T")
Span = tuple[Node, Node]
Term = tuple[Node, Node]  # with the value that changes nothing
Limits = frozenset[Limit]
_ZERO_KEEPERS = ("mul", "neg", "and")  # of any operand
_DEEPEST = 100
_WIDEST_TILE = 64


@dataclass
class SpanFinder:
    memory: Memory
    long_dims: Collection[str]
    is_cpu: bool
    is_off: bool
    tables: dict[Limit, tuple[Node, Table]] = field(default_factory=dict)  # and the test behind it
    wishes: dict[Table, dict[Table, None]] = field(default_factory=dict)  # of each job

    def for_jobs(
        self,
        jobs: list[Job],
        index: Index,
        around: Rows,
        terms: Sequence[Term],
        is_inside: Callable[[Node], bool],
    ) -> Limits:
        """Without the limits whose tables a kernel's jobs have yet to ask for."""
        found = self.limits(index, around, terms, is_inside)
        at_hand = {whole for job in jobs for whole in job.needs}
        missing = [
            x for x in _ordered(found) if x in self.tables and self.tables[x][1] not in at_hand
        ]
        for (test, whole), job in itertools.product(map(self.tables.__getitem__, missing), jobs):
            if test in job.nodes:
                self.wishes.setdefault(job.table, {})[whole] = None
        return found.difference(missing)

    def limits(
        self, index: Index, around: Rows, terms: Sequence[Term], is_inside: Callable[[Node], bool]
    ) -> Limits:
        """Those that all terms keep to, in a loop within those over the indices `around`."""
        if self.is_off or not around:
            return Limits()
        steps = set(postorder((term for term, _ in terms), is_inside))
        if any(isinstance(s, Scan) and s.index is index and is_inside(s) for s in steps):
            return Limits()
        found = requirements(
            terms,
            lambda node: index in node.free and is_inside(node),
            lambda test: self._of_test(test, index, around, steps, is_inside),
        )
        # A table only pays where it closes in from both sides.
        is_closed = len({limit.is_end for limit in found}) == 2
        by_data = [limit for limit in found if is_data(limit.place)]
        if not (is_closed and by_data):
            found = Limits(limit for limit in found if limit not in self.tables)
        return found if self.is_cpu or not found.isdisjoint(by_data) else Limits()

    def _of_test(
        self,
        test: Node,
        index: Index,
        around: Rows,
        steps: set[Node],
        is_inside: Callable[[Node], bool],
    ) -> Iterator[Limit]:
        is_bound = test.free <= around | {index} and not test.free.isdisjoint(around)
        if not is_bound or is_dense(test, self.memory.others):
            return
        for limit in limits(test, index):
            folds = (n for n in postorder([limit.place], is_inside) if isinstance(n, Reduce | Scan))
            if steps.issuperset(folds) and self._is_worthwhile(limit, index):
                yield limit
        tabled: list[tuple[Limit, Table]] = []
        if (match := match_of(test, index)) and self._is_long(index):
            tabled += _of_a_group(index, match)
        for element in filter(self._is_long, in_order(test.free - {index})):
            ends = (end for end in limits(test, element) if index in end.place.free)
            grain = _WIDEST_TILE if self.memory.is_lanes(element.size) else 1
            tabled += [_of_segments(index, element, x, grain) for x in ends if is_data(x.place)]
        for limit, whole in tabled:
            self.tables[limit] = test, whole
            yield limit

    def _is_long(self, index: Index) -> bool:
        return show(index.size) in self.long_dims

    def _is_worthwhile(self, limit: Limit, index: Index) -> bool:
        if is_data(limit.place):
            return self._is_long(index)
        is_a_triangle = any(other.size is index.size for other in limit.place.free)
        return is_a_triangle and self.memory.is_lanes(index.size)


def requirements(
    terms: Iterable[Term], is_open: Callable[[Node], bool], of_test: Callable[[Node], Iterable[_T]]
) -> frozenset[_T]:
    """What must hold for any of the terms to count, from what must for each test to pass."""

    @functools.cache
    def until(node: Node, nothing: Node, depth: int) -> frozenset[_T] | None:
        """Without these the node is `nothing`; None if it is so everywhere."""
        if isinstance(node, Const):
            return None if node.value == getattr(nothing, "value", None) else frozenset()
        if not is_open(node) or depth > _DEEPEST:
            return frozenset()
        if node.kind == "bool" and getattr(node, "op", "") not in ("and", "or"):
            return frozenset(of_test(node))
        ways = _ways_to_nothing(node, nothing)
        return _all(_any(until(*part, depth + 1) for part in way) for way in ways)

    return _any(until(*term, 0) for term in terms) or frozenset()


def _ordered(found: Limits) -> list[Limit]:
    return sorted(found, key=lambda limit: limit.place.digest)


def span_of(found: Limits, index: Index) -> Span:
    low, high = (
        [x.place for x in _ordered(found) if x.is_end == is_end] for is_end in (False, True)
    )
    return (
        functools.reduce(functools.partial(apply, "max"), low or [const(0)]),
        functools.reduce(functools.partial(apply, "min"), high or [extent(index.size)]),
    )


def _all(parts: Iterable[frozenset[_T] | None]) -> frozenset[_T] | None:
    listed = list(parts)
    return None if None in listed else frozenset().union(*filter(None, listed))


def _any(parts: Iterable[frozenset[_T] | None]) -> frozenset[_T] | None:
    listed = [part for part in parts if part is not None]
    return frozenset.intersection(*listed) if listed else None


def _ways_to_nothing(node: Node, nothing: Node) -> list[list[Term]]:
    """The node is `nothing` wherever all the parts of any one way are what they are paired with."""
    is_zero = isinstance(nothing, Const) and nothing.value == 0
    if is_zero and (term := _under_its_peak(node)):
        return [[(term, identity("peak", "float"))]]
    match node:
        case Apply(op="select", args=(condition, then, otherwise)):
            return [
                [(condition, FALSE), (otherwise, nothing)],
                [(then, nothing), (otherwise, nothing)],
            ]
        case Apply(op=op) if is_zero and op in _ZERO_KEEPERS:
            return [[(arg, nothing)] for arg in node.args]
        case Apply(op="add" | "sub" | "or") if is_zero:
            return [[(arg, nothing) for arg in node.args]]
        case Apply(op="min" | "max") if nothing is identity(node.op, node.kind):
            return [[(arg, nothing) for arg in node.args]]
        case Reduce(op="sum" | "min" | "max") if nothing is identity(node.op, node.kind):
            return [[(node.body, nothing)]]
    return []


def _under_its_peak(node: Node) -> Node | None:
    """The term of a logsumexp that this is a share of. Where all are -inf, their count is moot."""
    match node:
        case Apply(op="select", args=(Apply(op="eq", args=(term, Reduce(op="peak") as peak)), *_)):
            return term if peak.body is term and node in terms_under(peak, term) else None
    return None


def _extreme(index: Index, is_end: bool, cells: Node, key: Node, rows: Rows) -> Table:
    """For each row and key, the index's first value or the one after its last."""
    op, value = ("max", apply("add", index, 1)) if is_end else ("min", index)
    dims = [*(row.size for row in in_order(rows)), cells]
    return table(op, dims, [*rows, index], [*in_order(rows), key], value)


def _clipped(read: Node, index: Index, is_end: bool) -> Limit:
    return Limit(
        apply("max", read, 0) if is_end else apply("min", read, extent(index.size)), is_end
    )


def _of_a_group(index: Index, match: Match) -> Iterator[tuple[Limit, Table]]:
    """From the first element with the reader's key to the last. A sort numbers the keys."""
    key, reader, other = match
    if reader.size is index.size and substitute(key, {index: reader}) is other:
        along, order = index, sort(as_number(key), index)
        places = order.place_of(index), order.place_of(reader)
    else:  # both sides' keys are sorted as one row, which serves either direction
        (first, one), (second, two) = sorted([(key, index), (other, reader)], key=_by_digest)
        seam = extent(one.size)
        (along,) = fresh_indices([apply("add", seam, extent(two.size))], key.free | other.free)
        keys = substitute(first, {one: along}), substitute(second, {two: apply("sub", along, seam)})
        order = sort(as_number(select(apply("lt", along, seam), *keys)), along)
        at = {one: order.place_of(one), two: order.place_of(apply("add", two, seam))}
        places = at[index], at[reader]
    for is_end in (False, True):
        whole = _extreme(index, is_end, along.size, places[0], Rows(order.rows))
        yield _clipped(load(whole, (*order.rows, places[1])), index, is_end), whole


def _by_digest(side: tuple[Node, Index]) -> int:
    key, index = side
    return substitute(key, {index: Index("int", index.size, -1)}).digest


def _of_segments(index: Index, element: Index, end: Limit, grain: int) -> tuple[Limit, Table]:
    """The last segment that has begun in an element's block, or the first that has not ended."""

    def block(place: Node) -> Node:
        return apply("floordiv", place, grain) if grain > 1 else place

    rows, is_end = end.place.free - {index}, not end.is_end
    count = block(apply("add", extent(element.size), grain - 1))
    (along,) = fresh_indices([count], rows)
    marks = _extreme(index, is_end, count, block(apply("sub", end.place, int(end.is_end))), rows)
    line = load(marks, (*in_order(rows), along))
    running = tabulate(scan(marks.op, along, line, reverse=end.is_end))
    whole = running.children[0]
    assert isinstance(whole, Table)
    return _clipped(substitute(running, {along: block(element)}), index, is_end), whole
