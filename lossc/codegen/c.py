"""Prints a schedule as C with vector types.

Floats and booleans are always vectors, so that a value has the same bits whether it varies or not.
Integers are vectors only where they vary.
"""

from __future__ import annotations

from typing import Any

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.printer import (
    ARITHMETIC,
    COMPARISONS,
    KernelPrinter,
    folds_of,
    header_context,
    inner_nests,
    integer_operation,
    neutral,
    scans_of,
)
from lossc.codegen.templates import render
from lossc.ir.nodes import Const
from lossc.ir.primitives import PRIMITIVES
from lossc.runtime.plan import C_ENTRY, Plan
from lossc.schedule import loops as ir

_SPLAT = {"float": "lc_splat", "int": "lc_vsplat", "bool": "lc_flag"}
_VECTOR_TYPES = {"float": "lc_vec", "int": "lc_ivec", "bool": "lc_mask"}
_LANE_TYPES = {"float": "lc_real", "int": "int64_t", "bool": "lc_bits"}


def generate(schedule: ir.Schedule) -> tuple[str, Plan]:
    program, plan = program_text(schedule, C_ENTRY, "")
    return header_text([schedule]) + program, plan


def header_text(schedules: list[ir.Schedule]) -> str:
    library = {name: primitive for name, primitive in PRIMITIVES.items() if primitive.libm}
    return render("c/header.h.j2", library=library, **header_context(schedules))


def program_text(schedule: ir.Schedule, entry: str, prefix: str) -> tuple[str, Plan]:
    """The kernels and their entry point. With a prefix on their names, all are static."""
    block = Block(schedule)
    kernels = [_describe(kernel, block) for kernel in schedule.kernels]
    for buffer in block.writers:
        block.cells(buffer)
    text = render(
        "c/program.c.j2",
        entry=entry,
        prefix=prefix,
        block=block,
        schedule=schedule,
        kernels=kernels,
        item_bytes=item_bytes,
    )
    return text, block.plan()


def _describe(kernel: ir.Kernel, block: Block) -> dict[str, Any]:
    nests = inner_nests(kernel)
    return {
        "kernel": kernel,
        "body": _Printer(kernel, block).text(),
        "sizes": [block.extent(counter.size) for counter in kernel.outer],
        "row_work": " + ".join(" * ".join(block.extent(c.size) for c in nest) for nest in nests),
    }


