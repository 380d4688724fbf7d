"""Prints a schedule as CUDA, each kernel by the printer that suits its structure."""

from __future__ import annotations

from dataclasses import replace

from lossc.codegen.block import Block
from lossc.codegen.cuda_batches import BatchPrinter
from lossc.codegen.cuda_columns import ColumnPrinter
from lossc.codegen.cuda_rows import ShortRowPrinter
from lossc.codegen.cuda_scans import ScanPrinter
from lossc.codegen.cuda_slices import SlicePrinter
from lossc.codegen.cuda_squares import SquarePrinter
from lossc.codegen.cuda_staging import StagingPrinter
from lossc.codegen.cuda_threads import ThreadPrinter
from lossc.codegen.printer import header_context
from lossc.codegen.templates import render
from lossc.ir.nodes import SORTS
from lossc.ir.primitives import PRIMITIVES
from lossc.runtime.plan import MOST_SLICES, RUNS_A_MERGE, TALLY_BYTES, Plan
from lossc.schedule import loops as ir

_PRINTERS = (
    SquarePrinter,
    ScanPrinter,
    SlicePrinter,
    StagingPrinter,
    ColumnPrinter,
    ShortRowPrinter,
)


def _printer(kernel: ir.Kernel, block: Block) -> ThreadPrinter:
    suited = (each for each in _PRINTERS if each.suits(kernel, block) and not kernel.has_spans)
    return next(suited, BatchPrinter)(kernel, block)


def generate(schedule: ir.Schedule) -> tuple[str, Plan]:
    block = Block(schedule)
    printers = [_printer(kernel, block) for kernel in schedule.kernels]
    # Launches are what a tiny call waits for, so it gets all the kernels in one.
    is_large = (
        schedule.sizes or schedule.is_pairing or any(k.has_long_lanes for k in schedule.kernels)
    )
    sorts = {i: buffer for i, buffer in enumerate(block.writers) if buffer.op in SORTS}
    cuts = {i: buffer for i, buffer in enumerate(block.writers) if buffer.among}
    has_carries = any(k.written("carry") for k in schedule.kernels)
    has_whole = not (is_large or sorts or cuts or has_carries)
    largest = max(schedule.arguments, key=lambda b: (b.kind == "float", len(b.dims)), default=None)
    shapes = tuple(printer.shape() for printer in printers)
    text = render(
        "cuda/program.cu.j2",
        prefix="",
        block=block,
        schedule=schedule,
        kernels=[(p, shape, p.text()) for p, shape in zip(printers, shapes, strict=True)],
        has_slices=any(shape.most_slices > 1 for shape in shapes),
        most_slices=MOST_SLICES,
        whole=[(k, ThreadPrinter(k, block, True).text()) for k in schedule.kernels if has_whole],
        sorts=sorts,
        cuts=cuts,
        tally_bytes=TALLY_BYTES,
        runs_a_merge=RUNS_A_MERGE,
        library={name: primitive for name, primitive in PRIMITIVES.items() if primitive.libm},
        is_half=largest and largest.dtype.endswith("float16") and schedule.real == "float32",
        **header_context([schedule]),
    )
    return text, replace(block.plan(shapes), has_whole=has_whole)
