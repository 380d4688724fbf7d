"""Prints any kernel as CUDA, one element a thread.

A task is run by a *team*: the threads of one row of a block, which take the place of lanes.
"""

from __future__ import annotations

from collections.abc import Mapping

from lossc.codegen.block import STORAGE_TYPES, Block, item_bytes
from lossc.codegen.printer import (
    ARITHMETIC,
    COMPARISONS,
    KernelPrinter,
    folds_of,
    inner_nests,
    integer_operation,
    neutral,
    scans_of,
)
from lossc.ir.build import extent, product
from lossc.ir.nodes import Kind
from lossc.passes.formulas import to_formula
from lossc.runtime.plan import KernelShape
from lossc.schedule import loops as ir
from lossc.schedule.overwrite import can_overwrite

Given = Mapping[ir.Counter, str]
NOTHING_GIVEN: Given = {}
TYPES = {"float": "lc_real", "int": "int64_t", "bool": "bool"}
_BEFORE_A_RESULT = "lc_team_barrier(); // a result may overwrite what others still read"


def lanes_loops(kernel: ir.Kernel) -> list[ir.Loop]:
    return [s for s in ir.walk(kernel.body) if isinstance(s, ir.Loop) and s.counter.is_lanes]


def in_lanes(kernel: ir.Kernel) -> list[ir.Statement]:
    return [s for loop in lanes_loops(kernel) for s in ir.walk(loop.body)]


def may_overwrite_a_scalar(statement: ir.Statement, schedule: ir.Schedule) -> bool:
    """True for one thread's write to a cell that all threads may be reading as an input."""
    if not isinstance(statement, ir.Write) or statement.access.is_varying:
        return False
    result, inputs = statement.access.buffer, {*schedule.arguments} - {*schedule.results}
    return result in schedule.results and any(can_overwrite(schedule, result, x) for x in inputs)


def is_float_sum(fold: ir.Fold) -> bool:
    return (fold.op, fold.var.kind) == ("sum", "float")


def storage(buffer: ir.Buffer) -> str:
    return f"{buffer.kind}_{buffer.dtype}"


def pack_of(buffer: ir.Buffer, count: int) -> str:
    """The template arguments of a pack of its elements."""
    return f"<{STORAGE_TYPES[buffer.dtype][0]}, {count}>"


