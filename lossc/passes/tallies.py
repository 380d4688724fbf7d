"""Turns a running sum or logsumexp within each group into scans in sorted order.

Its filter is `key[j] == key[i]` with `j <= i`, or with an order of other keys, as in a stratified risk set.
`stabilise` does not see into a scan that starts again, so most folds wait for it. Counts and an input's
sums go first, since its own tests would make them look compared.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lossc.ir.build import (
    TRUE,
    apply,
    const,
    convert,
    identity,
    mask,
    product,
    select,
    unmask,
)
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import has_product, substitute
from lossc.ir.nodes import Apply, Const, Index, Input, Load, Node, Reduce
from lossc.ir.printer import show
from lossc.ir.program import Program
from lossc.ir.sorts import Sorted, as_number, sort
from lossc.passes.orders import Order, beside, joint_number, orders
from lossc.passes.restarts import Groups
from lossc.passes.scans import factors_of
from lossc.passes.weighted import finite

_NOTHING = identity("peak", "float")


def with_tallies(program: Program, dims: Collection[str], is_stable: bool = True) -> Program:
    def visit(fold: Node) -> Node:
        match fold:
            case Reduce(op="sum" | "logsumexp" | "peak", over=(index,)) if show(index.size) in dims:
                waits = has_product(fold) or not (is_stable or _adds_an_input(fold))
                return fold if waits else next(_tallies(fold, index), fold)
        return fold

    return program.rewrite(visit, compared_sums(program)) if dims else program


def _adds_an_input(fold: Reduce) -> bool:
    term = unmask(fold.body, const(0, fold.kind))[1]
    is_read = isinstance(term, Load) and isinstance(term.tensor, Input)
    return fold.op == "sum" and (is_read or isinstance(term, Const))


def _tallies(fold: Reduce, index: Index) -> Iterator[Node]:
    nothing = identity(fold.op, fold.kind)
    conditions, value = unmask(fold.body, nothing)
    for same, test in itertools.permutations(conditions, 2):
        kept = beside(test, [c for c in conditions if c is not same])
        for group in orders(same, index):
            if group.relation != "eq" or group.reader in kept.free:
                continue
            for tally in _sorted_tallies(test, group, index):
                if found := tally.fold(fold.op, kept, value):
                    yield select(group.has_a_key(index), found, nothing)


def _sorted_tallies(test: Node, group: Order, index: Index) -> Iterator[_Tally]:
    def tally(ordered: Sorted, reverse: bool, exclusive: bool, counts: Node) -> _Tally:
        key = substitute(group.key, {index: ordered.element_at(index)})
        return _Tally(ordered, Groups(index, key, reverse), group.reader, exclusive, counts)

    places = {index, group.reader}
    if isinstance(test, Apply) and test.op in ("lt", "le") and {*test.args} == places:
        ordered = sort(as_number(group.key), index, is_stable=True)
        yield tally(ordered, test.args[1] is index, test.op == "lt", TRUE)
    for order in orders(test, index):
        if order.relation != "eq" and order.reader is group.reader:
            ordered = sort(joint_number(group, order, index), index, order.is_stable)
            way = order.relation == "ge", order.relation == "lt"
            yield tally(ordered, *way, order.has_a_key(index))


@dataclass(frozen=True)
class _Tally:
    """A reader, if it `counts`, gets the terms of its group up to its own place."""

    ordered: Sorted
    groups: Groups
    reader: Index
    exclusive: bool
    counts: Node

    def fold(self, op: str, kept: Node, value: Node) -> Node | None:
        if op == "sum":
            return self._sum(kept, value)
        if not (parts := self._own_and_offset(value)):
            return None
        own, offset = parts
        term = self._sorted(select(kept, own, _NOTHING))
        if op == "peak":
            found = self._read(self.groups.peak(term))
        else:
            peak, rest = map(self._read, self.groups.logsumexp(term))
            found = apply("add", peak, apply("log1p", rest))
        has_terms = self._has_terms
        if offset:
            found = apply("sub", found, offset)
            has_terms = apply("lt", 0, self._total(mask(kept, const(1))))
        return select(has_terms, found, _NOTHING)

    def _sum(self, kept: Node, value: Node) -> Node | None:
        index = self.groups.index
        factors = factors_of(value, {index, self.reader})
        weight = convert(product(x for x in factors if self.reader not in x.free), value.kind)
        outside = [x for x in factors if self.reader in x.free and index not in x.free]
        match [x for x in factors if {index, self.reader} <= x.free]:
            case []:
                return product([self._total(mask(kept, weight)), *outside])
            case [Apply(op="exp", args=(x,))] if parts := self._own_and_offset(x):
                # Beside anything but their peak, the terms' gradients could overflow too soon.
                if parts[1] and _is_a_level(parts[1]):
                    terms = map(self._sorted, (kept, weight, parts[0]))
                    running, level = map(self._read, self.groups.weighted_sum(*terms))
                    scale = apply("exp", apply("sub", level, parts[1]))
                    return product([mask(self._has_terms, running), scale, *outside])
        return None

    def _own_and_offset(self, value: Node) -> tuple[Node, Node | None] | None:
        """A term as its own part, less one that is the reader's."""
        match value:
            case _ if self.reader not in value.free:
                return value, None
            case Apply(op="add" | "sub" | "gap", args=(a, b)):
                signed = a, (b if value.op == "add" else apply("neg", b))
                for own, other in (signed, signed[::-1]):
                    if self.reader not in own.free and self.groups.index not in other.free:
                        return own, apply("neg", other)
        return None

    def _total(self, term: Node) -> Node:
        return mask(self._has_terms, self._read(self.groups.sum(self._sorted(term))))

    def _sorted(self, node: Node) -> Node:
        return substitute(node, {self.groups.index: self.ordered.element_at(self.groups.index)})

    def _at_the_reader(self, node: Node) -> Node:
        return substitute(node, {self.groups.index: self.ordered.place_of(self.reader)})

    def _read(self, running: Node) -> Node:
        last = self.groups.previous if self.exclusive else self.groups.index
        return substitute(running, {self.groups.index: self._at_the_reader(last)})

    @property
    def _has_terms(self) -> Node:
        follows = self._at_the_reader(self.groups.goes_on) if self.exclusive else TRUE
        return apply("and", self.counts, follows)


def _is_a_level(offset: Node) -> bool:
    """True for the peak under which `stabilise` takes a weighted sum."""
    return any(offset is finite(peak) for peak in offset.children)
