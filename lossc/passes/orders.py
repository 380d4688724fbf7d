"""Sorts, where a filter compares each two elements' keys: for ranks, risk sets and groups.

In the sorted order such a fold is a scan or a histogram.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from lossc.ir.build import FALSE, TRUE, all_of, apply, conjuncts, const, identity, select, unmask
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import fresh_indices, reader_of, reduce, substitute, unsorted
from lossc.ir.nodes import Apply, Index, Load, Node, Reduce, postorder
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.printer import show
from lossc.ir.program import Program, rewrite
from lossc.ir.sorts import as_number, sort
from lossc.ir.special import INT_MAX, INT_MIN
from lossc.passes.scans import is_quadratic, with_outer_scans


def compared_dims(nodes: Iterable[Node]) -> Iterator[Node]:
    """The sizes along which sorting may help."""
    for fold in nodes:
        if isinstance(fold, Reduce):
            tests = unmask(fold.body, identity(fold.op, fold.kind))[0]
            yield from (i.size for i in fold.over for test in tests if any(orders(test, i)))


def find_orders(program: Program, dims: Container[str], sorts: bool = True) -> Program:
    """Unless it `sorts`, it leaves the folds along these dimensions for a later call."""

    def visit(fold: Node) -> Node:
        if not isinstance(fold, Reduce):
            return fold
        long = [index for index in fold.over if show(index.size) in dims]
        for index in long if sorts else ():
            if joined := _with_one_key(fold, index):
                return visit(reduce(fold.op, fold.over, joined))
            if found := by_sorting(fold, index):
                return reduce(fold.op, (i for i in fold.over if i is not index), found)
        return fold if long else unsorted(fold)

    return program.rewrite(visit, [*compared_sums(program), *_weighted_numerators(program)])


def _weighted_numerators(program: Program) -> Iterator[Node]:
    """As a scan, such a sum of `w * exp(x)` could not take its denominator into its terms.

    The gradient of a weight of 0 would then overflow.
    """

    def is_open(node: Node) -> bool:
        return isinstance(node, Apply) and node.op not in ("log", "log1p")

    def may_overflow(node: Node) -> bool:
        return any(isinstance(n, Apply) and PRIMITIVES[n.op].is_costly for n in postorder([node]))

    products = (n for n in postorder(program.roots) if getattr(n, "op", "") in ("mul", "div"))
    scaled = (node for node in products if all(map(may_overflow, node.children)))
    for fold in postorder(scaled, is_open):
        if isinstance(fold, Reduce) and (fold.op, fold.kind) == ("sum", "float"):
            term = unmask(fold.body, const(0.0))[1]
            ops = [n.op for n in postorder([term], is_open) if isinstance(n, Apply)]
            if "exp" in ops[:-1] and any(compared_dims([fold])):
                yield fold


@dataclass(frozen=True)
class Order:
    """Keeps the terms whose place in the order is "lt", "le", "ge" or "eq" the reader's."""

    key: Node
    reader: Index
    relation: str
    is_flipped: bool = False
    is_stable: bool = False

    @property
    def number(self) -> Node:
        """An integer to sort by. NaN goes where no reader reaches."""
        number = as_number(self.key)
        beyond = const(INT_MIN if self.relation == "ge" else INT_MAX)
        number = apply("sub", -1, number) if self.is_flipped else number
        return select(_is_nan(self.key), beyond, number)

    def has_a_key(self, index: Index) -> Node:
        """A reader whose key is NaN gets no terms."""
        return apply("not", _is_nan(substitute(self.key, {index: self.reader})))


def joint_number(first: Order, second: Order, index: Index) -> Node:
    """An integer that is ordered by the first key, and then by the second."""
    outer, inner = (sort(order.number, index).place_of(index) for order in (first, second))
    return apply("add", apply("mul", outer, index.size), inner)


def _with_one_key(fold: Reduce, index: Index) -> Node | None:
    """The fold's term, if it needs two keys to be equal, as a stratum's ties do."""
    nothing = identity(fold.op, fold.kind)
    conditions, value = unmask(fold.body, nothing)
    groups = {c: order for c in conditions for order in orders(c, index) if order.relation == "eq"}
    for tests in itertools.combinations(groups, 2):
        first, second = (groups[test] for test in tests)
        if first.reader is second.reader:
            key = sort(joint_number(first, second, index), index).place_of
            same = apply("eq", key(index), key(first.reader))
            rest = (c for c in conditions if c not in tests)
            kept = all_of([same, first.has_a_key(index), second.has_a_key(index), *rest])
            return select(kept, value, nothing)
    return None


