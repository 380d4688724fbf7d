"""Recognises a sum that is a matrix product."""

from __future__ import annotations

from collections.abc import Sequence

from lossc.ir.build import apply, const
from lossc.ir.indexing import load, table
from lossc.ir.nodes import Apply, Index, Node, Product

_MOST_FACTORS = 16
Factor = tuple[str, Node]  # "mul" or "div", and by what


def as_product(inner: Index, body: Node, outer: Sequence[Index]) -> Node | None:
    """The sum over `inner` as a read of a product. The side with the first of `outer` is its rows."""
    factors = _factors(body, inner)
    if body.kind != "float" or len(factors) > _MOST_FACTORS:
        return None
    sides: list[set[Index]] = []
    for _, factor in factors:
        if inner in factor.free and (own := set(factor.free - {inner})):
            joined = own.union(*(side for side in sides if side & own))
            sides = [*(side for side in sides if not side & own), joined]
    if len(sides) != 2:
        return None
    rows, columns = sorted(
        ([index for index in outer if index in side] for side in sides),
        key=lambda side: outer.index(side[0]),
    )
    inside = [factor for factor in factors if inner in factor[1].free]
    right = [factor for factor in inside if not factor[1].free.isdisjoint(columns)]
    left = [factor for factor in inside if factor not in right]
    first, second = (
        table("set", [index.size for index in keys], keys, keys, _multiply(const(1.0), own))
        for keys, own in (([*rows, inner], left), ([*columns, inner], right))
    )
    product = Product("float", first.dims[:-1] + second.dims[:-1], "outer", first, second)
    scales = [factor for factor in factors if factor not in inside]
    return _multiply(load(product, rows + columns), scales)


def _factors(body: Node, inner: Index) -> list[Factor]:
    found: list[Factor] = []
    pending = [body]
    while pending and len(found) + len(pending) <= _MOST_FACTORS:
        node = pending.pop()
        match node:
            case Apply(op="mul", args=(a, b)) if inner in node.free:
                pending += [b, a]
            case Apply(op="neg", args=(a,)) if inner in node.free:
                pending += [const(-1.0), a]
            case Apply(op="div", args=(a, b)) if inner in a.free and (
                len(a.free) > 2 or not b.free <= a.free
            ):
                found.append(("div", b))
                pending.append(a)
            case _:
                found.append(("mul", node))
    return found + [("mul", node) for node in pending]


def _multiply(node: Node, factors: list[Factor]) -> Node:
    for op, factor in sorted(factors, key=lambda factor: factor[0] == "div"):
        node = apply(op, node, factor)
    return node
