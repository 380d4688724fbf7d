"""Builds a sorted table of keys, and reads its two halves."""

from __future__ import annotations

from dataclasses import dataclass

from lossc.ir.build import apply
from lossc.ir.indexing import load, table
from lossc.ir.nodes import Index, Node, Table, in_order

_HALF = 2**32  # a sorted table holds two numbers in each cell


@dataclass(frozen=True)
class Sorted:
    whole: Table
    rows: tuple[Index, ...]

    def place_of(self, element: Node) -> Node:
        return apply("mod", load(self.whole, (*self.rows, element)), _HALF)

    def element_at(self, place: Node) -> Node:
        return apply("floordiv", load(self.whole, (*self.rows, place)), _HALF)


def sort(number: Node, index: Index, is_stable: bool = False) -> Sorted:
    """Along the index. Unless it `is_stable`, equal integers all get their first place."""
    rows = in_order(number.free - {index})
    cell = (*rows, index)
    op = "place" if is_stable else "rank"
    return Sorted(table(op, [i.size for i in cell], cell, cell, number), rows)


def as_number(key: Node) -> Node:
    """An integer that is ordered as the key is."""
    return apply("ordinal", key) if key.kind == "float" else key
