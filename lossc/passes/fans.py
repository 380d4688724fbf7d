"""Moves a product's *fan*, the short dimension of its rows that no chunk cuts, to the end of its side."""

from __future__ import annotations

import functools

from lossc.ir.indexing import load, table
from lossc.ir.nodes import Load, Node, Product
from lossc.ir.program import Program
from lossc.passes.formulas import to_formula


def with_fans_last(program: Program, fan: str | int | None) -> Program:
    return program if fan is None else program.rewrite(functools.partial(_reordered, fan))


def _reordered(fan: str | int, read: Node) -> Node:
    if not (isinstance(read, Load) and isinstance(whole := read.tensor, Product)):
        return read
    if whole.batch or whole.term:
        return read
    operands, dims, places = [], list[Node](), list[Node]()
    for side, old in enumerate([whole.left, whole.right]):
        own = whole.along(side, read.subscripts)
        rows = sorted(range(len(own)), key=lambda axis: to_formula(old.dims[axis]) == fan)
        order = [*rows, *range(len(own), len(old.dims))]
        sizes, keys = ([items[axis] for axis in order] for items in (old.dims, old.keys))
        operands.append(table("set", sizes, old.over, keys, old.body))
        dims += sizes[: len(own)]
        places += (own[axis] for axis in rows)
    return load(whole.of(tuple(dims), *operands), places)
