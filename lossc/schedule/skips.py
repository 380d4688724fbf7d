"""Finds the rows that a sweep may leave out of its products."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lossc.ir.build import TRUE, all_in_order
from lossc.ir.conditions import row_conditions, vanishes, weight_tests
from lossc.ir.indexing import fresh_indices, has_product, substitute
from lossc.ir.nodes import Apply, Const, Index, Input, Node, Tensor, postorder
from lossc.schedule.units import Unit


@dataclass(frozen=True)
class Term:
    """What a chunk's row adds to a unit."""

    unit: Unit
    places: dict[Index, Node]  # the unit's swept indices, in terms of that row
    value: Node
    nothing: Node

    def rows(self, dims: tuple[Node, ...]) -> tuple[Index, ...]:
        """Its swept indices, or none unless they are just the sweep's."""
        rows = tuple(self.places)
        return rows if rows == self.unit.places and tuple(i.size for i in rows) == dims else ()

    def vital(
        self, dims: tuple[Node, ...], terms: Sequence[Term], by_weights: bool, logged: set[Node]
    ) -> list[Node]:
        """Its conditions on whole rows without which all these terms are nothing."""
        rows, body = self.rows(dims), self.unit.table.body
        if not rows:
            return []

        def is_vital(condition: Node) -> bool:
            in_a_chunk = substitute(condition, self.places)
            return all(vanishes(term.value, term.nothing, in_a_chunk) for term in terms)

        if by_weights:
            found = weight_tests([body], rows, is_vital)
        else:
            masks = (c for c in row_conditions(body, rows) if not _guards_a_log(c, logged))
            found = list(filter(is_vital, masks))
        cell = dict(zip(rows, fresh_indices(dims), strict=True))
        return [substitute(condition, cell) for condition in found]


def _is_open(node: Node) -> bool:
    return not isinstance(node, Tensor)


def _inputs(roots: Iterable[Node]) -> set[Node]:
    return {node for node in postorder(roots, _is_open) if isinstance(node, Input)}


def _guards_a_log(condition: Node, logged: set[Node]) -> bool:
    """The rewrite of `log(p * w)` tests `w`, which is seldom 0, and then spares only the gradient."""
    match condition:
        case Apply(op="ne", args=(Node(kind="float") as weight, Const(value=0))):
            return _inputs([weight]) <= logged
    return False


def needed_rows(dims: tuple[Node, ...], own: Sequence[Term], shared: Sequence[Term]) -> Node:
    """Sweeps share tiles only if they skip the same rows, so a weight must spare all those terms."""
    vital: set[Node] = set()
    nodes = postorder((term.unit.table.body for term in shared), _is_open)
    logs = (node for node in nodes if getattr(node, "op", "") == "log")
    logged = _inputs(logs)
    for terms, by_weights in ((own, False), (shared, True)):
        found = (term.vital(dims, terms, by_weights, logged) for term in terms)
        vital.update(next(filter(None, found), ()))
    return all_in_order(vital)


def chosen_rows(dims: tuple[Node, ...], terms: Sequence[Term]) -> Node:
    """By conditions on what earlier sweeps have stored, such as a rank among all rows' losses."""
    if not all(term.rows(dims) for term in terms):
        return TRUE
    rows = terms[0].rows(dims)

    def at(test: Node, others: Sequence[Index]) -> Node:
        return substitute(test, dict(zip(rows, others, strict=True)))

    return all_in_order(
        at(test, fresh_indices(dims))
        for test in row_conditions(terms[0].unit.table.body, rows, are_early=False)
        if not has_product(test)
        if all(vanishes(t.unit.table.body, t.nothing, at(test, t.rows(dims))) for t in terms)
    )
