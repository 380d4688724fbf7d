"""Prints one kernel's loops, folds and scans as C.

Loops run in blocks. A block lies within one piece of a group, and bounds a float sum's error.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator

from lossc.codegen.block import item_bytes
from lossc.codegen.c_folds import is_float_sum
from lossc.codegen.c_picks import PickPrinter
from lossc.codegen.c_sums import has_cheap_sums
from lossc.codegen.c_tiles import LANE_TYPES, SPLAT, get_tile, put_tile
from lossc.codegen.printer import (
    folds_of,
    neutral,
    scans_of,
)
from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir
from lossc.schedule.cost import cost_of, cost_of_step
from lossc.schedule.phases import phases

_IN_STEPS = {
    *("exp", "exp_nonpositive", "expm1", "log", "log1p", "log1p_unit", "pow", "lower_power"),
    *("lgamma", "digamma", "trigamma"),
    *(name for name, primitive in PRIMITIVES.items() if primitive.libm),
}
_FEW_STEPS = 3  # so many are quicker to take than to skip
_WITHOUT_VALUE = ir.Write | ir.Clear | ir.Loop | ir.Branch | ir.Retry


def _is_apart(scan: ir.ScanStep, counter: ir.Counter) -> bool:
    """True for a scan that each lane runs along a row of its own."""
    return scan.var.is_varying and not counter.is_lanes


class CPrinter(PickPrinter):
    def text(self) -> str:
        """Fields are read into locals, which the compiler then knows that no store can change."""
        self.find_large_results()
        self.open_debts()
        with self.braces("for (int64_t task; (task = lc_take_task(queue)) >= 0;)"):
            super().text()
            self.hand_in_drafts()
        self.settle_debts()
        for flag in self.large.values():
            self.line(f"if ({flag}) lc_finish_streaming();")
        for band in self.bands.values():
            self.line(f"free({band}.memory);")
        body = "\n".join(self.lines)
        locals_ = [f"  lc_band {band} = {{0}};" for band in self.bands.values()]
        fields = {name: word.kind for name, word in self.block.words.values()}
        fields |= {self.block.pointers[buffer]: "" for buffer in self.block.schedule.arguments}
        for name, kind in fields.items():
            field = f"p->{name}{'[0]' * (kind == 'strides')}"
            body, uses = (
                re.subn(rf"{re.escape(field)}(?!\w)", name, body) if kind != "pieces" else (body, 0)
            )
            locals_ += [f"  const __auto_type {name} = {field};"] if uses else []
        return "\n".join([*locals_, body])

    def loop(self, loop: ir.Loop) -> None:
        counter, (low, high) = loop.counter, self.bounds(loop)
        self.fresh.clear()
        name, step = counter.name, "LC_TILE" if counter.is_lanes else "1"
        folds, scans = folds_of(loop), scans_of(loop)
        pieced = dict.fromkeys((move.access.buffer, dim) for move, dim in self.pieced_moves(loop))
        for fold in folds:
            self.start_fold(fold, counter)
        for scan in scans:
            self._start_scan(scan, counter)
        run = f"&{self.block.pieces(counter.size)}" if pieced else "NULL"
        length = self.block_length(loop)
        # A ragged end is a block of its own, unless that would mean a second walk along the rows.
        grain = "1" if any(isinstance(s, ir.Loop) for s in loop.body) else step
        if spans_runs := self.spans_runs(loop):
            run = f"{spans_runs} ? NULL : {run}"
        first, end = f"{name}_first", f"{name}_end"
        ends = f"{first} == {low}", f"{end} == {high}"
        if loop.reverse and scans:
            blocks = f"for (int64_t {end} = {high}, {first}; {end} > {low}; {end} = {first})"
            split = f"{first} = lc_block_first({low}, {end}, {length}, {grain}, {run});"
            start = f"{first} + ({end} - {first} - 1) / {step} * {step}"
            steps = f"for (int64_t {name} = {start}; {name} >= {first}; {name} -= {step})"
        else:
            blocks = f"for (int64_t {first} = {low}, {end}; {first} < {high}; {first} = {end})"
            split = f"{end} = lc_block_end({first}, {high}, {length}, {grain}, {run});"
            steps = f"for (int64_t {name} = {first}; {name} < {end}; {name} += {step})"
        with self.braces(blocks):
            self.line(split)
            self.find_origins(loop)
            self.skip_unwanted(loop)
            for fold in folds:
                self.start_block(fold)
            self.open_halos(loop)
            with self.in_runs(loop), self.in_strips(loop):
                self.steps(loop, steps, pieced)
            for fold in folds:
                self.add_block(fold, counter, *(ends[::-1] if loop.reverse and scans else ends))
        self.defer(loop)
        for fold in folds:
            self.finish_fold(fold, counter)
        for scan in scans:
            if scan.carry:
                self.line(
                    f"if (!sweep) *(lc_state *)({self.start(scan.carry)}) = {scan.var.name}_state[0];"
                )

    def block_length(self, loop: ir.Loop) -> str:
        if loop.counter.is_lanes:
            return "LC_STRIP"
        is_short = any(map(is_float_sum, folds_of(loop))) or self.sliding_reads(loop)
        has_distances = any(self._with_labels(loop, "sub"))  # their steps must be exact as floats
        return "LC_BLOCK" if is_short or has_distances else "LC_LONGEST_BLOCK"

    def steps(self, loop: ir.Loop, head: str, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        is_cheap = has_cheap_sums(loop)
        self._steps(loop, head, pieced, self.cheap_step if is_cheap else self.statements)
        if is_cheap:
            self.again_if_nan(loop, lambda: self._steps(loop, head, pieced, self.statements))

    def _steps(
        self,
        loop: ir.Loop,
        head: str,
        pieced: Container[tuple[ir.Buffer, int]],
        print_step: Callable[[list[ir.Statement]], None],
    ) -> None:
        name = loop.counter.name
        for let, label in self._with_labels(loop, "sub"):
            self._start_distance(let, label, name)
        for let, label in self._with_labels(loop, "eq", "ne"):
            place = f"lc_vplace({self.name(label)}, {name}_first)"
            self.declare("lc_mask", f"{let.var.name}_place", True, place)
            self.placed[let] = name
        parts = phases(loop)
        saved = {
            var: f"{var.name}_saved + ({name} - {name}_first)" for p in parts for var in p.takes
        }
        for var in saved:
            self.line(f"{LANE_TYPES[var.kind]} {var.name}_saved[LC_STRIP] LC_ALIGNED;")
        for phase in parts:
            with self.braces(head):
                if loop.counter.is_lanes:
                    self.line(f"const int64_t live = {name}_end - {name};")
                if phase is max(parts, key=lambda phase: cost_of(phase.body)):
                    self.prefetch(loop, pieced)
                    self.pay_debts(loop)
                self._locate_reads(phase.body)
                for var in phase.takes:
                    self.fresh[var] = get_tile(var.kind, saved[var])
                    self.assign(var, self.fresh[var])
                print_step(phase.body)
                for step in phase.body:
                    if isinstance(step, ir.Let | ir.Read) and step.var in saved:
                        self.line(put_tile(step.var.kind, saved[step.var], self.name(step.var)))

    def _locate_reads(self, body: list[ir.Statement]) -> None:
        """Some may call out, which is cheap while no vector is live."""
        for read in (step for step in body if isinstance(step, ir.Read)):
            self.tiles.pop(read.var, None)  # where an earlier phase found it is out of scope
            if read in self.strips:
                self.get_from_strip(read)
            elif read in self.halos:
                self.get_from_halo(read)
            elif read.access.is_direct and read.access.is_varying:
                self.read(read.var, read.access)

    def _start_distance(self, let: ir.Let, label: ir.Var, counter: str) -> None:
        first, name = f"lc_vsplat({counter}_first)", let.var.name
        ends = (self.name(label) if arg is label else first for arg in let.args)
        self.declare("lc_vec", f"{name}_start", True, f"lc_vfloat(lc_vsub({', '.join(ends)}))")
        way = "-" if let.args[0] is label else "+"
        self.distances[let.var] = f"({name}_start[u] {way} (lc_real)({counter} - {counter}_first))"

    def _with_labels(self, loop: ir.Loop, *ops: str) -> Iterator[tuple[ir.Let, ir.Var]]:
        """Operations on a plain counter and the rows' labels, which a block can narrow first."""
        own = {s.var: s for s in ir.walk(loop.body) if not isinstance(s, _WITHOUT_VALUE)}
        for let in loop.body if not loop.counter.is_lanes else ():
            if isinstance(let, ir.Let) and let.op in ops:
                for counter, label in (let.args, let.args[::-1]):
                    is_counter = getattr(own.get(counter), "source", None) is loop.counter
                    if is_counter and label.is_varying and label not in own:
                        yield let, label

    def passes(self, loop: ir.Loop) -> list[ir.Loop]:
        if loop.counter.is_lanes and loop.counter in self.kernel.outer:
            return [loop]
        return [other for other in self.kernel.inner_loops if other.counter is loop.counter]

    def fetched_by(self, loop: ir.Loop, accesses: Iterable[ir.Access]) -> list[ir.Access]:
        """Costly passes leave memory idle, so they share out the arrays, each as long as it takes."""
        costs = {other: 0 if other.when else cost_of(other.body) for other in self.passes(loop)}
        most = max(costs.values(), default=0)
        shares: dict[ir.Loop, list[ir.Access]] = {p: [] for p in costs if 2 * costs[p] >= most}
        for access in accesses if loop in shares else ():
            shares[max(shares, key=lambda p: costs[p] / (len(shares[p]) + 1))].append(access)
        return shares.get(loop, [])

    def prefetch(self, loop: ir.Loop, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        """Fetches this row's results and the next row's inputs."""
        kernel, passes = self.kernel, self.passes(loop)
        if not loop.counter.is_lanes:
            self.fetch_picks(loop)
        if not (kernel.outer and loop.counter.is_lanes):
            return
        row = kernel.outer[-1]
        moves = {
            s.access: s
            for other in reversed(passes)
            for s in reversed(other.body)
            if isinstance(s, ir.Read | ir.Write)
            if s.access.buffer.role == "argument" and s.access.is_direct
            if {row, loop.counter} <= {place.counter for place in s.access.places}
        }
        for access in self.fetched_by(loop, moves):
            dims = {place.counter: dim for dim, place in enumerate(access.places)}
            # Another pass's access may need counters or a piece's origin that this loop lacks.
            own = access.buffer, dims[loop.counter]
            is_located = own in pieced or not self.block.is_pieced(*own)
            if not (is_located and dims.keys() <= {around.counter for around in self.loops}):
                continue
            across, along = (self.block.stride(access.buffer, dims[c]) for c in (row, loop.counter))
            size, ahead = f"LC_TILE * {item_bytes(access.buffer)}", f"LC_AHEAD * {across}"
            if loop.counter is not row and len(passes) == 1:
                ahead = f"LC_AHEAD * {along}"
            elif loop.counter is not row:
                ahead = "0" if isinstance(moves[access], ir.Write) else across
            fetch = f"lc_prefetch({self.start(access)}, {ahead}, {size});"
            is_cached = self.is_cached(moves[access])
            self.line(f"if ({is_cached}) {fetch}" if is_cached else fetch)

    def _start_scan(self, scan: ir.ScanStep, counter: ir.Counter) -> None:
        name = f"{scan.var.name}_state"
        if not _is_apart(scan, counter):
            self.line(f"lc_state {name}[1] = {{{{{{0}}}}}};")
            if scan.carry:
                self.line(f"if (sweep) {name}[0] = *(lc_state *)({self.start(scan.carry)});")
        elif scan.var.kind == "int":
            self.declare("lc_ivec", name, True, f"lc_vsplat({neutral(scan.op, 'int')})")
        else:
            level = neutral(scan.op if scan.op in ("min", "max") else "peak", "float")
            self.declare("lc_states", name, True, f"((lc_states){{.level = lc_splat({level})}})")

    def _scan(self, scan: ir.ScanStep) -> None:
        loop, var = self.loops[-1], scan.var
        is_along = loop.counter.is_lanes
        level = self.name(scan.args[1]) if len(scan.args) > 1 else "lc_splat(0)"
        if _is_apart(scan, loop.counter):
            operands = f"&{var.name}_state[u], {self.vector(scan.args[0])}, {level}"
            self.assign(
                var, f"lc_scan_apart_{scan.op}_{var.kind}({operands}, {int(scan.exclusive)})"
            )
            return
        way = f"{int(is_along)}, {int(loop.reverse)}, {int(scan.exclusive)}"
        live = "LC_LIVE" if var.is_varying else 1
        operands = f"{var.name}_state, {self.vector(scan.args[0])}, {level}, {live}, {way}"
        result = f"lc_scan_{scan.op}_{var.kind}({operands})"
        if is_along and loop.reverse:
            self.line(
                f"{self.type_of(var)} {var.name}[LC_COPIES]; LC_ALL_REVERSED({var.name}[u] = {result});"
            )
        else:
            self.assign(var, f"lc_vlane({result}, 0)" if self.type_of(var) == "int64_t" else result)

    def _in_steps(self, let: ir.Let) -> None:
        tiles = (
            arg.name if arg.is_varying else f"(lc_vec[]){{{', '.join([arg.name] * self.copies)}}}"
            for arg in let.args
        )
        self.line(f"lc_vec {let.var.name}[LC_COPIES];")
        self.line(f"lc_{let.op}_tile({let.var.name}, {', '.join(tiles)}, LC_COPIES);")

    def statements(self, body: list[ir.Statement]) -> None:
        for when, run in itertools.groupby(body, lambda s: isinstance(s, ir.Let) and s.when):
            steps = list(run)
            lets = [step for step in steps if isinstance(step, ir.Let)]
            if when and sum(cost_of_step(let.op) for let in lets) > _FEW_STEPS:
                self._if_wanted(when, lets)
            else:
                super().statements(steps)

    def _if_wanted(self, when: ir.Var, lets: list[ir.Let]) -> None:
        results = {let.var: self.at_stage(let.var, "wanted") for let in lets}
        for var in results:
            self.declare("lc_vec", f"{var.name}_wanted", var.is_varying, "lc_splat(0)")
        with self.braces(f"if ({self.truth(when)})"):
            for let in lets:
                self.simple(let)
                self.each(let.var.is_varying, f"{results[let.var]} = {self.name(let.var)}")
        for var, result in results.items():
            self.assign(var, result)

    def simple(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Given(var=var):
                scalar = self.source(statement)
                if var.kind == "int":
                    self.assign(
                        var, f"lc_vcount({scalar} + u * LC_LANES)" if var.is_varying else scalar
                    )
                else:
                    self.assign(var, f"{SPLAT[var.kind]}({scalar})")
            case ir.Let(var=var, op=op) if var.is_varying and op in _IN_STEPS:
                self._in_steps(statement)
            case ir.Let(var=var):
                self.assign(var, self.operation(statement))
            case ir.Read(var=var):
                if var not in self.tiles:
                    self.read(var, statement.access)
                if var in self.tiles:
                    self.assign(var, self.tiles[var])
                    self.fresh[var] = self.tiles[var]
            case ir.Write():
                self.fresh.clear()
                if self.waits_for_last_sweep(statement.access):
                    self.line("if (!sweep) continue;")
                if statement in self.strips:
                    self.put_in_strip(statement)
                else:
                    self.write(statement.access, statement.value)
            case ir.Fold():
                self.fold(statement)
            case ir.ScanStep():
                self._scan(statement)
            case ir.Clear():
                self.clear(statement.buffer)
            case ir.Selection(var=var, position=position, k=k):
                keys = f"(lc_real *){statement.keys.name}"
                length = self.block.extent(statement.length)
                self.assign(position, f"lc_cut_row({keys}, {length}, {k.name}, {keys} + {length})")
                self.assign(var, f"lc_splat({position.name} < 0 ? NAN : ({keys})[{position.name}])")
