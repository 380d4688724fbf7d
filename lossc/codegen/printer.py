"""What the C and CUDA printers share: statements in order, addresses and scalar arithmetic."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from lossc.codegen.block import STORAGE_TYPES, Block, item_bytes
from lossc.ir.build import identity
from lossc.ir.nodes import WEIGHTED_SCANS, Const, Kind
from lossc.runtime.plan import MAX_PIECES
from lossc.schedule import loops as ir

COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
ARITHMETIC = {"add": "+", "sub": "-", "times": "*", "div": "/"}


def literal(value: Const) -> str:
    if value.kind == "bool":
        return str(int(value.value))
    if value.kind == "int":
        extremes = {2**63 - 1: "INT64_MAX", -(2**63): "INT64_MIN"}
        return extremes.get(int(value.value), str(value.value))
    if math.isnan(value.value):
        return "NAN"
    return repr(value.value).replace("inf", "INFINITY")


def neutral(op: str, kind: Kind) -> str:
    return literal(identity(op, kind))


def integer_operation(op: str, args: list[str]) -> str:
    if op in COMPARISONS:
        return f"{args[0]} {COMPARISONS[op]} {args[1]}"
    return f"lc_i{op}({', '.join(args)})"


class KernelPrinter(ABC):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        self.kernel, self.block = kernel, block
        self.lines: list[str] = []
        self.loops: list[ir.Loop] = []
        self._depth = 1

    def text(self) -> str:
        for counter in reversed(self.kernel.outer):
            cut = self.cut(counter)
            self.line(f"const int64_t {counter.name}_part = task % {cut}.parts;")
            if counter.chunk:
                self.line(f"task /= {cut}.parts;")
            self.line(f"const int64_t {counter.name}_low = {counter.name}_part * {cut}.step;")
            end = f"lc_imin({counter.name}_low + {cut}.step, {self.block.extent(counter.size)})"
            self.line(f"const int64_t {counter.name}_high = {end};")
        for buffer in self.kernel.written("partial", "carry"):
            slot = "0"
            for counter in (self.kernel.outer[place] for place in buffer.shared):
                part = f"{counter.name}_part"
                slot = part if slot == "0" else f"({slot} * {self.cut(counter)}.parts + {part})"
            start = f"{slot} % p->{buffer.name}_slots * {self.block.cells(buffer)}"
            self.open_slot(buffer, f"p->{buffer.name} + {start} * {item_bytes(buffer)}")
        self.statements(self.kernel.body)
        return "\n".join(self.lines)

    def open_slot(self, buffer: ir.Buffer, slot: str) -> None:
        self.line(f"char *const {buffer.name} = {slot};")

    def waits_for_last_sweep(self, access: ir.Access) -> bool:
        """A long scan's first sweep only finds the carries, but its passes still need their rows."""
        return bool(self.kernel.written("carry")) and access.buffer.role not in ("row", "bins")

    def cut(self, counter: ir.Counter) -> str:
        return f"p->{self.kernel.name}_cuts[{counter.chunk}]"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def braces(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + tail)

    def provided(self, condition: str) -> contextlib.AbstractContextManager[None]:
        return self.braces(f"if ({condition})") if condition else contextlib.nullcontext()

    def bounds(self, loop: ir.Loop) -> tuple[str, str]:
        counter = loop.counter
        ends = f"{counter.name}_low", f"{counter.name}_high"
        ends = ends if counter.chunk is not None else ("0", self.length(loop))
        return self.spanned(loop, *ends) if loop.span else ends

    def length(self, loop: ir.Loop) -> str:
        size = self.block.extent(loop.counter.size)
        return f"({self.truth(loop.when)} ? {size} : 0)" if loop.when else size

    def position(self, place: ir.Place, counter: str, offset: str) -> str:
        if place.counter and place.offset:
            return f"lc_iadd({counter}, {offset})"
        return counter if place.counter else offset

    def address(self, access: ir.Access, offset: Callable[[int, ir.Place], str]) -> str:
        buffer = access.buffer
        is_own = buffer in self.kernel.written("partial", "carry", "bins")
        base = buffer.name if is_own else f"p->{self.block.pointers[buffer]}"
        return " + ".join([base, *(offset(dim, place) for dim, place in enumerate(access.places))])

    def in_range(self, access: ir.Access, position: Callable[[ir.Place], str]) -> list[str]:
        return [
            f"lc_is_below({position(place)}, {self.block.extent(dim)})"
            for place, dim in zip(access.places, access.buffer.dims, strict=True)
            if place.is_checked
        ]

    def source(self, given: ir.Given) -> str:
        """A constant, option, size or counter as a scalar."""
        if isinstance(given.source, Const):
            return literal(given.source)
        if isinstance(given.source, ir.Counter):
            return given.source.name
        return self.block.scalar(given.source)

    def assign(self, var: ir.Var, value: str) -> None:
        self.line(f"{self.type_of(var)} {var.name} = {value};")

    def statements(self, body: list[ir.Statement]) -> None:
        for statement in body:
            match statement:
                case ir.Loop():
                    self.loops.append(statement)
                    self.loop(statement)
                    self.loops.pop()
                case ir.Branch():
                    with self.braces(f"if ({self.truth(statement.condition)})"):
                        self.statements(statement.body)
                    if statement.otherwise:
                        with self.braces("else"):
                            self.statements(statement.otherwise)
                case ir.Retry():
                    self.retry(statement)
                case _:
                    self.simple(statement)

    @abstractmethod
    def type_of(self, var: ir.Var) -> str: ...

    @abstractmethod
    def truth(self, condition: ir.Var) -> str:
        """A C condition for a boolean. On the CPU that may vary, and one lane is then enough."""

    @abstractmethod
    def spanned(self, loop: ir.Loop, low: str, high: str) -> tuple[str, str]:
        """Bounds within these that hold the loop's span."""

    @abstractmethod
    def retry(self, retry: ir.Retry) -> None: ...

    @abstractmethod
    def loop(self, loop: ir.Loop) -> None: ...

    @abstractmethod
    def simple(self, statement: ir.Statement) -> None:
        """Prints a statement that has no body."""


