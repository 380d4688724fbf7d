"""Finds the tables of all pairs, such as users times items, of which only a few entries are read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from lossc.ir.build import extent, product
from lossc.ir.indexing import fresh_indices, substitute
from lossc.ir.matching import as_read_of
from lossc.ir.nodes import Input, Load, Node, Product, Reduce, Table, postorder
from lossc.ir.printer import show
from lossc.ir.program import Program
from lossc.passes.apart import is_compared_with_itself, sides_of
from lossc.passes.formulas import to_formula
from lossc.passes.picks import are_picked, can_pick_from, reads_of
from lossc.passes.products import ProductFinder
from lossc.passes.single import computed_alone
from lossc.passes.unsuited import covers_its_tensor, spans
from lossc.runtime.signature import Entries


def with_single_entries(
    program: Program, takes: Callable[[Entries], bool], finder: ProductFinder
) -> Program:
    """Outermost first, since the entries of one table may pick from another."""
    tried: set[Node] = set()
    while untried := [n for n in postorder(program.roots) if _has_all_pairs(n) and n not in tried]:
        tried.add(whole := untried[-1])
        assert isinstance(whole, Product | Table)
        reads = reads_of(program.roots, whole)
        if isinstance(whole, Product):
            single = _outside_picked_rows(program, whole, reads)
        else:
            single = [] if _is_needed_whole(program, whole, reads) else reads
        if not single:
            continue
        is_compared = is_compared_with_itself(program, whole)
        if is_compared and len(single) < len(reads):
            continue
        if all([takes(_entries(read)) for read in single]):  # noqa: C419 - it must meet each
            entries = computed_alone(single, None if is_compared else finder)
            program = program.replaced_outermost(entries)
    return program


def _has_all_pairs(node: Node) -> bool:
    """True for a product, and for a table of folds that has more dimensions than what it reads."""
    if not (isinstance(node, Table) and node.op == "set" and isinstance(node.body, Reduce)):
        return isinstance(node, Product)
    nodes = postorder([node.body], lambda n: not isinstance(n, Input | Table | Product))
    return not any(isinstance(n, Load) and n.free >= node.body.free for n in nodes)


def _is_needed_whole(program: Program, whole: Table, reads: list[Load]) -> bool:
    """Its fold may also stand elsewhere, as it does under a plain subscript."""
    nodes = postorder(program.roots, lambda node: node is not whole)
    twins = filter(None, (as_read_of(whole.body, n) for n in nodes if isinstance(n, Reduce)))
    return any(map(covers_its_tensor, itertools.chain(reads, twins)))


def _outside_picked_rows(program: Program, whole: Product, reads: list[Load]) -> list[Load]:
    """The others lie in the product of some rows or columns, which `passes/picks.py` makes."""

    def lines(read: Load) -> set[tuple[int | Node, ...]]:
        sides = ((side, whole.across(side, read.subscripts)) for side in (0, 1))
        return {(side, *map(_shape, places)) for side, places in sides if are_picked(places)}

    dense = [lines(read) for read in reads if sides_of(read) and not _is_narrow(read)]
    covered = set[tuple[int | Node, ...]]().union(*dense)
    outside = [read for read in reads if covered.isdisjoint(lines(read))]
    if not all(dense):
        return _scattered(program, whole, outside)
    return outside if can_pick_from(whole) else reads


def _scattered(program: Program, whole: Product, reads: list[Load]) -> list[Load]:
    """Entries such as a graph's edges, which lie in no one chunk of the rest.

    Not where a row's fold is picked too: a log-softmax needs its term and its sum from one product.
    """
    loads = (node for node in postorder(program.roots) if isinstance(node, Load))
    picked = (node.tensor for node in loads if are_picked(node.subscripts))
    if reads_of((tensor for tensor in picked if tensor is not whole), whole):
        return []

    def is_scattered(read: Load) -> bool:
        sides = [whole.across(side, read.subscripts) for side in (0, 1)]
        return all(are_picked(places) and any(p.free for p in places) for places in sides)

    return [read for read in reads if is_scattered(read) and not sides_of(read)]


def _is_narrow(read: Load) -> bool:
    """True for a few rows or columns in a range of their own, as in `z[n, k] for k in range(3)`."""
    return not (all(is_whole for _, is_whole in spans(read)) or are_picked(read.subscripts))


def _shape(place: Node) -> Node:
    """The same for two subscripts that differ only in the names of their indices."""
    indices = sorted(place.free, key=lambda index: index.number)
    return substitute(
        place, dict(zip(indices, fresh_indices(i.size for i in indices), strict=True))
    )


def _entries(read: Load) -> Entries:
    def count(sizes: Iterable[Node]) -> Node:
        return product(map(extent, sorted(sizes, key=lambda size: size.digest)))

    picks, cells = count(index.size for index in read.free), count(read.tensor.dims)
    return Entries(f"{show(picks)} among {show(cells)}", to_formula(picks), to_formula(cells))
