"""Prints the reads of an input whose memory order may be opposite to the kernel's.

See `templates/c/band.h.j2`. Whether a read goes through its band is decided as the kernel runs.
"""

from __future__ import annotations

from collections.abc import Iterator

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.c_accesses import AccessPrinter
from lossc.schedule import loops as ir


class BandPrinter(AccessPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        self.bands: dict[ir.Access, str] = {}

    def banded(self, access: ir.Access, name: str) -> tuple[str, str]:
        """The address and the stride at which a block finds its elements."""
        start, stride = self.start(access), self.lane_stride(access)
        if not (ways := list(self._ways_into_a_band(access))):
            return start, stride
        band = self.bands.setdefault(access, f"band{len(self.bands)}")
        self.line(f"lc_run {name} = {{{start}, {stride}}};")
        for condition, function, more in ways:
            call = f"{function}_{item_bytes(access.buffer)}(&{band}, {name}, {more})"
            self.line(f"if (LC_RARELY({condition})) {name} = {call};")
        return f"{name}.start", f"{name}.stride"

    def _ways_into_a_band(self, access: ir.Access) -> Iterator[tuple[str, str, str]]:
        """The next run is the next piece of a group, or the next step of the loop around."""
        buffer, (*around, loop) = access.buffer, self.loops
        counters = [place.counter for place in access.places]
        is_data = buffer.role == "argument" and buffer.kind != "int"  # labels are too few to matter
        if not (is_data and access.is_direct and counters.count(loop.counter) == 1) or loop.span:
            return
        dim, size = counters.index(loop.counter), item_bytes(buffer)
        position, (low, high) = loop.counter.name, self.bounds(loop)
        is_one_run = ""
        if self.block.is_pieced(buffer, dim):
            pieces, strides = self.block.pieces(loop.counter.size), self.block.strides(buffer, dim)
            is_one_run = f" && {pieces}.count == 1"
            if not loop.reverse:
                condition = f"lc_is_pieced_crosswise(&{pieces}, {strides}, {size})"
                yield condition, "lc_in_pieced_band", f"&{pieces}, {position}, {high}"
        if around and not around[-1].reverse and counters.count(row := around[-1].counter) == 1:
            step, leap = (self.block.stride(buffer, d) for d in (dim, counters.index(row)))
            more = f"{position} - {low}, {high} - {low}, {row.name}_end - {row.name}"
            yield f"lc_is_crosswise({step}, {leap}, {size}){is_one_run}", "lc_in_band", more
