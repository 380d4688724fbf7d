"""Prints a kernel with panels whose blocks may span several short runs of a group.

Those come from a small image for each sample, or from short sequences that are sliced.
"""

from __future__ import annotations

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.c_panels import PanelPrinter
from lossc.schedule import loops as ir
from lossc.schedule.panels import Panel, panel_of


def panel_printer(kernel: ir.Kernel, block: Block) -> PanelPrinter:
    joining = JoinPrinter(kernel, block)
    return joining if joining.spans_runs(kernel.row_loop) else PanelPrinter(kernel, block)


class JoinPrinter(PanelPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        self.joined = set(self.panels)  # they stay known while a probe hides the panels

    def buffered_moves(self, loop: ir.Loop) -> list[tuple[ir.Read | ir.Write, int]]:
        moves = super().buffered_moves(loop)
        return [move for move in moves if panel_of(move[0].access, self.kernel) not in self.joined]

    def _group(self, panel: Panel) -> str:
        strides = self.block.strides(panel.buffer, panel.lanes_dim)
        return f"&{self.block.pieces(self.row.size)}, {strides}"

    def _runs(self, panel: Panel, first: str, at: str = "") -> str:
        array, row = self._row_start(panel, without=panel.lanes_dim) + at, self.row.name
        return f"(lc_runs){{{array}, {self._group(panel)}, {row}_{first}, {row}_end}}"

    def text(self) -> str:
        for panel in self.panels:
            self.line(f"const int {self._joins(panel)} = lc_needs_buffer({self._group(panel)});")
        return super().text()

    def _joins(self, panel: Panel) -> str:
        return f"{self.panels[panel]}_joins"

    def _is_streamed(self, panel: Panel) -> str:
        return f"!{self._joins(panel)} && ({super()._is_streamed(panel)})"

    def _join(self, panel: Panel, function: str) -> None:
        along = self._along(panel)[-1]
        self._by_even_columns(
            panel, function, lambda at: f"{self._runs(panel, 'first', at)}, {along}", ""
        )

    def _open(self, panel: Panel) -> None:
        name, is_result = self.panels[panel], panel in self.results
        row_bytes = f"{self._columns(panel)} * {item_bytes(panel.buffer)}"
        self.line(f"const char *{name}_next = NULL;")
        with self.braces(f"if (LC_RARELY({self._joins(panel)}))"):
            ahead = self._runs(panel, "first" if is_result else "end")
            self.line(f"{name}_next = lc_runs_ahead({ahead}, {row_bytes});")
            if not is_result:
                self._join(panel, "lc_fill_runs")
        with self.braces("else"):
            super()._open(panel)

    def _close(self, panel: Panel) -> None:
        with self.braces(f"if (LC_RARELY({self._joins(panel)}))", " else"):
            self._join(panel, "lc_drain_runs")
        super()._close(panel)

    def _fetch(self, panel: Panel, column: str, fetch: str) -> None:
        row, size = self.row.name, item_bytes(panel.buffer)
        place = f"({row} - {row}_first) * {self._columns(panel)} + {column} * LC_TILE"
        share = f"{self.panels[panel]}_next, ({place}) * {size}, LC_TILE * {size}"
        self.line(f"if (LC_RARELY({self._joins(panel)})) lc_prefetch_tile({share}, 1); else")
        super()._fetch(panel, column, fetch)
