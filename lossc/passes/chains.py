"""Keeps a matrix product in chunks where another sums over its columns, as attention does.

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
        case Product(role="outer", term=None) if _sums_over_columns(node):
            old, batch, inner = node.right, node.batch, node.inner
            keys = *old.over[:batch], *old.over[-inner:], *old.over[batch:-inner]
            turned = table("set", [key.size for key in keys], keys, keys, old.body)
            width = len(old.dims) - batch - inner
            return Product("float", node.dims, "left", node.left, turned, batch, width, None, None)
    return node


def _sums_over_columns(second: Product) -> bool:
    """True if its left operand has the cells of a product, and it sums over that one's columns."""
    shapes = second.left.dims, second.batch, second.inner, len(second.across(0, second.dims))
    for read in postorder([second.left.body], lambda node: isinstance(node, Apply)):
        match read:
            case Load(tensor=Product(role="outer", term=None) as first):
                own = first.dims, first.batch, len(first.across(0, first.dims)), first.inner
                if own == shapes and read.subscripts == second.left.keys:
                    return True
    return False
