"""Respells a program whose folds read a product both by rows and by columns, which no sweep can."""

from __future__ import annotations

from lossc.ir.build import all_of, apply, const, mask, unmask
from lossc.ir.indexing import reduce, tabulate
from lossc.ir.nodes import Apply, Load, Node, Product, Reduce
from lossc.schedule.jobs import surface
from lossc.schedule.units import is_outer


def untangled(node: Node) -> Node:
    """Stores a product's diagonal or its entries at labels, and sums each addend on its own."""
    match node:
        case Load(tensor=Product() as product) if is_outer(product):
            sides = (product.along(side, node.subscripts) for side in (0, 1))
            if any(node.free == {i for place in side for i in place.free} for side in sides):
                return tabulate(node)
        case Reduce(op="sum", kind="float"):
            conditions, term = unmask(node.body, const(0.0))
            if isinstance(term, Apply) and term.op in ("add", "sub") and _all_read_products(term):
                sums = (reduce("sum", node.over, mask(all_of(conditions), p)) for p in term.args)
                return apply(term.op, *map(untangled, sums))
    return node


def _all_read_products(term: Apply) -> bool:
    return all(any(map(is_outer, surface(part))) for part in term.args)
