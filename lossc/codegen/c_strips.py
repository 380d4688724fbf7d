"""Prints what goes around a block of steps along the lanes.

A *strip* is a block's share of an array, as whole tiles of the arithmetic type. Other types,
strides and ragged ends are converted a strip at a time, so that the steps themselves call nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.c_bands import BandPrinter
from lossc.codegen.c_tiles import LANE_TYPES, get_tile, put_tile
from lossc.ir.nodes import is_group
from lossc.schedule import loops as ir
from lossc.schedule.reuse import deferred_writes


class StripPrinter(BandPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        self.strips: dict[ir.Read | ir.Write, str] = {}
        self.deferred = deferred_writes(kernel, block.schedule.real)
        rows = kernel.written("row")
        self.own_rows = {  # those that only hold a waiting result, with their sizes
            row: f"lc_room_to_defer({self._debt_shape(write)})"
            for write, (row, _) in self.deferred.items()
            if row not in rows
        }
        self.scratch_bytes = " + ".join(self.own_rows.values())  # for each thread, besides its rows

    def own_scratch(self) -> str:
        return f"p->{self.kernel.name}_scratch + thread * LC_SPACED({self.scratch_bytes})"

    def _debt_shape(self, write: ir.Write) -> str:
        buffers = write.access.buffer, self.deferred[write][0]
        return ", ".join([*map(self.block.cells, buffers), self.lane_stride(write.access)])

    def open_debts(self) -> None:
        """A large result's row waits in a buffer, and goes out while the next row is computed."""
        start = self.own_scratch()
        for row, size in self.own_rows.items():
            self.line(f"char *const {row.name} = {start};")
            start = f"{row.name} + {size}"
        for write, (row, _) in self.deferred.items():
            is_worth = self.own_rows.get(row) or f"lc_is_worth_deferring({self._debt_shape(write)})"
            self.line(f"const int {row.name}_defers = {is_worth} > 0;")
            self.line(f"lc_debt {row.name}_debt = {{0}};")

    def pay_debts(self, loop: ir.Loop) -> None:
        for row, payer in self.deferred.values():
            if payer is loop:
                self.line(f"lc_pay(&{row.name}_debt, LC_COPIES);")

    def defer(self, loop: ir.Loop) -> None:
        for write, (row, _) in self.deferred.items():
            if write in loop.body:
                with self.braces(f"if ({row.name}_defers)"):
                    self.line(f"const int64_t {loop.counter.name} = 0;")
                    where = f"{self.start(write.access)}, {row.name}, {self.block.cells(row)}"
                    self.line(f"{row.name}_debt = lc_defer({where}, LC_COPIES);")

    def settle_debts(self) -> None:
        for row, _ in self.deferred.values():
            self.line(f"if ({row.name}_defers) lc_settle({row.name}_debt);")

    def pieced_moves(self, loop: ir.Loop) -> list[tuple[ir.Read | ir.Write, int]]:
        """The accesses in which the loop walks a group, each with that dimension."""
        return [
            (s, dim)
            for s in ir.walk(loop.body)
            if isinstance(s, ir.Read | ir.Write)
            for dim, place in enumerate(s.access.places)
            if place.counter is loop.counter and self.block.is_pieced(s.access.buffer, dim)
        ]

    def find_origins(self, loop: ir.Loop) -> None:
        """Where each array would start if the block's first run went all the way back."""
        first = f"{loop.counter.name}_first"
        for buffer, dim in dict.fromkeys((m.access.buffer, d) for m, d in self.pieced_moves(loop)):
            offset, stride = self.block.offset(buffer, dim, first), self.block.stride(buffer, dim)
            origin = self.origin(buffer, dim, loop.counter)
            self.line(f"const int64_t {origin} = {offset} - {first} * {stride};")

    def buffered_moves(self, loop: ir.Loop) -> list[tuple[ir.Read | ir.Write, int]]:
        return self.pieced_moves(loop)

    def spans_runs(self, loop: ir.Loop) -> str:
        """The condition on which the loop's blocks span a group's runs, if they ever can."""
        moves = [move for move, _ in self.buffered_moves(loop)]
        can = bool(self.pieced_moves(loop) and loop.counter.is_lanes) and all(
            move in loop.body and move.access.is_direct and moves.count(move) == 1 for move in moves
        )
        return f"lc_has_short_runs(&{self.block.pieces(loop.counter.size)})" if can else ""

    @contextlib.contextmanager
    def in_runs(self, loop: ir.Loop) -> Iterator[None]:
        """Around a block's steps, brings uneven arrays into buffers and out of them."""
        moves = self.buffered_moves(loop) if self.spans_runs(loop) else []
        name, drains = loop.counter.name, []
        for number, (access, dim) in enumerate({m.access: dim for m, dim in moves}.items()):
            run, size = f"{name}_run{number}", item_bytes(access.buffer)
            strides = self.block.strides(access.buffer, dim)
            group = f"&{self.block.pieces(loop.counter.size)}, {strides}"
            array = self._without(access, dim)
            start = f"{array} + {self.block.offset(access.buffer, dim, f'{name}_first')}"
            copy = f"{size}({run}_buffer, {array}, {group}, {name}_first, {name}_end);"
            kinds = {type(move) for move, _ in moves if move.access == access}
            self.line(f"char {run}_buffer[LC_STRIP * {size}] LC_ALIGNED;")
            self.line(f"lc_run {run} = {{{start}, {strides}[0]}};")
            with self.braces(f"if (LC_RARELY(lc_needs_buffer({group})))"):
                self.line(f"{run} = (lc_run){{{run}_buffer, {size}}};")
                if ir.Read in kinds:
                    self.line(f"lc_gather_{copy}")
            if ir.Write in kinds:
                is_last = " && sweep" * self.waits_for_last_sweep(access)
                drains.append(f"if ({run}.start == {run}_buffer{is_last}) lc_scatter_{copy}")
            self.runs[access] = run
        yield
        for drain in drains:
            self.line(drain)
        for move, _ in moves:
            self.runs.pop(move.access, None)

    def _without(self, access: ir.Access, dim: int) -> str:
        """The address at which one dimension's subscript is 0."""
        return self.address(
            access, lambda own, place: "0" if own == dim else self._offset(access, own, place, "0")
        )

    @contextlib.contextmanager
    def in_strips(self, loop: ir.Loop) -> Iterator[None]:
        name, flushes = loop.counter.name, []
        moves = [
            move
            for move in (loop.body if loop.counter.is_lanes else ())
            if isinstance(move, ir.Read | ir.Write) and self.has_strip(move)
        ]
        if moves:
            self.line(f"const int64_t {name} = {name}_first, live = {name}_end - {name};")
        for number, move in enumerate(moves):
            buffer, strip = move.access.buffer, f"{name}_strip{number}"
            lane, storage = LANE_TYPES[buffer.kind], f"{buffer.kind}_{buffer.dtype}"
            start, stride = self.start(move.access), self.lane_stride(move.access)
            if isinstance(move, ir.Read):
                start, stride = self.banded(move.access, f"{strip}_run")
            elif move in self.deferred:
                row = self.deferred[move][0].name
                start = f"{row}_defers ? {row} + {name} * sizeof({lane}) : {start}"
            whole = "(live + LC_TILE - 1) & -LC_TILE"
            has_room = "" if is_group(loop.counter.size) else self._has_room(move)
            operands = f"{start}, {stride}, {f'{has_room} ? {whole} : ' * bool(has_room)}live"
            operands += f", {strip}_spare, {whole}"
            self.line(f"{lane} {strip}_spare[LC_STRIP] LC_ALIGNED;")
            if isinstance(move, ir.Read):
                is_checked = any(place.is_checked for place in move.access.places)
                bounds = f"{self.reach(move.access)}, " if is_checked else ""
                source = f"lc_source{'_within' * bool(bounds)}_{storage}({bounds}{operands})"
                self.line(f"const {lane} *const {strip} = {source};")
                for owed, payer in self.deferred.values():
                    if payer is loop:
                        self.line(f"lc_outrun(&{owed.name}_debt, {strip}, LC_COPIES);")
            else:
                self.line(f"{lane} *const {strip} = lc_target_{storage}({operands});")
                guard = "if (sweep) " * self.waits_for_last_sweep(move.access)
                flushes.append(f"{guard}lc_flush_{storage}({operands});")
            if isinstance(move, ir.Write) and (flag := self._streams_at_once(move)):
                can = f"{strip} != {strip}_spare && lc_can_stream({flag}, {strip})"
                self.line(f"const int {strip}_streams = {can};")
            self.strips[move] = strip
        yield
        for flush in flushes:
            self.line(flush)

    def _has_room(self, move: ir.Read | ir.Write) -> str:
        """The condition on which a ragged end may be taken as a whole tile, without a copy."""
        access, buffer = move.access, move.access.buffer
        if buffer.role == "row":  # it is padded
            return "1"
        if isinstance(move, ir.Write):
            return f"{self.deferred[move][0].name}_defers" if move in self.deferred else ""
        dims = {place.counter: dim for dim, place in enumerate(access.places)}
        row = next((own.counter for own in self.loops[-2::-1] if own.counter in dims), None)
        is_plain = access.is_direct and len(dims) == len(access.places)
        if not (row and is_plain) or row.is_lanes:
            return ""
        strides = self.block.stride(buffer, dims[row]), self.lane_stride(access)
        length = self.block.extent(self.loops[-1].counter.size)
        has_next = f"LC_RARELY(live < LC_TILE) && {row.name} + 1 < {row.name}_end"
        return f"{has_next} && lc_runs_into_next_row({', '.join(strides)}, {length})"

    def has_strip(self, move: ir.Read | ir.Write) -> bool:
        access = move.access
        is_known = access.is_direct or (access.is_a_run and isinstance(move, ir.Read))
        is_a_lanes_own = access.buffer.role == "bins" and self.kernel.is_across_rows
        return (
            is_known
            and access.is_varying
            and not (access.buffer.role == "partial" or is_a_lanes_own)
        )

    def _streams_at_once(self, write: ir.Write) -> str | None:
        flag = self.large.get(write.access)
        if flag and write in self.deferred:
            row = self.deferred[write][0]
            return f"{flag} && !{row.name}_defers" if row in self.own_rows else None
        return flag

    def is_cached(self, move: ir.Read | ir.Write) -> str:
        """The condition for an access to go through the cache, if it has one."""
        flag = self.large.get(move.access)
        if isinstance(move, ir.Write) and move in self.deferred:
            row = self.deferred[move][0]
            return f"!({row.name}_defers{f' | {flag}' * bool(flag and row in self.own_rows)})"
        return f"!lc_can_stream({flag}, {self.start(move.access)})" if flag else ""

    def _tile(self, move: ir.Read | ir.Write) -> str:
        name = self.loops[-1].counter.name
        return f"{self.strips[move]} + ({name} - {name}_first)"

    def get_from_strip(self, read: ir.Read) -> None:
        self.tiles[read.var] = get_tile(read.var.kind, self._tile(read))

    def put_in_strip(self, write: ir.Write) -> None:
        tile, vector = self._tile(write), self.vector(write.value)
        put = put_tile(write.value.kind, tile, vector)
        if self._streams_at_once(write):
            stream = f"lc_stream((char *)({tile}) + u * LC_BYTES, {vector})"
            self.line(f"if ({self.strips[write]}_streams) LC_ALL({stream});")
            put = f"else {put}"
        self.line(put)
