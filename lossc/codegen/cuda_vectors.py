"""Prints a loop's body for a thread that takes a *vector*: several neighbouring elements.

The body is cut into short loops over the vector's elements `l`. A value that outlives its short
loop is kept in an array, which the compiler holds in registers.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from lossc.codegen.block import Block
from lossc.codegen.cuda_threads import (
    TYPES,
    ThreadPrinter,
    is_float_sum,
    storage,
)
from lossc.codegen.printer import folds_of
from lossc.ir.nodes import Const
from lossc.runtime.stages import TILE
from lossc.schedule import loops as ir

Move = ir.Read | ir.Write
_MOST_LABELS = 2  # with more, too many of a warp's steps would meet one and be computed again


def is_streamed(statement: ir.Statement) -> bool:
    """True for an access to neighbouring elements, which can be one vector."""
    if not isinstance(statement, ir.Read | ir.Write):
        return False
    access = statement.access
    is_folded = isinstance(statement, ir.Write) and access.buffer.role == "partial"
    return access.is_direct and not is_folded and sum(p.is_lanes for p in access.places) == 1


def streams_of(statements: Iterable[ir.Statement]) -> list[Move]:
    return [s for s in statements if isinstance(s, ir.Read | ir.Write) and is_streamed(s)]


def _stage_of(statement: ir.Statement) -> object:
    """Equal for neighbours that can share a short loop."""
    if isinstance(statement, ir.ScanStep):
        return statement
    return isinstance(statement, ir.Fold | ir.Write)


class VectorPrinter(ThreadPrinter):
    """Its caller declares `first`, the vector's position, and a pack for each streamed read."""

    is_live = "true"  # of the element `l`

    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        self.givens = {s.var: s.source for s in ir.walk(kernel.body) if isinstance(s, ir.Given)}
        self.filters: dict[ir.Fold, str] = {}
        self.is_in_vector = False
        # In narrow rows, most of a warp's steps would meet a label. A sweep's are taken to be wide.
        is_a_sweep = any(each.name.startswith(TILE) for each in block.schedule.arguments)
        self.has_wide_rows = kernel.has_long_lanes or is_a_sweep

    def stem(self, move: Move) -> str:
        return (
            move.var.name if isinstance(move, ir.Read) else self.block.pointers[move.access.buffer]
        )

    def packed(self, write: ir.Write) -> str:
        return f"lc_pack_{storage(write.access.buffer)}({self.stem(write)}_each)"

    def vector_body(self, loop: ir.Loop) -> None:
        """Leaves what a streamed write stores for `packed`."""
        runs = [list(run) for _, run in itertools.groupby(self._with_filters(loop.body), _stage_of)]
        homes = {s.var: run for run in runs for s in run if isinstance(s, _DEFINING)}
        used = (
            var
            for run in runs
            for statement in run
            for var in ir.uses(statement)
            if homes.get(var, run) is not run
        )
        scanned = (s.var for s in loop.body if isinstance(s, ir.ScanStep))
        self.lasting = dict.fromkeys([*used, *scanned])
        sums = [fold.var.name for fold in folds_of(loop) if is_float_sum(fold)]
        for var in self.lasting:
            self.line(f"{self.type_of(var)} {var.name}_each[{self.vector}];")
        for move in streams_of(loop.body):
            if isinstance(move, ir.Write):
                self.line(
                    f"{TYPES[move.access.buffer.kind]} {self.stem(move)}_each[{self.vector}];"
                )
        for total in sums:
            self.line(f"lc_real {total}_part = -0.0;")
        self.is_in_vector = True
        for run in runs:
            if isinstance(run[0], ir.ScanStep):
                self._scan(run[0])
            elif isinstance(run[0], ir.Fold | ir.Write):
                with self._each(run):
                    self.statements(run)
            else:
                self._values(run)
        self.is_in_vector = False
        for total in sums:
            self.line(f"{total}_all += {total}_part;")

    def _is_zero(self, var: ir.Var) -> bool:
        source = self.givens.get(var)
        return isinstance(source, Const) and source.value == 0

    def _with_filters(self, body: list[ir.Statement]) -> Iterator[ir.Statement]:
        """A sum of a choice between a term and 0 becomes a conditional addition, one instruction."""
        retried = {let.var for s in body if isinstance(s, ir.Retry) for let in s.body}
        choices = {s.var: s.args for s in body if isinstance(s, ir.Let) and s.op == "select"}
        for statement in body:
            is_sum = isinstance(statement, ir.Fold) and is_float_sum(statement)
            if isinstance(statement, ir.Fold) and is_sum and statement.value not in retried:
                condition, *terms = choices.get(statement.value, (statement.value,))
                if any(map(self._is_zero, terms)):
                    is_inverse = self._is_zero(terms[0])
                    statement = replace(statement, value=terms[is_inverse], when=condition)
                    self.filters[statement] = f"{'!' * is_inverse}{condition.name}"
            yield statement

    @contextlib.contextmanager
    def _each(self, run: list[ir.Statement], is_rare: bool = False) -> Iterator[None]:
        """A rare loop stays rolled, and so shares no registers with the usual one. Registers have
        no index, so it works on the arrays' first elements and rotates them."""
        own = [s.var for s in run if isinstance(s, _DEFINING) and s.var in self.lasting]
        used = dict.fromkeys(var for s in run for var in ir.uses(s))
        given = [var for var in used if var in self.lasting and var not in own]
        self.element = "0" if is_rare else "l"
        self.line("#pragma unroll" + " 1" * is_rare)
        with self.braces(f"for (int l = 0; l < {self.vector}; ++l)"):
            self.line(f"const int64_t {self.loops[-1].counter.name} = first + l;")
            self.line(f"const bool live = {self.is_live};")
            for var in given:
                self.assign(var, f"{var.name}_each[{self.element}]")
            yield
            for var in own:
                self.line(f"{var.name}_each[{self.element}] = {var.name};")
            arrays = [f"{var.name}_each" for var in (*given, *own)]
            arrays += [f"{self.stem(read)}_pack" for read in streams_of(run)]
            for array in arrays if is_rare else ():
                self.line(f"lc_rotate({array});")

    def _values(self, run: list[ir.Statement]) -> None:
        """First as if nothing rare happened, and again in full if it did."""
        retries = [s for s in run if isinstance(s, ir.Retry)]
        run = [s for s in run if not isinstance(s, ir.Retry)]
        usual = {s: found for s in run if isinstance(s, ir.Let) and (found := self._usual(s))}
        misses = {let.var for let, (value, _) in usual.items() if value == "false"}
        with self._each(run):
            for statement in run:
                if isinstance(statement, ir.Let) and statement in usual:
                    self.assign(statement.var, usual[statement][0])
                elif isinstance(statement, ir.Let) and self._is_no_term(statement, misses):
                    self.assign(statement.var, "-0.0")  # unlike 0, it vanishes from a sum
                else:
                    self.simple(statement)
        rare = [f"lc_has_nan({var.name}_each)" for retry in retries for var in retry.suspects]
        rare += dict.fromkeys(condition for _, condition in usual.values())
        guarded = {let.var: let for retry in retries for let in retry.body}
        if rare:
            with self.braces(f"if (LC_RARELY({' | '.join(rare)}))"), self._each(run, True):
                for s in run:
                    self.simple(guarded.get(s.var, s) if isinstance(s, ir.Let) else s)

    def _is_no_term(self, let: ir.Let, misses: set[ir.Var]) -> bool:
        """True for a term that is 0 but at a label, and is only ever added."""
        if let.op != "select" or let.args[0] not in misses or not self._is_zero(let.args[2]):
            return False
        users = [s for s in ir.walk(self.kernel.body) if let.var in ir.uses(s)]
        return let.var.kind == "float" and all(getattr(s, "op", "") == "add" for s in users)

    def _usual(self, let: ir.Let) -> tuple[str, str] | None:
        """What it nearly always is, and when not: at a label's own place, or after bad data."""
        args, sources = let.args, [self.givens.get(arg) for arg in let.args]
        if let.op == "select" and not args[0].is_varying:
            is_poison = isinstance(sources[1], Const) and math.isnan(sources[1].value)
            return (args[2].name, args[0].name) if is_poison else None
        counter = self.loops[-1].counter
        if self.has_wide_rows and (label := self._label(let, counter)):
            labels = {self._label(s, counter) for s in ir.walk(self.kernel.body)} - {None}
            # The low halves may agree by chance, which only costs time.
            is_inside = f"((unsigned){label.name} - (unsigned)first < {self.vector})"
            return (str(let.op == "ne").lower(), is_inside) if len(labels) <= _MOST_LABELS else None
        return None

    def _label(self, s: ir.Statement, counter: ir.Counter) -> ir.Var | None:
        """What it tests the counter against, if that is the same all along the row."""
        sides = s.args if isinstance(s, ir.Let) and s.op in ("eq", "ne") else ()
        fixed = (side for side in sides if not side.is_varying)
        return next(fixed, None) if counter in map(self.givens.get, sides) else None

    def _scan(self, scan: ir.ScanStep) -> None:
        arrays = []
        for number, arg in enumerate(scan.args):
            arrays.append(f"{arg.name}_each")
            if arg not in self.lasting:  # it is the same all along the row
                arrays[-1] = f"{scan.var.name}_same{number}"
                items = ", ".join([arg.name] * self.vector)
                self.line(f"const {self.type_of(arg)} {arrays[-1]}[] = {{{items}}};")
        terms, level = [*arrays, "nullptr"][:2]
        self.scan(scan, self.vector, f"{terms}, {level}, {scan.var.name}_each", "alive")

    def fold(self, fold: ir.Fold, total: str) -> None:
        is_part = self.is_in_vector and is_float_sum(fold)
        with self.provided(self.filters.get(fold, "")):
            super().fold(fold, f"{fold.var.name}_part" if is_part else total)

    def read(self, read: ir.Read) -> str:
        if self.is_in_vector and is_streamed(read):
            return f"lc_decode_{storage(read.access.buffer)}({self.stem(read)}_pack.get({self.element}))"
        return super().read(read)

    def write(self, write: ir.Write) -> None:
        if self.is_in_vector and is_streamed(write):
            self.line(f"{self.stem(write)}_each[l] = {write.value.name};")
        else:
            super().write(write)


_DEFINING = ir.Let | ir.Given | ir.Read | ir.ScanStep
