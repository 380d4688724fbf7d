"""Multiplies inputs as they are, where a normalised or shortened operand would be a copy."""

from __future__ import annotations

from lossc.ir.build import all_of, apply, in_range, mask
from lossc.ir.indexing import fresh_indices, load, substitute, table
from lossc.ir.nodes import Apply, Input, Load, Node, Product, Table


def with_bare_operands(read: Node) -> Node:
    """Their norms then divide the product's entries, and its rows beyond the end go unread."""
    if not (isinstance(read, Load) and isinstance(whole := read.tensor, Product)) or whole.term:
        return read
    operands, divisors = [], list[Node]()
    for side, old in enumerate([whole.left, whole.right]):
        rows = dict(zip(old.over[: -whole.inner], whole.along(side, read.subscripts), strict=True))
        body, own = old.body, []
        while isinstance(body, Apply) and body.op == "div" and body.args[1].free <= rows.keys():
            body, divisor = body.args
            own.append(substitute(divisor, rows))
        bare = _whole_input(body, old, whole)
        operands.append(bare or old)
        divisors += reversed(own) if bare else ()
    left, right = operands
    dims = left.dims[: -whole.inner] + right.dims[whole.batch : -whole.inner]
    entry = load(whole.of(dims, left, right), read.subscripts)
    for divisor in divisors:
        entry = apply("div", entry, divisor)
    ends = zip(read.subscripts, whole.dims, dims, strict=True)
    return mask(all_of(in_range(at, old) for at, old, new in ends if old is not new), entry)


def _whole_input(read: Node, old: Table, whole: Product) -> Table | None:
    """The operand with all the rows of the input that it reads."""
    if not (isinstance(read, Load) and isinstance(read.tensor, Input)):
        return None
    if len(read.subscripts) != len(old.over) or set(read.subscripts) != set(old.over):
        return None
    sizes = dict(zip(read.subscripts, read.tensor.dims, strict=True))
    rows = old.over[whole.batch : -whole.inner]
    dims = [sizes[index] if index in rows else index.size for index in old.over]
    keys = fresh_indices(dims)
    return table("set", dims, keys, keys, substitute(read, dict(zip(old.over, keys, strict=True))))
