"""Prints innermost loops of single elements as CUDA, with several steps' loads in flight at once.

nvcc moves no load above a store that might alias it, so each step would wait for memory alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from lossc.codegen.block import Block
from lossc.codegen.cuda_threads import ThreadPrinter
from lossc.codegen.printer import scans_of
from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir

_MOST_STEPS, _MOST_STEPS_IN_LANES = 8, 4
_MOST_LOADS, _MOST_STATEMENTS = 16, 256  # in a batch, for the registers and for nvcc's time
_STATEMENTS_A_FUNCTION = 16


def _early_reads(loop: ir.Loop) -> list[ir.Read]:
    """Those that move with the counter, and need nothing else from the loop."""
    if any(isinstance(s, ir.Loop | ir.Branch) for s in loop.body):
        return []
    written = {s.access.buffer for s in loop.body if isinstance(s, ir.Write)}
    own = {
        s.var
        for s in loop.body
        if isinstance(s, ir.Let | ir.Given | ir.Read | ir.Fold | ir.ScanStep)
    }
    return [
        s
        for s in loop.body
        if isinstance(s, ir.Read) and s.access.is_varying and s.access.buffer not in written
        if own.isdisjoint(ir.uses(s))
        if any(place.counter is loop.counter for place in s.access.places)
    ]


class BatchPrinter(ThreadPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        self.loaded: list[ir.Read] = []

    def _count(self, loop: ir.Loop) -> int:
        reads = len(_early_reads(loop))
        most = _MOST_STEPS_IN_LANES if loop.counter.is_lanes else _MOST_STEPS
        costly = sum(isinstance(s, ir.Let) and PRIMITIVES[s.op].is_costly for s in loop.body)
        work = len(loop.body) + _STATEMENTS_A_FUNCTION * costly
        words = 2 if self.block.schedule.real == "float64" else 1
        return reads and min(most, _MOST_LOADS // reads, _MOST_STATEMENTS // work) // words

    def serial(self, loop: ir.Loop, low: str, high: str) -> None:
        if self._count(loop) < 2:
            super().serial(loop, low, high)
        elif loop.reverse and scans_of(loop):
            self._batches(loop, loop.counter.name, f"{high} - 1", f">= {low}", "-1")
        else:
            self._batches(loop, loop.counter.name, low, f"< {high}", "1")

    def lanes(self, loop: ir.Loop, low: str, high: str) -> None:
        if self._count(loop) < 2:
            super().lanes(loop, low, high)
        else:
            self._batches(loop, "tile", *self.tile_range(loop, low, high), self.lane(loop, high))

    def _batches(
        self, loop: ir.Loop, name: str, start: str, test: str, step: str, lines: Sequence[str] = ()
    ) -> None:
        count, reads = self._count(loop), _early_reads(loop)

        def enter(position: str) -> None:
            for line in (f"const int64_t {name} = {position};", *lines):
                self.line(line)

        @contextlib.contextmanager
        def each_step() -> Iterator[None]:
            self.line("#pragma unroll")
            with self.braces(f"for (int step = 0; step < {count}; ++step)"):
                enter(f"batch + step * {step}")
                yield

        with self.braces(""):
            self.line(f"int64_t batch = {start};")
            self.line("LC_STEPS")
            whole = f"batch + {count - 1} * {step} {test}"
            with self.braces(f"for (; {whole}; batch += {count} * {step})"):
                for read in reads:
                    self.line(f"{self.type_of(read.var)} {read.var.name}_early[{count}] = {{}};")
                # Under one test, the steps share the work on their addresses.
                is_one_lane = self.is_in_lanes and not loop.counter.is_lanes
                with self.provided("live" * is_one_lane), each_step():
                    self.locate(loop)
                    for read in reads:
                        self.line(f"{read.var.name}_early[step] = {super().read(read)};")
                self.loaded = reads
                with each_step():
                    self.body(loop)
                self.loaded = []
            self.line("LC_STEPS")
            with self.braces(f"for (; batch {test}; batch += {step})"):
                enter("batch")
                self.body(loop)

    def read(self, read: ir.Read) -> str:
        return f"{read.var.name}_early[step]" if read in self.loaded else super().read(read)
