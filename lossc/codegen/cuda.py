"""Prints a schedule as CUDA.

A task is run by a *team*: the threads of one row of a block, which take the place of lanes. Every
value is a scalar. In a plain loop each thread takes several neighbours, for 16-byte accesses.
"""

from __future__ import annotations

from collections import Counter

from lossc.codegen.block import STORAGE_TYPES, Block, item_bytes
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
from lossc.ir.build import extent, product
from lossc.ir.primitives import PRIMITIVES
from lossc.passes.formulas import to_formula
from lossc.runtime.plan import KernelShape, Plan
from lossc.schedule import loops as ir

_TYPES = {"float": "lc_real", "int": "int64_t", "bool": "bool"}
_VECTOR_BYTES = 16
_LONGEST_VECTOR = 8


def generate(schedule: ir.Schedule) -> tuple[str, Plan]:
    block = Block(schedule)
    printers = [_Printer(kernel, block) for kernel in schedule.kernels]
    bodies = [printer.text() for printer in printers]
    largest = max(schedule.arguments, key=lambda b: (b.kind == "float", len(b.dims)), default=None)
    text = render(
        "cuda/program.cu.j2",
        prefix="",
        block=block,
        schedule=schedule,
        kernels=list(zip(schedule.kernels, bodies, strict=True)),
        library={name: primitive for name, primitive in PRIMITIVES.items() if primitive.libm},
        is_half=largest and largest.dtype.endswith("float16") and schedule.real == "float32",
        **header_context([schedule]),
    )
    return text, block.plan(tuple(printer.shape() for printer in printers))


def _is_streamed(statement: ir.Statement) -> bool:
    """True for an access to neighbouring elements, which can be one vector."""
    if not isinstance(statement, ir.Read | ir.Write):
        return False
    access = statement.access
    return access.is_direct and sum(place.is_lanes for place in access.places) == 1


