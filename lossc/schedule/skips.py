"""Finds the rows that a sweep may leave out of its products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lossc.ir.build import all_in_order
from lossc.ir.conditions import row_conditions, vanishes, weight_tests
from lossc.ir.indexing import fresh_indices, substitute
from lossc.ir.nodes import Apply, Const, Index, Node
from lossc.schedule.units import Unit

Finder = Callable[[Node, tuple[Index, ...], Callable[[Node], bool]], list[Node]]


@dataclass(frozen=True)
class Term:
    """What a chunk's row adds to a unit."""

    unit: Unit
    places: dict[Index, Node]  # the unit's swept indices, in terms of that row
    value: Node
    nothing: Node

    def vital(self, dims: tuple[Node, ...], terms: Sequence[Term], find: Finder) -> list[Node]:
        """Its conditions on whole rows without which all these terms are nothing."""
        rows, body = tuple(self.places), self.unit.table.body
        if rows != self.unit.places or tuple(index.size for index in rows) != dims:
            return []

        def is_vital(condition: Node) -> bool:
            in_a_chunk = substitute(condition, self.places)
            return all(vanishes(term.value, term.nothing, in_a_chunk) for term in terms)

        cell = dict(zip(rows, fresh_indices(dims), strict=True))
        return [substitute(condition, cell) for condition in find(body, rows, is_vital)]


def _masks(body: Node, rows: tuple[Index, ...], is_vital: Callable[[Node], bool]) -> list[Node]:
    return [c for c in row_conditions(body, rows) if not _tests_a_weight(c) and is_vital(c)]


def _weights(body: Node, rows: tuple[Index, ...], is_vital: Callable[[Node], bool]) -> list[Node]:
    spelled = (c for c in row_conditions(body, rows) if _tests_a_weight(c) and is_vital(c))
    return [*spelled, *weight_tests([body], rows, is_vital)]


def _tests_a_weight(condition: Node) -> bool:
    """As the rewrite of `log(p * w)` does, whose gradient alone is then nothing."""
    match condition:
        case Apply(op="ne", args=(Node(kind="float"), Const(value=0))):
            return True
    return False


def needed_rows(dims: tuple[Node, ...], own: Sequence[Term], shared: Sequence[Term]) -> Node:
    """Sweeps share tiles only if they skip the same rows, so a weight must spare all those terms."""
    vital: set[Node] = set()
    for terms, find in ((own, _masks), (shared, _weights)):
        found = (term.vital(dims, terms, find) for term in terms)
        vital.update(next(filter(None, found), ()))
    return all_in_order(vital)
