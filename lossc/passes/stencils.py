"""Stores a stencil that another one reads. Inlined, a chain of them would grow exponentially."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from lossc.grammar import syntax as s
from lossc.ir.indexing import has_product, load, table
from lossc.ir.nodes import Const
from lossc.ir.windows import stencil_width
from lossc.passes.expressions import Frame, reads
from lossc.passes.scope import Definition, Value
from lossc.passes.witnesses import stored

_MOST_READS = 8  # of one array; so many are quicker to repeat than a table is to fill


def with_stored_stencils(frame: Frame, exprs: Iterable[s.Expr]) -> Frame:
    """The frame for a statement, in which the definitions that it would spell out too often are tables."""
    found = {
        (read.tensor.name, *map(_spelling, read.subscripts)): (read, meaning)
        for expr in exprs
        for read, _ in reads(expr)
        if isinstance(meaning := frame.names.get(read.tensor.name), Definition)
    }.values()
    shifted = {read.tensor.name: own for read, own in found if _is_shifted(read, own)}
    widths = {name: stencil_width(own.value.node) for name, own in shifted.items()}
    if sum(widths.get(read.tensor.name, 0) for read, _ in found) <= _MOST_READS:
        return frame
    tables = {
        name: _stored(own)
        for name, own in shifted.items()
        if widths[name] > 1 and not has_product(own.value.node)
    }
    return replace(frame, names=frame.names.new_child({**tables}))


def _spelling(expr: s.Expr) -> tuple[object, ...]:
    return tuple(
        getattr(part, key, None) for part in expr.walk() for key in ("name", "value", "operator")
    )


def _is_shifted(read: s.Read, definition: Definition) -> bool:
    """By arithmetic along a dimension, which leaves out labels and a box's few coordinates."""
    return any(
        isinstance(place, s.Operation | s.Call)
        and not any(isinstance(part, s.Read) for part in place.walk())
        and not all(isinstance(size, Const) and size.value <= _MOST_READS for size in axis)
        for place, axis in zip(read.subscripts, definition.axes, strict=False)
    )


def _stored(own: Definition) -> Definition:
    cells = table("set", [i.size for i in own.indices], own.indices, own.indices, own.value.node)
    return replace(own, value=Value(load(cells, own.indices), stored(own.value.faults)))
