"""Prints values as C with vector types.

Floats and booleans are always vectors, so that a value has the same bits whether it varies or not.
A varying value is a *tile*: an array of a few vectors, whose independent chains of instructions hide
each other's latency. `LC_ALL` repeats a statement for each vector `u` of a tile.
"""

from __future__ import annotations

from lossc.codegen.block import Block
from lossc.codegen.printer import (
    ARITHMETIC,
    COMPARISONS,
    KernelPrinter,
    integer_operation,
)
from lossc.ir.nodes import Const, Kind
from lossc.ir.primitives import PRIMITIVES
from lossc.schedule import loops as ir
from lossc.schedule.cost import vectors_in_a_tile

SPLAT = {"float": "lc_splat", "int": "lc_vsplat", "bool": "lc_flag"}
VECTOR_TYPES = {"float": "lc_vec", "int": "lc_ivec", "bool": "lc_mask"}
LANE_TYPES = {"float": "lc_real", "int": "int64_t", "bool": "lc_bits"}


def get_tile(kind: Kind, start: str) -> str:
    return f"lc_get_{VECTOR_TYPES[kind][3:]}({start}, u)"


def put_tile(kind: Kind, start: str, vector: str) -> str:
    return f"LC_ALL(lc_put_{VECTOR_TYPES[kind][3:]}({start}, u, {vector}));"


