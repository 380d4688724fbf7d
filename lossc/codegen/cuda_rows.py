"""Prints short rows of a known length as CUDA: a thread holds whole rows in registers."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import TypeGuard

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.cuda_threads import TYPES, ThreadPrinter, lanes_loops, pack_of, storage
from lossc.codegen.printer import folds_of, neutral, scans_of
from lossc.runtime.plan import KernelShape
from lossc.schedule import loops as ir

_DIRECT_BYTES = 16  # a longer dense row goes through shared memory, to keep a warp's access whole
_BYTES_IN_FLIGHT = 48  # a thread takes several rows if that few would leave memory idle
_MOST_ROWS = 4
_BLOCKS = {
    8: 64,
    6: 100,
    4: 160,
}  # the most bytes of a row whose registers leave room for this many


def _short_loops(kernel: ir.Kernel, block: Block) -> list[ir.Loop]:
    return [
        inner
        for loop in lanes_loops(kernel)
        for inner in loop.body
        if isinstance(inner, ir.Loop) and inner.counter.size in block.schedule.sizes
        if not any(isinstance(s, ir.Loop) for s in inner.body)
    ]


def _is_retry(statement: ir.Statement) -> TypeGuard[ir.Retry]:
    return isinstance(statement, ir.Retry)


class ShortRowPrinter(ThreadPrinter):
    largest_team = 128

    @classmethod
    def suits(cls, kernel: ir.Kernel, block: Block) -> bool:
        return bool(_short_loops(kernel, block)) and not any(map(scans_of, lanes_loops(kernel)))

    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        self.short = _short_loops(kernel, block)
        # The moves that go through registers, and the counter along which each has a whole row.
        self.along = {
            move: loop.counter
            for loop in self.short
            for move in loop.body
            if isinstance(move, ir.Read | ir.Write) and self._is_row(move, loop.counter)
        }
        self.names: dict[ir.Access, str] = {}
        for move in self.along:
            self.names.setdefault(
                move.access, f"{block.pointers[move.access.buffer]}_{len(self.names)}"
            )
        self.loaded = {m.access: c for m, c in self.along.items() if isinstance(m, ir.Read)}
        self.folded = {m.access: c for m, c in self.along.items() if not m.access.is_varying}
        writes = (move for move in self.along if isinstance(move, ir.Write))
        self.written = {write: f"written{number}" for number, write in enumerate(writes)}
        self.is_redoing = False
        self.singles = [
            s for s in lanes_loops(kernel)[0].body if isinstance(s, ir.Read) and s.access.is_direct
        ]
        rows = [self._bytes(m.access, c) for m, c in self.along.items() if m.access.is_varying]
        self.thread_bytes = max((size for size in rows if size > _DIRECT_BYTES), default=0)
        loaded = sum(self._bytes(*pair) for pair in self.loaded.items())
        loaded += sum(item_bytes(read.access.buffer) for read in self.singles)
        if not self.thread_bytes:
            self.vector = min(max(_BYTES_IN_FLIGHT // max(loaded, 1), 1), _MOST_ROWS)
        held = loaded if self.vector == 1 else 2 * loaded * self.vector
        self.fewest_blocks = next((n for n, most in _BLOCKS.items() if held <= most), 2)

    def _is_row(self, move: ir.Read | ir.Write, counter: ir.Counter) -> bool:
        """A row of this thread's own, or one that all threads fold into."""
        access = move.access
        is_folded = isinstance(move, ir.Write) and access.buffer.role == "partial"
        is_along = [place.counter for place in access.places].count(counter) == 1
        return access.is_direct and is_along and access.is_varying != is_folded

    def _count(self, counter: ir.Counter) -> int:
        return self.block.schedule.sizes[counter.size]

    def _bytes(self, access: ir.Access, counter: ir.Counter) -> int:
        return item_bytes(access.buffer) * self._count(counter)

    def shape(self) -> KernelShape:
        return replace(super().shape(), thread_bytes=-(-self.thread_bytes // 16) * 16)

    def joins_team(self, statement: ir.Statement) -> bool:
        return super().joins_team(statement) and statement not in self.along

    def unrolling(self, loop: ir.Loop) -> str:
        return "" if loop in self.short else super().unrolling(loop)

    def _row(self, access: ir.Access, counter: ir.Counter) -> str:
        """The template arguments and leading arguments of a row's access."""
        where = f"{self.at(access, {counter: '0'})}, {self.stride(access, counter)}"
        room = self.shape().thread_bytes
        return f"{pack_of(access.buffer, self._count(counter))}({where}, live, {room}"

    def lanes(self, loop: ir.Loop, low: str, high: str) -> None:
        for access, counter in self.folded.items():
            wide = "double" if access.buffer.kind == "float" else "int64_t"
            self._declare_totals(wide, "own", access, counter)
        with self.braces(f"for (int64_t start = {low}, stop; start < {high}; start = stop)"):
            self._run(loop, high)
        for access, counter in self.folded.items():
            op, kind = access.buffer.op, access.buffer.kind
            with self._each(counter):
                own = f"{self.names[access]}_own[{counter.name}]"
                self.line(
                    f"const auto total = lc_across({own}, {neutral(op, kind)}, lc_{op}_of());"
                )
                self.line(f"if (threadIdx.x == 0) lc_fold_{op}_{kind}({self.at(access)}, total);")

    def _declare_totals(self, of: str, role: str, access: ir.Access, counter: ir.Counter) -> None:
        nothing = [neutral(access.buffer.op, access.buffer.kind)] * self._count(counter)
        self.line(f"{of} {self.names[access]}_{role}[] = {{{', '.join(nothing)}}};")

    def _each(self, counter: ir.Counter) -> contextlib.AbstractContextManager[None]:
        name = counter.name
        self.line("#pragma unroll" + " 1" * self.is_redoing)
        return self.braces(f"for (int {name} = 0; {name} < {self._count(counter)}; ++{name})")

    def _run(self, loop: ir.Loop, high: str) -> None:
        """Rows that are evenly spaced. Where few are, each thread has a run of one row."""
        pieced = self.pieced(loop)
        pieces = self.block.pieces(loop.counter.size) if pieced else ""
        self.line(f"const bool is_even = {f'lc_has_long_runs({pieces})' if pieced else 'true'};")
        end = f"lc_run_end({pieces}, start, {high})" if pieced else high
        self.line(
            f"stop = lc_imin(is_even ? {end} : {high}, start + (is_even ? 1 << 30 : blockDim.x));"
        )
        self.line("const int64_t anchor = lc_imin(start + threadIdx.x, stop - 1);")
        for name, strides in pieced.items():
            self.line(f"const int64_t {name}_origin = lc_offset(&{pieces}, {strides}, anchor);")
        self.line("const unsigned rows = stop - start;")
        with self.braces(
            f"for (unsigned tile = 0; tile < rows; tile += {self.vector} * blockDim.x)"
        ):
            for access, counter in self.folded.items():
                self._declare_totals(TYPES[access.buffer.kind], "part", access, counter)
            self._rows(loop)
            for access, counter in self.folded.items():
                own, part = (f"{self.names[access]}_{x}[{counter.name}]" for x in ("own", "part"))
                with self._each(counter):
                    self.line(
                        f"{own} = lc_join_{access.buffer.op}_{access.buffer.kind}({own}, {part});"
                    )

    def locate(self, loop: ir.Loop) -> None:
        if not loop.counter.is_lanes:
            super().locate(loop)
            return
        for name, strides in self.pieced(loop).items():
            self.line(f"const int64_t {name} = {name}_origin + ahead * {strides}[0];")
        self.located.add(loop.counter)

    def _rows(self, loop: ir.Loop) -> None:
        for access, counter in self.loaded.items():
            pack = f"lc_pack{pack_of(access.buffer, self._count(counter))}"
            self.line(f"{pack} {self.names[access]}_rows[{self.vector}];")
        for read in self.singles:
            self.line(f"{self.type_of(read.var)} {read.var.name}_rows[{self.vector}];")
        for is_loading in (True, False):
            self.line("#pragma unroll")
            with self.braces(f"for (int r = 0; r < {self.vector}; ++r)"):
                self.line("const bool live = tile + r * blockDim.x + threadIdx.x < rows;")
                self.line("const unsigned ahead = live ? tile + r * blockDim.x : 0;")
                self.line(f"const int64_t {loop.counter.name} = anchor + ahead;")
                if not is_loading:
                    self.body(loop)
                    continue
                self.locate(loop)
                for read in self.singles:
                    self.line(f"{read.var.name}_rows[r] = {super().read(read)};")
                for access, counter in self.loaded.items():
                    self.line(
                        f"{self.names[access]}_rows[r] = lc_read_row{self._row(access, counter)});"
                    )

    def serial(self, loop: ir.Loop, low: str, high: str) -> None:
        writes = [s for s in loop.body if isinstance(s, ir.Write) and s in self.along]
        for write in writes:
            count = self._count(loop.counter)
            self.line(f"{TYPES[write.access.buffer.kind]} {self.written[write]}[{count}];")
        effects = [s for s in loop.body if isinstance(s, ir.Write | ir.ScanStep)]
        if loop in self.short and effects == writes and any(map(_is_retry, loop.body)):
            self._retry_as_a_whole(loop, writes)
        else:
            super().serial(loop, low, high)
        for write in writes:
            access, each = write.access, self.written[write]
            if access.is_varying:
                pack = f"lc_pack_{storage(access.buffer)}({each})"
                self.line(f"lc_write_row{self._row(access, loop.counter)}, {pack});")
                continue
            part, term = (f"{x}[{loop.counter.name}]" for x in (f"{self.names[access]}_part", each))
            with self._each(loop.counter):
                self.line(f"if (live) {part} = lc_{access.buffer.op}_of()({part}, {term});")

    def _retry_as_a_whole(self, loop: ir.Loop, writes: list[ir.Write]) -> None:
        """nvcc would issue each element's retry. This one is rolled, and reads from memory."""
        with self.braces(""):
            self.line("bool has_nan = false;")
            with self._each(loop.counter):
                self.body(replace(loop, body=[s for s in loop.body if not _is_retry(s)]))
                for var in (var for s in loop.body if _is_retry(s) for var in s.suspects):
                    self.line(f"has_nan |= {var.name} != {var.name};")
            with self.braces("if (LC_RARELY(has_nan))"):
                for fold in folds_of(loop):
                    self.line(f"{fold.var.name}_all = {neutral(fold.op, fold.var.kind)};")
                self.is_redoing = True
                with self._each(loop.counter):
                    self.body(loop)
                    for write in writes:
                        self.line(f"lc_rotate({self.written[write]});")
                self.is_redoing = False

    def read(self, read: ir.Read) -> str:
        if read in self.singles:
            return f"{read.var.name}_rows[r]"
        if read not in self.along or self.is_redoing:
            return super().read(read)
        item = f"{self.names[read.access]}_rows[r].get({self.along[read].name})"
        return f"lc_decode_{storage(read.access.buffer)}({item})"

    def write(self, write: ir.Write) -> None:
        if write in self.along:
            place = "0" if self.is_redoing else self.along[write].name
            self.line(f"{self.written[write]}[{place}] = {write.value.name};")
        else:
            super().write(write)
