"""Prints scans along a row as CUDA: a thread scans a vector alone, and the team scans their totals."""

from __future__ import annotations

from dataclasses import replace

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.cuda_threads import in_lanes, lanes_loops
from lossc.codegen.cuda_tiles import TilePrinter
from lossc.codegen.printer import scans_of
from lossc.runtime.plan import KernelShape
from lossc.schedule import loops as ir

_VECTOR_BYTES = 32


class ScanPrinter(TilePrinter):
    """All passes give a thread the same elements, so what it keeps needs no barrier."""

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
        start = f"(threadIdx.y * {self.shape().kept_bytes} + {before}) * {capacity}"
        return f"{capacity} ? lc_shared() + {start} : {super().row_memory(buffer)}"

    def lanes(self, loop: ir.Loop, low: str, high: str) -> None:
        with self.braces(self.tiles(loop, low, high)):
            self.line(f"const int64_t first = tile + {self.vector} * threadIdx.x;")
            with self.braces("const auto step = [&](const int alive) LC_LAMBDA", ";"):
                self.step(loop)
            self.line(f"if (tile + {self.vector} * blockDim.x <= {high}) step({self.vector});")
            self.line(f"else step(lc_imin({high} - first, {self.vector}));")
