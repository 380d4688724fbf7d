"""Makes a fold over all elements but its reader's own, `j != i`, linear.

The total less a term would cancel where that term dominates, and keep its NaN. So the largest term
is the *leader*, and gets a fold of its own over the rest. An extreme then takes just two values,
and a fold that reads it is split between those. The pass comes after `expand`, so that these
rules also serve a logsumexp and every gradient.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lossc.ir.build import all_of, apply, const, identity, in_range, product, select, unmask
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import rebuild, reduce, substitute
from lossc.ir.nodes import Apply, Index, Node, Reduce, elementwise
from lossc.ir.peaks import terms_under
from lossc.ir.program import Program, rewrite
from lossc.passes.scans import factors_of

_MOST_SPLITS = 6


def with_linear_others(program: Program) -> Program:
    compared = compared_sums(program)
    kept = compared if any(map(_leaves_out_a_place, compared)) else []
    # A fold that is built again may come out under a mask or a factor, for the next round.
    while (found := program.rewrite(_visit, kept)).roots != program.roots:
        program = found
    return program


def _leaves_out_a_place(fold: Node) -> bool:
    """Such a sum stays as it is, and may have to equal one over the others to the bit."""
    over = getattr(fold, "over", ())
    return any(i in over and not isinstance(at, Index) for i, at in _equalities(fold.children[0]))


def _visit(fold: Node) -> Node:
    if not isinstance(fold, Reduce):
        return fold
    op = "max" if fold.op == "peak" else fold.op
    for own, reader in _equalities(fold.body):
        if not (own in fold.over and isinstance(reader, Index) and reader.size is own.size):
            continue
        if rest := _Others(op, own, reader).of(_apart(fold.body, own, reader)):
            line = _joined(op, rest, _unless_left_out(substitute(fold.body, {own: reader})))
            return reduce(fold.op, set(fold.over) - {own}, line)
    return fold


def _unless_left_out(term: Node) -> Node:
    """A logsumexp's share of a term of -inf is 0, and needs no exponential."""
    match term:
        case Apply(op="select", args=(Apply(op="eq", args=(_, peak)), *_)):
            return const(0.0) if term is terms_under(peak, const(-math.inf))[0] else term
    return term


def _equalities(root: Node) -> Iterator[tuple[Index, Node]]:
    """The indices that are tested against one place."""
    for test in elementwise(root):
        if isinstance(test, Apply) and test.op in ("eq", "ne"):
            for index, place in itertools.permutations(test.args):
                if isinstance(index, Index) and index not in place.free:
                    yield index, place


def _apart(root: Node, a: Node, b: Node) -> Node:
    """Given that `a` is not `b`. Within a fold, the same nodes speak of other elements."""
    tests = itertools.product(("eq", "ne"), ((a, b), (b, a)))
    known = {apply(op, *sides): const(op == "ne") for op, sides in tests}
    closed = {node: node for node in elementwise(root) if not isinstance(node, Apply)}
    return rewrite([root], lambda node: node, closed | known)[root]


def _joined(op: str, a: Node, b: Node) -> Node:
    return a if b is identity(op, b.kind) else apply("add" if op == "sum" else op, a, b)


@dataclass(frozen=True)
class _Others:
    """Folds by `op` over the values of `own` that differ from the `reader`."""

    op: str
    own: Index
    reader: Index

    def of(self, term: Node, splits: int = _MOST_SPLITS) -> Node | None:
        if self.reader not in term.free:
            return self._sum(term) if self.op == "sum" else self._extreme(term)
        conditions, value = unmask(term, identity(self.op, term.kind))
        factors = factors_of(value, {self.own, self.reader}) if self.op == "sum" else [value]
        mixed = [*filter(self._is_mixed, conditions + factors)]
        if not mixed:
            return self._separated(conditions, factors)
        if splits and self._joins_shares(value):
            a, b = (self.of(self._kept(all_of(conditions), x), splits - 1) for x in value.children)
            return a and b and rebuild(value, [a, b])
        for index, place in itertools.chain(*map(_equalities, mixed)) if splits else ():
            if index in (self.own, self.reader) and place.free.isdisjoint([self.own, self.reader]):
                new = {part: _apart(part, index, place) for part in mixed}
                kept = all_of(new.get(part, part) for part in conditions)
                rest = self._kept(kept, product(new.get(part, part) for part in factors))
                return self._split(term, rest, index, place, splits - 1)
        return None

    def _is_mixed(self, node: Node) -> bool:
        return {self.own, self.reader} <= node.free

    def _joins_shares(self, value: Node) -> bool:
        """True for the gradients of several folds, which differ in their filters or their leaders.

        Other addends, as in `w[j] * x[j] - w[j] * x[i]`, would cancel if they were summed apart.
        """
        if not (self.op == "sum" and getattr(value, "op", "") in ("add", "sub")):
            return False
        mixed = [part for part in value.children if self._is_mixed(part)]
        return any(
            getattr(step, "op", "") == "select" and (self._is_mixed(step) or any(_equalities(step)))
            for part in mixed
            for step in elementwise(part)
        )

    def _separated(self, conditions: list[Node], factors: list[Node]) -> Node | None:
        outside = [factor for factor in factors if self.reader in factor.free]
        if outside and self.op != "sum":
            return None
        inside = product(factor for factor in factors if factor not in outside)
        kept = all_of(test for test in conditions if self.reader not in test.free)
        found = self.of(self._kept(kept, inside))
        reads = all_of(test for test in conditions if self.reader in test.free)
        return found and self._kept(reads, product([found, *outside]))

    def _split(self, term: Node, rest: Node, index: Index, place: Node, splits: int) -> Node | None:
        """Where `index` is not `place`, the term is `rest`."""
        there = substitute(term, {index: place})
        if index is self.reader:
            elsewhere = self.of(rest, splits)
            return elsewhere and self._led(place, there, elsewhere)
        elsewhere = self.of(self._kept(apply("ne", index, place), rest), splits)
        is_read = apply("and", in_range(place, index.size), apply("ne", self.reader, place))
        return elsewhere and _joined(self.op, elsewhere, self._kept(is_read, there))

    def _sum(self, term: Node) -> Node:
        whole, own = reduce("sum", [self.own], term), substitute(term, {self.own: self.reader})
        less = apply("sub", whole, own)
        if term.kind == "int" or unmask(term, const(0.0))[1] is const(1.0):
            return less
        size = apply("abs", term)
        leader = self._first(size, reduce("max", [self.own], size))
        is_infinite = apply("eq", apply("abs", own), math.inf)  # then so is the leader
        return self._led(leader, term, select(is_infinite, whole, less))

    def _extreme(self, term: Node) -> Node:
        best = reduce(self.op, [self.own], term)
        return self._led(self._first(term, best), term, best)

    def _first(self, term: Node, best: Node) -> Node:
        is_best = apply("or", apply("eq", term, best), apply("ne", term, term))
        return reduce("min", [self.own], select(is_best, self.own, identity("min", "int")))

    def _led(self, leader: Node, term: Node, otherwise: Node) -> Node:
        rest = reduce(self.op, [self.own], self._kept(apply("ne", self.own, leader), term))
        return select(apply("eq", self.reader, leader), rest, otherwise)

    def _kept(self, condition: Node, term: Node) -> Node:
        return select(condition, term, identity(self.op, term.kind))
