"""Finds the *panels* of a kernel whose lanes are rows.

A panel is a thread's copy of a block of an array's rows, in which each column is contiguous. A row
may span several short dimensions, whose columns are then numbered in row-major order.
"""

from __future__ import annotations

from dataclasses import dataclass

from lossc.ir.nodes import is_group
from lossc.schedule import loops as ir
from lossc.schedule.memory import is_few


@dataclass(frozen=True)
class Panel:
    buffer: ir.Buffer
    rows: tuple[ir.Place | None, ...]  # the subscripts of a row, with None for each along it

    @property
    def dims(self) -> list[int]:
        return [dim for dim, place in enumerate(self.rows) if place is None]

    @property
    def lanes_dim(self) -> int:
        return next(dim for dim, place in enumerate(self.rows) if place and place.is_lanes)

    def is_spanned_by(self, loop: ir.Loop) -> bool:
        return [self.buffer.dims[dim] for dim in self.dims] == [loop.counter.size]


def panel_of(access: ir.Access, kernel: ir.Kernel) -> Panel:
    return Panel(
        access.buffer, tuple(p if p.counter in kernel.outer else None for p in access.places)
    )


def find_panels(kernel: ir.Kernel, schedule: ir.Schedule) -> dict[Panel, bool]:
    """The arguments' rows that the kernel walks, and for each whether it is written."""
    if not kernel.is_across_rows or kernel.written("carry"):
        return {}
    found = {}
    narrowed = (s for s in ir.walk(kernel.body) if isinstance(s, ir.Loop) and s.span)
    in_spans = {move for loop in narrowed for move in ir.walk(loop.body)}  # they read too little
    for move in ir.walk(kernel.body):
        if not isinstance(move, ir.Read | ir.Write) or move.access.buffer.role != "argument":
            continue
        panel, places = panel_of(move.access, kernel), move.access.places
        rows = [place for place in panel.rows if place]
        sizes = [panel.buffer.dims[dim] for dim in panel.dims]
        is_block = sum(p.is_lanes for p in rows) == 1 and not any(p.offset for p in rows)
        is_short = all(size in schedule.short or is_few(size) for size in sizes)
        is_walked = len(sizes) == 1 and places[panel.dims[0]].counter is not None
        is_plain = not (move.access.is_gather or any(map(is_group, sizes)))
        is_inside = not any(place.is_checked for place in rows)
        is_plain &= isinstance(move, ir.Read) or move.access.is_direct  # a patch sets no whole row
        is_walked = is_walked and sizes[0] not in schedule.long and move not in in_spans
        if sizes and is_block and is_plain and is_inside and (is_short or is_walked):
            found[panel] = isinstance(move, ir.Write)
    return found


def passes_until_written(panel: Panel, kernel: ir.Kernel) -> list[ir.Loop]:
    """The loops over a result's columns that always run, and find the last block's in its panel."""
    passes = []
    for loop in (s for s in kernel.row_loop.body if isinstance(s, ir.Loop)):
        if panel.is_spanned_by(loop) and not (loop.when or loop.span):
            passes.append(loop)
        writes = (s for s in ir.walk(loop.body) if isinstance(s, ir.Write))
        if any(write.access.buffer is panel.buffer for write in writes):
            break
    return passes
