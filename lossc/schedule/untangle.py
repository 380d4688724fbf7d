"""Respells a program that reads a product in several rows or columns at once, which no sweep can."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from lossc.ir.build import all_of, apply, const, mask, unmask
from lossc.ir.indexing import fresh_indices, has_product, load, rebuild, reduce, table, tabulate
from lossc.ir.nodes import Apply, Index, Load, Node, Product, Reduce, Scan, Table, Tensor, postorder
from lossc.ir.program import Program, rewrite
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


def with_stored_steps(node: Node) -> Node:
    """Stores a scan's terms where each row has one, since no sweep can scan across its chunks."""
    if not isinstance(node, Scan):
        return node
    args = [tabulate(x) if node.index in x.free and _is_a_rows_own(x) else x for x in node.args]
    return rebuild(node, args)


def with_stored_weights(node: Node) -> Node:
    """Stores what a scatter of whole rows takes from a product, or each chunk would fill its table."""
    if not (isinstance(node, Table) and node.op == "sum") or any(map(has_product, node.keys)):
        return node
    body = node.body

    def is_open(part: Node) -> bool:
        return isinstance(part, Apply) and part.free == body.free

    parts = [part for part in postorder([body], is_open) if not is_open(part) and _is_swept(part)]
    along = {key for key in node.keys if isinstance(key, Index)} & body.free
    if not along.difference(*(part.free for part in parts)):
        return node
    body = rewrite([body], lambda part: part, {part: tabulate(part) for part in parts})[body]
    return Table(node.kind, node.dims, node.op, node.over, node.keys, body)


def _is_swept(node: Node) -> bool:
    return any(map(is_outer, postorder([node], lambda part: not isinstance(part, Tensor))))


def with_stored_rivals(node: Node) -> Node:
    """Stores one value for each row where two rows meet, so that a single sweep finds it."""
    if not (isinstance(node, Apply) and all(arg.free < node.free for arg in node.args)):
        return node
    are_rivals = all(map(_is_a_rows_own, node.args))
    return apply(node.op, *map(tabulate, node.args)) if are_rivals else node


def _is_a_rows_own(node: Node) -> bool:
    reads = postorder([node], lambda part: not isinstance(part, Tensor))
    return any(_is_one_for_each_row(node, read) for read in reads)


def with_stored_rows(program: Program, units: list[Table]) -> Program:
    """Stores the rows' own values that these units take from a product, for an earlier sweep to find."""
    own = set(postorder(program.roots))  # a unit's other nodes read what earlier stages store

    def is_taken(node: Node) -> bool:
        return node in own and _is_a_rows_own(node)

    roots = (child for unit in units for child in unit.children)
    nodes = postorder(roots, lambda node: not (is_taken(node) or is_outer(node)))
    return program.replaced_outermost({node: tabulate(node) for node in filter(is_taken, nodes)})


def with_stored_folds(node: Node) -> Node:
    """Stores all of each row's own folds, though each may then take a sweep."""
    is_fold = isinstance(node, Reduce)
    is_own = is_fold and any(_is_one_for_each_row(node, read) for read in surface(*node.children))
    return tabulate(node) if is_own else node


def with_stored_products(program: Program) -> Iterator[Program]:
    """With one product kept whole, and then with all."""
    nodes = list(postorder(program.roots))
    # Outermost first, since a change within an operand makes its product a new node.
    products = [node for node in reversed(nodes) if isinstance(node, Product) and is_outer(node)]
    yield from (_stored(program, product) for product in products)
    if len(products) > 1:
        yield functools.reduce(_stored, products, program)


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