def folds_of(loop: ir.Loop) -> list[ir.Fold]:
    steps = (s for s in ir.walk(loop.body, into_loops=False) if isinstance(s, ir.Fold))
    return list({step.var: step for step in steps}.values())


def scans_of(loop: ir.Loop) -> list[ir.ScanStep]:
    return [s for s in ir.walk(loop.body, into_loops=False) if isinstance(s, ir.ScanStep)]


def inner_nests(kernel: ir.Kernel) -> list[tuple[ir.Counter, ...]]:
    """The counters of each distinct nest of inner loops."""
    nests = []
    for loop in kernel.inner_loops:
        inside = (s for s in ir.walk(loop.body) if isinstance(s, ir.Loop))
        nests.append((loop.counter, *dict.fromkeys(inner.counter for inner in inside)))
    return list(dict.fromkeys(nests))


def header_context(schedules: list[ir.Schedule]) -> dict[str, Any]:
    """What the headers need to define just the functions that these schedules use."""
    kernels = [kernel for schedule in schedules for kernel in schedule.kernels]
    statements = [s for kernel in kernels for s in ir.walk(kernel.body)]
    buffers = [s.access.buffer for s in statements if isinstance(s, ir.Read | ir.Write)]
    real = schedules[0].real
    return {
        "bits": int(real.removeprefix("float")),
        "max_pieces": MAX_PIECES,
        "storage_types": STORAGE_TYPES,
        "storages": sorted({(buffer.kind, buffer.dtype) for buffer in buffers}),
        "item_sizes": sorted({item_bytes(buffer) for buffer in buffers}),
        "ops": {s.op for s in statements if isinstance(s, ir.Let)},
        "scans": sorted({(s.op, s.var.kind) for s in statements if isinstance(s, ir.ScanStep)}),
        "weighted_scans": WEIGHTED_SCANS,
        "partials": sorted({(b.op, b.kind) for b in buffers if b.is_folded}),
        "has_cuts": any(buffer.op == "keys" for buffer in buffers),
        "neutral": neutral,
    }
