"""Prints a schedule as C: the headers, the kernels and the entry point that runs them."""

from __future__ import annotations

from typing import Any

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.c_accesses import row_cell_bytes
from lossc.codegen.c_joins import panel_printer
from lossc.codegen.c_kernel import CPrinter
from lossc.codegen.printer import (
    header_context,
    inner_nests,
)
from lossc.codegen.templates import render
from lossc.ir.nodes import SORTS
from lossc.ir.primitives import PRIMITIVES
from lossc.runtime.plan import C_ENTRY, MAX_PIECES, Plan
from lossc.schedule import loops as ir
from lossc.schedule.panels import find_panels
from lossc.schedule.reuse import shared_rows

_SPANNED_COPY = 8  # a task may add to few of its copy's cells, which are all cleared and merged


def generate(schedule: ir.Schedule) -> tuple[str, Plan]:
    block = Block(schedule)
    return header_text([schedule]) + program_text(block, C_ENTRY, ""), block.plan()


def header_text(schedules: list[ir.Schedule]) -> str:
    library = {name: primitive for name, primitive in PRIMITIVES.items() if primitive.libm}
    has_panels = any(find_panels(k, schedule) for schedule in schedules for k in schedule.kernels)
    context = header_context(schedules)
    context["has_sorts"] = any(_sorted(k) for schedule in schedules for k in schedule.kernels)
    return render("c/header.h.j2", library=library, has_panels=has_panels, **context)


def program_text(block: Block, entry: str, prefix: str) -> str:
    """The kernels and their entry point. With a prefix on their names, all are static."""
    schedule = block.schedule
    kernels = [_describe(kernel, block) for kernel in schedule.kernels]
    return render(
        "c/program.c.j2",
        entry=entry,
        prefix=prefix,
        block=block,
        schedule=schedule,
        kernels=kernels,
        item_bytes=item_bytes,
        row_cell_bytes=row_cell_bytes,
    )


def _sorted(kernel: ir.Kernel) -> list[ir.Buffer]:
    return [buffer for buffer in kernel.written("table") if buffer.op in SORTS]


def _axes(buffer: ir.Buffer, block: Block) -> list[str]:
    """The size and the stride of each dimension, or of each piece of a group."""
    axes = []
    for dim, size in enumerate(buffer.dims):
        if block.is_pieced(buffer, dim):
            pieces, strides = block.pieces(size), block.strides(buffer, dim)
            sizes = (f"{i} < {pieces}.count ? {pieces}.size[{i}] : 1" for i in range(MAX_PIECES))
            axes += [f"{{{own}, {strides}[{i}]}}" for i, own in enumerate(sizes)]
        else:
            axes.append(f"{{{block.extent(size)}, {block.stride(buffer, dim)}}}")
    return axes


def _describe(kernel: ir.Kernel, block: Block) -> dict[str, Any]:
    nests, short = inner_nests(kernel), block.schedule.short if kernel.is_across_rows else ()
    printer = (panel_printer if find_panels(kernel, block.schedule) else CPrinter)(kernel, block)
    return {
        "kernel": kernel,
        "cleared_axes": _axes(kernel.clears, block) if kernel.clears else [],
        "cleared_cells": block.cells(kernel.clears) if kernel.clears else "",
        "rows": shared_rows(kernel) | {bins: bins for bins in kernel.written("bins")},
        "sorted": _sorted(kernel),
        "copies": printer.copies,
        "scratch_bytes": printer.scratch_bytes,
        "body": printer.text(),
        "sizes": [block.extent(counter.size) for counter in kernel.outer],
        "copy_weight": _SPANNED_COPY if kernel.has_spans else 1,
        "uncut": sum(1 << i for i, c in enumerate(kernel.outer[:-1]) if c.size in short),
        "row_work": " + ".join(" * ".join(block.extent(c.size) for c in nest) for nest in nests),
    }
