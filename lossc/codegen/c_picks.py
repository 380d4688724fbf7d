"""Prints the fetches of rows that labels will pick a few steps later, which no processor can foresee."""

from __future__ import annotations

from lossc.codegen.c_probes import ProbePrinter
from lossc.schedule import loops as ir

_STEPS_AHEAD = 6
_MOST_BYTES = 1024  # within a longer row, the processor fetches ahead by itself


class PickPrinter(ProbePrinter):
    def fetch_picks(self, loop: ir.Loop) -> None:
        labels = {
            read.var: read.access
            for read in loop.body
            if isinstance(read, ir.Read) and read.access.is_direct and not read.var.is_varying
            if read.var.kind == "int" and read.access.buffer.role == "argument"
            if ir.Place(loop.counter) in read.access.places
        }
        known = {ir.Place(around.counter) for around in self.loops[:-1]}
        moves = (step.access for step in ir.walk(loop.body) if isinstance(step, ir.Read | ir.Write))
        for access in dict.fromkeys(m for m in moves if m.is_a_run and m.buffer.role != "bins"):
            match [place for place in access.places if not (place.is_lanes or place in known)]:
                case [ir.Place(None, ir.Var() as label)] if label in labels:
                    self._fetch_row(access, labels[label], loop.counter)

    def _fetch_row(self, access: ir.Access, labels: ir.Access, counter: ir.Counter) -> None:
        def ahead(dim: int, place: ir.Place) -> str:
            step = f"({counter.name} + {_STEPS_AHEAD})"
            own = step if place.counter is counter else self.subscript(place, "0")
            return self.block.offset(labels.buffer, dim, own)

        def picked(dim: int, place: ir.Place) -> str:
            if place.is_lanes and not is_within_a_tile:
                return "0"
            own = self.subscript(place, "0") if place.counter else "pick"
            return self.block.offset(access.buffer, dim, own)

        is_within_a_tile = any(around.counter.is_lanes for around in self.loops)
        dims, places = access.buffer.dims, list(enumerate(access.places))
        cells = next(dims[dim] for dim, place in places if not place.counter)
        along = next(dim for dim, place in places if place.is_lanes)
        count = "LC_TILE" if is_within_a_tile else self.block.extent(dims[along])
        length = f"{count} * {self.block.stride(access.buffer, along)}"
        with self.braces(
            f"if ({counter.name} + {_STEPS_AHEAD} < {self.block.extent(counter.size)})"
        ):
            label = f"lc_get_int_{labels.buffer.dtype}({self.address(labels, ahead)})"
            self.line(f"const int64_t pick = {label};")
            fetch = (
                f"lc_prefetch({self.address(access, picked)}, 0, lc_imin({length}, {_MOST_BYTES}))"
            )
            self.line(f"if (lc_is_below(pick, {self.block.extent(cells)})) {fetch};")
