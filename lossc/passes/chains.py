"""Keeps a matrix product in chunks where another sums over its columns, as attention does.

The second then has the form of an operand's gradient, which a sweep computes as it goes.
"""

from __future__ import annotations

from lossc.ir.build import apply, product
from lossc.ir.indexing import table
from lossc.ir.nodes import Load, Node, Product, elementwise
from lossc.ir.printer import show
from lossc.ir.program import Program
from lossc.passes.formulas import to_formula
from lossc.passes.picks import Takes
from lossc.runtime.signature import SizedProduct

_FEWEST_CELLS = 2**20  # a smaller first product may as well be stored


def with_chained_products(program: Program, takes: Takes) -> Program:
    """The second's result is stored, so unless it has an operand's shape, that depends on the sizes."""

    def visit(second: Node) -> Node:
        if not (isinstance(second, Product) and (first := _summed_over(second))):
            return second
        if second.dims != first.left.dims and not takes(_sized(first, second)):
            return second
        old, batch, inner = second.right, second.batch, second.inner
        keys = *old.over[:batch], *old.over[-inner:], *old.over[batch:-inner]
        turned = table("set", [key.size for key in keys], keys, keys, old.body)
        form = batch, first.inner, None, None
        return Product("float", second.dims, "left", second.left, turned, *form)

    return program.rewrite(visit)


def _summed_over(second: Product) -> Product | None:
    """The product whose cells its left operand has, and over whose columns it sums."""
    if second.role != "outer" or second.term:
        return None
    shapes = second.left.dims, second.batch, second.inner, len(second.across(0, second.dims))
    for read in elementwise(second.left.body):
        match read:
            case Load(tensor=Product(role="outer", term=None) as first):
                own = first.dims, first.batch, len(first.across(0, first.dims)), first.inner
                if own == shapes and read.subscripts == second.left.keys:
                    return first
    return None


def _sized(first: Product, second: Product) -> SizedProduct:
    wide, narrow = product(first.dims), product(second.dims)
    return SizedProduct(
        f"{show(narrow)} in place of {show(wide)}",
        (to_formula(narrow), 1, 1, 1),
        among=to_formula(wide),
        fits=to_formula(apply("le", _FEWEST_CELLS, wide)),
    )
