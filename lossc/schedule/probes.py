"""Finds the condition by which the CPU can pass over a whole block of rows, and store zeros for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lossc.ir.build import TRUE, all_of, const
from lossc.ir.conditions import masks_and_weights, vanishes
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Input,
    Load,
    Node,
    Symbol,
    is_group,
    postorder,
    reads_data,
)
from lossc.schedule.scopes import Sink, with_identity


def wanted_rows(sinks: Sequence[Sink], rows: frozenset[Index], computed: Collection[Node]) -> Node:
    """It reads what the kernel does anyway, and lacks one of its indices, so that it costs little."""
    indices = rows.union(*(sink.nest for sink in sinks), *(node.free for node in computed))
    if not all(sink.buffer.is_folded or _fills_a_slab(sink, rows) for sink in sinks):
        return TRUE
    terms = [
        with_identity(sink) if sink.buffer.is_folded else (sink.value, const(0, sink.value.kind))
        for sink in sinks
    ]

    def is_vital(condition: Node) -> bool:
        parts = postorder([condition])
        is_cheap = condition.free < indices and all(_is_at_hand(part, computed) for part in parts)
        return is_cheap and all(vanishes(*term, condition) for term in terms)

    return all_of(masks_and_weights(sinks[0].value, rows, is_vital))


def _fills_a_slab(sink: Sink, rows: frozenset[Index]) -> bool:
    """True if a block's cells are evenly spaced along each dimension."""
    pairs = zip(sink.keys, sink.buffer.dims, strict=True)
    return len(sink.keys) == len(rows) + len(sink.nest) == len(set(sink.keys)) and all(
        isinstance(key, Index) and key.size is dim and (key in rows or not is_group(dim))
        for key, dim in pairs
    )


def _is_at_hand(node: Node, computed: Collection[Node]) -> bool:
    if isinstance(node, Load):
        return node in computed and not reads_data(*node.subscripts)
    return isinstance(node, Apply | Const | Index | Input | Symbol)
