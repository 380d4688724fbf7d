"""Lets the blocks of a cluster share a row that is too long for one block's shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from lossc.codegen.block import Block
from lossc.codegen.cuda_staging import StagingPrinter
from lossc.codegen.cuda_threads import in_lanes, lanes_loops, may_overwrite_a_scalar
from lossc.codegen.cuda_vectors import streams_of
from lossc.codegen.printer import folds_of
from lossc.runtime.plan import MOST_SLICES, KernelShape
from lossc.schedule import loops as ir


def _early_reads(body: list[ir.Statement]) -> Iterator[ir.Read]:
    """Those that a fold follows, so that all blocks are past them before any writes a result."""
    waiting: list[ir.Read] = []
    for s in body:
        if isinstance(s, ir.Loop) and s.counter.is_lanes:
            if folds_of(s) and not any(isinstance(each, ir.Write) for each in s.body):
                yield from waiting
            waiting = []
        elif isinstance(s, ir.Branch):
            yield from (*_early_reads(s.body), *_early_reads(s.otherwise))
            waiting = []
        elif isinstance(s, ir.Loop) and s.counter.chunk is not None:
            yield from _early_reads(s.body)
        else:
            waiting += (each for each in ir.walk([s]) if isinstance(each, ir.Read))


class SlicePrinter(StagingPrinter):
    """Each block runs the lanes over its *slice* of the row, and repeats all else."""

    across = "lc_across_slices"
    is_first_thread = "threadIdx.x == 0 && lc_slice() == 0"

    @classmethod
    def suits(cls, kernel: ir.Kernel, block: Block) -> bool:
        counters = {loop.counter for loop in lanes_loops(kernel)}
        if kernel.is_across_rows or not kernel.has_long_lanes or len(counters) != 1:
            return False
        if kernel.written("row") or not super().suits(kernel, block):
            return False
        # One block must not touch an element that another may be writing.
        if any(may_overwrite_a_scalar(s, block.schedule) for s in ir.walk(kernel.body)):
            return False
        shapes = {move.access.buffer.dims for move in streams_of(in_lanes(kernel))}
        apart = {*in_lanes(kernel), *_early_reads(kernel.body)}
        moves = (s for s in ir.walk(kernel.body) if isinstance(s, ir.Read | ir.Write))
        is_safe = all(s in apart for s in moves if s.access.buffer.dims in shapes)
        return is_safe and StagingPrinter(kernel, block).staged_bytes > 0

    def shape(self) -> KernelShape:
        """Much arithmetic needs the multiprocessors that the largest clusters leave out."""
        return replace(super().shape(), most_slices=MOST_SLICES // (1 if self.is_light else 2))

    def text(self) -> str:
        size = self.size(lanes_loops(self.kernel)[0].counter)
        self.line("lc_open_mailbox();")
        self.line(f"const int64_t slice_low = lc_slice_start(lc_slice(), {size});")
        self.line(f"const int64_t slice_high = lc_slice_start(lc_slice() + 1, {size});")
        return super().text()

    def row_bounds(self, counter: ir.Counter) -> tuple[str, str]:
        return "slice_low", "slice_high"

    def bounds(self, loop: ir.Loop) -> tuple[str, str]:
        return self.row_bounds(loop.counter) if loop.counter.is_lanes else super().bounds(loop)