class _Printer(KernelPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        loops = [s for s in ir.walk(kernel.body) if isinstance(s, ir.Loop) and s.counter.is_lanes]
        inside = [s for loop in loops for s in ir.walk(loop.body)]
        writes = [s for s in inside if isinstance(s, ir.Write)]
        # These need the whole team at each step, or one thread for each cell.
        self.needs_one_warp = any(isinstance(s, ir.ScanStep) for s in ir.walk(kernel.body)) or any(
            w.access.buffer.role == "partial" and not w.access.is_varying for w in writes
        )
        is_plain = not any(isinstance(s, ir.Loop | ir.ScanStep) for s in inside) and all(
            w.access.buffer.role in ("argument", "table") and _is_streamed(w) for w in writes
        )
        streams = [
            s.access for s in inside if isinstance(s, ir.Read | ir.Write) and _is_streamed(s)
        ]
        sizes = [item_bytes(a.buffer) for a in streams if a.buffer.kind == "float"]
        narrowest = min(sizes or [8])
        self.vector = min(_VECTOR_BYTES // narrowest, _LONGEST_VECTOR) if is_plain else 1
        # A row that several passes read stays in shared memory, as far as it fits.
        rows = [nest[0] for nest in inner_nests(kernel) if len(nest) == 1]
        passes = Counter(
            access
            for access in streams
            if all(p.counter in kernel.outer or p.counter in rows[:1] for p in access.places)
            if any(p.counter in kernel.outer for p in access.places) and self.vector > 1
            if item_bytes(access.buffer) * self.vector >= _VECTOR_BYTES
        )
        self.row = rows[0] if rows and passes else None
        self.lead = next(iter(passes), None)
        results = {write.access for write in writes}
        self.staged = [
            a for a, count in passes.items() if count > 1 and a not in results and self.row
        ]
        self.is_row_open = False

    def shape(self) -> KernelShape:
        kernel = self.kernel
        return KernelShape(
            kernel.name,
            tuple(to_formula(counter.size) for counter in kernel.outer),
            kernel.is_across_rows,
            tuple(
                to_formula(product(extent(counter.size) for counter in nest))
                for nest in inner_nests(kernel)
            ),
            self.vector,
            sum(item_bytes(access.buffer) for access in self.staged),
            self.needs_one_warp,
        )

    def text(self) -> str:
        for buffer in self.kernel.written("row"):
            copies = "blockDim.x" if self.kernel.is_across_rows else "1"
            size = f"{copies} * {self.block.cells(buffer)} * {item_bytes(buffer)}"
            self.line(f"char *const {buffer.name} = p->{buffer.name} + task * {size};")
        start = f"threadIdx.y * {self.shape().staged_bytes}"
        for number, access in enumerate(self.staged):
            self.line(f"char *const stage{number} = lc_shared() + ({start}) * {self.capacity};")
            start += f" + {item_bytes(access.buffer)}"
        return super().text()

    @property
    def capacity(self) -> str:
        return f"p->{self.kernel.name}_staged"

    def type_of(self, var: ir.Var) -> str:
        return _TYPES[var.kind]

    def truth(self, condition: ir.Var) -> str:
        return condition.name

    def retry(self, retry: ir.Retry) -> None:
        has_nan = " || ".join(f"{var.name} != {var.name}" for var in retry.suspects)
        with self.braces(f"if (LC_RARELY({has_nan}))"):
            for let in retry.body:
                self.line(f"{let.var.name} = {_guarded(let)};")

    @property
    def is_in_lanes(self) -> bool:
        return any(loop.counter.is_lanes for loop in self.loops)

    def statements(self, body: list[ir.Statement]) -> None:
        was_open = self.is_row_open
        super().statements(body)
        self.is_row_open = was_open

    def loop(self, loop: ir.Loop) -> None:
        counter, (low, high) = loop.counter, self.bounds(loop)
        folds, scans = folds_of(loop), scans_of(loop)
        if counter is self.row and len(self.loops) == len(self.kernel.outer) + 1:
            self._open_row(counter)
        if counter.chunk is None and not self.kernel.is_across_rows and _writes_results(loop):
            self.line(
                "lc_team_barrier(); // a result may overwrite what another thread still reads"
            )
        for fold in folds:
            wide = (
                "double" if (fold.op, fold.var.kind) == ("sum", "float") else self.type_of(fold.var)
            )
            self.line(f"{wide} {fold.var.name}_all = {neutral(fold.op, fold.var.kind)};")
        for scan in scans:
            carried = f"sweep ? *(lc_state *)({self._address(scan.carry)}) : " if scan.carry else ""
            self.line(f"lc_state {scan.var.name}_state = {carried}lc_state{{}};")
        if counter.is_lanes:
            self._lanes(loop, low, high)
        else:
            name = counter.name
            forwards = f"for (int64_t {name} = {low}; {name} < {high}; ++{name})"
            backwards = f"for (int64_t {name} = {high} - 1; {name} >= {low}; --{name})"
            if counter.chunk is None and self.kernel.is_across_rows:
                self.line("#pragma unroll 4")
            with self.braces(backwards if loop.reverse and scans else forwards):
                self.statements(loop.body)
        for fold in folds:
            total = f"{fold.var.name}_all"
            across = f"lc_across({total}, {neutral(fold.op, fold.var.kind)}, lc_{fold.op}_of())"
            self.assign(
                fold.var, f"({self.type_of(fold.var)}){across if counter.is_lanes else total}"
            )
        for scan in scans:
            if scan.carry:
                state = f"*(lc_state *)({self._address(scan.carry)}) = {scan.var.name}_state"
                self.line(f"if (!sweep && threadIdx.x == 0) {state};")

    def _open_row(self, counter: ir.Counter) -> None:
        """Aligns the row's vectors with memory, and starts to copy it to the chip."""
        if self.is_row_open or not self.lead:
            return
        self.is_row_open = True
        lead = f"(uintptr_t)({self._address(self.lead, '0')}) / {item_bytes(self.lead.buffer)}"
        self.line(f"const int64_t skew = {lead} % {self.vector};")
        if not self.staged:
            return
        size, step = self.block.extent(counter.size), f"{self.vector} * blockDim.x"
        end = f"lc_imin({size}, {self.capacity} - skew)"
        start = f"{self.vector} * (int64_t)threadIdx.x - skew"
        with self.braces(
            f"for (int64_t first = {start}; first + {self.vector} <= {end}; first += {step})"
        ):
            for number, access in enumerate(self.staged):
                stage = f"stage{number} + (first + skew) * {item_bytes(access.buffer)}"
                self.line(f"if (first >= 0) lc_stage{self._stream(access)}, {stage});")
        self.line("lc_await_stage();")

    def _stream(self, access: ir.Access) -> str:
        """The template arguments and leading arguments of a vector access."""
        buffer = access.buffer
        dim = next(dim for dim, place in enumerate(access.places) if place.is_lanes)
        is_dense = f"{self.block.stride(buffer, dim)} == {item_bytes(buffer)}"
        if self.block.is_pieced(buffer, dim):
            is_dense += (
                f" && lc_is_one_run({self.block.pieces(buffer.dims[dim])}, first, {self.vector})"
            )
        address = f"[&](int l) {{ return {self._address(access, '(first + l)')}; }}"
        return f"<{STORAGE_TYPES[buffer.dtype][0]}, {self.vector}>({address}, {is_dense}"

    def _lanes(self, loop: ir.Loop, low: str, high: str) -> None:
        name, width = loop.counter.name, self.vector
        is_skewed = self.is_row_open and loop.counter is self.row
        start, step = "-skew" if is_skewed else low, f"(int64_t)({width} * blockDim.x)"
        head = f"for (int64_t tile = {start}; tile < {high}; tile += {step})"
        if loop.reverse:  # also without a scan: the end of the last pass is still in the cache
            last = f"{start} + lc_ifloordiv({high} - ({start}) - 1, {step}) * {step}"
            head = f"for (int64_t tile = {last}; tile >= {start}; tile -= {step})"
        with self.braces(head):
            if width == 1:
                self.line(f"const int64_t {name} = tile + threadIdx.x;")
                self.line(f"const bool live = {name} < {high};")
                self.statements(loop.body)
                return
            self.line(f"const int64_t first = tile + {width} * threadIdx.x;")
            with self.braces("const auto step = [&](const bool whole)", ";"):
                self._vector_step(loop, f"first + l >= {low} && first + l < {high}", is_skewed)
            self.line(f"if (first >= {low} && first + {width} <= {high}) step(true);")
            self.line(f"else if (first < {high}) step(false);")

    def _vector_step(self, loop: ir.Loop, is_live: str, is_skewed: bool) -> None:
        width = self.vector
        streams = [s for s in loop.body if isinstance(s, ir.Read | ir.Write) and _is_streamed(s)]
        sums = [f.var.name for f in folds_of(loop) if (f.op, f.var.kind) == ("sum", "float")]
        self.line(f"const auto is_live = [&](int l) {{ return whole || ({is_live}); }};")
        for s in streams:
            pack = f"lc_pack<{STORAGE_TYPES[s.access.buffer.dtype][0]}, {width}> {self._pack(s)}"
            if isinstance(s, ir.Write):
                self.line(f"{pack};")
                continue
            stage = "nullptr"
            if is_skewed and s.access in self.staged:
                slot = f"stage{self.staged.index(s.access)} + (first + skew) * {item_bytes(s.access.buffer)}"
                stage = f"first + skew < {self.capacity} ? {slot} : nullptr"
            self.line(
                f"const {pack} = lc_read{self._stream(s.access)} && whole, is_live, {stage});"
            )
        for total in sums:
            self.line(f"lc_real {total}_part = 0;")
        self.line("#pragma unroll")
        with self.braces(f"for (int l = 0; l < {width}; ++l)"):
            self.line(f"const int64_t {loop.counter.name} = first + l;")
            self.line("const bool live = is_live(l);")
            self.statements(loop.body)
        for total in sums:
            self.line(f"{total}_all += {total}_part;")
        for s in streams:
            if isinstance(s, ir.Write):
                self.line(f"lc_write{self._stream(s.access)} && whole, is_live, {self._pack(s)});")

    def _pack(self, statement: ir.Read | ir.Write) -> str:
        if isinstance(statement, ir.Read):
            return f"{statement.var.name}_pack"
        return f"{self.block.pointers[statement.access.buffer]}_pack"

    def _position(self, place: ir.Place, lanes: str | None = None) -> str:
        counter = (
            (lanes if place.is_lanes and lanes else place.counter.name) if place.counter else ""
        )
        return self.position(place, counter, place.offset.name if place.offset else "")

    def _address(self, access: ir.Access, lanes: str | None = None) -> str:
        buffer = access.buffer
        if buffer.role == "row":
            cell = self._position(access.places[0])
            cell = cell if access.is_varying else f"({cell} * blockDim.x + threadIdx.x)"
            return f"{buffer.name} + {cell} * {item_bytes(buffer)}"
        return self.address(
            access, lambda dim, place: self.block.offset(buffer, dim, self._position(place, lanes))
        )

    def _guards(self, access: ir.Access) -> list[str]:
        return ["live"] * self.is_in_lanes + self.in_range(access, self._position)

    def simple(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Given(var=var):
                self.assign(var, f"({self.type_of(var)}){self.source(statement)}")
            case ir.Let(var=var):
                self.assign(var, _guarded(statement))
            case ir.Read(var=var, access=access):
                storage = f"{var.kind}_{access.buffer.dtype}"
                if self.vector > 1 and _is_streamed(statement):
                    self.assign(var, f"lc_decode_{storage}({self._pack(statement)}.item[l])")
                else:
                    value, guards = (
                        f"lc_get_{storage}({self._address(access)})",
                        self._guards(access),
                    )
                    self.assign(var, f"{' && '.join(guards)} ? {value} : 0" if guards else value)
            case ir.Write():
                self._write(statement)
            case ir.Fold(var=var, op=op, value=value):
                is_lanes = self.loops[-1].counter.is_lanes
                is_sum = (op, var.kind) == ("sum", "float")
                total = var.name + ("_part" if is_sum and is_lanes and self.vector > 1 else "_all")
                step = (
                    f"{total} += {value.name}"
                    if is_sum
                    else f"{total} = lc_{op}_of()({total}, {value.name})"
                )
                self.line(f"{'if (live) ' * is_lanes}{step};")
            case ir.ScanStep(var=var, args=args):
                loop = self.loops[-1]
                level = args[1].name if len(args) > 1 else "0"
                live = "live" if loop.counter.is_lanes else "true"
                way = ", ".join(
                    str(int(x)) for x in (loop.counter.is_lanes, loop.reverse, statement.exclusive)
                )
                operands = f"{var.name}_state, {args[0].name}, {level}, {live}"
                self.assign(var, f"lc_scan_{statement.op}_{var.kind}<{way}>({operands})")

    def _write(self, write: ir.Write) -> None:
        access, buffer, value = write.access, write.access.buffer, write.value.name
        storage, fold = f"{buffer.kind}_{buffer.dtype}", f"{buffer.op}_{buffer.kind}"
        if self.vector > 1 and _is_streamed(write):
            self.line(f"{self._pack(write)}.item[l] = lc_encode_{storage}({value});")
            return
        guards = self._guards(access) + ["sweep"] * bool(self.kernel.written("carry"))
        if not access.is_varying and buffer.role != "row":
            guards = [guard for guard in guards if guard != "live"] + ["threadIdx.x == 0"]
            if self.is_in_lanes:
                nothing = neutral(buffer.op, buffer.kind)
                term = f"({self.type_of(write.value)})(live ? {value} : {nothing})"
                value = f"{buffer.name}_team"
                self.line(
                    f"const auto {value} = lc_across({term}, {nothing}, lc_{buffer.op}_of());"
                )
        verb = f"lc_put_{storage}"
        if buffer.role == "partial":
            verb = f"lc_scatter_{fold}" if buffer.is_scattered else f"lc_fold_{fold}"
        store = f"{verb}({self._address(access)}, {value});"
        self.line(f"if ({' && '.join(guards)}) {store}" if guards else store)


def _writes_results(loop: ir.Loop) -> bool:
    return any(isinstance(s, ir.Write) and s.access.buffer.role == "argument" for s in loop.body)


def _guarded(let: ir.Let) -> str:
    return f"{let.when.name} ? {_operation(let)} : 0" if let.when else _operation(let)


def _operation(let: ir.Let) -> str:
    op, names = let.op, [arg.name for arg in let.args]
    if op == "select":
        return f"{names[0]} ? {names[1]} : {names[2]}"
    if op in ("float", "int"):
        return f"(lc_real){names[0]}" if op == "float" else f"lc_truncate({names[0]})"
    if let.args[0].kind == "int":
        return integer_operation(op, names)
    if symbol := (ARITHMETIC | COMPARISONS | {"and": "&&", "or": "||"}).get(op):
        return f"{names[0]} {symbol} {names[1]}"
    if op in ("neg", "not"):
        return ("-" if op == "neg" else "!") + names[0]
    return f"lc_{op}({', '.join(names)})"
