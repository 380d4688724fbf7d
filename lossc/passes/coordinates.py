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
    """The few short indices by which a fold has more results than a statistic in its term has."""
    free = term.free.difference(over)
    may_have_few = any(1 < literal_length(index) <= MOST_COORDINATES for index in free)
    parts = list(elementwise(term)) if may_have_few else []
    folds = [part for part in parts if isinstance(part, Reduce | Scan)]
    rows = (f.free for f in folds if isinstance(f, Reduce) and _sizes(f.over) == _sizes(over))
    if not (row := max(rows, key=len, default=None)):
        return ()
    few = in_order(free - row)
    stored = [n for n in parts if isinstance(n, Load) and not isinstance(n.tensor, Input)]
    are_plain = all(node.free.isdisjoint(few) for node in (*folds, *stored))
    return few if are_plain and 1 < math.prod(map(literal_length, few)) <= MOST_COORDINATES else ()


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
