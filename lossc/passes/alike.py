"""Finds neighbouring dimensions that a block cannot tell apart.

Its results stay the same if their elements are all laid along the inner one. The runtime does that
where the strides allow, so that `x[B, T, D]` runs as `x[*N]` does.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from lossc.ir.build import flat_position
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Input,
    Load,
    Node,
    Reduce,
    Scan,
    Symbol,
    Table,
    postorder,
)

Dims = tuple[Node, ...]


def find_alike(shapes: Sequence[Dims], roots: Sequence[Node]) -> tuple[tuple[str, str], ...]:
    """(outer, inner) pairs, outermost first. `shapes` are those of all inputs and results."""
    neighbours = dict.fromkeys(pair for dims in shapes for pair in itertools.pairwise(dims))
    return tuple(
        (outer.name, inner.name)
        for outer, inner in neighbours
        if isinstance(outer, Symbol) and isinstance(inner, Symbol)
        if outer.role == inner.role == "size" and outer is not inner
        if _Pair(outer, inner).is_alike(shapes, roots)
    )


class _Pair:
    def __init__(self, outer: Symbol, inner: Symbol) -> None:
        self.sizes: list[Node] = [outer, inner]

    def is_alike(self, shapes: Sequence[Dims], roots: Sequence[Node]) -> bool:
        reads = [node for node in postorder(roots) if isinstance(node, Load)]
        # A fault names an element by its row-major position, which merging keeps.
        positions = {
            flat_position(read.subscripts, read.tensor.dims)
            for read in reads
            if any(map(self._is_own, read.subscripts))
        }

        def may_change(node: Node) -> bool:
            return not (node in positions or self._is_count(node))

        return (
            all(map(self._is_together, shapes))
            and not any(map(self._is_own, roots))
            and all(map(self._reads_both, reads))
            and not any(map(self._tells_apart, filter(may_change, postorder(roots, may_change))))
        )

    def _mentions(self, size: Node) -> bool:
        return any(part in self.sizes for part in postorder([size]))

    def _is_own(self, node: Node) -> bool:
        return self._mentions(node.size) if isinstance(node, Index) else node in self.sizes

    def _is_together(self, dims: Dims) -> bool:
        own = list(filter(self._mentions, dims))
        return not own or (own == self.sizes and dims.index(own[1]) == dims.index(own[0]) + 1)

    def _partners(self, indices: Iterable[Node]) -> set[Node]:
        numbers = {i.number for i in indices if isinstance(i, Index) and self._is_own(i)}
        return {Index("int", size, number) for size in self.sizes for number in numbers}

    def _reads_both(self, read: Load) -> bool:
        own = list(filter(self._is_own, read.subscripts))
        places = zip(read.subscripts, read.tensor.dims, strict=True)
        return self._partners(own) == set(own) and all(
            isinstance(place, Index) and place.size is dim and isinstance(read.tensor, Input)
            for place, dim in places
            if self._is_own(place) or self._mentions(dim)
        )

    def _is_count(self, node: Node) -> bool:
        """True for a product of sizes that holds both equally often, as a mean's does."""
        factors: list[Node] = []
        while isinstance(node, Apply) and node.op == "mul":
            factor, node = sorted(node.args, key=lambda arg: isinstance(arg, Apply))
            factors.append(factor)
        factors.append(node)
        is_plain = all(isinstance(factor, Symbol | Const) for factor in factors)
        return is_plain and len({factors.count(size) for size in self.sizes}) == 1

    def _tells_apart(self, node: Node) -> bool:
        match node:
            case Load():
                return False
            case Scan() if self._is_own(node.index):
                return True
            case Table() if any(map(self._is_own, node.over)):
                return True
            case Reduce() if self._partners(node.over) != set(filter(self._is_own, node.over)):
                return True
        return any(map(self._is_own, node.children))
