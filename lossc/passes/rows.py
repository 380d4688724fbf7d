"""Computes a costly fold once for each row where a spec reads it at several shifts.

A batch whose halves are compared, as in `score[b] - score[b + B // 2]`, would otherwise compute each
score for the value and again for each term of the gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from lossc.ir.build import apply
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import fresh_indices, has_product, substitute, table
from lossc.ir.linear import solve
from lossc.ir.nodes import Apply, Input, Load, Node, Reduce, Symbol, Tensor, postorder
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import Program


def with_shared_rows(program: Program) -> Program:
    by_table: dict[Node, dict[Node, Load]] = defaultdict(dict)
    for fold in postorder(program.roots):
        # A logsumexp must stay beside the terms that it is subtracted from, for their digits.
        if isinstance(fold, Reduce) and fold.op == "sum" and (read := _as_read(fold)):
            by_table[read.tensor][fold] = read
    shared: dict[Node, Node] = {}
    compared = set(compared_sums(program))
    for reads in by_table.values():
        shifts = {_shift(*read.subscripts) for read in reads.values()}
        if len(shifts) > 1 and compared.isdisjoint(reads):
            shared |= reads
    return program.replaced_outermost(shared)


def _shift(place: Node) -> Node:
    return apply("sub", place, *place.free)


def _as_read(fold: Reduce) -> Load | None:
    """Of a table over a whole dimension, much of which its one index covers."""
    parts = postorder([fold], lambda node: not isinstance(node, Tensor))
    if len(fold.free) != 1 or not any(map(_is_costly, parts)) or has_product(fold):
        return None
    (index,) = fold.free
    for read in _sure_reads(fold.body):
        for place, dim in zip(read.subscripts, read.tensor.dims, strict=True):
            if solve(place) is index and _sizes_in(dim) & _sizes_in(index.size):
                cell = fresh_indices([dim])
                body = substitute(fold, {index: apply("sub", *cell, _shift(place))})
                return Load(fold.kind, table("set", [dim], cell, cell, body), (place,))
    return None


def _sure_reads(term: Node) -> Iterator[Load]:
    """Those under no condition. They report a place beyond the table, which would read as 0."""
    pending, seen = [term], set[Node]()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, Load) and isinstance(node.tensor, Input):
            yield node
        elif isinstance(node, Apply) and node.op not in ("and", "or"):
            pending += node.args[:1] if node.op == "select" else node.args


def _sizes_in(size: Node) -> set[Node]:
    return {node for node in postorder([size]) if isinstance(node, Symbol)}


def _is_costly(node: Node) -> bool:
    if isinstance(node, Apply):
        return PRIMITIVES[node.op].is_costly
    return isinstance(node, Reduce) and node.op == "logsumexp"
