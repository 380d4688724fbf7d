"""Prints a CUDA loop in which a thread's vectors have the same positions in every row and pass."""

from __future__ import annotations

from lossc.codegen.block import item_bytes
from lossc.codegen.cuda_threads import NOTHING_GIVEN, Given, pack_of
from lossc.codegen.cuda_vectors import Move, VectorPrinter, streams_of
from lossc.ir.nodes import is_group
from lossc.schedule import loops as ir


class TilePrinter(VectorPrinter):
    is_live = "l < alive"

    def step(self, loop: ir.Loop) -> None:
        """For the first `alive` elements of the vector at `first`."""
        moves = streams_of(loop.body)
        for move in moves:
            if isinstance(move, ir.Read):
                self.load(move, loop.counter)
        self.vector_body(loop)
        for move in moves:
            if isinstance(move, ir.Write):
                store = f"lc_write_some{self.some(move, loop.counter)}, {self.packed(move)});"
                self.line("if (sweep) " * self.waits_for_last_sweep(move.access) + store)

    def load(self, read: ir.Read, counter: ir.Counter) -> None:
        self.line(f"auto {self.stem(read)}_pack = lc_read_some{self.some(read, counter)});")

    def evenly_spaced(self, access: ir.Access, counter: ir.Counter) -> list[str]:
        """The conditions for that, of which only a group has any."""
        is_pieced = is_group(counter.size) and access.buffer.role == "argument"
        return [f"{self.block.pieces(counter.size)}.count == 1"] if is_pieced else []

    def some(self, move: Move, counter: ir.Counter, row: Given = NOTHING_GIVEN) -> str:
        """The template arguments and leading arguments of a vector access."""
        access = move.access
        is_dense = f"{self.stride(access, counter)} == {item_bytes(access.buffer)}"
        is_dense = " && ".join([is_dense, *self.evenly_spaced(access, counter)])
        at = self.at(access, {counter: "(first + l)", **row})
        return f"{pack_of(access.buffer, self.vector)}([&](int l) {{ return {at}; }}, {is_dense}, alive"