class _Printer(KernelPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        statements = list(ir.walk(kernel.body))
        self.zeros = {
            s.var
            for s in statements
            if isinstance(s, ir.Given) and isinstance(s.source, Const) and s.source.value == 0
        }

    def type_of(self, var: ir.Var) -> str:
        return "int64_t" if var.kind == "int" and not var.is_varying else _VECTOR_TYPES[var.kind]

    def truth(self, condition: ir.Var) -> str:
        return f"{condition.name}[0]"

    def has_nan(self, suspects: list[ir.Var]) -> str:
        names = [var.name for var in suspects] * 2
        pairs = (names[i : i + 2] for i in range(0, len(suspects), 2))
        return f"lc_any({' | '.join(f'lc_either_nan({a}, {b})' for a, b in pairs)})"

    def vector(self, var: ir.Var) -> str:
        return f"lc_vsplat({var.name})" if self.type_of(var) == "int64_t" else var.name

    def lane(self, var: ir.Var, lane: str) -> str:
        if var.kind != "int":
            return f"{var.name}[{lane}]"
        return f"lc_vlane({var.name}, {lane})" if var.is_varying else var.name

    @property
    def live(self) -> str:
        """How many lanes hold real iterations. It may exceed their number."""
        return "live" if any(loop.counter.is_lanes for loop in self.loops) else "1"

    # Loops run in blocks. A block lies within one piece of a group, and bounds a float sum's error.

    def loop(self, loop: ir.Loop) -> None:
        counter, (low, high) = loop.counter, self.bounds(loop)
        name, step = counter.name, "LC_LANES" if counter.is_lanes else "1"
        folds, scans = folds_of(loop), scans_of(loop)
        sums = [fold.var.name for fold in folds if fold.op == "sum" and fold.var.kind == "float"]
        pieced = dict.fromkeys(
            (s.access.buffer, dim)
            for s in ir.walk(loop.body)
            if isinstance(s, ir.Read | ir.Write)
            for dim, place in enumerate(s.access.places)
            if place.counter is counter and self.block.is_pieced(s.access.buffer, dim)
        )
        for fold in folds:
            self._start_fold(fold)
        for scan in scans:
            self._start_scan(scan, counter)
        run = f"&{self.block.pieces(counter.size)}" if pieced else "NULL"
        length = f"LC_BLOCK * {step}" if sums else "INT64_MAX / 2"
        first, end = f"{name}_first", f"{name}_end"
        if loop.reverse and scans:
            blocks = f"for (int64_t {end} = {high}, {first}; {end} > {low}; {end} = {first})"
            split = f"{first} = lc_block_first({low}, {end}, {length}, {run});"
            start = f"{first} + ({end} - {first} - 1) / {step} * {step}"
            steps = f"for (int64_t {name} = {start}; {name} >= {first}; {name} -= {step})"
        else:
            blocks = f"for (int64_t {first} = {low}, {end}; {first} < {high}; {first} = {end})"
            split = f"{end} = lc_block_end({first}, {high}, {length}, {run});"
            steps = f"for (int64_t {name} = {first}; {name} < {end}; {name} += {step})"
        with self.braces(blocks):
            self.line(split)
            for buffer, dim in pieced:
                origin = f"{self.block.offset(buffer, dim, first)} - {first} * {self.block.stride(buffer, dim)}"
                self.line(f"const int64_t {self._origin(buffer, dim)} = {origin};")
            for total in sums:
                self.line(f"lc_vec {total}_part = lc_splat(0);")
            with self.braces(steps):
                if counter.is_lanes:
                    self.line(f"const int64_t live = {end} - {name};")
                self._prefetch(loop)
                self.statements(loop.body)
            for total in sums:
                self.line(f"{total}_all = lc_wide_add({total}_all, {total}_part);")
        for fold in folds:
            self._finish_fold(fold, counter)
        for scan in scans:
            if scan.carry:
                self.line(
                    f"if (!sweep) *(lc_state *)({self._start(scan.carry)}) = {scan.var.name}_state[0];"
                )

    def _prefetch(self, loop: ir.Loop) -> None:
        """A row's costliest pass leaves memory idle, so it fetches what the others will need."""
        passes = [other for other in self.kernel.inner_loops if other.counter is loop.counter]
        if not (self.kernel.outer and loop.counter.is_lanes and len(passes) > 1):
            return
        if loop is not max(passes, key=_cost):
            return
        row = self.kernel.outer[-1]
        for statement in {
            s.access: s for other in passes for s in other.body if isinstance(s, ir.Read | ir.Write)
        }.values():
            access = statement.access
            dims = [dim for dim, place in enumerate(access.places) if place.counter is row]
            if access.buffer.role != "argument" or not (
                dims and access.is_direct and access.is_varying
            ):
                continue
            if any(
                self.block.is_pieced(access.buffer, d)
                for d, p in enumerate(access.places)
                if p.is_lanes
            ):
                continue
            is_write = isinstance(statement, ir.Write)
            ahead = "0" if is_write else self.block.stride(access.buffer, dims[0])
            self.line(f"LC_PREFETCH({self._start(access)}, {ahead}, {int(is_write)});")

    def _origin(self, buffer: ir.Buffer, dim: int) -> str:
        return f"{self.block.pointers[buffer]}_origin{dim}"

    def _start_fold(self, fold: ir.Fold) -> None:
        name, kind = fold.var.name, fold.var.kind
        if fold.op == "sum" and kind == "float":
            self.line(f"lc_wide {name}_all = {{0}};")
        else:
            self.line(
                f"{_VECTOR_TYPES[kind]} {name}_all = {_SPLAT[kind]}({neutral(fold.op, kind)});"
            )

    def _fold(self, fold: ir.Fold) -> None:
        name, kind, term = fold.var.name, fold.var.kind, self.vector(fold.value)
        v = "v" * (kind == "int")
        if self.loops[-1].counter.is_lanes:
            term = f"lc_{v}live({term}, live, {neutral(fold.op, kind)})"
        if fold.op == "sum" and kind == "float":
            self.line(f"{name}_part += {term};")
        else:
            rarely = f"if (LC_RARELY(lc_any({fold.when.name}))) " if fold.when else ""
            op = "add" if fold.op == "sum" else fold.op
            self.line(f"{rarely}{name}_all = lc_{v}{op}({term}, {name}_all);")

    def _finish_fold(self, fold: ir.Fold, counter: ir.Counter) -> None:
        var, total = fold.var, f"{fold.var.name}_all"
        if fold.op == "sum" and var.kind == "float":
            self.assign(var, f"lc_wide_{'across' if counter.is_lanes else 'narrow'}({total})")
        elif counter.is_lanes:
            self.assign(var, f"lc_{'v' * (var.kind == 'int')}across_{fold.op}({total})")
        else:
            self.assign(var, f"lc_vlane({total}, 0)" if self.type_of(var) == "int64_t" else total)

    def _start_scan(self, scan: ir.ScanStep, counter: ir.Counter) -> None:
        name = f"{scan.var.name}_state"
        self.line(f"lc_state {name}[{1 if counter.is_lanes else 'LC_LANES'}] = {{{{{{0}}}}}};")
        if scan.carry:
            self.line(f"if (sweep) {name}[0] = *(lc_state *)({self._start(scan.carry)});")

    def _scan(self, scan: ir.ScanStep) -> None:
        loop, var = self.loops[-1], scan.var
        level = scan.args[1].name if len(scan.args) > 1 else "lc_splat(0)"
        way = f"{int(loop.counter.is_lanes)}, {int(loop.reverse)}, {int(scan.exclusive)}"
        operands = f"{var.name}_state, {self.vector(scan.args[0])}, {level}, {self.live}, {way}"
        result = f"lc_scan_{scan.op}_{var.kind}({operands})"
        self.assign(var, f"lc_vlane({result}, 0)" if self.type_of(var) == "int64_t" else result)

    def simple(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Given(var=var):
                scalar = self.source(statement)
                if var.kind == "int":
                    self.assign(var, f"lc_vcount({scalar})" if var.is_varying else scalar)
                else:
                    self.assign(var, f"{_SPLAT[var.kind]}({scalar})")
            case ir.Let(var=var, when=when):
                value = self._operation(statement)
                self.assign(var, f"{self.truth(when)} ? {value} : lc_splat(0)" if when else value)
            case ir.Read():
                self._read(statement.var, statement.access)
            case ir.Write():
                is_chained = bool(self.kernel.written("carry"))
                if is_chained:
                    self.line("if (!sweep) continue;")
                self._write(statement.access, statement.value)
            case ir.Fold():
                self._fold(statement)
            case ir.ScanStep():
                self._scan(statement)

    def _operation(self, let: ir.Let) -> str:
        op, var, names = let.op, let.var, [arg.name for arg in let.args]
        if op == "int":
            return f"lc_vtruncate({names[0]})" if var.is_varying else f"lc_truncate({names[0]}[0])"
        if let.args[-1].kind == "int":
            if var.is_varying:
                return f"lc_v{op}({', '.join(map(self.vector, let.args))})"
            if op == "select":
                return f"{self.truth(let.args[0])} ? {names[1]} : {names[2]}"
            scalar = f"(lc_real){names[0]}" if op == "float" else integer_operation(op, names)
            return scalar if var.kind == "int" else f"{_SPLAT[var.kind]}({scalar})"
        if op in COMPARISONS:
            return f"(lc_mask)({names[0]} {COMPARISONS[op]} {names[1]})"
        if symbol := (ARITHMETIC | {"and": "&", "or": "|"}).get(op):
            return f"{names[0]} {symbol} {names[1]}"
        if op in ("neg", "not"):
            return ("-" if op == "neg" else "~") + names[0]
        if op == "select" and let.args[2] in self.zeros:
            return f"lc_keep({names[0]}, {names[1]})"
        if op == "select" and let.args[1] in self.zeros:
            return f"lc_keep(~{names[0]}, {names[2]})"
        return f"lc_{op}({', '.join(names)})"

    def _position(self, place: ir.Place, lane: str) -> str:
        counter = place.counter.name if place.counter else ""
        if place.is_lanes and lane != "0":
            counter = f"({counter} + {lane})"
        return self.position(place, counter, self.lane(place.offset, lane) if place.offset else "")

    def _start(self, access: ir.Access, lane: str = "0") -> str:
        """The address of one lane's element."""
        buffer = access.buffer
        if buffer.role == "row":
            size = item_bytes(buffer) if access.is_varying else "sizeof(lc_ivec)"
            return f"{buffer.name} + {self._position(access.places[0], lane)} * {size}"

        def offset(dim: int, place: ir.Place) -> str:
            position = self._position(place, lane)
            if place.counter and self.block.is_pieced(buffer, dim):
                return (
                    f"({self._origin(buffer, dim)} + {position} * {self.block.stride(buffer, dim)})"
                )
            return self.block.offset(buffer, dim, position)

        return self.address(access, offset)

    def _lane_stride(self, access: ir.Access) -> str:
        dims = [dim for dim, place in enumerate(access.places) if place.is_lanes]
        return " + ".join(self.block.stride(access.buffer, dim) for dim in dims)

    def _is_inside(self, access: ir.Access, lane: str) -> str:
        return " && ".join(self.in_range(access, lambda place: self._position(place, lane)))

    def _read(self, var: ir.Var, access: ir.Access) -> None:
        storage = f"{var.kind}_{access.buffer.dtype}"
        if access.buffer.role == "row" and not access.is_varying:
            self.line(f"{self.type_of(var)} {var.name};")
            self.line(f"memcpy(&{var.name}, {self._start(access)}, sizeof {var.name});")
            return
        is_inside = self._is_inside(access, "0")
        if not access.is_varying:
            scalar = f"lc_get_{storage}({self._start(access)})"
            scalar = f"{is_inside} ? {scalar} : 0" if is_inside else scalar
            value = scalar if self.type_of(var) == "int64_t" else f"{_SPLAT[var.kind]}({scalar})"
            self.assign(var, value)
            return
        whole = f"lc_load_{storage}({self._start(access)}, {self._lane_stride(access)}, live)"
        if not (access.is_gather or is_inside):
            self.assign(var, whole)
            return
        self.line(f"{self.type_of(var)} {var.name};")
        if not access.is_gather:
            self.line(
                f"if ({is_inside} && {self._is_inside(access, '(LC_LANES - 1)')}) {var.name} = {whole};"
            )
        with self.braces("" if access.is_gather else "else"):
            self.line(f"{_LANE_TYPES[var.kind]} lanes[LC_LANES] = {{0}};")
            with self.braces("LC_FOR_LIVE(l, live)"):
                element = (
                    f"{'-' * (var.kind == 'bool')}lc_get_{storage}({self._start(access, 'l')})"
                )
                self.line(f"if ({self._is_inside(access, 'l') or 1}) lanes[l] = {element};")
            self.line(f"memcpy(&{var.name}, lanes, sizeof lanes);")

    def _write(self, access: ir.Access, value: ir.Var) -> None:
        buffer, start = access.buffer, self._start(access)
        storage, vector = f"{buffer.kind}_{buffer.dtype}", self.vector(value)
        is_plain = not access.is_gather and not self._is_inside(access, "0")
        if buffer.role == "row" and not access.is_varying:
            self.line(f"memcpy({start}, &{value.name}, sizeof {value.name});")
        elif buffer.role != "partial" and access.is_varying:
            self.line(f"lc_store_{storage}({start}, {self._lane_stride(access)}, live, {vector});")
        elif buffer.role != "partial":
            self.line(f"lc_put_{storage}({start}, {self.lane(value, '0')});")
        elif is_plain and self.live != "1" and (buffer.op, buffer.kind) == ("sum", "float"):
            stride = self._lane_stride(access) or "0"
            self.line(f"lc_add_lanes({start}, {stride}, live, {vector});")
        else:
            with self.braces(f"LC_FOR_LIVE(l, {self.live})"):
                fold = f"lc_fold_{buffer.op}_{buffer.kind}({self._start(access, 'l')}, {self.lane(value, 'l')})"
                self.line(f"if ({self._is_inside(access, 'l') or 1}) {fold};")


def _cost(loop: ir.Loop) -> int:
    lets = [s for s in loop.body if isinstance(s, ir.Let) and not s.when]
    return 0 if loop.when else sum(12 if PRIMITIVES[s.op].is_costly else 1 for s in lets)
