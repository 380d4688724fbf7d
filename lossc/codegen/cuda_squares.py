"""Prints a pairing's sums as CUDA, tiled as a matrix product's are.

A task is a *square* of the sums. What each side of it reads goes through shared memory a few
steps at a time, and a thread keeps a few rows and columns of sums in registers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from lossc.codegen.block import Block
from lossc.codegen.cuda_threads import ThreadPrinter, is_float_sum, storage
from lossc.codegen.printer import folds_of
from lossc.runtime.plan import KernelShape
from lossc.schedule import loops as ir
from lossc.schedule.cost import COSTLY

_THREADS_A_SIDE = 16
_MOST_LIGHT_READS = 3  # with more, a thread has the registers for fewer sums
_MOST_STEP_BYTES = 16  # of one row of all sides; with more, fewer steps are staged


def _loops(kernel: ir.Kernel) -> list[ir.Loop]:
    return [s for s in ir.walk(kernel.body) if isinstance(s, ir.Loop)]


def _counters(move: ir.Read | ir.Write) -> set[ir.Counter | None]:
    return {place.counter for place in move.access.places}


class SquarePrinter(ThreadPrinter):
    """For loops over a batch, a square's rows and columns, and the steps of its sums."""

    largest_team, fewest_blocks = _THREADS_A_SIDE**2, 2
    is_first_thread = "true"  # each has sums of its own

    @classmethod
    def suits(cls, kernel: ir.Kernel, block: Block) -> bool:
        if not block.schedule.is_pairing or len(loops := _loops(kernel)) != 4:
            return False
        _, rows, columns, steps = loops
        sides = {rows.counter, columns.counter}

        def fits(s: ir.Statement, loop: ir.Loop) -> bool:
            match s:
                case ir.Read() if loop is steps:
                    return s.access.is_direct and len(sides & _counters(s)) == 1
                case ir.Read():
                    return s.access.is_direct
                case ir.Write():
                    is_last = loop is columns and loop.body.index(s) > loop.body.index(steps)
                    return is_last and sides <= _counters(s)
                case ir.Fold():
                    return loop is steps and is_float_sum(s)
            return isinstance(s, ir.Given | ir.Let | ir.Retry | ir.Loop)

        is_nest = len(kernel.outer) >= 3 and steps in columns.body
        return is_nest and all(fits(s, loop) for loop in loops for s in loop.body)

    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        _, self.rows, columns, self.steps = _loops(kernel)
        place = columns.body.index(self.steps)
        self.before = [*self.rows.body[:-1], *columns.body[:place]]
        self.after = columns.body[place + 1 :]
        self.sums = [fold.var.name for fold in folds_of(self.steps)]
        # For each side: the thread's place along it, and the number of a sum among its own.
        self.sides = {self.rows.counter: ("down", "r"), columns.counter: ("across", "c")}
        self.held = [s for s in self.before if isinstance(s, ir.Read)]
        self.staged = {
            read: side
            for read in self.steps.body
            for side in self.sides
            if isinstance(read, ir.Read) and side in _counters(read)
        }
        self.real_bytes = 8 if block.schedule.real == "float64" else 4
        is_light = len(self.sums) == 1 and len(self.held) + len(self.staged) <= _MOST_LIGHT_READS
        self.each = 4 if is_light and self.real_bytes == 4 else 2
        self.width = _THREADS_A_SIDE * self.each
        self.depth = 32 if len(self.staged) * self.real_bytes <= _MOST_STEP_BYTES else 16
        self.lets = [s for s in self.steps.body if isinstance(s, ir.Let)]
        self.products: dict[ir.Var, tuple[ir.Var, ...]] = {}  # those that join a sum unrounded

    def shape(self) -> KernelShape:
        shared = len(self.staged) * self.depth * (self.width + 4) * self.real_bytes
        thread_bytes = -(-shared // self.largest_team)
        return replace(super().shape(), thread_bytes=thread_bytes, square=self.width)

    def loop(self, loop: ir.Loop) -> None:
        """A task has one of the batch, and one square."""
        name = loop.counter.name
        with self.braces(f"if ({name}_low < {name}_high)"):
            if loop is self.rows:
                self._square()
            else:
                self.line(f"const int64_t {name} = {name}_low;")
                self.statements(loop.body)

    def _square(self) -> None:
        side, cells = _THREADS_A_SIDE, f"[{self.each}][{self.each}]"
        self.line(f"const int down = threadIdx.x / {side}, across = threadIdx.x % {side};")
        self.line(f"auto *const sides = (lc_side<{self.each}, {self.depth}> *)lc_shared();")
        for name in (counter.name for counter in self.sides):
            self.line(f"const int {name}_count = {name}_high - {name}_low;")
        for read in self.held:
            self.line(f"{self.type_of(read.var)} {read.var.name}_cells{cells};")
            with self._each_cell():
                self.line(f"{read.var.name}_cells[r][c] = live ? {super().read(read)} : 0;")
        for total in self.sums:
            self.line(f"double {total}_all{cells} = {{}};")
        low, high = self.bounds(self.steps)
        with self.braces(f"for (int64_t first = {low}; first < {high}; first += {self.depth})"):
            self.line(f"const int count = lc_imin({high} - first, {self.depth});")
            self._stage()
            for total in self.sums:
                self.line(f"lc_real {total}_part{cells} = {{}};")
            self._sum_the_steps()
            with self._each_cell():
                for total in self.sums:
                    self.line(f"{total}_all[r][c] += {total}_part[r][c];")
        with self._each_cell(), self.provided("live"):
            for total in self.sums:
                self.line(f"const lc_real {total} = {total}_all[r][c];")
            self.statements([*self.before, *self.after])

    @contextlib.contextmanager
    def _each_cell(self) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            inside = []
            for counter, (thread, own) in self.sides.items():
                name, offset = counter.name, f"{thread} + {_THREADS_A_SIDE} * {own}"
                self.line("#pragma unroll")
                loops.enter_context(
                    self.braces(f"for (int {own} = 0; {own} < {self.each}; ++{own})")
                )
                self.line(f"const int64_t {name} = {name}_low + {offset};")
                inside.append(f"{offset} < {name}_count")
            self.line(f"const bool live = {' && '.join(inside)};")
            yield

    def _stage(self) -> None:
        self.line("__syncthreads();")
        for number, (read, side) in enumerate(self.staged.items()):
            corner = {side: f"{side.name}_low", self.steps.counter: "first"}
            strides = ", ".join(self.stride(read.access, counter) for counter in corner)
            fill = f"sides[{number}].fill<lc_get_{storage(read.access.buffer)}>"
            self.line(
                f"{fill}({self.at(read.access, corner)}, {strides}, {side.name}_count, count);"
            )
        self.line("__syncthreads();")

    def _sum_the_steps(self) -> None:
        """Without the guards of "zero wins", and then with them for a sum that is NaN."""
        head = "for (int step = 0; step < count; ++step)"
        plain = [s for s in self.steps.body if not isinstance(s, ir.Retry)]
        self.line(f"#pragma unroll {4 if COSTLY.isdisjoint(s.op for s in self.lets) else 1}")
        self.products = {let.var: let.args for let in self.lets if let.op == "times"}
        with self.braces(head), self._each_cell():
            self.statements([*self.before, *plain])
        self.products = {}
        if plain == self.steps.body:
            return
        parts = [f"{total}_part[r][c]" for total in self.sums]
        has_nan = " || ".join(f"{part} != {part}" for part in parts)
        with self._each_cell(), self.provided(f"LC_RARELY({has_nan})"):
            self.line(f"{' = '.join(parts)} = 0;")
            self.line("#pragma unroll 1")
            with self.braces(head):
                self.statements([*self.before, *self.steps.body])

    def read(self, read: ir.Read) -> str:
        if side := self.staged.get(read):
            return (
                f"sides[{list(self.staged).index(read)}].get(step, {', '.join(self.sides[side])})"
            )
        return f"{read.var.name}_cells[r][c]" if read in self.held else super().read(read)

    def fold(self, fold: ir.Fold, total: str) -> None:
        part = f"{fold.var.name}_part[r][c]"
        if factors := self.products.get(fold.value):
            self.line(f"{part} = LC_LIBM(fma)({factors[0].name}, {factors[1].name}, {part});")
        else:
            self.line(f"{part} += {fold.value.name};")
