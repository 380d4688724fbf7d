"""Prints a kernel whose lanes are rows as C, with its arrays' rows turned into *panels*.

A panel is a thread's copy of a block of rows, in which each column is contiguous. Short rows are
transposed into it, and columns that lie far apart, in the same cache sets, are copied in long runs.
"""

from __future__ import annotations

from collections.abc import Container

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.c_kernel import CPrinter
from lossc.codegen.c_tiles import LANE_TYPES, VECTOR_TYPES
from lossc.ir.nodes import is_group
from lossc.schedule import loops as ir


def _panel_moves(kernel: ir.Kernel) -> list[tuple[ir.Read | ir.Write, ir.Counter]]:
    """The accesses to whole rows of arguments, each with the counter along the row."""
    if not kernel.is_across_rows or kernel.written("carry"):
        return []
    found = []
    for loop in kernel.inner_loops:
        for move in loop.body:
            if isinstance(move, ir.Read | ir.Write) and move.access.buffer.role == "argument":
                own = [p.counter for p in move.access.places if p.counter not in kernel.outer[:-1]]
                is_row = len(own) == 2 and {*own} == {kernel.outer[-1], loop.counter}
                if is_row and move.access.is_direct and not is_group(loop.counter.size):
                    found.append((move, loop.counter))
    return found


class PanelPrinter(CPrinter):
    @staticmethod
    def suits(kernel: ir.Kernel) -> bool:
        return bool(_panel_moves(kernel))

    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        moves = _panel_moves(kernel)
        self.along = {move.access: counter for move, counter in moves}
        self.results = [move.access for move, _ in moves if isinstance(move, ir.Write)]
        self.panels = {access: f"panel{number}" for number, access in enumerate(self.along)}
        self.scratch_bytes = " + ".join(map(self._bytes, self.panels))

    def _bytes(self, access: ir.Access) -> str:
        columns = self.block.extent(self.along[access].size)
        return f"{columns} * LC_PITCH({LANE_TYPES[access.buffer.kind]})"

    def text(self) -> str:
        start = f"p->{self.kernel.name}_scratch + thread * ({self.scratch_bytes})"
        for access, panel in self.panels.items():
            self.line(f"char *const {panel}_memory = {start};")
            start = f"{panel}_memory + {self._bytes(access)}"
        return super().text() + "\n  lc_finish_streaming();" * bool(self.results)

    def block_length(self, loop: ir.Loop) -> str:
        return "LC_PANEL" if loop.counter.is_lanes else super().block_length(loop)

    def steps(self, loop: ir.Loop, head: str, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        for access, panel in self.panels.items() if loop.counter.is_lanes else ():
            self.line(f"lc_panel {panel};")
            fills = int(access not in self.results)
            self._move(access, f"{panel} = lc_open", f"{panel}_memory", f", {fills}")
        super().steps(loop, head, pieced)
        for access in self.results if loop.counter.is_lanes else ():
            panel = f"{self.panels[access]}.start"
            self._move(access, "lc_drain", panel, f", {self._is_streamed(access)}")

    def _strides(self, access: ir.Access) -> tuple[str, str]:
        """Between rows, and along one."""
        dims = {place.counter: dim for dim, place in enumerate(access.places)}
        row, column = self.kernel.outer[-1], self.along[access]
        return self.block.stride(access.buffer, dims[row]), self.block.stride(
            access.buffer, dims[column]
        )

    def _is_streamed(self, access: ir.Access) -> str:
        rows, columns = (
            self.block.extent(c.size) for c in (self.kernel.outer[-1], self.along[access])
        )
        return f"lc_is_worth_streaming({self._strides(access)[0]}, {rows}, {columns})"

    def _move(self, access: ir.Access, function: str, panel: str, more: str) -> None:
        row, column, buffer = self.kernel.outer[-1].name, self.along[access], access.buffer
        with self.braces(""):
            self.line(f"const int64_t {row} = {row}_first, {column.name} = 0;")
            array = f"{self.start(access)}, {', '.join(self._strides(access))}"
            shape = f"{row}_end - {row}, {self.block.extent(column.size)}"
            self.line(f"{function}_{buffer.kind}_{buffer.dtype}({panel}, {array}, {shape}{more});")

    def _cell(self, access: ir.Access, column: str, lane: str = "") -> str:
        row, panel = self.kernel.outer[-1].name, self.panels[access]
        place = f"({row} - {row}_first{lane}) * sizeof({LANE_TYPES[access.buffer.kind]})"
        return f"{panel}.start + {column} * {panel}.pitch + {place}"

    def read(self, var: ir.Var, access: ir.Access) -> None:
        if access not in self.panels:
            super().read(var, access)
            return
        cell = self._cell(access, self.along[access].name)
        self.tiles[var] = f"lc_get_{VECTOR_TYPES[var.kind][3:]}({cell}, u)"

    def element(self, access: ir.Access) -> str:
        """A gather within the row finds it in the panel."""
        for panel, counter in self.along.items():
            if panel.buffer is access.buffer:
                pairs = [(a, b) for a, b in zip(panel.places, access.places, strict=True) if a != b]
                if len(pairs) == 1 and pairs[0][0].counter is counter and not pairs[0][1].counter:
                    cell = self._cell(panel, self.subscript(pairs[0][1], "l"), " + l")
                    return f"LC_LANE({LANE_TYPES[access.buffer.kind]}, {cell})"
        return super().element(access)

    def write(self, access: ir.Access, value: ir.Var) -> None:
        if access not in self.panels:
            super().write(access, value)
            return
        cell = self._cell(access, self.along[access].name)
        self.line(
            f"LC_ALL(lc_put_{VECTOR_TYPES[value.kind][3:]}({cell}, u, {self.vector(value)}));"
        )

    def prefetch(self, loop: ir.Loop, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        """Fetches the next block's inputs, and this block's results."""
        super().prefetch(loop, pieced)
        own = [access for access, counter in self.along.items() if counter is loop.counter]
        for access in self.fetched_by(loop, reversed(own)):
            across, along = self._strides(access)
            ahead = f"lc_tile_share({across}, {along}, {loop.counter.name}, LC_TILE)"
            is_result = access in self.results
            ahead += "" if is_result else f" + LC_PANEL * {across}"
            fetch = f"lc_prefetch({self.start(access)}, {ahead}, LC_TILE * {item_bytes(access.buffer)});"
            self.line(f"if (!{self._is_streamed(access)}) " * is_result + fetch)
