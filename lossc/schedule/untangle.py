"""Respells a program that reads a product in several rows or columns at once, which no sweep can."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from lossc.ir.build import all_of, apply, const, mask, unmask
from lossc.ir.indexing import fresh_indices, load, reduce, table, tabulate
from lossc.ir.nodes import Apply, Load, Node, Product, Reduce, postorder
from lossc.ir.program import Program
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


def with_stored_products(program: Program) -> Iterator[Program]:
    """With one product kept whole, and then with all. Loops do better where few entries are read."""
    nodes = list(postorder(program.roots))
    dense = {node.tensor for node in nodes if isinstance(node, Load) and _reads_many(node)}
    # Outermost first, since a change within an operand makes its product a new node.
    products = [node for node in reversed(nodes) if isinstance(node, Product) and node in dense]
    yield from (_stored(program, product) for product in products)
    if len(products) > 1:
        yield functools.reduce(_stored, products, program)


def _reads_many(read: Load) -> bool:
    if not (isinstance(whole := read.tensor, Product) and is_outer(whole)):
        return False
    rows, columns = (
        {i for place in whole.along(side, read.subscripts) for i in place.free} for side in (0, 1)
    )
    return bool(rows - columns and columns - rows)


def _stored(program: Program, whole: Product) -> Program:
    cell = fresh_indices(whole.dims)
    stored = table("set", whole.dims, cell, cell, load(whole, cell))
    return program.rewrite(
        lambda n: load(stored, n.subscripts) if isinstance(n, Load) and n.tensor is whole else n
    )


def _is_one_for_each_row(node: Node, read: Node) -> bool:
    if not (isinstance(read, Load) and isinstance(read.tensor, Product) and is_outer(read.tensor)):
        return False
    sides = (read.tensor.along(side, read.subscripts) for side in (0, 1))
    return any(node.free == {i for place in side for i in place.free} for side in sides)


def _all_read_products(term: Apply) -> bool:
    return all(any(map(is_outer, surface(part))) for part in term.args)
