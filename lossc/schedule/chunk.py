"""Respells a table for one chunk of a sweep's rows."""

from __future__ import annotations

from collections.abc import Callable

from lossc.ir.build import all_of, apply, identity, in_range, select, unravel
from lossc.ir.indexing import load, substitute
from lossc.ir.linear import solve
from lossc.ir.nodes import Index, Input, Load, Node, Product, Scan, Symbol, Table, Tensor, postorder
from lossc.ir.program import rewrite
from lossc.runtime.stages import CHUNK, ROWS
from lossc.schedule.sides import Places

ROW = Index("int", Symbol("int", CHUNK, "size"), 0)


def with_cells(part: Table, dims: Places, keys: Places) -> Table:
    return Table(part.kind, dims, part.op, part.over, keys, part.body)


class Chunk:
    """Some of the rows along `dims`. `read_tile` gives a product's entry within them."""

    def __init__(self, dims: Places, read_tile: Callable[[Product, Places], Node]) -> None:
        self.dims, self.read_tile = dims, read_tile
        self.positions = unravel(load(Input("int", (ROW.size,), ROWS), [ROW]), dims)

    def places(self, own: Places) -> dict[Index, Node]:
        """Each swept index in terms of the chunk's row."""
        return {
            index: apply("sub", position, apply("sub", place, index))
            for place, position in zip(own, self.positions, strict=True)
            if (index := solve(place))
        }

    def part_of(self, whole: Table, own: Places) -> Table:
        """The table, with the indices in its `own` rows replaced by the chunk's row."""
        places = self.places(own)
        rows = tuple(substitute(place, places) for place in own)

        def is_in_the_row(node: Node) -> bool:
            is_across = isinstance(node, Scan) and node.index in places
            is_leaf = isinstance(node, Tensor | Index)
            return places.keys() <= node.free and not (is_across or is_leaf)

        def read_chunk(node: Node) -> Node:
            match node:
                case Load(tensor=Product() as product):
                    return self.read_tile(product, node.subscripts)
                case Load(tensor=Table() as table) if {*rows} <= {*node.subscripts}:
                    return self._read_table(table, node.subscripts, rows) or node
            return node

        # Both at once: a fold that had the chunk's row beside its own might become a histogram.
        rest = (n for n in postorder(whole.children, is_in_the_row) if not is_in_the_row(n))
        new = rewrite(whole.children, read_chunk, {n: substitute(n, places) for n in rest})
        inside = all_of(
            in_range(places[index], index.size)
            if (index := solve(place))
            else apply("eq", place, at)
            for place, at, dim in zip(own, self.positions, self.dims, strict=True)
            if not (isinstance(place, Index) and place.size is dim)
        )
        nothing = identity("sum" if whole.op == "set" else whole.op, whole.kind)
        body = select(inside, new[whole.body], nothing)
        keys = tuple(new[key] for key in whole.keys)
        over = (ROW, *(index for index in whole.over if index not in places))
        return Table(whole.kind, whole.dims, whole.op, over, keys, body)

    def _read_table(self, table: Table, subscripts: Places, rows: Places) -> Node | None:
        """A read of just the chunk's rows of a table, if each of its terms belongs to one row."""
        axes = [subscripts.index(place) for place in rows]
        keys, dims = (tuple(items[i] for i in axes) for items in (table.keys, table.dims))
        if dims != self.dims or len(self.places(keys)) < len(axes):
            return None
        part, others = self.part_of(table, keys), set(range(len(subscripts))).difference(axes)
        dims, keys, cell = (
            (first, *(items[i] for i in sorted(others)))
            for first, items in ((ROW.size, table.dims), (ROW, part.keys), (ROW, subscripts))
        )
        return load(with_cells(part, dims, keys), cell)
