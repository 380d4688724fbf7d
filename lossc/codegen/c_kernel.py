"""Prints one kernel as C with vector types.

Floats and booleans are always vectors, so that a value has the same bits whether it varies or not.
A varying value is a *tile*: an array of a few vectors, whose independent chains of instructions hide
each other's latency. `LC_ALL` repeats a statement for each vector `u` of a tile.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator

from lossc.codegen.block import Block, item_bytes
from lossc.codegen.printer import (
    ARITHMETIC,
    COMPARISONS,
    KernelPrinter,
    folds_of,
    integer_operation,
    neutral,
    scans_of,
)
from lossc.ir.nodes import Const
from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir

_SPLAT = {"float": "lc_splat", "int": "lc_vsplat", "bool": "lc_flag"}
VECTOR_TYPES = {"float": "lc_vec", "int": "lc_ivec", "bool": "lc_mask"}
LANE_TYPES = {"float": "lc_real", "int": "int64_t", "bool": "lc_bits"}
# The costliest kernel that gets this many vectors a tile; beyond, it would compile too slowly.
_COPIES = {4: 260, 2: 700}
_WITHOUT_VALUE = ir.Write | ir.Loop | ir.Branch | ir.Retry


def _cost(body: list[ir.Statement]) -> int:
    return sum(
        8 if isinstance(s, ir.ScanStep) or PRIMITIVES[s.op].is_costly else 1
        for s in body
        if isinstance(s, ir.Let | ir.ScanStep) and s.var.is_varying
    )


def _is_float_sum(fold: ir.Fold) -> bool:
    return (fold.op, fold.var.kind) == ("sum", "float")


def _is_apart(scan: ir.ScanStep, counter: ir.Counter) -> bool:
    """True for a scan of floats that each lane runs along a row of its own."""
    return scan.var.kind == "float" and scan.var.is_varying and not counter.is_lanes


class CPrinter(KernelPrinter):
    scratch_bytes = ""  # what each thread needs besides its rows

    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        statements = list(ir.walk(kernel.body))
        givens = {s.var: s.source for s in statements if isinstance(s, ir.Given)}
        self.zeros = {var for var, x in givens.items() if isinstance(x, Const) and x.value == 0}
        self.lane_numbers = {
            var: x.name for var, x in givens.items() if isinstance(x, ir.Counter) and x.is_lanes
        }
        self.tiles: dict[ir.Var, str] = {}  # how to read a variable from memory
        self.fresh: dict[ir.Var, str] = {}  # those that no write can have changed since
        self.renamed: dict[ir.Var, str] = {}
        self.placed: dict[ir.Let, str] = {}  # narrowed comparisons, and their counters
        self.copies = next((n for n, most in _COPIES.items() if _cost(statements) <= most), 1)

    def text(self) -> str:
        """Fields are read into locals, which the compiler then knows that no store can change."""
        body, locals_ = super().text(), []
        fields = {name: word.kind for name, word in self.block.words.values()}
        fields |= {self.block.pointers[buffer]: "" for buffer in self.block.schedule.arguments}
        for name, kind in fields.items():
            field = f"p->{name}{'[0]' * (kind == 'strides')}"
            body, uses = (
                re.subn(rf"{re.escape(field)}(?!\w)", name, body) if kind != "pieces" else (body, 0)
            )
            locals_ += [f"  const __auto_type {name} = {field};"] if uses else []
        return "\n".join([*locals_, body])

    def type_of(self, var: ir.Var) -> str:
        return "int64_t" if var.kind == "int" and not var.is_varying else VECTOR_TYPES[var.kind]

    def truth(self, condition: ir.Var) -> str:
        return f"{condition.name}[0]"

    def retry(self, retry: ir.Retry) -> None:
        """A vector at a time, to keep it small, and from the tiles in memory."""
        names = [f"{var.name}[{u}]" for var in retry.suspects for u in range(self.copies)]
        pairs = ((names * 2)[i : i + 2] for i in range(0, len(names), 2))
        has_nan = " | ".join(f"lc_either_nan({a}, {b})" for a, b in pairs)
        own = {let.var for let in retry.body}
        given = [arg for let in retry.body for arg in let.args if arg.is_varying and arg not in own]
        with self.braces(f"if (LC_RARELY(lc_any({has_nan})))"):
            for var in retry.suspects:
                self.line(f"lc_vec {var.name}_again[LC_COPIES];")
            for var in dict.fromkeys(given):
                if var not in self.fresh:
                    self.declare(self.type_of(var), f"{var.name}_held", True, self.name(var))
                self.renamed[var] = self.fresh.get(var, f"{var.name}_held[u]")
            with self.braces("LC_ROLLED for (int u = 0; u < LC_COPIES; ++u)"):
                for let in retry.body:
                    value, self.renamed[let.var] = self._operation(let), let.var.name
                    value = f"{self.truth(let.when)} ? {value} : lc_splat(0)" if let.when else value
                    self.line(f"const {self.type_of(let.var)} {let.var.name} = {value};")
                for var in retry.suspects:
                    self.line(f"{var.name}_again[u] = {var.name};")
            self.renamed = {}
            for var in retry.suspects:
                self.each(True, f"{self.name(var)} = {var.name}_again[u]")

    def name(self, var: ir.Var) -> str:
        return self.renamed.get(var) or var.name + "[u]" * var.is_varying

    def vector(self, var: ir.Var) -> str:
        return f"lc_vsplat({var.name})" if self.type_of(var) == "int64_t" else self.name(var)

    def scalar(self, var: ir.Var) -> str:
        return var.name + "[0]" * (var.kind != "int")

    def each(self, is_varying: bool, statement: str) -> None:
        self.line(f"LC_ALL({statement});" if is_varying else f"{statement};")

    def declare(self, type_: str, name: str, is_varying: bool, value: str) -> None:
        if is_varying:
            self.line(f"{type_} {name}[LC_COPIES]; LC_ALL({name}[u] = {value});")
        else:
            self.line(f"{type_} {name} = {value};")

    def assign(self, var: ir.Var, value: str) -> None:
        self.declare(self.type_of(var), var.name, var.is_varying, value)

    # Loops run in blocks. A block lies within one piece of a group, and bounds a float sum's error.

    def loop(self, loop: ir.Loop) -> None:
        counter, (low, high) = loop.counter, self.bounds(loop)
        self.fresh.clear()
        name, step = counter.name, "LC_TILE" if counter.is_lanes else "1"
        folds, scans = folds_of(loop), scans_of(loop)
        sums = [fold.var for fold in folds if _is_float_sum(fold)]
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
        length = self.block_length(loop)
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
                self.line(f"const int64_t {self._origin(buffer, dim, counter)} = {origin};")
            for total in sums:
                self.declare("lc_vec", f"{total.name}_part", total.is_varying, "lc_splat(0)")
            self.steps(loop, steps, pieced)
            for total in sums:
                whole, part = self._total(total, "all"), self._total(total, "part")
                self.each(total.is_varying, f"{whole} = lc_wide_add({whole}, {part})")
        for fold in folds:
            self._finish_fold(fold, counter)
        for scan in scans:
            if scan.carry:
                self.line(
                    f"if (!sweep) *(lc_state *)({self.start(scan.carry)}) = {scan.var.name}_state[0];"
                )

    def block_length(self, loop: ir.Loop) -> str:
        if not any(map(_is_float_sum, folds_of(loop))):
            return "LC_LONGEST_BLOCK"
        return "LC_BLOCK" + " * LC_TILE" * loop.counter.is_lanes

    def steps(self, loop: ir.Loop, head: str, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        name = loop.counter.name
        for let, label in self._label_tests(loop):
            place = f"lc_vplace({self.name(label)}, {name}_first)"
            self.declare("lc_mask", f"{let.var.name}_place", True, place)
            self.placed[let] = name
        with self.braces(head):
            if loop.counter.is_lanes:
                self.line(f"const int64_t live = {name}_end - {name};")
            self.prefetch(loop, pieced)
            for read in loop.body:  # these may call out, which is cheap while no vector is live
                if isinstance(read, ir.Read) and read.access.is_direct and read.access.is_varying:
                    self.read(read.var, read.access)
            self.statements(loop.body)

    def _label_tests(self, loop: ir.Loop) -> Iterator[tuple[ir.Let, ir.Var]]:
        """Comparisons of a plain counter with the rows' labels, which a block can narrow first."""
        own = {s.var: s for s in ir.walk(loop.body) if not isinstance(s, _WITHOUT_VALUE)}
        for let in loop.body if not loop.counter.is_lanes else ():
            if isinstance(let, ir.Let) and let.op in ("eq", "ne"):
                for counter, label in (let.args, let.args[::-1]):
                    is_counter = getattr(own.get(counter), "source", None) is loop.counter
                    if is_counter and label.is_varying and label not in own:
                        yield let, label

    def passes(self, loop: ir.Loop) -> list[ir.Loop]:
        if loop.counter.is_lanes and not self.kernel.inner_loops:
            return [loop]
        return [other for other in self.kernel.inner_loops if other.counter is loop.counter]

    def is_costliest(self, loop: ir.Loop) -> bool:
        def cost(other: ir.Loop) -> int:
            return 0 if other.when else _cost(other.body)

        return loop is max(self.passes(loop), key=cost, default=None)

    def prefetch(self, loop: ir.Loop, pieced: Container[tuple[ir.Buffer, int]]) -> None:
        """The costliest loop leaves memory idle, so it fetches what is needed next."""
        kernel, passes = self.kernel, self.passes(loop)
        if not (kernel.outer and loop.counter.is_lanes and self.is_costliest(loop)):
            return
        row = kernel.outer[-1]
        moves = {
            s.access: s for other in passes for s in other.body if isinstance(s, ir.Read | ir.Write)
        }
        for access, statement in moves.items():
            dims = {place.counter: dim for dim, place in enumerate(access.places)}
            if access.buffer.role != "argument" or not (
                access.is_direct and {row, loop.counter} <= dims.keys()
            ):
                continue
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
                ahead = "0" if isinstance(statement, ir.Write) else across
            self.line(f"lc_prefetch({self.start(access)}, {ahead}, {size});")

    def _origin(self, buffer: ir.Buffer, dim: int, counter: ir.Counter) -> str:
        return f"{self.block.pointers[buffer]}_origin{dim}_{counter.name}"

    def _total(self, var: ir.Var, stage: str) -> str:
        return f"{var.name}_{stage}" + "[u]" * var.is_varying

    def _start_fold(self, fold: ir.Fold) -> None:
        var, nothing = fold.var, f"{_SPLAT[fold.var.kind]}({neutral(fold.op, fold.var.kind)})"
        type_, start = (
            ("lc_wide", "(lc_wide){0}")
            if _is_float_sum(fold)
            else (VECTOR_TYPES[var.kind], nothing)
        )
        self.declare(type_, f"{var.name}_all", var.is_varying, start)

    def _fold(self, fold: ir.Fold) -> None:
        var, is_along = fold.var, self.loops[-1].counter.is_lanes
        v = "v" * (var.kind == "int")
        join = f"lc_{v}{'add' if fold.op == 'sum' else fold.op}"
        total = self._total(var, "part" if _is_float_sum(fold) else "all")
        condition = "1"
        if fold.when:
            masks = [self.name(fold.when).replace("[u]", f"[{u}]") for u in range(self.copies)]
            condition = f"LC_RARELY(lc_any({' | '.join(dict.fromkeys(masks))}))"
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

    def _finish_fold(self, fold: ir.Fold, counter: ir.Counter) -> None:
        var, total = fold.var, self._total(fold.var, "all")
        if _is_float_sum(fold):
            self.assign(var, f"lc_wide_{'across' if counter.is_lanes else 'narrow'}({total})")
        elif counter.is_lanes:
            self.assign(var, f"lc_{'v' * (var.kind == 'int')}across_{fold.op}({total})")
        else:
            self.assign(var, f"lc_vlane({total}, 0)" if self.type_of(var) == "int64_t" else total)

    def _start_scan(self, scan: ir.ScanStep, counter: ir.Counter) -> None:
        name, is_many = f"{scan.var.name}_state", scan.var.is_varying and not counter.is_lanes
        if _is_apart(scan, counter):
            level = neutral(scan.op if scan.op in ("min", "max") else "peak", "float")
            self.declare("lc_states", name, True, f"((lc_states){{.level = lc_splat({level})}})")
            return
        self.line(f"lc_state {name}[{'LC_TILE' if is_many else 1}] = {{{{{{0}}}}}};")
        if scan.carry:
            self.line(f"if (sweep) {name}[0] = *(lc_state *)({self.start(scan.carry)});")

    def _scan(self, scan: ir.ScanStep) -> None:
        loop, var = self.loops[-1], scan.var
        is_along = loop.counter.is_lanes
        state = f"{var.name}_state" + " + u * LC_LANES" * (var.is_varying and not is_along)
        level = self.name(scan.args[1]) if len(scan.args) > 1 else "lc_splat(0)"
        if _is_apart(scan, loop.counter):
            operands = f"&{var.name}_state[u], {self.vector(scan.args[0])}, {level}"
            self.assign(var, f"lc_scan_apart_{scan.op}({operands}, {int(scan.exclusive)})")
            return
        way = f"{int(is_along)}, {int(loop.reverse)}, {int(scan.exclusive)}"
        operands = f"{state}, {self.vector(scan.args[0])}, {level}, {'LC_LIVE' if var.is_varying else 1}, {way}"
        result = f"lc_scan_{scan.op}_{var.kind}({operands})"
        if is_along and loop.reverse:
            self.line(
                f"{self.type_of(var)} {var.name}[LC_COPIES]; LC_ALL_REVERSED({var.name}[u] = {result});"
            )
        else:
            self.assign(var, f"lc_vlane({result}, 0)" if self.type_of(var) == "int64_t" else result)

    def simple(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Given(var=var):
                scalar = self.source(statement)
                if var.kind == "int":
                    self.assign(
                        var, f"lc_vcount({scalar} + u * LC_LANES)" if var.is_varying else scalar
                    )
                else:
                    self.assign(var, f"{_SPLAT[var.kind]}({scalar})")
            case ir.Let(var=var, when=None):
                self.assign(var, self._operation(statement))
            case ir.Let(var=var, when=ir.Var() as when):
                self.assign(var, "lc_splat(0)")
                with self.braces(f"if ({self.truth(when)})"):
                    self.each(var.is_varying, f"{self.name(var)} = {self._operation(statement)}")
            case ir.Read(var=var):
                if var not in self.tiles:
                    self.read(var, statement.access)
                if var in self.tiles:
                    self.assign(var, self.tiles[var])
                    self.fresh[var] = self.tiles[var]
            case ir.Write():
                self.fresh.clear()
                if self.kernel.written("carry"):
                    self.line("if (!sweep) continue;")
                self.write(statement.access, statement.value)
            case ir.Fold():
                self._fold(statement)
            case ir.ScanStep():
                self._scan(statement)

    def _operation(self, let: ir.Let) -> str:
        op, var, names = let.op, let.var, [self.name(arg) for arg in let.args]
        if op == "int":
            return f"lc_vtruncate({names[0]})" if var.is_varying else f"lc_truncate({names[0]}[0])"
        if let.args[-1].kind == "int":
            return self._integer_operation(let, names)
        if op in COMPARISONS:
            return f"(lc_mask)({names[0]} {COMPARISONS[op]} {names[1]})"
        if symbol := (ARITHMETIC | {"and": "&", "or": "|"}).get(op):
            return f"{names[0]} {symbol} {names[1]}"
        if op in ("neg", "not"):
            return ("-" if op == "neg" else "~") + names[0]
        if op == "select" and let.args[2] in self.zeros:
            return f"lc_keep({names[0]}, {names[1]})"
        if op == "select" and let.args[1] in self.zeros:
            return f"lc_drop({names[0]}, {names[2]})"
        return f"lc_{op}({', '.join(names)})"

    def _integer_operation(self, let: ir.Let, names: list[str]) -> str:
        op, var = let.op, let.var
        if counter := self.placed.get(let):
            step = f"(lc_bits)({counter} - {counter}_first)"
            return f"(lc_mask)({var.name}_place[u] {COMPARISONS[op]} {step})"
        counters = [self.lane_numbers[arg] for arg in let.args if arg in self.lane_numbers]
        if op in COMPARISONS and len(counters) == 1 == sum(arg.is_varying for arg in let.args):
            # Counted from the tile's start, both sides fit a float's width.
            sides = (
                "LC_PLACES" if a.is_varying else f"lc_place({a.name}, {counters[0]})"
                for a in let.args
            )
            return f"(lc_mask)({f' {COMPARISONS[op]} '.join(sides)})"
        if var.is_varying:
            return f"lc_v{op}({', '.join(map(self.vector, let.args))})"
        if op == "select":
            return f"{self.truth(let.args[0])} ? {names[1]} : {names[2]}"
        scalar = f"(lc_real){names[0]}" if op == "float" else integer_operation(op, names)
        return scalar if var.kind == "int" else f"{_SPLAT[var.kind]}({scalar})"

    def subscript(self, place: ir.Place, lane: str) -> str:
        counter, offset = place.counter.name if place.counter else "", place.offset
        if place.is_lanes and lane != "0":
            counter = f"({counter} + {lane})"
        value = "" if offset is None else offset.name + f"_lanes[{lane}]" * offset.is_varying
        return self.position(place, counter, value)

    def start(self, access: ir.Access, lane: str = "0") -> str:
        """The address of one lane's element."""
        buffer = access.buffer
        if buffer.role == "row":
            size = (
                item_bytes(buffer) if access.is_varying else f"LC_TILE * {row_cell_bytes(buffer)}"
            )
            return f"{buffer.name} + {self.subscript(access.places[0], lane)} * {size}"

        def offset(dim: int, place: ir.Place) -> str:
            position = self.subscript(place, lane)
            if place.counter and self.block.is_pieced(buffer, dim):
                origin = self._origin(buffer, dim, place.counter)
                return f"({origin} + {position} * {self.block.stride(buffer, dim)})"
            return self.block.offset(buffer, dim, position)

        return self.address(access, offset)

    def _stream(self, access: ir.Access) -> str:
        """The address, the stride and the number of the lanes' elements."""
        dims = [dim for dim, place in enumerate(access.places) if place.is_lanes]
        stride = " + ".join(self.block.stride(access.buffer, dim) for dim in dims) or "0"
        return f"{self.start(access)}, {stride}, live"

    def _is_inside(self, access: ir.Access, lane: str) -> str:
        return " && ".join(self.in_range(access, lambda place: self.subscript(place, lane)))

    def _spill(self, access: ir.Access, *more: ir.Var) -> None:
        """Copies tiles to plain arrays, for a loop over single lanes."""
        needed = [*(place.offset for place in access.places), *more]
        for var in dict.fromkeys(var for var in needed if var and var.is_varying):
            self.line(f"{LANE_TYPES[var.kind]} {var.name}_lanes[LC_TILE];")
            self.line(
                f"LC_ALL(lc_put_{VECTOR_TYPES[var.kind][3:]}({var.name}_lanes, u, {var.name}[u]));"
            )

    def read(self, var: ir.Var, access: ir.Access) -> None:
        storage, get = f"{var.kind}_{access.buffer.dtype}", f"lc_get_{VECTOR_TYPES[var.kind][3:]}"
        is_inside = "" if access.is_gather else self._is_inside(access, "0")
        if access.buffer.role == "row" and not access.is_varying:
            cell = f"{get}({self.start(access)}, {'u' if var.is_varying else 0})"
            self.assign(var, f"lc_vlane({cell}, 0)" if self.type_of(var) == "int64_t" else cell)
            return
        if not access.is_varying:
            scalar = f"lc_get_{storage}({self.start(access)})"
            scalar = f"{is_inside} ? {scalar} : 0" if is_inside else scalar
            self.assign(var, scalar if var.kind == "int" else f"{_SPLAT[var.kind]}({scalar})")
            return
        spare, tile = f"{var.name}_spare", f"{var.name}_tile"
        whole = (
            ""
            if access.is_gather
            else f"lc_source_{storage}({self._stream(access)}, {spare}, LC_TILE)"
        )
        self.line(f"{LANE_TYPES[var.kind]} {spare}[LC_TILE] LC_ALIGNED;")
        self.line(f"const void *{tile} = {whole if whole and not is_inside else spare};")
        if is_inside:
            self.line(
                f"if ({is_inside} && {self._is_inside(access, '(LC_TILE - 1)')}) {tile} = {whole};"
            )
        if is_inside or access.is_gather:
            with self.braces("else" if is_inside else ""):
                self._spill(access)
                element = self.element(access)
                is_read = " && ".join(filter(None, ["l < live", self._is_inside(access, "l")]))
                self.line(
                    f"LC_ROLLED for (int l = 0; l < LC_TILE; ++l) {spare}[l] = {is_read} ? {element} : 0;"
                )
        self.tiles[var] = f"{get}({tile}, u)"

    def element(self, access: ir.Access) -> str:
        """What the lane `l` reads alone."""
        kind, dtype = access.buffer.kind, access.buffer.dtype
        return f"{'-' * (kind == 'bool')}lc_get_{kind}_{dtype}({self.start(access, 'l')})"

    def write(self, access: ir.Access, value: ir.Var) -> None:
        buffer, vector = access.buffer, self.vector(value)
        storage, put = f"{buffer.kind}_{buffer.dtype}", f"lc_put_{VECTOR_TYPES[value.kind][3:]}"
        is_in_lanes = any(loop.counter.is_lanes for loop in self.loops)
        is_plain = not access.is_gather and not self._is_inside(access, "0")
        if buffer.role == "row" and not access.is_varying:
            self.each(
                value.is_varying,
                f"{put}({self.start(access)}, {'u' if value.is_varying else 0}, {vector})",
            )
        elif buffer.role != "partial" and access.is_varying:
            with self.braces(""):
                self.line(f"{LANE_TYPES[buffer.kind]} spare[LC_TILE] LC_ALIGNED;")
                self.line(
                    f"void *const tile = lc_target_{storage}({self._stream(access)}, spare, LC_TILE);"
                )
                self.line(f"LC_ALL({put}(tile, u, {vector}));")
                self.line(f"lc_flush_{storage}({self._stream(access)}, spare, LC_TILE);")
        elif buffer.role != "partial":
            self.line(f"lc_put_{storage}({self.start(access)}, {self.scalar(value)});")
        elif is_plain and is_in_lanes and (buffer.op, buffer.kind) == ("sum", "float"):
            with self.braces(""):
                self.declare("lc_vec", "terms", True, vector)
                if access.is_varying:
                    self.line(f"LC_ALL(lc_add_lanes({self._stream(access)}, u, terms[u]));")
                else:
                    self.line(
                        "if (LC_RARELY(live < LC_TILE)) LC_ALL(terms[u] = lc_live(terms[u], LC_LIVE, 0));"
                    )
                    self.line(
                        f"lc_fold_sum_float({self.start(access)}, lc_across_add(LC_JOINED(lc_add, terms))[0]);"
                    )
        else:
            with self.braces(""):
                self._spill(access, value)
                term = f"{value.name}_lanes[l]" if value.is_varying else self.scalar(value)
                fold = f"lc_fold_{buffer.op}_{buffer.kind}({self.start(access, 'l')}, {term})"
                count = "lc_imin(live, LC_TILE)" if is_in_lanes else "1"
                self.line(f"const int count = (int){count};")
                self.line(
                    f"LC_ROLLED for (int l = 0; l < count; ++l) if ({self._is_inside(access, 'l') or 1}) {fold};"
                )


def row_cell_bytes(buffer: ir.Buffer) -> str:
    """Across rows, a kept value is stored as the vectors that hold it."""
    return f"sizeof({LANE_TYPES[buffer.kind]})"
