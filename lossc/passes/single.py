"""Spells the picked entries of a table without the table."""

from __future__ import annotations

import functools

from lossc.ir.build import all_of, apply, in_range, mask
from lossc.ir.indexing import fresh_indices, reduce, substitute
from lossc.ir.nodes import Index, Load, Node, Product, Reduce, in_order
from lossc.ir.operands import summed_dims, with_operands
from lossc.ir.program import rewrite
from lossc.passes.picks import entry_of
from lossc.passes.products import ProductFinder


def computed_alone(reads: list[Load], finder: ProductFinder | None) -> dict[Node, Node]:
    """Inner reads must come first: an argmax among some entries may pick the next."""
    new: dict[Node, Node] = {}
    for read in reads:
        entry = _computed(read)
        new[read] = rewrite([entry], lambda node: node, new)[entry]
    return new | _in_smaller_products(new, reads, finder) if finder else new


def _in_smaller_products(
    entries: dict[Node, Node], reads: list[Load], finder: ProductFinder
) -> dict[Node, Node]:
    """`z[head[k], relation[k], v]` is a product of k and v, and holds the entry at `tail[k]` too."""

    def as_product(read: Load, node: Node) -> Node:
        if not (isinstance(node, Reduce) and node.op == "sum" and node.free == read.free):
            return node
        return finder.find_sized(node.over, node.body, in_order(read.free)) or node

    found: dict[Node, Node] = {}
    for line in reads:
        entry = entries[line]
        if (larger := rewrite([entry], functools.partial(as_product, line))[entry]) is not entry:
            places = {read: _place_within(line, read) for read in reads if read not in found}
            found |= {read: substitute(larger, at) for read, at in places.items() if at is not None}
    return found


def _place_within(line: Load, read: Load) -> dict[Index, Node] | None:
    axes = zip(line.subscripts, read.subscripts, line.tensor.dims, strict=True)
    place = {ours: at for ours, at, dim in axes if isinstance(ours, Index) and ours.size is dim}
    moved = tuple(substitute(ours, place) for ours in line.subscripts)
    return place if moved == read.subscripts else None


def _computed(read: Load) -> Node:
    if not isinstance(whole := read.tensor, Product):
        return entry_of(read)
    terms = fresh_indices(summed_dims(whole), read.free)

    def entry(side: int, slot: tuple[Node, ...] = ()) -> Node:
        places = *whole.along(side, read.subscripts), *slot, *terms
        return entry_of(Load("float", whole.right if side else whole.left, places))

    term = whole.term and with_operands(whole.term, lambda side, x: entry(side, x.subscripts))
    inside = all_of(map(in_range, read.subscripts, whole.dims))
    return mask(inside, reduce("sum", terms, term or apply("mul", entry(0), entry(1))))
