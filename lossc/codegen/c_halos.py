"""Prints the reads of a window that slides along the lanes.

A *halo* is a tile with the neighbours that a block of the window's steps reaches. Ends, strides and
other types are dealt with once for all of those steps, which then call nothing.
"""

from __future__ import annotations

from typing import NamedTuple

from lossc.codegen.block import Block
from lossc.codegen.c_strips import StripPrinter
from lossc.codegen.c_tiles import LANE_TYPES, get_tile
from lossc.codegen.printer import integer_operation
from lossc.ir.primitives import SIGNS
from lossc.schedule import loops as ir


class _Shift(NamedTuple):
    slope: int  # by the loop's counter
    text: str  # in terms of that counter, and of values from outside the loop


class HaloPrinter(StripPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        self.halos: dict[ir.Read, str] = {}  # each read's tile

    def sliding_reads(self, loop: ir.Loop) -> dict[ir.Read, _Shift]:
        """Those that move by one lane with each step."""
        if loop.counter.is_lanes or loop.counter.chunk is not None:
            return {}
        shifts, found = _shifts(loop), {}
        for read in (s for s in loop.body if isinstance(s, ir.Read) and self.has_strip(s)):
            places = read.access.places
            match [p for p in places if p.offset in shifts or p.counter is loop.counter]:
                case [ir.Place(offset=ir.Var() as offset) as place] if place.is_lanes:
                    if (shift := shifts[offset]) and abs(shift.slope) == 1:
                        found[read] = shift
        return found

    def open_halos(self, loop: ir.Loop) -> None:
        step = loop.counter.name
        for read, shift in self.sliding_reads(loop).items():
            access, halo, lane = read.access, f"{read.var.name}_halo", LANE_TYPES[read.var.kind]
            offset = next(place.offset for place in access.places if place.is_lanes)
            assert offset
            lowest = f"{step}_first" if shift.slope > 0 else f"{step}_end - 1"
            self.line(f"{lane} {halo}_spare[LC_TILE + LC_BLOCK] LC_ALIGNED;")
            self.line(f"const {lane} *{halo};")
            with self.braces(""):
                self.line(f"const int64_t {step} = {lowest}, {offset.name} = {shift.text};")
                where = self.bounded_run(access)
                more = f"(int)({step}_end - 1 - {step}_first)"
                storage = f"{access.buffer.kind}_{access.buffer.dtype}"
                self.line(f"{halo} = lc_halo_{storage}({where}, {halo}_spare, LC_TILE, {more});")
            self.halos[read] = f"{halo} {'+' if shift.slope > 0 else '-'} ({step} - ({lowest}))"

    def get_from_halo(self, read: ir.Read) -> None:
        self.tiles[read.var] = get_tile(read.var.kind, self.halos[read])


def _shifts(loop: ir.Loop) -> dict[ir.Var | None, _Shift | None]:
    """For each value that the loop's body defines, its form if that is linear."""
    shifts: dict[ir.Var | None, _Shift | None] = {}
    for step in ir.walk(loop.body):
        if isinstance(step, ir.Given) and step.source is loop.counter:
            shifts[step.var] = _Shift(1, loop.counter.name)
        elif isinstance(step, ir.Let) and step.op in SIGNS and step.var.kind == "int":
            parts = [*filter(None, (shifts.get(x, _Shift(0, x.name)) for x in step.args))]
            slope = sum(n * part.slope for n, part in zip(SIGNS[step.op], parts, strict=False))
            shift = _Shift(slope, integer_operation(step.op, [part.text for part in parts]))
            shifts[step.var] = shift if len(parts) == len(step.args) else None
        elif var := getattr(step, "var", None):
            shifts[var] = None
    return shifts
