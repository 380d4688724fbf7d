"""Finds the conditions on a row without which a term adds nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from lossc.ir.build import FALSE, TRUE, all_of, apply, conjuncts, const, convert, equals
from lossc.ir.indexing import load, reduce, substitute
from lossc.ir.nodes import (
    Apply,
    Index,
    Input,
    Load,
    Merged,
    Node,
    Product,
    Reduce,
    Scan,
    Table,
    Tensor,
    in_order,
    postorder,
)
from lossc.ir.program import rewrite

_CONDITIONS_TRIED = 8


def _conditions(body: Node) -> Iterable[Node]:
    nodes = postorder([body], lambda node: not isinstance(node, Tensor))
    masks = [n.args[0] for n in nodes if isinstance(n, Apply) and n.op == "select"]
    return dict.fromkeys(c for mask in reversed(masks) for c in conjuncts(mask))


def row_conditions(body: Node, indices: Iterable[Index], are_early: bool = True) -> list[Node]:
    """Conditions on these indices: those that depend on the call's inputs alone, or else the others."""
    rows = set(indices)
    own = (c for c in _conditions(body) if c.free and c.free <= rows)
    return [c for c in own if _is_early(c) == are_early][:_CONDITIONS_TRIED]


def has_any_term(body: Node, indices: Iterable[Index]) -> Node | None:
    """False for a row that a wider input leaves out everywhere, as the labels of several heads may."""
    rows = set(indices)
    wider = [
        c
        for c in _conditions(body)
        if rows < c.free <= body.free and _is_early(c)
        if not any(isinstance(part, Reduce | Scan | Table) for part in postorder([c]))
        if any(isinstance(read, Load) and read.free == c.free for read in postorder([c]))
    ]
    vital = all_of(c for c in wider[:_CONDITIONS_TRIED] if vanishes(body, const(0.0), c))
    terms = reduce("sum", vital.free - rows, convert(vital, "int"))
    return None if vital is TRUE else apply("lt", 0, terms)


def _is_early(condition: Node) -> bool:
    return not any(
        isinstance(node, Product | Merged)
        or (isinstance(node, Input) and node.name.startswith("$t"))
        for node in postorder([condition])
    )


def needed_if(fold: Node, roots: list[Node]) -> list[Node]:
    """Conditions on its indices and the call's inputs, without which nothing reads this fold."""

    def shares_its_indices(node: Node) -> bool:
        return fold.free <= node.free and not isinstance(node, Scan)

    closing = (node for node in postorder(roots) if not shares_its_indices(node))
    tops = dict.fromkeys([*roots, *(child for node in closing for child in node.children)])
    readers = [
        top
        for top in tops
        if shares_its_indices(top)
        if fold in postorder([top], shares_its_indices)
    ]
    cell = in_order(fold.free)
    mark = Input(fold.kind, tuple(index.size for index in cell), "$mark")  # no fold respells it
    return [
        condition
        for top in readers[:1]
        for condition in row_conditions(top, cell)
        if condition.free == fold.free
        if mark not in postorder(_unless(x, condition, {fold: load(mark, cell)}) for x in readers)
    ]


def vanishes(term: Node, nothing: Node, condition: Node) -> bool:
    return _unless(term, condition, {}) is nothing


def _unless(term: Node, condition: Node, known: dict[Node, Node]) -> Node:
    """Within a fold along the condition's indices, it speaks of other rows than this one."""
    elsewhere: dict[Node, Node] = {
        node: node
        for node in postorder([term])
        if not condition.free <= node.free
        or (isinstance(node, Scan) and node.index in condition.free)
    }

    def given_that_it_fails(node: Node) -> Node:
        if node.kind == "bool" and _implies_on_a_diagonal(conjuncts(node), condition):
            return FALSE
        return const(0, node.kind) if equals(node, 0) else node  # -0 is nothing too

    return rewrite([term], given_that_it_fails, {**elsewhere, **known, condition: FALSE})[term]


def _implies_on_a_diagonal(tests: list[Node], condition: Node) -> bool:
    """As `i == j and kept[i]` implies `kept[j]`."""
    return any(
        isinstance(own, Index) and substitute(condition, {own: other}) in tests
        for test in tests
        if isinstance(test, Apply) and test.op == "eq"
        for own, other in itertools.permutations(test.args)
        if own in condition.free
    )
