"""Prints folds down columns as CUDA: a thread walks its columns, with their totals in registers."""

from __future__ import annotations

from dataclasses import replace

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.cuda_threads import lanes_loops, pack_of
from lossc.codegen.cuda_tiles import TilePrinter
from lossc.codegen.cuda_vectors import is_streamed, streams_of
from lossc.codegen.printer import folds_of, neutral
from lossc.runtime.plan import KernelShape
from lossc.schedule import loops as ir

_MOST_LIGHT_VECTORS = 3  # of data and totals; with more, a thread is worth more registers


def _has(access: ir.Access, counter: ir.Counter) -> bool:
    return any(place.counter is counter for place in access.places)


def _folds_down_rows(statement: ir.Statement, kernel: ir.Kernel) -> bool:
    """True for a fold into a cell that the row does not choose."""
    if not isinstance(statement, ir.Write) or statement.access.buffer.role != "partial":
        return False
    return statement.access.is_direct and not _has(statement.access, kernel.outer[-2])


class ColumnPrinter(TilePrinter):
    """The loop over the lanes' tiles moves outside the loop over the rows."""

    largest_team, fewest_blocks = 256, 3

    @classmethod
    def suits(cls, kernel: ir.Kernel, block: Block) -> bool:
        if len(kernel.outer) < 2 or not kernel.is_across_rows:
            return False
        body = lanes_loops(kernel)[0].body
        effects = [s for s in body if isinstance(s, ir.Write | ir.Loop | ir.ScanStep)]
        rest = [s for s in effects if not is_streamed(s)]
        return bool(rest) and all(
            isinstance(s, ir.Write) and s.access.is_varying and _folds_down_rows(s, kernel)
            for s in rest
        )

    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        (self.columns,) = lanes_loops(kernel)
        sizes = [item_bytes(move.access.buffer) for move in streams_of(self.columns.body)]
        self.vector = 8 if 2 in sizes else 4
        writes = [s for s in self.columns.body if isinstance(s, ir.Write) and not is_streamed(s)]
        self.totals = {write: f"column{number}" for number, write in enumerate(writes)}
        self.lasting_folds: list[ir.Fold] = []  # those over the lanes that go on from row to row
        if len(writes) + len(streams_of(self.columns.body)) > _MOST_LIGHT_VECTORS:
            self.fewest_blocks = 2

    def shape(self) -> KernelShape:
        return replace(super().shape(), folds_columns=True)

    def own_folds(self, loop: ir.Loop) -> list[ir.Fold]:
        return [fold for fold in folds_of(loop) if fold not in self.lasting_folds]

    def lanes(self, loop: ir.Loop, low: str, high: str) -> None:
        with self.braces(""):
            self.step(loop)

    def load(self, read: ir.Read, counter: ir.Counter) -> None:
        """Each row asks for the next one's data before it computes."""
        stem, rows = self.stem(read), self.kernel.outer[-2]
        self.line(f"auto {stem}_pack = {stem}_next;")
        if _has(read.access, rows):
            below = {rows: f"({rows.name} + 1)"}
            at, some = (
                self.at(read.access, {counter: "first", **below}),
                self.some(read, counter, below),
            )
            with self.braces(f"if ({rows.name} + 1 < {rows.name}_high)"):
                self.line(f"if (!all_packed) {stem}_next = lc_read_some{some});")
                self.line(f"else if (alive > 0) {stem}_next.load({at});")

    def _all_packed(self, rows: ir.Counter, low: str, end: str) -> str:
        """That each vector of the tile is whole and aligned in every row. A team agrees on it."""
        counter, tests = self.columns.counter, [f"({end} - tile) % {self.vector} == 0"]
        for read in streams_of(self.columns.body):
            if isinstance(read, ir.Read) and _has(access := read.access, rows):
                pack = f"lc_pack{pack_of(access.buffer, self.vector)}"
                start = self.at(access, {counter: "tile", rows: low})
                tests += [*self.evenly_spaced(access, counter), *self.evenly_spaced(access, rows)]
                tests.append(f"{pack}::lies_at({start}, {self.stride(access, counter)})")
                tests += [
                    f"({self.block.stride(access.buffer, dim)}) % {pack}::alignment == 0"
                    for dim, place in enumerate(access.places)
                    if place.counter is rows
                ]
        return " && ".join(dict.fromkeys(tests))

    def write(self, write: ir.Write) -> None:
        if write not in self.totals:
            super().write(write)
            return
        own, buffer = f"{self.totals[write]}[l]", write.access.buffer
        self.line(f"{own} = lc_join_{buffer.op}_{buffer.kind}({own}, {write.value.name});")

    def serial(self, loop: ir.Loop, low: str, high: str) -> None:
        if loop.counter is not self.kernel.outer[-2]:
            super().serial(loop, low, high)
            return
        folds = {fold.var: fold for fold in folds_of(self.columns)}
        last: list[ir.Statement] = [
            s for s in loop.body if isinstance(s, ir.Write) and _folds_down_rows(s, self.kernel)
        ]
        self.lasting_folds = [folds[var] for write in last for var in ir.uses(write)]
        self.open_folds(self.lasting_folds, self.columns.counter)
        with self.braces(self.tiles(self.columns, *self.bounds(self.columns))):
            self._tile(replace(loop, body=[s for s in loop.body if s not in last]), low, high)
        self.close_folds(self.lasting_folds, self.columns.counter)
        self.statements(last)

    def _tile(self, rows: ir.Loop, low: str, high: str) -> None:
        counter, end = self.columns.counter, self.bounds(self.columns)[1]
        self.line(f"const int64_t first = tile + {self.vector} * threadIdx.x;")
        self.line(f"const int alive = {low} < {high} ? lc_imin({end} - first, {self.vector}) : 0;")
        for write, total in self.totals.items():
            buffer = write.access.buffer
            nothing = ", ".join([neutral(buffer.op, buffer.kind)] * self.vector)
            self.line(
                f"{'double' if buffer.kind == 'float' else 'int64_t'} {total}[] = {{{nothing}}};"
            )
        for read in streams_of(self.columns.body):
            if isinstance(read, ir.Read):
                some = self.some(read, counter, {rows.counter: low})
                self.line(f"auto {self.stem(read)}_next = lc_read_some{some});")
        # Compiled twice: a load that may be a gather is waited for where the two ways join.
        with self.braces("const auto walk = [&](const bool all_packed) LC_LAMBDA", ";"):
            self.line("LC_STEPS")
            super().serial(rows, low, high)
        self.line(f"if ({self._all_packed(rows.counter, low, end)}) walk(true);")
        self.line("else walk(false);")
        for write, total in self.totals.items():
            buffer, at = write.access.buffer, self.at(write.access, {counter: "(first + l)"})
            self.line("#pragma unroll")
            with self.braces(f"for (int l = 0; l < {self.vector}; ++l)"):
                self.line(f"if (l < alive) lc_fold_{buffer.op}_{buffer.kind}({at}, {total}[l]);")
