"""Says what a call reads so sparsely that it, or its gradient, needs no table of its size."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from lossc.runtime.formula import extent, names_in
from lossc.runtime.signature import Signature
from lossc.runtime.variant import Layout

_LARGE_INPUT = 2**16
SHORTEST_SLOT = 16  # a shorter row does not repay looking it up
_COMPARISONS_A_CELL = 3  # a patch compares each two picks, and these take as long as a table's cell
_CELLS_AN_ENTRY = 16  # so many of a whole table cost as much as one that is gathered alone


def with_sparse_reads(
    layout: Layout, signature: Signature, wrt: Iterable[str], values: Mapping[str, Any]
) -> Layout:
    entries = tuple(
        each.name
        for each in signature.entries
        if names_in(["mul", each.picks, each.cells]) <= values.keys()
        if _CELLS_AN_ENTRY * extent(each.picks, values) <= extent(each.cells, values)
    )
    if signature.has_products and not entries:
        return layout
    slotted, patched = [], []
    for name in dict.fromkeys(wrt):
        reads = [(g.picks, g.cells, g.row, g.batch) for g in signature.gathers if g.name == name]
        if not reads or not all(names_in(["mul", *read]) <= values.keys() for read in reads):
            continue
        picks, cells, row, batch = zip(
            *([extent(f, values) for f in r] for r in reads), strict=True
        )
        if cells[0] * row[0] * batch[0] < _LARGE_INPUT:
            continue
        if min(row) >= SHORTEST_SLOT and 2 * max(picks) <= min(cells):
            slotted.append(name)
        elif sum(picks) ** 2 <= _COMPARISONS_A_CELL * min(cells):
            patched.append(name)
    return replace(layout, slotted=tuple(slotted), patched=tuple(patched), entries=entries)