class ThreadPrinter(KernelPrinter):
    vector = 1  # elements that a thread takes at a time
    largest_team = 1024
    fewest_blocks = 1  # of that size on a multiprocessor, which bounds a thread's registers
    across = "lc_across_each"  # folds over all the threads of a task
    is_first_thread = "threadIdx.x == 0"  # of those

    def __init__(self, kernel: ir.Kernel, block: Block, is_tiny: bool = False) -> None:
        super().__init__(kernel, block)
        self.is_tiny = is_tiny  # a part of the one kernel for tiny calls, which is kept small
        self._depth += is_tiny
        self.located: set[ir.Counter] = set()  # those whose offsets in all arrays are worked out
        self.shares: set[ir.Var] = set()  # folds of which each thread still holds its own part

    @classmethod
    def suits(cls, kernel: ir.Kernel, block: Block) -> bool:
        return True

    def shape(self) -> KernelShape:
        kernel, nests = self.kernel, inner_nests(self.kernel)
        has_short_lanes = kernel.is_across_rows and any(loop.span for loop in lanes_loops(kernel))
        return KernelShape(
            kernel.name,
            tuple(to_formula(counter.size) for counter in kernel.outer),
            kernel.is_across_rows,
            tuple(to_formula(product(extent(counter.size) for counter in nest)) for nest in nests),
            self.vector,
            staged_bytes=0,
            needs_one_warp=has_short_lanes or any(map(self.joins_team, in_lanes(kernel))),
            largest_team=self.largest_team,
            has_long_lanes=kernel.has_long_lanes,
            lanes=tuple(to_formula(nest[-1].size) for nest in nests),
        )

    def joins_team(self, statement: ir.Statement) -> bool:
        """True for a step that folds over the whole team, which is cheap only within a warp."""
        return (
            isinstance(statement, ir.Write)
            and statement.access.buffer.role == "partial"
            and not statement.access.is_varying
        )

    def text(self) -> str:
        for buffer in self.kernel.written("row"):
            self.line(f"char *const {buffer.name} = {self.row_memory(buffer)};")
        return super().text()

    def row_memory(self, buffer: ir.Buffer) -> str:
        copies = "blockDim.x * " * self.kernel.is_across_rows
        return (
            f"p->{buffer.name} + task * {copies}{self.block.cells(buffer)} * {item_bytes(buffer)}"
        )

    def type_of(self, var: ir.Var) -> str:
        return TYPES[var.kind]

    def truth(self, condition: ir.Var) -> str:
        return condition.name

    def retry(self, retry: ir.Retry) -> None:
        has_nan = " || ".join(f"{var.name} != {var.name}" for var in retry.suspects)
        with self.braces(f"if (LC_RARELY({has_nan}))"):
            for let in retry.body:
                self.line(f"{let.var.name} = {expression(let)};")

    def length(self, loop: ir.Loop) -> str:
        return self.size(loop.counter)

    def spanned(self, loop: ir.Loop, low: str, high: str) -> tuple[str, str]:
        """A thread keeps its own cells from row to row, so it needs no barrier to add to them."""
        assert loop.span
        first, end = (var.name for var in loop.span)
        skipped = f"lc_imax({first} - {low}, 0)"
        skipped += " / blockDim.x * blockDim.x" * loop.counter.is_lanes
        return f"({low} + {skipped})", f"lc_imin({high}, {end})"

    def size(self, counter: ir.Counter) -> str:
        return self.block.extent(counter.size)

    def loop(self, loop: ir.Loop) -> None:
        counter, folds, scans = loop.counter, self.own_folds(loop), scans_of(loop)
        if counter.chunk is None and not self.kernel.is_across_rows and _writes_results(loop):
            self.line(_BEFORE_A_RESULT)
        self.open_folds(folds, counter)
        for scan in scans:
            carried = f"sweep ? *(lc_state *)({self.at(scan.carry)}) : " if scan.carry else ""
            self.line(f"lc_state {scan.var.name}_state = {carried}lc_state{{}};")
        with self.provided(loop.when.name if loop.when else ""):
            (self.lanes if counter.is_lanes else self.serial)(loop, *self.bounds(loop))
        self.close_folds(folds, counter)
        for scan in scans:
            if scan.carry:
                state = f"*(lc_state *)({self.at(scan.carry)}) = {scan.var.name}_state"
                self.line(f"if (!sweep && threadIdx.x == 0) {state};")

    def own_folds(self, loop: ir.Loop) -> list[ir.Fold]:
        """Those that start and end with each run of the loop."""
        return folds_of(loop)

    def open_folds(self, folds: list[ir.Fold], counter: ir.Counter) -> None:
        is_long = counter.size not in self.block.schedule.sizes
        for fold in folds:
            wide = "double" if is_float_sum(fold) and is_long else self.type_of(fold.var)
            self.line(f"{wide} {fold.var.name}_all = {neutral(fold.op, fold.var.kind)};")

    def close_folds(self, folds: list[ir.Fold], counter: ir.Counter) -> None:
        """Of a fold over several loops, the threads join their parts after the outermost."""
        around = (loop for loop in self.loops[:-1] if loop.counter.chunk is None)
        continued = {(fold.value, fold.op) for loop in around for fold in folds_of(loop)}
        totals = {fold: f"{fold.var.name}_all" for fold in folds}
        parted = [fold for fold in folds if counter.is_lanes or fold.value in self.shares]
        self.shares |= {fold.var for fold in parted if (fold.var, fold.op) in continued}
        totals |= self._across_team({f: totals[f] for f in parted if f.var not in self.shares})
        for fold, total in totals.items():
            self.assign(fold.var, f"({self.type_of(fold.var)}){total}")

    def _across_team(self, own: dict[ir.Fold, str]) -> dict[ir.Fold, str]:
        """The team's totals, from each thread's. Two of a kind share their barriers."""
        alike: dict[tuple[str, Kind], list[ir.Fold]] = {}
        for fold in own:
            alike.setdefault((fold.op, fold.var.kind), []).append(fold)
        totals: dict[ir.Fold, str] = {}
        for (op, kind), folds in alike.items():
            for pair in (folds[start : start + 2] for start in range(0, len(folds), 2)):
                name, parts = f"{pair[0].var.name}_team", [own[fold] for fold in pair]
                self.line(f"decltype({parts[0]}) {name}[] = {{{', '.join(parts)}}};")
                self.line(f"{self.across}({name}, {neutral(op, kind)}, lc_{op}_of());")
                totals |= {fold: f"{name}[{place}]" for place, fold in enumerate(pair)}
        return totals

    def serial(self, loop: ir.Loop, low: str, high: str) -> None:
        name = loop.counter.name
        forwards = f"for (int64_t {name} = {low}; {name} < {high}; ++{name})"
        backwards = f"for (int64_t {name} = {high} - 1; {name} >= {low}; --{name})"
        if loop.counter.chunk is None and self.kernel.is_across_rows:
            self.line(f"#pragma unroll{self.unrolling(loop)}")
        with self.braces(backwards if loop.reverse and scans_of(loop) else forwards):
            self.body(loop)

    def unrolling(self, loop: ir.Loop) -> str:
        return " 1" if self.is_tiny else " 4"

    def tile_range(self, loop: ir.Loop, low: str, high: str) -> tuple[str, str, str]:
        """The start, the test and the step of a loop over what the team takes at a time."""
        step = f"(int64_t)({self.vector} * blockDim.x)"
        if not loop.reverse:
            return low, f"< {high}", step
        # Also without a scan: the end of the last pass is still in the cache.
        return f"{low} + lc_last_tile<{self.vector}>({high} - {low})", f">= {low}", f"-{step}"

    def tiles(self, loop: ir.Loop, low: str, high: str) -> str:
        start, test, step = self.tile_range(loop, low, high)
        return f"for (int64_t tile = {start}; tile {test}; tile += {step})"

    def lane(self, loop: ir.Loop, high: str) -> list[str]:
        name = loop.counter.name
        return [
            f"const int64_t {name} = tile + threadIdx.x;",
            f"const bool live = {name} < {high};",
        ]

    def lanes(self, loop: ir.Loop, low: str, high: str) -> None:
        with self.braces(self.tiles(loop, low, high)):
            for line in self.lane(loop, high):
                self.line(line)
            self.body(loop)

    def body(self, loop: ir.Loop) -> None:
        self.locate(loop)
        self.statements(loop.body)
        self.located.discard(loop.counter)

    def pieced(self, loop: ir.Loop) -> dict[str, str]:
        """For each array in which the counter walks a group: a name for its offset, its strides."""
        return {
            self._offset_name(s.access, dim): self.block.strides(s.access.buffer, dim)
            for s in ir.walk(loop.body)
            if isinstance(s, ir.Read | ir.Write)
            for dim, place in enumerate(s.access.places)
            if place.counter is loop.counter and self.block.is_pieced(s.access.buffer, dim)
        }

    def _offset_name(self, access: ir.Access, dim: int) -> str:
        counter = self.subscript(access.places[dim])
        return f"{self.block.pointers[access.buffer]}_offset{dim}_{counter}"

    def locate(self, loop: ir.Loop) -> None:
        """Divides a position in a group once, for all arrays."""
        counter = loop.counter
        if pieced := self.pieced(loop):
            spot = f"lc_spot_of({self.block.pieces(counter.size)}, {counter.name})"
            self.line(f"const lc_spot {counter.name}_spot = {spot};")
        for name, strides in pieced.items():
            self.line(f"const int64_t {name} = {counter.name}_spot.offset({strides});")
        self.located.add(counter)

    def subscript(self, place: ir.Place) -> str:
        counter = place.counter.name if place.counter else ""
        return self.position(place, counter, place.offset.name if place.offset else "")

    def at(self, access: ir.Access, given: Given = NOTHING_GIVEN) -> str:
        """The address. A direct access may be `given` other values of its counters."""
        buffer = access.buffer

        def position(place: ir.Place) -> str:
            return (place.counter and given.get(place.counter)) or self.subscript(place)

        def offset(dim: int, place: ir.Place) -> str:
            counter = place.counter
            if counter in self.located - given.keys() and self.block.is_pieced(buffer, dim):
                return self._offset_name(access, dim)
            return self.block.offset(buffer, dim, position(place))

        if buffer.role != "row":
            return self.address(access, offset)
        cell = position(access.places[0])
        cell = cell if access.is_varying else f"({cell} * blockDim.x + threadIdx.x)"
        return f"{buffer.name} + {cell} * {item_bytes(buffer)}"

    def stride(self, access: ir.Access, counter: ir.Counter) -> str:
        dim = next(dim for dim, place in enumerate(access.places) if place.counter is counter)
        return self.block.stride(access.buffer, dim)

    @property
    def is_in_lanes(self) -> bool:
        return any(loop.counter.is_lanes for loop in self.loops)

    def simple(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Given(var=var):
                self.assign(var, f"({self.type_of(var)}){self.source(statement)}")
            case ir.Let(var=var):
                self.assign(var, expression(statement))
            case ir.Read(var=var):
                self.assign(var, self.read(statement))
            case ir.Write():
                self.write(statement)
            case ir.Fold(var=var):
                self.fold(statement, f"{var.name}_all")
            case ir.ScanStep(var=var, args=args):
                level = f"&{args[1].name}" if len(args) > 1 else "nullptr"
                self.line(f"{self.type_of(var)} {var.name};")
                self.scan(statement, 1, f"&{args[0].name}, {level}, &{var.name}", "live")

    def scan(self, scan: ir.ScanStep, count: int, arrays: str, alive: str) -> None:
        loop, var = self.loops[-1], scan.var
        way = f"{int(loop.counter.is_lanes)}, {int(loop.reverse)}, {int(scan.exclusive)}"
        alive, goes_on = alive if loop.counter.is_lanes else "1", "true"
        if loop.counter.is_lanes and not scan.carry:
            low, high = self.bounds(loop)
            goes_on = f"tile > {low}" if loop.reverse else f"tile + {count} * blockDim.x < {high}"
        operands = f"{var.name}_state, {arrays}, {alive}, {goes_on}"
        self.line(f"lc_scan<lc_{scan.op}_{var.kind}_link, {count}, {way}>({operands});")

    def fold(self, fold: ir.Fold, total: str) -> None:
        step = f"{total} = lc_{fold.op}_of()({total}, (decltype({total})){fold.value.name});"
        self.line("if (live) " * self.loops[-1].counter.is_lanes + step)

    def read(self, read: ir.Read) -> str:
        access = read.access
        value = f"lc_get_{storage(access.buffer)}({self.at(access)})"
        guards = ["live"] * (self.is_in_lanes and access.is_varying)
        guards += self.in_range(access, self.subscript)
        return f"{' && '.join(guards)} ? {value} : 0" if guards else value

    def write(self, write: ir.Write) -> None:
        access, buffer, value = write.access, write.access.buffer, write.value.name
        is_shared = not access.is_varying and buffer.role != "row"
        guards = [self.is_first_thread] if is_shared else ["live"] * self.is_in_lanes
        guards += self.in_range(access, self.subscript)
        guards += ["sweep"] * self.waits_for_last_sweep(access)
        if may_overwrite_a_scalar(write, self.block.schedule):
            self.line(_BEFORE_A_RESULT)
        if is_shared and self.is_in_lanes:
            nothing = neutral(buffer.op, buffer.kind)
            term = f"({self.type_of(write.value)})(live ? {value} : {nothing})"
            value = f"{buffer.name}_team"
            self.line(f"const auto {value} = lc_across({term}, {nothing}, lc_{buffer.op}_of());")
        verb = f"lc_put_{storage(buffer)}"
        if buffer.role == "partial":
            verb = f"lc_{'scatter' if buffer.is_scattered else 'fold'}_{buffer.op}_{buffer.kind}"
        store = f"{verb}({self.at(access)}, {value});"
        self.line(f"if ({' && '.join(guards)}) {store}" if guards else store)


def _writes_results(loop: ir.Loop) -> bool:
    return any(isinstance(s, ir.Write) and s.access.buffer.role == "argument" for s in loop.body)


def expression(let: ir.Let) -> str:
    return f"{let.when.name} ? {_operation(let)} : 0" if let.when else _operation(let)


def _operation(let: ir.Let) -> str:
    op, names = let.op, [arg.name for arg in let.args]
    if op == "select":
        return f"{names[0]} ? {names[1]} : {names[2]}"
    if op in ("float", "int"):
        return f"(lc_real){names[0]}" if op == "float" else f"lc_truncate({names[0]})"
    if let.args[0].kind == "int":
        return integer_operation(op, names)
    if op in ("div", "ratio") and let.is_last_fixed:
        return f"lc_{op}_by_fixed({', '.join(names)})"
    if symbol := (ARITHMETIC | COMPARISONS | {"and": "&&", "or": "||"}).get(op):
        return f"{names[0]} {symbol} {names[1]}"
    if op in ("neg", "not"):
        return ("-" if op == "neg" else "!") + names[0]
    return f"lc_{op}({', '.join(names)})"
