"""Prints folds as C. A float sum or a count adds up a block in narrow lanes, and the blocks in wide ones."""

from __future__ import annotations

from lossc.codegen.block import STORAGE_TYPES
from lossc.codegen.c_sums import SumPrinter
from lossc.codegen.c_tiles import SPLAT, VECTOR_TYPES
from lossc.codegen.printer import neutral
from lossc.schedule import loops as ir


def is_float_sum(fold: ir.Fold) -> bool:
    return (fold.op, fold.var.kind) == ("sum", "float")


class FoldPrinter(SumPrinter):
    def _has_draft(self, buffer: ir.Buffer) -> bool:
        return buffer.is_folded and bool(self.kernel.outer)

    def open_slot(self, buffer: ir.Buffer, slot: str) -> None:
        if self._has_draft(buffer):
            name, cells = buffer.name, self.block.cells(buffer)
            self.line(f"char *const {name}_slot = {slot};")
            self.line(f"{STORAGE_TYPES[buffer.dtype][0]} {name}_draft[LC_DRAFT_CELLS] LC_ALIGNED;")
            slot = f"lc_open_{buffer.op}_{buffer.kind}({name}_slot, {name}_draft, {cells}, queue)"
        super().open_slot(buffer, slot)

    def hand_in_drafts(self) -> None:
        for buffer in filter(self._has_draft, self.kernel.written("partial")):
            operands = f"{buffer.name}_slot, {buffer.name}, {self.block.cells(buffer)}"
            self.line(f"lc_hand_in_{buffer.op}_{buffer.kind}({operands});")

    def _counted(self, fold: ir.Fold) -> ir.Var | None:
        """The condition, if the fold counts the lanes in which one holds."""
        let = self.lets.get(fold.value)
        if not (let and (fold.op, fold.var.kind, let.op) == ("sum", "int", "select")):
            return None
        is_count = [self.constants.get(arg) for arg in let.args[1:]] == [1, 0]
        return let.args[0] if is_count and let.var.is_varying else None

    def at_stage(self, var: ir.Var, stage: str) -> str:
        return f"{var.name}_{stage}" + "[u]" * var.is_varying

    def start_fold(self, fold: ir.Fold, counter: ir.Counter) -> None:
        var, nothing = fold.var, f"{SPLAT[fold.var.kind]}({neutral(fold.op, fold.var.kind)})"
        type_, start = (
            ("lc_wide", "(lc_wide){0}") if is_float_sum(fold) else (VECTOR_TYPES[var.kind], nothing)
        )
        self.declare(type_, f"{var.name}_all", var.is_varying, start)
        if is_float_sum(fold) and not counter.is_lanes:
            self.assign(var, "lc_splat(0)")

    def start_block(self, fold: ir.Fold) -> None:
        name, is_varying = f"{fold.var.name}_part", fold.var.is_varying
        if is_float_sum(fold):
            self.declare("lc_vec", name, is_varying, "lc_splat(0)")
        elif self._counted(fold):
            self.declare("lc_mask", name, is_varying, "lc_flag(0)")

    def fold(self, fold: ir.Fold) -> None:
        var, is_along = fold.var, self.loops[-1].counter.is_lanes
        if holds := self._counted(fold):
            step = f"{self.at_stage(var, 'part')} -= {self.name(holds)}"  # true is -1
            self.each(True, f"{step} & lc_first_lanes(LC_LIVE)" if is_along else step)
            return
        v = "v" * (var.kind == "int")
        join = f"lc_{v}{'add' if fold.op == 'sum' else fold.op}"
        total = self.at_stage(var, "part" if is_float_sum(fold) else "all")
        condition = f"LC_RARELY({self.truth(fold.when)})" if fold.when else "1"
        if not is_along:
            step = f"{total} = {join}({self.vector(fold.value)}, {total})"
            self.line(
                f"{f'if ({condition}) ' * bool(fold.when)}{f'LC_ALL({step})' if var.is_varying else step};"
            )
            return
        with self.braces(f"if ({condition})" if fold.when else ""):
            self.declare(VECTOR_TYPES[var.kind], "terms", True, self.vector(fold.value))
            dead = f"lc_{v}live(terms[u], LC_LIVE, {neutral(fold.op, var.kind)})"
            self.line(f"if (LC_RARELY(live < LC_TILE)) LC_ALL(terms[u] = {dead});")
            self.line(f"{total} = {join}(LC_JOINED({join}, terms), {total});")

    def add_block(self, fold: ir.Fold, counter: ir.Counter, is_first: str, is_last: str) -> None:
        """Adds a block's sum to the wide one, which a short row can do without."""
        total = fold.var
        whole, part = self.at_stage(total, "all"), self.at_stage(total, "part")
        if self._counted(fold):
            self.each(total.is_varying, f"{whole} = lc_vadd({whole}, lc_vwiden({part}))")
        if not is_float_sum(fold):
            return
        add = f"{whole} = lc_wide_add({whole}, {part})"
        if counter.is_lanes:
            self.each(total.is_varying, add)
            return
        with self.braces(f"if ({is_first} && {is_last})"):
            self.each(total.is_varying, f"{self.name(total)} = {part}")
        with self.braces("else"):
            self.each(total.is_varying, add)
            with self.braces(f"if ({is_last})"):
                self.each(total.is_varying, f"{self.name(total)} = lc_wide_narrow({whole})")

    def finish_fold(self, fold: ir.Fold, counter: ir.Counter) -> None:
        var, total = fold.var, self.at_stage(fold.var, "all")
        if is_float_sum(fold):
            if counter.is_lanes:
                self.assign(var, f"lc_wide_across({total})")
        elif counter.is_lanes:
            self.assign(var, f"lc_{'v' * (var.kind == 'int')}across_{fold.op}({total})")
        else:
            self.assign(var, f"lc_vlane({total}, 0)" if self.type_of(var) == "int64_t" else total)
