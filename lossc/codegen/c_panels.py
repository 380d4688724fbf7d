"""Prints a kernel whose lanes are rows as C, with its arrays' rows turned into panels.

Short rows are transposed into them. Columns that lie far apart, in the same cache sets, are copied
in long runs, and a large result's go out during the next block's costliest pass.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.c_kernel import CPrinter
from lossc.codegen.c_tiles import LANE_TYPES, get_tile, put_tile
from lossc.schedule import loops as ir
from lossc.schedule.cost import cost_of
from lossc.schedule.panels import Panel, find_panels, panel_of, passes_until_written


class PanelPrinter(CPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        found = find_panels(kernel, block.schedule)
        self.results = [panel for panel, is_written in found.items() if is_written]
        self.panels = {panel: f"panel{number}" for number, panel in enumerate(found)}
        self.scratch_bytes = " + ".join(map(self._bytes, self.panels))
        self.row = kernel.outer[-1]
        self.unfetched = set(self.panels)
        self.payers = {
            panel: max(passes, key=lambda loop: cost_of(loop.body))
            for panel in self.results
            if panel.buffer.dtype == block.schedule.real
            if (passes := passes_until_written(panel, kernel))
        }

    def open_debts(self) -> None:
        for panel in self.payers:
            name = self.panels[panel]
            self.line(f"lc_owed {name}_owed = {{0}};")
            self.line(f"lc_debt {name}_debt = {{0}};")
            self.line(f"lc_real {name}_staged[LC_STAGED + LC_SIDE] LC_ALIGNED;")

    def pay_debts(self, loop: ir.Loop) -> None:
        for panel in (panel for panel, payer in self.payers.items() if payer is loop):
            name, row, column = self.panels[panel], self.row.name, loop.counter.name
            tile = f"{self._waiting(panel)}, {column}, {row} - {row}_first, LC_COPIES"
            self.line(f"if ({name}_owed.to) lc_pay_column({name}_owed, {tile});")
            self.line(f"lc_pay(&{name}_debt, LC_COPIES);")

    def settle_debts(self) -> None:
        for panel in self.payers:
            name = self.panels[panel]
            self.line(f"if ({name}_owed.to) {self._settled(panel)};")
            self.line(f"if ({name}_debt.left) lc_settle({name}_debt);")

    def _waiting(self, panel: Panel) -> str:
        return f"{self.panels[panel]}_memory, {self._along(panel)[0]}, panel_rows"

    def _settled(self, panel: Panel) -> str:
        block = f"{self._waiting(panel)}, {self._columns(panel)}"
        return f"lc_settle_columns({self.panels[panel]}_owed, {block})"

    def _meet_block(self, panel: Panel) -> None:
        owed, row = f"{self.panels[panel]}_owed", self.row.name
        with self.braces(f"if ({owed}.to)"):
            self.line(f"const int64_t {row} = {row}_first;")
            block = f"{self._row_start(panel)}, {self._waiting(panel)}, {self._columns(panel)}"
            met = f"lc_meet_block({owed}, {block})"
            self.line(f"{owed} = is_whole ? {met} : {self._settled(panel)};")

    def _sizes(self, panel: Panel) -> list[str]:
        return [self.block.extent(panel.buffer.dims[dim]) for dim in panel.dims]

    def _columns(self, panel: Panel) -> str:
        return " * ".join(self._sizes(panel))

    def _bytes(self, panel: Panel) -> str:
        return f"({self._columns(panel)} + LC_SIDE) * LC_PITCH({LANE_TYPES[panel.buffer.kind]})"

    def _across(self, panel: Panel) -> str:
        return self.block.stride(panel.buffer, panel.lanes_dim)

    def _along(self, panel: Panel) -> list[str]:
        return [self.block.stride(panel.buffer, dim) for dim in panel.dims]

    def text(self) -> str:
        # A waiting result needs a gap before its first column too, which a panel ends in.
        start = self.own_scratch() + " + 64" * (next(iter(self.panels)) in self.payers)
        for panel, name in self.panels.items():
            self.line(f"char *const {name}_memory = {start};")
            start = f"{name}_memory + {self._bytes(panel)}"
        columns = " + ".join(map(self._columns, self.panels))
        lead = self._across(next(iter(self.panels)))
        self.line(f"const int64_t panel_rows = lc_panel_rows({columns}, {lead});")
        for panel in self.results:
            self.line(f"const int {self.panels[panel]}_streams = {self._is_streamed(panel)};")
        return super().text() + "\n  lc_finish_streaming();" * bool(self.results)

    def skip_unwanted(self, loop: ir.Loop) -> None:
        panels, self.panels = self.panels, {}  # they are not filled yet
        super().skip_unwanted(loop)
        self.panels = panels

    def block_length(self, loop: ir.Loop) -> str:
        return "panel_rows" if loop.counter.is_lanes else super().block_length(loop)

    def steps(self, loop: ir.Loop, head: str, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        if not loop.counter.is_lanes:
            super().steps(loop, head, pieced)
            return
        for panel, name in self.panels.items():
            lane = LANE_TYPES[panel.buffer.kind]
            self.line(f"lc_panel {name} = {{{name}_memory, LC_PITCH({lane})}};")
            self._open(panel)
        self.line(
            f"const int is_whole = {self.row.name}_end - {self.row.name}_first == panel_rows;"
        )
        for panel in self.payers:
            self._meet_block(panel)
        super().steps(loop, head, pieced)
        for panel in self.results:
            self._close(panel)

    def _open(self, panel: Panel) -> None:
        name = self.panels[panel]
        if len(panel.dims) == 1:
            ways = f", 0, {name}_streams" if panel in self.results else ", 1, 0"
            self._move(panel, f"{name} = lc_open", ways)
        elif panel not in self.results:
            self._move(panel, "lc_fill", "")

    def _close(self, panel: Panel) -> None:
        name, row = self.panels[panel], self.row.name
        if panel not in self.payers:
            self._move(panel, "lc_drain", f", {name}_streams")
            return
        start, along = self._row_start(panel), self._along(panel)[0]
        block = (
            f"{start}, {self._across(panel)}, {along}, {row}_end - {row}, {self._columns(panel)}"
        )
        defer = f"lc_defer_rows(&{name}_debt, {name}_staged, {name}, {block})"
        with self.braces(""):
            self.line(f"const int64_t {row} = {row}_first;")
            is_owed = f"is_whole && {self._has_far_columns(panel)}"
            owed = f"(lc_owed){{{is_owed} ? {start} : NULL, {name}_owed.goes_on, 0}}"
            self.line(f"{name}_owed = {owed};")
            with self.braces(f"if (!{name}_owed.to && !({name}_streams && {defer}))"):
                self._move(panel, "lc_drain", f", {name}_streams")

    def _shape(self, panel: Panel) -> str:
        array = self.block.pointers[panel.buffer], self._across(panel), self._along(panel)[-1]
        return "p->" + ", ".join([*array, self.block.cells(panel.buffer), self._columns(panel)])

    def _has_far_columns(self, panel: Panel) -> str:
        return f"lc_is_worth_streaming({self._shape(panel)}, {int(panel in self.payers)})"

    def _is_streamed(self, panel: Panel) -> str:
        if panel.buffer.dtype != self.block.schedule.real:
            return self._has_far_columns(panel)
        return f"{self._has_far_columns(panel)} || lc_can_stream_rows({self._shape(panel)})"

    def _row_start(self, panel: Panel, without: int | None = None) -> str:
        access = ir.Access(panel.buffer, tuple(place or ir.Place(None) for place in panel.rows))

        def offset(dim: int, place: ir.Place) -> str:
            has_one = place.counter and dim != without
            return self._offset(access, dim, place, "0") if has_one else "0"

        return self.address(access, offset)

    def _move(self, panel: Panel, function: str, more: str) -> None:
        """Copies between a block of rows and its panel."""
        row = self.row.name
        rows = f"{self._across(panel)}, {self._along(panel)[-1]}, {row}_end - {row}"
        self._by_even_columns(
            panel, function, lambda at: f"{self._row_start(panel)}{at}, {rows}", more
        )

    def _by_even_columns(
        self, panel: Panel, function: str, rows_at: Callable[[str], str], more: str
    ) -> None:
        row, name = self.row.name, self.panels[panel]
        sizes, along = self._sizes(panel), self._along(panel)
        function += f"_{panel.buffer.kind}_{panel.buffer.dtype}"
        with self.braces(""):
            self.line(f"const int64_t {row} = {row}_first;")
            if len(sizes) == 1:
                self.line(f"{function}({name}.start, {rows_at('')}, {sizes[0]}{more});")
                return
            lists = ", ".join(f"{{{', '.join(reversed(each))}}}" for each in (sizes, along))
            self.line(
                f"const struct {{ int64_t sizes[{len(sizes)}], strides[{len(sizes)}]; }} dims = {{{lists}}};"
            )
            dims = f"{len(sizes)}, dims.sizes, dims.strides"
            head = f"int64_t first = 0, run = lc_even_columns({dims})"
            with self.braces(f"for ({head}; first < {self._columns(panel)}; first += run)"):
                rows = rows_at(f" + lc_column_offset({dims}, first)")
                self.line(f"{function}({name}.start + first * {name}.pitch, {rows}, run{more});")

    def _column(self, access: ir.Access, panel: Panel, lane: str) -> str:
        first, *rest = (self.subscript(access.places[dim], lane) for dim in panel.dims)
        for size, subscript in zip(self._sizes(panel)[1:], rest, strict=True):
            first = f"({first} * {size} + {subscript})"
        return first

    def _cell(self, access: ir.Access, lane: str = "0") -> str | None:
        """Where the access finds its element, if that is in a panel."""
        if (panel := panel_of(access, self.kernel)) not in self.panels:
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

    def read_each_lane(self, access: ir.Access, into: str) -> None:
        """Labels pick among a few columns faster by comparing."""
        panel = panel_of(access, self.kernel)
        match [access.places[dim] for dim in panel.dims]:
            case [ir.Place(counter=None, offset=ir.Var(is_varying=True) as label)] if (
                panel in self.panels and access.buffer.kind == "float"
            ):
                name, row, columns = self.panels[panel], self.row.name, self._columns(panel)
                tile = f"{name}.start + ({row} - {row}_first) * sizeof(lc_real), {name}.pitch"
                pick = f"lc_pick_columns({into}, {tile}, {columns}, {label.name}, LC_COPIES);"
                self.line(f"if ({columns} <= LC_FEW_TO_PICK) {pick}")
                with self.braces("else"):
                    super().read_each_lane(access, into)
            case _:
                super().read_each_lane(access, into)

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
                if p.is_spanned_by(loop)
            ]
            return self.fetched_by(loop, walks)
        walked = {
            panel: move.access
            for move in loop.body
            if isinstance(move, ir.Read | ir.Write) and move.access.is_direct
            if (panel := panel_of(move.access, self.kernel)) in self.unfetched
            if {move.access.places[dim].counter for dim in panel.dims} == counters
        }
        self.unfetched -= walked.keys()
        return list(walked.values())

    def prefetch(self, loop: ir.Loop, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        """Fetches this block's results and the next one's inputs, or far columns two blocks ahead."""
        super().prefetch(loop, pieced)
        for access in self._to_fetch(loop):
            panel, size = panel_of(access, self.kernel), item_bytes(access.buffer)
            across, along = self._across(panel), self._along(panel)[-1]
            is_far = f"{across} == {size}"
            column = self._column(access, panel, "0")
            ahead = f"lc_tile_share({across}, {along}, {column}, LC_TILE)"
            if panel not in self.results:
                ahead += f" + ({is_far} ? 2 : 1) * panel_rows * {across}"
            tile = f"{self.start(access)}, {ahead}, LC_TILE * {size}"
            self._fetch(panel, column, f"lc_prefetch_tile({tile}, {is_far});")

    def _fetch(self, panel: Panel, column: str, fetch: str) -> None:
        self.line(f"if (!{self.panels[panel]}_streams) " * (panel in self.results) + fetch)
