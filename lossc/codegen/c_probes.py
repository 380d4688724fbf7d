"""Prints the test by which a block of rows is passed over, and the zeros that it then stores."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from lossc.codegen.block import item_bytes
from lossc.codegen.c_folds import FoldPrinter
from lossc.schedule import loops as ir


class ProbePrinter(FoldPrinter):
    def skip_unwanted(self, loop: ir.Loop) -> None:
        if loop.probe is None:
            return
        name = loop.counter.name
        self.line(f"int {name}_is_wanted = 0;")
        more = f"{name} < {name}_end && !{name}_is_wanted"
        tiles = f"for (int64_t {name} = {name}_first; {more}; {name} += LC_TILE)"
        with self._run_by_run(loop), self.braces(tiles):
            self.line(f"const int64_t live = {name}_end - {name};")
            self.statements(loop.probe.body)
            self.line(f"{name}_is_wanted = {self.truth(loop.probe.condition)} != 0;")
        with self.braces(f"if (LC_RARELY(!{name}_is_wanted))"):
            with self._run_by_run(loop):
                self.line(f"const int64_t {name} = {name}_first;")
                writes = (s.access for s in ir.walk(loop.body) if isinstance(s, ir.Write))
                for access in writes:
                    if access.buffer.role in ("argument", "table"):
                        self._store_zeros(access, loop.counter)
            self.line("continue;")

    @contextlib.contextmanager
    def _run_by_run(self, loop: ir.Loop) -> Iterator[None]:
        """Takes each of a group's runs in the block for a block, until one is wanted."""
        if not self.spans_runs(loop):
            yield
            return
        name, pieces = loop.counter.name, self.block.pieces(loop.counter.size)
        more = f"at < {name}_end && !{name}_is_wanted"
        with self.braces(f"for (int64_t at = {name}_first, stop; {more}; at = stop)"):
            self.line(f"stop = lc_block_end(at, {name}_end, LC_STRIP, 1, &{pieces});")
            self.line(f"const int64_t {name}_first = at, {name}_end = stop;")
            self.find_origins(loop)
            yield

    def _store_zeros(self, access: ir.Access, lanes: ir.Counter) -> None:
        buffer, outer = access.buffer, self.kernel.outer

        def offset(dim: int, place: ir.Place) -> str:
            return self._offset(access, dim, place, "0") if place.counter in outer else "0"

        counts = {
            dim: f"{lanes.name}_end - {lanes.name}" if place.is_lanes else self.block.extent(size)
            for dim, (place, size) in enumerate(zip(access.places, buffer.dims, strict=True))
            if place.is_lanes or place.counter not in outer
        }
        axes = ", ".join(f"{{{n}, {self.block.stride(buffer, dim)}}}" for dim, n in counts.items())
        slab = f"{item_bytes(buffer)}, {len(counts)}, (lc_axis[]){{{axes}}}"
        self.line(f"lc_store_zeros({self.address(access, offset)}, {slab});")
