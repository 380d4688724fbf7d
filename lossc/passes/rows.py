"""Computes a costly fold once for each row where a spec reads it at several shifts.

A batch whose halves are compared, as in `score[b] - score[b + B // 2]`, would otherwise compute each
score for the value and again for each term of the gradient.
"""

from __future__ import annotations

from collections import defaultdict

from lossc.ir.build import apply
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import fresh_indices, has_product, substitute, table
from lossc.ir.linear import solve
from lossc.ir.nodes import Apply, Index, Load, Node, Reduce, Tensor, postorder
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
        shifts = {tuple(map(_shift, read.subscripts)) for read in reads.values()}
        if len(shifts) > 1 and compared.isdisjoint(reads):
            shared |= reads
    return program.replaced_outermost(shared)


def _shift(place: Node) -> Node:
    return apply("sub", place, *place.free)


def _as_read(fold: Reduce) -> Load | None:
    """Of a table over whole dimensions, if each of its indices is at one shift in one of them."""
    parts = list(postorder([fold], lambda node: not isinstance(node, Tensor)))
    reads = (part for part in parts if isinstance(part, Load))
    pairs = {pair for read in reads for pair in zip(read.subscripts, read.tensor.dims, strict=True)}
    rows = [(i, place, dim) for place, dim in pairs if (i := solve(place)) and i in fold.free]
    if not 0 < len(rows) == len(fold.free) == len({index for index, _, _ in rows}):
        return None
    rows.sort(key=lambda row: (row[2].digest, row[0].number, row[0].digest))
    if not any(map(_is_costly, parts)) or has_product(fold):
        return None
    _, places, dims = zip(*rows, strict=True)
    cell = fresh_indices(dims)
    back: dict[Index, Node] = {
        index: apply("sub", own, _shift(place))
        for (index, place, _), own in zip(rows, cell, strict=True)
    }
    return Load(fold.kind, table("set", dims, cell, cell, substitute(fold, back)), places)


def _is_costly(node: Node) -> bool:
    if isinstance(node, Apply):
        return PRIMITIVES[node.op].is_costly
    return isinstance(node, Reduce) and node.op == "logsumexp"
