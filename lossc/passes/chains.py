"""Keeps a matrix product in chunks where another sums it back to its operand's shape, as attention does.

The second then has the form of an operand's gradient, which a sweep computes as it goes.
"""

from __future__ import annotations

from lossc.ir.indexing import table
from lossc.ir.nodes import Apply, Load, Node, Product, postorder
from lossc.ir.program import Program


def with_chained_products(program: Program) -> Program:
    return program.rewrite(_as_pull)


def _is_outer(node: Node) -> bool:
    return isinstance(node, Product) and node.role == "outer" and not node.term


def _as_pull(second: Node) -> Node:
    if not (isinstance(second, Product) and _is_outer(second)):
        return second
    for read in postorder([second.left.body], lambda node: isinstance(node, Apply)):
        first = (
            read.tensor if isinstance(read, Load) and read.subscripts == second.left.keys else None
        )
        if not (isinstance(first, Product) and _is_outer(first)):
            continue
        shapes = second.left.dims, second.dims, second.batch
        if shapes == (first.dims, first.left.dims, first.batch) and (
            len(first.across(0, first.dims)) == second.inner
        ):
            old, batch, inner = second.right, second.batch, second.inner
            keys = *old.over[:batch], *old.over[-inner:], *old.over[batch:-inner]
            turned = table("set", [key.size for key in keys], keys, keys, old.body)
            return Product(
                "float", second.dims, "left", second.left, turned, batch, first.inner, None, None
            )
    return second
