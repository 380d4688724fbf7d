"""Prints a kernel whose lanes are rows as C, with its arrays' rows turned into *panels*.

A panel is a thread's copy of a block of rows, in which each column is contiguous. Short rows are
transposed into it, and columns that lie far apart, in the same cache sets, are copied in long runs.
A row may span several short dimensions, whose columns are then numbered in row-major order.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.c_kernel import CPrinter
from lossc.codegen.c_tiles import LANE_TYPES, cost_of, get_tile, put_tile
from lossc.ir.nodes import is_group
from lossc.schedule import loops as ir
from lossc.schedule.jobs import is_few


@dataclass(frozen=True)
class Panel:
    buffer: ir.Buffer
    rows: tuple[ir.Place | None, ...]  # the subscripts of a row, with None for each along it

    @property
    def dims(self) -> list[int]:
        return [dim for dim, place in enumerate(self.rows) if place is None]


def _panel_of(access: ir.Access, kernel: ir.Kernel) -> Panel:
    return Panel(
        access.buffer, tuple(p if p.counter in kernel.outer else None for p in access.places)
    )


def find_panels(kernel: ir.Kernel, schedule: ir.Schedule) -> dict[Panel, bool]:
    """The arguments' rows that the kernel walks, and for each whether it is written."""
    if not kernel.is_across_rows or kernel.written("carry"):
        return {}
    found = {}
    for move in ir.walk(kernel.body):
        if not isinstance(move, ir.Read | ir.Write) or move.access.buffer.role != "argument":
            continue
        panel, places = _panel_of(move.access, kernel), move.access.places
        rows = [place for place in panel.rows if place]
        sizes = [panel.buffer.dims[dim] for dim in panel.dims]
        is_block = sum(p.is_lanes for p in rows) == 1 and not any(p.offset for p in rows)
        is_short = all(size in schedule.short or is_few(size) for size in sizes)
        is_walked = len(sizes) == 1 and places[panel.dims[0]].counter is not None
        is_plain = not (move.access.is_gather or any(map(is_group, sizes)))
        is_inside = not any(place.is_checked for place in rows)
        if sizes and is_block and is_plain and is_inside and (is_short or is_walked):
            found[panel] = isinstance(move, ir.Write)
    return found