class TilePrinter(KernelPrinter):
    def __init__(self, kernel: ir.Kernel, block: Block) -> None:
        super().__init__(kernel, block)
        statements = list(ir.walk(kernel.body))
        givens = {s.var: s.source for s in statements if isinstance(s, ir.Given)}
        self.constants = {var: x.value for var, x in givens.items() if isinstance(x, Const)}
        self.lane_numbers = {
            var: x.name for var, x in givens.items() if isinstance(x, ir.Counter) and x.is_lanes
        }
        self.lets = {s.var: s for s in statements if isinstance(s, ir.Let)}
        self.tiles: dict[ir.Var, str] = {}  # how to read a variable from memory
        self.fresh: dict[ir.Var, str] = {}  # those that no write can have changed since
        self.renamed: dict[ir.Var, str] = {}
        self.placed: dict[ir.Let, str] = {}  # narrowed comparisons, and their counters
        self.distances: dict[ir.Var, str] = {}  # of a plain counter from the rows' labels
        self.copies = vectors_in_a_tile(kernel)

    def type_of(self, var: ir.Var) -> str:
        return "int64_t" if var.kind == "int" and not var.is_varying else VECTOR_TYPES[var.kind]

    def truth(self, condition: ir.Var) -> str:
        if not condition.is_varying:
            return f"{condition.name}[0]"
        return f"lc_any({' | '.join(f'{condition.name}[{u}]' for u in range(self.copies))})"

    def spanned(self, loop: ir.Loop, low: str, high: str) -> tuple[str, str]:
        """Whole tiles, since a ragged end is copied."""
        assert loop.span
        first, end = map(self._farthest, loop.span, ("min", "max"))
        low = f"lc_imax({low}, {first})"
        end = f"lc_end_of_tiles({low}, {end}, LC_TILE)" if loop.counter.is_lanes else end
        return low, f"lc_imin({high}, {end})"

    def _farthest(self, var: ir.Var, op: str) -> str:
        if not var.is_varying:
            return var.name
        return f"lc_vacross_tile_{op}({var.name}, live, LC_COPIES)"

    def has_nan(self, tiles: list[str]) -> str:
        names = [f"{tile}[{u}]" for tile in tiles for u in range(self.copies)]
        pairs = ((names * 2)[i : i + 2] for i in range(0, len(names), 2))
        return f"lc_any_nan({' | '.join(f'lc_either_nan({a}, {b})' for a, b in pairs)})"

    def retry(self, retry: ir.Retry) -> None:
        """A vector at a time, to keep it small, and from the tiles in memory."""
        own = {let.var for let in retry.body}
        given = [arg for let in retry.body for arg in let.args if arg.is_varying and arg not in own]
        with self.braces(f"if (LC_RARELY({self.has_nan([var.name for var in retry.suspects])}))"):
            for var in retry.suspects:
                self.line(f"lc_vec {var.name}_again[LC_COPIES];")
            for var in dict.fromkeys(given):
                if var not in self.fresh:
                    self.declare(self.type_of(var), f"{var.name}_held", True, self.name(var))
                self.renamed[var] = self.fresh.get(var, f"{var.name}_held[u]")
            with self.braces("LC_ROLLED for (int u = 0; u < LC_COPIES; ++u)"):
                for let in retry.body:
                    value, self.renamed[let.var] = self.operation(let), let.var.name
                    if let.when and not let.when.is_varying:
                        value = f"{self.truth(let.when)} ? {value} : lc_splat(0)"
                    self.line(f"const {self.type_of(let.var)} {let.var.name} = {value};")
                for var in retry.suspects:
                    self.line(f"{var.name}_again[u] = {var.name};")
            self.renamed = {}
            for var in retry.suspects:
                self.each(True, f"{self.name(var)} = {var.name}_again[u]")
                self.fresh.pop(var, None)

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

    def operation(self, let: ir.Let) -> str:
        op, var, names = let.op, let.var, [self.name(arg) for arg in let.args]
        if op == "int":
            return f"lc_vtruncate({names[0]})" if var.is_varying else f"lc_truncate({names[0]}[0])"
        if op == "ordinal" and not var.is_varying:
            return f"lc_vlane(lc_ordinal({names[0]}), 0)"
        if let.args[-1].kind == "int":
            return self._integer_operation(let, names)
        if op in COMPARISONS:
            return f"LC_TEST({names[0]} {COMPARISONS[op]} {names[1]})"
        if symbol := (ARITHMETIC | {"and": "&", "or": "|"}).get(op):
            return f"{names[0]} {symbol} {names[1]}"
        if op in ("neg", "not"):
            return ("-" if op == "neg" else "~") + names[0]
        if op == "select" and self.constants.get(let.args[2]) == 0:
            return f"lc_keep({names[0]}, {names[1]})"
        if op == "select" and self.constants.get(let.args[1]) == 0:
            return f"lc_drop({names[0]}, {names[2]})"
        if PRIMITIVES[op].libm and not var.is_varying:
            return f"lc_{op}_of_one({', '.join(names)})"
        return f"lc_{op}({', '.join(names)})"

    def _counted_in_floats(self, var: ir.Var) -> str | None:
        """A position, or its distance from a label, since converting 64-bit lanes is slow."""
        let = self.lets.get(var)
        if let and let.op in ("neg", "abs"):
            inner = self._counted_in_floats(let.args[0])
            return inner and (f"(0 - {inner})" if let.op == "neg" else f"lc_abs({inner})")
        if count := self._count(var):
            first, is_rising = count
            return f"({'' if is_rising else '0 - '}lc_float_count({first}, u))"
        return self.distances.get(var)

    def _count(self, var: ir.Var) -> tuple[str, bool] | None:
        """For an integer that steps by one from lane to lane: what counts up, and if that is itself."""
        if var in self.lane_numbers:
            return self.lane_numbers[var], True
        let = self.lets.get(var)
        if not (let and let.op in ("add", "sub")):
            return None
        for own, other in (let.args, let.args[::-1]):
            if not other.is_varying and (count := self._count(own)):
                first, is_rising = count
                is_taken = let.op == "sub" and own is let.args[1]
                way = "add" if (let.op == "add") == is_rising else "sub"
                return f"({integer_operation(way, [first, other.name])})", is_rising != is_taken
        return None

    def _integer_operation(self, let: ir.Let, names: list[str]) -> str:
        op, var = let.op, let.var
        if counter := self.placed.get(let):
            step = f"(lc_bits)({counter} - {counter}_first)"
            return f"LC_TEST({var.name}_place[u] {COMPARISONS[op]} {step})"
        counters = [self.lane_numbers[arg] for arg in let.args if arg in self.lane_numbers]
        if op in COMPARISONS and len(counters) == 1 == sum(arg.is_varying for arg in let.args):
            # Counted from the tile's start, both sides fit a float's width.
            sides = (
                "LC_PLACES" if a.is_varying else f"lc_place({a.name}, {counters[0]})"
                for a in let.args
            )
            return f"LC_TEST({f' {COMPARISONS[op]} '.join(sides)})"
        if op == "float" and (counted := self._counted_in_floats(let.args[0])):
            return counted
        if var.is_varying and op in ("floordiv", "mod"):
            divisor = int(self.constants.get(let.args[1], 0))
            if divisor > 0 and divisor.bit_count() == 1:
                return f"lc_v{op}_by_bits({names[0]}, {divisor.bit_length() - 1})"
        if var.is_varying:
            return f"lc_v{op}({', '.join(map(self.vector, let.args))})"
        if op == "select":
            return f"{self.truth(let.args[0])} ? {names[1]} : {names[2]}"
        scalar = f"(lc_real){names[0]}" if op == "float" else integer_operation(op, names)
        return scalar if var.kind == "int" else f"{SPLAT[var.kind]}({scalar})"
