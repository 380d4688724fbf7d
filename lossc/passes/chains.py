"""Keeps a matrix product in chunks where another sums it back to its operand's shape, as attention does.

The second then has the form of an operand's gradient, which a sweep computes as it goes.
"""

from __future__ import annotations

from lossc.ir.indexing import table
from lossc.ir.nodes import Apply, Load, Node, Product, postorder
from lossc.ir.program import Program


def with_chained_products(program: Program) -> Program:
    return program.rewrite(_as_pull)


def _as_pull(node: Node) -> Node:
    match node:
        case Product(role="outer", term=None) if first := _summed_back(node):
            old, batch, inner = node.right, node.batch, node.inner
            keys = *old.over[:batch], *old.over[-inner:], *old.over[batch:-inner]
            turned = table("set", [key.size for key in keys], keys, keys, old.body)
            return Product(
                "float", node.dims, "left", node.left, turned, batch, first.inner, None, None
            )
    return node


def _summed_back(second: Product) -> Product | None:
    """The product whose columns this one sums over, to the shape of that one's left operand."""
    shapes = second.left.dims, second.dims, second.batch, second.inner
    for read in postorder([second.left.body], lambda node: isinstance(node, Apply)):
        match read:
            case Load(tensor=Product(role="outer", term=None) as first):
                own = first.dims, first.left.dims, first.batch, len(first.across(0, first.dims))
                if own == shapes and read.subscripts == second.left.keys:
                    return first
    return None
