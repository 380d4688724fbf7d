"""Gives each tensor its buffer, and each thing a name that any target accepts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from lossc.ir.build import apply, extent
from lossc.ir.nodes import IN_ORDER, Cut, Index, Input, Kind, Node, Scan, Table, Tensor
from lossc.ir.program import Program
from lossc.passes.formulas import decided_by_host
from lossc.runtime.variant import Variant, result_dtype
from lossc.schedule.jobs import Job
from lossc.schedule.loops import Buffer
from lossc.schedule.memory import Memory


def identifier(text: str) -> str:
    """Lowercase ASCII, so that with a number after it no keyword or macro is met."""
    stem = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:32]
    return stem if stem[:1].isalpha() and stem.split("_")[0] != "lc" else f"v{stem}"


def _wide_type(whole: Table) -> str:
    return "float64" if whole.kind == "float" else "int64"


class Storage:
    def __init__(self, variant: Variant, memory: Memory, program: Program) -> None:
        self.real, self.dtypes = variant.real, dict(variant.dtypes)
        self.memory, self.names = memory, program.names
        self.from_host = decided_by_host(program.roots)
        self.arguments: dict[str, Buffer] = {}
        self._tables: dict[Tensor, Buffer] = {}
        self._orders: dict[Buffer, list[int]] = {}
        self._count = 0

    def buffer(self, tensor: Tensor) -> Buffer:
        if not isinstance(tensor, Input):
            return self._tables[tensor]
        if tensor.name not in self.arguments:
            dtype = self.dtypes[tensor.name]
            buffer = Buffer(tensor.name, tensor.kind, dtype, tensor.dims, "argument")
            self.arguments[tensor.name] = buffer
        return self.arguments[tensor.name]

    def destination(self, job: Job, outer: Sequence[Index]) -> Buffer:
        table = job.table
        if job.result:
            self.dtypes[job.result] = result_dtype(job.result, table.kind, self.dtypes, self.real)
            return self.buffer(Input(table.kind, table.dims, job.result))
        if job.host:
            return self.destination(job.host, outer)
        if table in self._tables:
            return self._tables[table]
        is_scattered = not all(isinstance(key, Index) for key in table.keys)

        in_lanes = [key for key in table.keys if self.memory.has_lanes(key.free)]
        takes_runs = len(in_lanes) == 1 and isinstance(in_lanes[0], Index)

        def nearness(dim: int) -> tuple[bool, bool]:
            """The cells that one row scatters to should be neighbours, unless its lanes can be."""
            is_apart = is_scattered and not takes_runs
            moves_in_a_row = is_apart and not table.keys[dim].free <= set(outer)
            return moves_in_a_row, self.memory.is_lanes(table.dims[dim])

        order = sorted(range(len(table.dims)), key=None if table.op in IN_ORDER else nearness)
        dims = tuple(table.dims[i] for i in order)
        if table.op in ("set", *IN_ORDER):
            dtype = self._dtype(table.kind)
            buffer = Buffer(self._name("table"), table.kind, dtype, dims, "table", table.op)
            buffer.among = self.buffer(table.among) if isinstance(table, Cut) else None
        else:
            shared = tuple(place for place, index in enumerate(outer) if index not in table.keys)
            dtype = _wide_type(table)
            name = self._name(table.op)
            buffer = Buffer(
                name, table.kind, dtype, dims, "partial", table.op, shared, is_scattered
            )
        self._tables[table], self._orders[buffer] = buffer, order
        return buffer

    def arrange(self, buffer: Buffer, subscripts: Sequence[Node]) -> tuple[Node, ...]:
        """Subscripts in the buffer's own order, which has the lanes' dimension last."""
        return tuple(subscripts[i] for i in self._orders.get(buffer, range(len(subscripts))))

    def carry(self, scan: Scan, outer: Sequence[Index]) -> Buffer:
        dims, along = tuple(index.size for index in outer[:-1]), (len(outer) - 1,)
        name = self._name("carry")
        return Buffer(name, scan.kind, "carry", dims, "carry", scan.op, along, reverse=scan.reverse)

    def row(self, kind: Kind, size: Node) -> Buffer:
        return Buffer(self._name("row"), kind, self._dtype(kind), (size,), "row")

    def keys(self, size: Node) -> Buffer:
        """A row, and as much again for a `Selection` to work in."""
        return replace(self.row("float", apply("mul", 2, extent(size))), op="keys")

    def bins(self, whole: Table, axis: int, rows: Sequence[Node]) -> Buffer:
        """`rows` has the size of the dimension that lanes run across, if they do."""
        dtype = self._dtype(whole.kind) if whole.op == "set" else _wide_type(whole)
        dims = whole.dims[axis], *rows
        return Buffer(self._name("bins"), whole.kind, dtype, dims, "bins", whole.op)

    def _dtype(self, kind: Kind) -> str:
        return result_dtype("", kind, {}, self.real)

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"
