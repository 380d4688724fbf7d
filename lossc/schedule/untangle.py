"""Respells a program that reads a product in several rows or columns at once, which no sweep can."""

from __future__ import annotations

from lossc.ir.build import all_of, apply, const, mask, unmask
from lossc.ir.indexing import reduce, tabulate
from lossc.ir.nodes import Apply, Load, Node, Product, Reduce
from lossc.schedule.jobs import surface
from lossc.schedule.units import is_outer


def untangled(node: Node) -> Node:
    """Stores a product's diagonal or its entries at labels, and sums each addend on its own."""
    match node:
        case Load() if _is_one_for_each_row(node, node):
            return tabulate(node)
        case Reduce(op="sum", kind="float"):
            conditions, term = unmask(node.body, const(0.0))
            if isinstance(term, Apply) and term.op in ("add", "sub") and _all_read_products(term):
                sums = (reduce("sum", node.over, mask(all_of(conditions), p)) for p in term.args)
                return apply(term.op, *map(untangled, sums))
    return node


def with_stored_folds(node: Node) -> Node:
    """Stores each row's own folds, so that one row can be compared with others."""
    is_fold = isinstance(node, Reduce)
    is_own = is_fold and any(_is_one_for_each_row(node, read) for read in surface(*node.children))
    return tabulate(node) if is_own else node


def _is_one_for_each_row(node: Node, read: Node) -> bool:
    if not (isinstance(read, Load) and isinstance(read.tensor, Product) and is_outer(read.tensor)):
        return False
    sides = (read.tensor.along(side, read.subscripts) for side in (0, 1))
    return any(node.free == {i for place in side for i in place.free} for side in sides)


def _all_read_products(term: Apply) -> bool:
    return all(any(map(is_outer, surface(part))) for part in term.args)
