"""Prints scans along a row as CUDA: a thread scans a vector alone, and the team scans their totals."""

from __future__ import annotations

from dataclasses import replace

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.cuda_threads import in_lanes, lanes_loops, pack_of
from lossc.codegen.cuda_vectors import Move, VectorPrinter, streams_of
from lossc.codegen.printer import scans_of
from lossc.ir.nodes import is_group
from lossc.runtime.plan import KernelShape
from lossc.schedule import loops as ir

_VECTOR_BYTES = 32


class ScanPrinter(VectorPrinter):
    """All passes give a thread the same elements, so what it keeps needs no barrier."""

    is_live = "l < alive"
    largest_team, fewest_blocks = 256, 3

    @classmethod
    def suits(cls, kernel: ir.Kernel, block: Block) -> bool:
        is_flat = not any(isinstance(s, ir.Loop) for s in in_lanes(kernel))
        return is_flat and any(map(scans_of, lanes_loops(kernel)))

    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        self.vector = _VECTOR_BYTES // (8 if block.schedule.real == "float64" else 4)
        self.kept = kernel.written("row")

    def shape(self) -> KernelShape:
        return replace(super().shape(), kept_bytes=sum(map(item_bytes, self.kept)), has_scan=True)

    def row_memory(self, buffer: ir.Buffer) -> str:
        """Shared memory, if all that is kept of a row fits."""
        capacity = f"p->{self.kernel.name}_staged"
        before = sum(map(item_bytes, self.kept[: self.kept.index(buffer)]))
        start = f"(lc_place_in_block() * {self.shape().kept_bytes} + {before}) * {capacity}"
        return f"{capacity} ? lc_shared() + {start} : {super().row_memory(buffer)}"

    def lanes(self, loop: ir.Loop, low: str, high: str) -> None:
        with self.braces(self.tiles(loop, low, high)):
            self.line(f"const int64_t first = tile + {self.vector} * threadIdx.x;")
            with self.braces("const auto step = [&](const int alive) LC_LAMBDA", ";"):
                self._step(loop)
            self.line(f"if (tile + {self.vector} * blockDim.x <= {high}) step({self.vector});")
            self.line(f"else step(lc_imin({high} - first, {self.vector}));")

    def _step(self, loop: ir.Loop) -> None:
        moves = streams_of(loop.body)
        for move in moves:
            if isinstance(move, ir.Read):
                self.line(f"auto {self.stem(move)}_pack = lc_read_some{self._some(move)});")
        self.vector_body(loop)
        for move in moves:
            if isinstance(move, ir.Write):
                store = f"lc_write_some{self._some(move)}, {self.packed(move)});"
                self.line("if (sweep) " * self.waits_for_last_sweep(move.access) + store)

    def _some(self, move: Move) -> str:
        """The template arguments and leading arguments of a vector access."""
        access, counter = move.access, self.loops[-1].counter
        is_dense = f"{self.stride(access, counter)} == {item_bytes(access.buffer)}"
        if is_group(counter.size) and access.buffer.role == "argument":
            is_dense += f" && {self.block.pieces(counter.size)}.count == 1"
        address = f"[&](int l) {{ return {self.at(access, {counter: '(first + l)'})}; }}"
        return f"{pack_of(access.buffer, self.vector)}({address}, {is_dense}, alive"
