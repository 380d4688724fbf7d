"""Gives each of a mean point's few coordinates a fold of its own, where a softmax weighs the points.

Those run within the softmax's row. One fold with a short free index would have rows of its own, and a
matrix product would need the softmax in memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from lossc.ir.build import all_of, apply, mask, total
from lossc.ir.comparisons import compared_sums
from lossc.ir.indexing import reduce, substitute
from lossc.ir.nodes import (
    Apply,
    Index,
    Input,
    Load,
    Node,
    Reduce,
    Scan,
    elementwise,
    in_order,
    postorder,
)
from lossc.ir.program import Program
from lossc.passes.folds import MOST_COORDINATES, every_place, literal_length

_OPS = ("sum", "logsumexp", "peak")


def _sizes(indices: Iterable[Index]) -> Counter[Node]:
    return Counter(index.size for index in indices)


def find_coordinates(over: Sequence[Index], term: Node) -> tuple[Index, ...]:
    """The short free indices of a fold's term that a statistic of its row lacks, as all others do."""
    few = [i for i in term.free.difference(over) if 1 < literal_length(i) <= MOST_COORDINATES]
    parts = list(elementwise(term)) if few else []
    folds = [part for part in parts if isinstance(part, Reduce | Scan)]
    if not any(isinstance(f, Reduce) and f.free and _sizes(f.over) == _sizes(over) for f in folds):
        return ()
    stored = [n for n in parts if isinstance(n, Load) and not isinstance(n.tensor, Input)]
    found = in_order(set(few).difference(*(node.free for node in (*folds, *stored))))
    return found if math.prod(map(literal_length, found)) <= MOST_COORDINATES else ()


def with_spelled_coordinates(program: Program) -> Program:
    folds = (node for node in postorder(program.roots) if isinstance(node, Reduce))
    found = {fold for fold in folds if find_coordinates(fold.over, fold.body)}
    kept = found.intersection([*compared_sums(program), *_normalisers(program)]) if found else found

    def visit(node: Node) -> Node:
        if not (isinstance(node, Reduce) and node.op in _OPS and node.kind == "float"):
            return node
        if not (few := find_coordinates(node.over, node.body)):
            return node
        return total(
            mask(
                all_of(apply("eq", *pair) for pair in place.items()),
                reduce(node.op, node.over, substitute(node.body, place)),
            )
            for place in every_place(few)
        )

    return program.rewrite(visit, kept) if found - kept else program


def _normalisers(program: Program) -> Iterable[Node]:
    """A logsumexp must stay beside the terms that it is subtracted from, for their digits."""
    return (
        fold
        for node in postorder(program.roots)
        if isinstance(node, Apply)
        for fold in node.args
        if isinstance(fold, Reduce) and fold.op == "logsumexp"
        if _sizes(fold.over) <= _sizes(node.free - fold.free)
    )