class PanelPrinter(CPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        found = find_panels(kernel, block.schedule)
        self.results = [panel for panel, is_written in found.items() if is_written]
        self.panels = {panel: f"panel{number}" for number, panel in enumerate(found)}
        self.scratch_bytes = " + ".join(map(self._bytes, self.panels))
        self.row = kernel.outer[-1]
        self.unfetched = set(self.panels)
        self.payers = {panel: loop for panel in self.results if (loop := self._payer(panel))}

    def _payer(self, panel: Panel) -> ir.Loop | None:
        """The pass over the next block in which far columns of a result can go out."""
        (rows,) = (
            s for s in ir.walk(self.kernel.body) if isinstance(s, ir.Loop) and s.counter is self.row
        )
        passes = []
        for loop in (s for s in rows.body if isinstance(s, ir.Loop)):
            if [panel.buffer.dims[dim] for dim in panel.dims] == [
                loop.counter.size
            ] and not loop.when:
                passes.append(loop)
            if any(
                isinstance(s, ir.Write) and s.access.buffer is panel.buffer
                for s in ir.walk(loop.body)
            ):
                break
        is_native = panel.buffer.dtype == self.block.schedule.real
        return max(passes, key=lambda loop: cost_of(loop.body), default=None) if is_native else None

    def open_debts(self) -> None:
        for panel in self.payers:
            self.line(f"char *{self.panels[panel]}_owed = NULL;")

    def pay_debts(self, loop: ir.Loop) -> None:
        for panel in (panel for panel, payer in self.payers.items() if payer is loop):
            name, row, column = self.panels[panel], self.row.name, loop.counter.name
            place = f"({row} - {row}_first) * sizeof(lc_real)"
            to = f"{name}_owed + {column} * {self._along(panel)[0]} + {place} + u * LC_BYTES"
            tile = get_tile("float", f"{name}_memory + {column} * LC_PITCH(lc_real) + {place}")
            self.line(f"if ({name}_owed) LC_ALL(lc_stream({to}, {tile}));")

    def settle_debts(self, unless: str = "0") -> None:
        for panel in self.payers:
            name = self.panels[panel]
            array = f"{name}_owed, sizeof(lc_real), {self._along(panel)[0]}, panel_rows, {self._columns(panel)}"
            with self.braces(f"if ({name}_owed && !({unless}))"):
                self.line(f"lc_drain_float_{panel.buffer.dtype}({name}_memory, {array}, 1);")
                self.line(f"{name}_owed = NULL;")

    def _sizes(self, panel: Panel) -> list[str]:
        return [self.block.extent(panel.buffer.dims[dim]) for dim in panel.dims]

    def _columns(self, panel: Panel) -> str:
        return " * ".join(self._sizes(panel))

    def _bytes(self, panel: Panel) -> str:
        return f"({self._columns(panel)} + LC_SIDE) * LC_PITCH({LANE_TYPES[panel.buffer.kind]})"

    def _across(self, panel: Panel) -> str:
        dim = next(dim for dim, place in enumerate(panel.rows) if place and place.is_lanes)
        return self.block.stride(panel.buffer, dim)

    def _along(self, panel: Panel) -> list[str]:
        return [self.block.stride(panel.buffer, dim) for dim in panel.dims]

    def text(self) -> str:
        start = f"p->{self.kernel.name}_scratch + thread * ({self.scratch_bytes})"
        for panel, name in self.panels.items():
            self.line(f"char *const {name}_memory = {start};")
            start = f"{name}_memory + {self._bytes(panel)}"
        columns = " + ".join(map(self._columns, self.panels))
        self.line(f"const int64_t panel_rows = lc_panel_rows({columns});")
        return super().text() + "\n  lc_finish_streaming();" * bool(self.results)

    def block_length(self, loop: ir.Loop) -> str:
        return "panel_rows" if loop.counter.is_lanes else super().block_length(loop)

    def steps(self, loop: ir.Loop, head: str, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        for panel, name in self.panels.items() if loop.counter.is_lanes else ():
            self.line(
                f"lc_panel {name} = {{{name}_memory, LC_PITCH({LANE_TYPES[panel.buffer.kind]})}};"
            )
            if len(panel.dims) == 1:
                self._move(panel, f"{name} = lc_open", f", {int(panel not in self.results)}")
            elif panel not in self.results:
                self._move(panel, "lc_fill", "")
        is_whole = f"{self.row.name}_end - {self.row.name}_first == panel_rows"
        if loop.counter.is_lanes:
            self.settle_debts(unless=is_whole)
        super().steps(loop, head, pieced)
        for panel in self.results if loop.counter.is_lanes else ():
            name, is_streamed = self.panels[panel], self._is_streamed(panel)
            if panel in self.payers:
                with self.braces(""):
                    self.line(f"const int64_t {self.row.name} = {self.row.name}_first;")
                    array = f"{self._row_start(panel)}, {self._along(panel)[0]}"
                    self.line(
                        f"{name}_owed = {is_whole} && {is_streamed} ? lc_if_aligned({array}) : NULL;"
                    )
            with self.provided(f"!{name}_owed" * (panel in self.payers)):
                self._move(panel, "lc_drain", f", {is_streamed}")

    def _is_streamed(self, panel: Panel) -> str:
        rows = self.block.extent(self.row.size)
        return f"lc_is_worth_streaming({self._across(panel)}, {rows}, {self._columns(panel)})"

    def _row_start(self, panel: Panel) -> str:
        places = tuple(place or ir.Place(None) for place in panel.rows)
        access = ir.Access(panel.buffer, places)
        return self.address(
            access,
            lambda dim, place: self._offset(access, dim, place, "0") if place.counter else "0",
        )

    def _move(self, panel: Panel, function: str, more: str) -> None:
        """Copies between a block of rows and its panel, as many columns at once as are evenly spaced."""
        row, name = self.row.name, self.panels[panel]
        sizes, along = self._sizes(panel), self._along(panel)
        function += f"_{panel.buffer.kind}_{panel.buffer.dtype}"
        strides = f"{self._across(panel)}, {along[-1]}, {row}_end - {row}"
        with self.braces(""):
            self.line(f"const int64_t {row} = {row}_first;")
            if len(sizes) == 1:
                self.line(
                    f"{function}({name}.start, {self._row_start(panel)}, {strides}, {sizes[0]}{more});"
                )
                return
            lists = ", ".join(f"{{{', '.join(reversed(each))}}}" for each in (sizes, along))
            self.line(
                f"const struct {{ int64_t sizes[{len(sizes)}], strides[{len(sizes)}]; }} dims = {{{lists}}};"
            )
            dims = f"{len(sizes)}, dims.sizes, dims.strides"
            head = f"int64_t first = 0, run = lc_even_columns({dims})"
            with self.braces(f"for ({head}; first < {self._columns(panel)}; first += run)"):
                array = f"{self._row_start(panel)} + lc_column_offset({dims}, first)"
                self.line(
                    f"{function}({name}.start + first * {name}.pitch, {array}, {strides}, run{more});"
                )

    def _column(self, access: ir.Access, panel: Panel, lane: str) -> str:
        first, *rest = (self.subscript(access.places[dim], lane) for dim in panel.dims)
        for size, subscript in zip(self._sizes(panel)[1:], rest, strict=True):
            first = f"({first} * {size} + {subscript})"
        return first

    def _cell(self, access: ir.Access, lane: str = "0") -> str | None:
        """Where the access finds its element, if that is in a panel."""
        if (panel := _panel_of(access, self.kernel)) not in self.panels:
            return None
        row, name = self.row.name, self.panels[panel]
        place = f"({row} - {row}_first + {lane}) * sizeof({LANE_TYPES[access.buffer.kind]})"
        return f"{name}.start + {self._column(access, panel, lane)} * {name}.pitch + {place}"

    def has_strip(self, move: ir.Read | ir.Write) -> bool:
        return super().has_strip(move) and not self._cell(move.access)

    def read(self, var: ir.Var, access: ir.Access) -> None:
        if access.is_gather or not (cell := self._cell(access)):
            super().read(var, access)
            return
        if is_inside := self._is_inside(access, "0"):
            cell = f"{is_inside} ? {cell} : lc_no_column"
        self.tiles[var] = get_tile(var.kind, cell)

    def element(self, access: ir.Access) -> str:
        """A gather within the row finds it in the panel."""
        cell = self._cell(access, "l")
        return (
            f"LC_LANE({LANE_TYPES[access.buffer.kind]}, {cell})"
            if cell
            else super().element(access)
        )

    def write(self, access: ir.Access, value: ir.Var) -> None:
        if not (cell := self._cell(access)):
            super().write(access, value)
            return
        self.line(put_tile(value.kind, cell, self.vector(value)))

    def _to_fetch(self, loop: ir.Loop) -> list[ir.Access]:
        """A row's passes share out the panels. Of nested loops, the first that walk one fetch it."""
        counters = {around.counter for around in self.loops} - {*self.kernel.outer}
        if counters == {loop.counter}:
            walks = [
                ir.Access(p.buffer, tuple(place or ir.Place(loop.counter) for place in p.rows))
                for p in reversed(self.panels)
                if [p.buffer.dims[dim] for dim in p.dims] == [loop.counter.size]
            ]
            return self.fetched_by(loop, walks)
        walked = {
            panel: move.access
            for move in loop.body
            if isinstance(move, ir.Read | ir.Write) and move.access.is_direct
            if (panel := _panel_of(move.access, self.kernel)) in self.unfetched
            if {move.access.places[dim].counter for dim in panel.dims} == counters
        }
        self.unfetched -= walked.keys()
        return list(walked.values())

    def prefetch(self, loop: ir.Loop, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        """Fetches the next block's inputs, and this block's results."""
        super().prefetch(loop, pieced)
        for access in self._to_fetch(loop):
            panel = _panel_of(access, self.kernel)
            across, along = self._across(panel), self._along(panel)[-1]
            column = self._column(access, panel, "0")
            ahead = f"lc_tile_share({across}, {along}, {column}, LC_TILE)"
            is_result = panel in self.results
            ahead += "" if is_result else f" + panel_rows * {across}"
            fetch = f"lc_prefetch({self.start(access)}, {ahead}, LC_TILE * {item_bytes(access.buffer)});"
            self.line(f"if (!{self._is_streamed(panel)}) " * is_result + fetch)
