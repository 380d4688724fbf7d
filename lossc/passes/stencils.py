"""Stores a stencil that another one reads. Inlined, a chain of them would grow exponentially."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from lossc.grammar import syntax as s
from lossc.ir.indexing import has_product, tabulate
from lossc.ir.nodes import Apply, Const, Input, Load, Node, elementwise
from lossc.ir.program import rewrite
from lossc.ir.windows import is_a_stencil, stencil_widths
from lossc.passes.expressions import Frame, reads
from lossc.passes.scope import Definition, Value
from lossc.passes.witnesses import stored

_MOST_READS = 40  # of one array; fewer compile quickly, and need no pass over a table
_MOST_TABLE_READS = 8  # once a chain has begun
_MOST_STEPS = 300
_FEW_COORDINATES = 8


def with_stored_stencils(frame: Frame, exprs: Iterable[s.Expr]) -> Frame:
    """The frame for a statement, in which the definitions that it would spell out too often are tables."""
    found = {
        (read.tensor.name, *map(_spelling, read.subscripts)): (read, meaning)
        for expr in exprs
        for read, _ in reads(expr)
        if isinstance(meaning := frame.names.get(read.tensor.name), Definition)
    }.values()
    shifted = {read.tensor.name: own for read, own in found if _is_shifted(read, own)}
    if not _are_too_many([own.value.node for read, own in found if read.tensor.name in shifted]):
        return frame
    tables = {name: _stored(own) for name, own in shifted.items() if _fits_a_table(own.value.node)}
    return replace(frame, names=frame.names.new_child({**tables}))


def _are_too_many(copies: list[Node]) -> bool:
    widths = sum(map(stencil_widths, copies), Counter[Node]())
    return sum(1 for node in copies for _ in elementwise(node)) > _MOST_STEPS or any(
        width > (_MOST_READS if isinstance(array, Input) else _MOST_TABLE_READS)
        for array, width in widths.items()
    )


def _spelling(expr: s.Expr) -> tuple[object, ...]:
    return tuple(
        getattr(part, key, None) for part in expr.walk() for key in ("name", "value", "operator")
    )


def _is_shifted(read: s.Read, definition: Definition) -> bool:
    """By arithmetic along a dimension, which leaves out labels and a box's few coordinates."""
    return any(
        isinstance(place, s.Operation | s.Call)
        and not any(isinstance(part, s.Read) for part in place.walk())
        and not all(isinstance(size, Const) and size.value <= _FEW_COORDINATES for size in axis)
        for place, axis in zip(read.subscripts, definition.axes, strict=False)
    )


def _fits_a_table(node: Node) -> bool:
    """True for a stencil that is no larger than an array that it reads, unlike a table of pairs."""
    is_small = any(isinstance(part, Load) and part.free == node.free for part in elementwise(node))
    return is_small and is_a_stencil(node) and not has_product(node)


def _stored(own: Definition) -> Definition:
    """Functions of the whole stencil stay outside, where the stable rewrites can see them."""
    core = whole = own.value.node
    while isinstance(core, Apply) and len(varying := {x for x in core.args if x.free}) == 1:
        (core,) = varying
    node = rewrite([whole], lambda part: part, {core: tabulate(core)})[whole]
    return replace(own, value=Value(node, stored(own.value.faults)))
