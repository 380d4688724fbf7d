"""Prints the cheap steps of sums that each lane has to itself, as in a distance or a window.

Such a step goes a vector at a time, which leaves the registers to the sums. They would show any
NaN, so they are tested once a block, and not each step's products.
"""

from __future__ import annotations

from collections.abc import Callable

from lossc.codegen.c_halos import HaloPrinter
from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir
from lossc.schedule.cost import cost_of

_CHEAP_STEP = 24  # operations


def has_cheap_sums(loop: ir.Loop) -> bool:
    """True if nothing follows a step's values but its sums."""
    values = [step for step in loop.body if _is_cheap_value(step)]
    rest = loop.body[len(values) :]
    sums = rest[1:] if rest and isinstance(rest[0], ir.Retry) else rest
    is_cheap = not loop.counter.is_lanes and cost_of(loop.body) <= _CHEAP_STEP
    return is_cheap and bool(sums) and all(map(_is_a_lanes_sum, sums))


def _is_cheap_value(step: ir.Statement) -> bool:
    if not isinstance(step, ir.Let | ir.Given | ir.Read):
        return False
    is_costly = isinstance(step, ir.Let) and PRIMITIVES[step.op].is_costly
    return not (is_costly or (step.var.is_varying and step.var.kind == "int"))


def _is_a_lanes_sum(step: ir.Statement) -> bool:
    match step:
        case ir.Fold(op="sum", var=ir.Var(kind="float", is_varying=True)):
            return True
    return False


class SumPrinter(HaloPrinter):
    def cheap_step(self, body: list[ir.Statement]) -> None:
        """Without the guards of "zero wins". Its reads have been located."""
        parts: list[str] = []
        products: dict[ir.Var, str] = {}
        for step in body:
            if isinstance(step, ir.Let | ir.Read) and step.var.is_varying:
                parts.append(self._one_vector(step))
                if isinstance(step, ir.Let) and step.op == "times":
                    products[step.var] = ", ".join(map(self.name, step.args))
            elif isinstance(step, ir.Fold):
                is_fused = self.block.schedule.is_pairing and step.value in products
                head = (
                    f"lc_fma({products[step.value]}"
                    if is_fused
                    else f"lc_add({self.name(step.value)}"
                )
                parts.append(f"{step.var.name}_part[u] = {head}, {step.var.name}_part[u])")
            elif not isinstance(step, ir.Retry):
                self.simple(step)
        self.each(True, "; ".join(parts))
        self.renamed = {}

    def _one_vector(self, step: ir.Let | ir.Read) -> str:
        var = step.var
        if isinstance(step, ir.Let):
            value = self.operation(step)
        else:
            if var not in self.tiles:
                self.read(var, step.access)
            value = self.tiles.get(var, self.name(var))
        self.renamed[var] = f"{var.name}_one"
        return f"const {self.type_of(var)} {var.name}_one = {value}"

    def again_if_nan(self, loop: ir.Loop, guarded_steps: Callable[[], None]) -> None:
        """The lanes that had none keep their bits."""
        if not any(isinstance(step, ir.Retry) for step in loop.body):
            return
        parts = [f"{step.var.name}_part" for step in loop.body if isinstance(step, ir.Fold)]
        with self.braces(f"if (LC_RARELY({self.has_nan(parts)}))"):
            for part in parts:
                self.declare("lc_vec", f"{part}_plain", True, f"{part}[u]")
                self.each(True, f"{part}[u] = lc_splat(0)")
            guarded_steps()
            for part, plain in ((f"{part}[u]", f"{part}_plain[u]") for part in parts):
                self.each(True, f"{part} = lc_select(LC_TEST({plain} == {plain}), {plain}, {part})")
