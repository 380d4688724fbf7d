"""Keeps on the chip a wide row that several passes read, and loads the next one meanwhile."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.cuda_streams import VECTOR_BYTES, StreamPrinter
from lossc.codegen.cuda_threads import Given, lanes_loops
from lossc.codegen.cuda_vectors import streams_of
from lossc.ir.nodes import is_group
from lossc.runtime.plan import KernelShape
from lossc.schedule import loops as ir

_MOST_LIGHT_WORK = 200  # a vector with more statements is worth more registers
_LONELY_BYTES = 112 * 2**10  # two longer rows do not fit one multiprocessor
# How much L2 is asked for: of the row beyond shared memory, and of the next row.
_REST_BYTES, _COMING_BYTES = 256 * 2**10, 96 * 2**10


class StagingPrinter(StreamPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        branches = [s for s in ir.walk(kernel.body) if isinstance(s, ir.Branch)]
        bodies = [s.body for s in ir.walk(kernel.body) if isinstance(s, ir.Loop | ir.Branch)]
        bodies += [branch.otherwise for branch in branches]
        self.staged_bytes = max(
            sum(item_bytes(access.buffer) for access in self._reread(body)) for body in bodies
        )
        work = max(len(loop.body) for loop in lanes_loops(kernel)) * self.vector
        self.is_light = work <= _MOST_LIGHT_WORK
        if self.staged_bytes:  # 1024 threads would spill registers, as far as the device's memory
            self.largest_team = min(self.largest_team, 768 if self.is_light else 512)

    def shape(self) -> KernelShape:
        return replace(super().shape(), staged_bytes=self.staged_bytes)

    def _passes(self, body: list[ir.Statement]) -> list[ir.Loop]:
        """Those along the dimension that has the most."""
        loops = [s for s in body if isinstance(s, ir.Loop) and s.counter.is_lanes]
        along = ([s for s in loops if s.counter is loop.counter] for loop in loops)
        return [s for s in max(along, key=len, default=[]) if s.counter.chunk is None]

    def _reread(self, body: list[ir.Statement]) -> list[ir.Access]:
        """The arrays of which several passes read the same row."""
        moves = [move for loop in self._passes(body) for move in streams_of(loop.body)]
        reads = Counter(move.access for move in moves if isinstance(move, ir.Read))
        return [
            access
            for access, count in reads.items()
            if count > 1 and any(place.counter in self.kernel.outer for place in access.places)
            if item_bytes(access.buffer) * self.vector >= VECTOR_BYTES
        ]

    def serial(self, loop: ir.Loop, low: str, high: str) -> None:
        is_rows = self.staged_bytes and loop.counter in self.kernel.outer[-1:]
        if is_rows:
            self.line("int64_t held_row = -1; // whose first `held` vectors are on their way")
            self.line("int held = 0;")
        super().serial(loop, low, high)
        if is_rows:
            self.line("lc_await_stage();")

    def statements(self, body: list[ir.Statement]) -> None:
        reread = self._reread(body)
        if not reread:
            super().statements(body)
            return
        passes = self._passes(body)
        last = next(s for s in reversed(body) if isinstance(s, ir.Loop))
        is_staged = any(move.access in reread for move in streams_of(last.body))
        self.refilling = last if last in passes and is_staged else None
        start = next(i for i, s in enumerate(body) if isinstance(s, ir.Loop))
        self._stage(passes, reread)
        super().statements(body[:start])  # their loads wait for memory at the same time
        self.line("lc_await_stage();")
        self.line("lc_team_barrier();")
        self._prefetch(passes[0].counter)
        super().statements(body[start:])
        self.stages, self.refilling = {}, None

    def _stage(self, passes: list[ir.Loop], accesses: list[ir.Access]) -> None:
        """Starts to copy the row to shared memory, as far as it fits."""
        counter, capacity = passes[0].counter, f"p->{self.kernel.name}_staged"
        self.row_moves = [move for loop in passes for move in streams_of(loop.body)]
        self._row_span("span", counter, {})
        self.line(f"const int staged = lc_imin(span.count, {capacity} / {self.vector});")
        with self.braces(f"if (held_row != {self.kernel.outer[-1].name})"):
            self.line("held = 0;")
            self.line("lc_await_stage();")
            self.line("lc_team_barrier(); // others may still read the last row")
        start = f"threadIdx.y * {self.staged_bytes}"
        for number, access in enumerate(accesses):
            self.stages[access] = f"stage{number}"
            self.line(f"char *const stage{number} = lc_shared() + ({start}) * {capacity};")
            self.line(f"{self._stream(access, counter)}.copy_to(stage{number}, held, staged);")
            start += f" + {item_bytes(access.buffer)}"

    def _prefetch(self, counter: ir.Counter) -> None:
        """A team that has its multiprocessor alone would leave memory idle until its last pass."""
        row, each = self.kernel.outer[-1], self.staged_bytes * self.vector
        given = {row: f"({row.name} + 1)"}
        with self.braces(f"if (staged > {_LONELY_BYTES // each})"):
            for access in self.stages:
                end = f"lc_imin(span.count, staged + {_REST_BYTES // each})"
                self.line(f"{self._stream(access, counter)}.prefetch(staged, {end});")
            has_room = f"span.count - staged < {_COMING_BYTES // each}"  # else the rest needs L2
            with self.braces(f"if ({row.name} + 1 < {row.name}_high && {has_room})"):
                self._row_span("coming_span", counter, given)
                for access in self.stages:
                    stream = self._stream(access, counter, "coming_span", given)
                    end = f"lc_imin(coming_span.count, {_COMING_BYTES // each})"
                    self.line(f"{stream}.prefetch(0, {end});")

    def _row_span(self, name: str, counter: ir.Counter, given: Given) -> None:
        is_even = f"{self.block.pieces(counter.size)}.count == 1" if is_group(counter.size) else "1"
        self._span(self.row_moves, counter, (*self.row_bounds(counter), is_even), name, given)

    def row_bounds(self, counter: ir.Counter) -> tuple[str, str]:
        return "0", self.size(counter)

    def _start_refill(self, counter: ir.Counter) -> None:
        """In the last pass, the next row takes each vector's place as soon as that is free."""
        row = self.kernel.outer[-1]
        self.line(f"held_row = {row.name} + 1;")
        self.line(f"const int64_t coming = lc_imin(held_row, {row.name}_high - 1);")
        self._row_span("coming_span", counter, {row: "coming"})
        for access, stage in self.stages.items():
            stream = self._stream(access, counter, "coming_span", {row: "coming"})
            self.line(f"const auto {stage}_coming = {stream};")
        are_packed = " && ".join(f"{stage}_coming.is_packed" for stage in self.stages.values())
        self.line(
            f"held = coming == held_row && {are_packed} ? lc_imin(staged, coming_span.count) : 0;"
        )
        self.line("if (!held) held_row = -1;")
        self.line("lc_team_barrier(); // others may still be in the pass before")

    def lanes(self, loop: ir.Loop, low: str, high: str) -> None:
        if not any(move.access in self.stages for move in streams_of(loop.body)):
            super().lanes(loop, low, high)
            return
        with self.braces(""):
            if loop is self.refilling:
                self._start_refill(loop.counter)
            self._run(loop, low, high)
