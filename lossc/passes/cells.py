"""Spares a histogram of which each row reads only a few cells, such as its label's group."""

from __future__ import annotations

from collections import defaultdict

from lossc.ir.build import all_of, apply, identity, select, unmask
from lossc.ir.indexing import reduce, seen_from
from lossc.ir.nodes import Apply, Index, Load, Node, Reduce, Table, is_histogram, postorder
from lossc.ir.program import Program, rewrite

_MOST_CELLS = 4  # each is a filtered sum in vectors, where a histogram takes an element at a time


def with_single_cells(program: Program) -> Program:
    """Outermost first, since a logsumexp's sums read its peaks."""
    while reads := _spared_reads(program):
        folds = {read: cell_as_fold(read) for read in reads}
        program = program.replaced({r: reduce(f.op, f.over, f.body) for r, f in folds.items()})
    return program


def _spared_reads(program: Program) -> list[Load]:
    reads: dict[Node, list[Load]] = defaultdict(list)
    for node in postorder(program.roots):
        if isinstance(node, Load) and is_histogram(node.tensor):
            reads[node.tensor].append(node)
    few = (own for own in reversed(reads.values()) if len(own) <= _MOST_CELLS)
    return next((own for own in few if all(map(is_one_cell_a_row, own))), [])


def is_one_cell_a_row(read: Load) -> bool:
    pairs = zip(read.tensor.children[1:], read.subscripts, strict=True)
    return read.free == {at for key, at in pairs if isinstance(key, Index)}


def cell_as_fold(read: Load) -> Reduce:
    """The filtered fold that a histogram's cell stands for. Only `reduce` may build on it."""
    whole = read.tensor
    assert isinstance(whole, Table)
    cell = dict(zip(whole.keys, read.subscripts, strict=True))
    over, body, keys = seen_from(whole, cell, read.free)
    term = _given(body, dict(zip(keys, read.subscripts, strict=True)))
    tests = [apply("eq", key, at) for key, at in zip(keys, read.subscripts, strict=True)]
    conditions, value = unmask(term, nothing := identity(whole.op, whole.kind))
    return Reduce(whole.kind, whole.op, over, select(all_of(tests + conditions), value, nothing))


def _given(term: Node, cell: dict[Node, Node]) -> Node:
    """With its reads of other histograms at the keys moved to the cell, which is the same place."""
    nodes = list(postorder([term], lambda node: isinstance(node, Apply)))
    new = {node: node for node in nodes if not isinstance(node, Apply)}
    for read in nodes:
        if isinstance(read, Load) and is_histogram(read.tensor):
            new[read] = Load(read.kind, read.tensor, tuple(cell.get(s, s) for s in read.subscripts))
    return rewrite([term], lambda node: node, new)[term]
