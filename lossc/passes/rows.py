"""Computes a costly fold once for each row where a spec reads it at several shifts.

A batch whose halves are compared, as in `score[b] - score[b + B // 2]`, would otherwise compute each
score for the value and again for each term of the gradient. So would `score[b, 0] - score[b, 1]`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from lossc.ir.build import apply, equals
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import fresh_indices, has_product, load, substitute, table
from lossc.ir.linear import solve
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Input,
    Load,
    Node,
    Reduce,
    Symbol,
    Tensor,
    in_order,
    postorder,
)
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import Program, rewrite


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
    return program.replaced_outermost(shared | _at_all_places(program, compared))


def _at_all_places(program: Program, compared: set[Node]) -> dict[Node, Node]:
    """Sums of logsumexps that differ in a literal subscript alone, and have each of its values."""
    by_table: dict[Tensor, dict[Node, Load]] = defaultdict(dict)
    for fold in postorder(program.roots):
        if isinstance(fold, Reduce) and fold.op == "sum" and fold not in compared:
            for read in _at_a_literal(fold):
                by_table[read.tensor][fold] = read
    complete = (reads for whole, reads in by_table.items() if equals(whole.dims[-1], len(reads)))
    return {fold: read for reads in complete for fold, read in reads.items()}


def _at_a_literal(fold: Reduce) -> Iterator[Load]:
    parts = list(postorder([fold.body], lambda node: not isinstance(node, Tensor)))
    if not any(getattr(part, "op", "") == "logsumexp" and part.free > fold.free for part in parts):
        return  # it runs within a row or is cheap, and a table would cost more
    reads = [part for part in parts if isinstance(part, Load) and isinstance(part.tensor, Input)]
    literals = dict.fromkeys(
        (place, dim)
        for read in reads
        for place, dim in zip(read.subscripts, read.tensor.dims, strict=True)
        if isinstance(place, Const) and isinstance(dim, Const) and dim.value > 1
    )
    tensors: dict[Node, Node] = {part: part for part in parts if isinstance(part, Tensor)}
    for literal in literals if not has_product(fold) else ():
        (index,) = fresh_indices(literal[1:], {i for part in parts for i in part.free})
        general = rewrite([fold], functools.partial(_with_index, literal, index), tensors)[fold]
        if substitute(general, {index: literal[0]}) is fold:
            cell = (*in_order(fold.free), index)
            whole = table("set", [i.size for i in cell], cell, cell, general)
            yield Load(fold.kind, whole, (*cell[:-1], literal[0]))


def _with_index(literal: tuple[Node, Node], index: Index, node: Node) -> Node:
    if not (isinstance(node, Load) and isinstance(node.tensor, Input)):
        return node
    pairs = zip(node.subscripts, node.tensor.dims, strict=True)
    return load(node.tensor, [index if pair == literal else pair[0] for pair in pairs])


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
