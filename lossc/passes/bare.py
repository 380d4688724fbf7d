"""Divides a product's entries by its operands' norms, which spares those operands their copies."""

from __future__ import annotations

from lossc.ir.build import apply
from lossc.ir.indexing import load, substitute, table
from lossc.ir.nodes import Apply, Load, Node, Product


def with_late_divisors(read: Node) -> Node:
    if not (isinstance(read, Load) and isinstance(whole := read.tensor, Product)) or whole.term:
        return read
    operands, divisors = [], list[Node]()
    for side, old in enumerate([whole.left, whole.right]):
        rows = dict(zip(old.over[: -whole.inner], whole.along(side, read.subscripts), strict=True))
        body, own = old.body, []
        while isinstance(body, Apply) and body.op == "div" and body.args[1].free <= rows.keys():
            body, divisor = body.args
            own.append(substitute(divisor, rows))
        is_bare = isinstance(body, Load)
        operands.append(table("set", old.dims, old.over, old.keys, body) if is_bare else old)
        divisors += reversed(own) if is_bare else ()
    entry = load(whole.of(whole.dims, *operands), read.subscripts)
    for divisor in divisors:
        entry = apply("div", entry, divisor)
    return entry