def by_sorting(fold: Reduce, index: Index) -> Node | None:
    """The fold over this index alone, unless its terms depend on the reader in other ways too."""
    nothing = identity(fold.op, fold.kind)
    conditions, value = unmask(fold.body, nothing)
    old = set(postorder([fold.body]))
    for test in conditions:
        for order in orders(test, index):
            term = select(beside(test, conditions), value, nothing)
            found = _sorted(fold, index, term, order)
            if found and not any(is_quadratic(n) for n in postorder([found]) if n not in old):
                return select(order.has_a_key(index), found, nothing)
    return None


def _is_nan(key: Node) -> Node:
    return apply("ne", key, key) if key.kind == "float" else FALSE


def orders(test: Node, index: Index) -> Iterator[Order]:
    match test:
        case Apply(op="lt" | "le" | "eq", args=(a, b)):
            for key, other in ((a, b), (b, a)):
                if reader := reader_of(key, other, index):
                    relation = "ge" if test.op == "le" else test.op
                    is_flipped = test.op != "eq" and (key is a) == (test.op == "le")
                    yield Order(key, reader, relation, is_flipped)
        case Apply(op="or", args=(first, second)):
            for strict, tie in ((first, second), (second, first)):
                for order in orders(strict, index):
                    if order.relation == "lt" and (places := _tie_break(tie, order, index)):
                        yield Order(order.key, order.reader, places, order.is_flipped, True)


def beside(test: Node, conditions: list[Node]) -> Node:
    """The other conditions, but for a `j != i` that a strict comparison of their keys implies."""
    return all_of(
        condition
        for condition in conditions
        if condition is not test
        if not any(
            order.reader is reader and order.relation == "lt"
            for index, reader in _unequal_indices(condition)
            for order in orders(test, index)
        )
    )


def _unequal_indices(condition: Node) -> list[tuple[Index, Index]]:
    match condition:
        case Apply(op="ne", args=(Index() as a, Index() as b)):
            return [(a, b), (b, a)]
    return []


def stable_order(test: Node, index: Index) -> Node | None:
    """The comparison of keys in a test that gives ties to the earlier element."""
    is_stable = any(order.is_stable for order in orders(test, index))
    return next(part for part in test.children if any(orders(part, index))) if is_stable else None


def _tie_break(tie: Node, order: Order, index: Index) -> str | None:
    """The relation between places, if ties go to the earlier element."""
    keys = order.key, substitute(order.key, {index: order.reader})
    for relation in ("lt", "le"):
        earlier = apply(relation, index, order.reader)
        if any(set(conjuncts(tie)) == {apply("eq", *k), earlier} for k in (keys, keys[::-1])):
            return relation
    return None


def _within_the_group(term: Node, alike: dict[Node, Node]) -> Node:
    """With what the reader shares with all of its group, such as their mean, spelled without it."""
    nodes = postorder([term], lambda node: isinstance(node, Apply | Load))
    closed = {node: node for node in nodes if not isinstance(node, Apply | Load)}
    return rewrite([term], lambda node: node, closed | alike)[term]


def _sorted(fold: Reduce, index: Index, term: Node, order: Order) -> Node | None:
    key, nothing = order.key, identity(fold.op, fold.kind)
    ordered = sort(order.number, index, order.is_stable)
    place_of = ordered.place_of
    if order.relation == "eq":
        (group,) = fresh_indices([index.size], fold.body.free)
        own = substitute(key, {index: order.reader})
        alike = {place_of(order.reader): group, order.has_a_key(index): TRUE}
        term = _within_the_group(term, alike | ({own: key} if key.kind == "int" else {}))
        if order.reader in term.free:
            return None
        each = reduce(fold.op, [index], select(apply("eq", place_of(index), group), term, nothing))
        return substitute(each, {group: place_of(order.reader)})
    term = substitute(term, {index: ordered.element_at(index)})
    bound = place_of(order.reader)
    kept = (
        apply("le", bound, index) if order.relation == "ge" else apply(order.relation, index, bound)
    )
    return with_outer_scans(reduce(fold.op, [index], select(kept, term, nothing)))
