"""Finds the parts of an operand's gradient that can add up in one array, as two inputs' under one weight."""

from __future__ import annotations

from dataclasses import dataclass

from lossc.ir.build import apply, total
from lossc.ir.indexing import fresh_indices, load, table
from lossc.ir.nodes import Apply, Index, Load, Node, Product, Table, Tensor, postorder

_DEEPEST = 12  # a sum shares its parts, and so may be vast when it is spelled out


@dataclass(frozen=True)
class Total:
    """A table that is the sum of some pulls, and of a `rest` that reads none."""

    pulls: list[Product]
    rest: Table | None  # with its dimensions in the pulls' order
    order: tuple[int, ...]  # the pulls' dimension for each of the table's
    steps: list[Node]  # from the table down to them. Another reader of one would multiply again.


def is_pull(node: Node) -> bool:
    return isinstance(node, Product) and node.role != "outer"


def with_summed_pulls(node: Node) -> Node:
    """Makes a table of their sum, so that whatever reads it reads one array."""
    if not (isinstance(node, Apply) and node.op == "add"):
        return node
    first, second = node.args
    if not (isinstance(first, Load) and isinstance(second, Load)):
        return node
    found, dims = (pulls_in(first.tensor), pulls_in(second.tensor)), first.tensor.dims
    if not (all(found) and (first.subscripts, dims) == (second.subscripts, second.tensor.dims)):
        return node
    cell = fresh_indices(dims)
    whole = table("set", dims, cell, cell, total(load(pull, cell) for pull in found[0] + found[1]))
    return load(whole, first.subscripts) if as_total(whole) else node


def as_total(whole: Table) -> Total | None:
    is_dense = tuple(getattr(key, "size", None) for key in whole.keys) == whole.dims
    if not (whole.op == "set" and is_dense and whole.keys == whole.over):
        return None
    addends = _addends(whole.body)
    reads = [n for n in addends if isinstance(n, Load) and pulls_in(n.tensor)]
    if len({read.subscripts for read in reads}) != 1:
        return None
    cell, pulls = reads[0].subscripts, [pull for read in reads for pull in pulls_in(read.tensor)]
    keys = tuple(place for place in cell if isinstance(place, Index))
    forms = {(pull.dims, pull.batch, pull.inner) for pull in pulls}
    is_whole = len(cell) == len(whole.keys) and set(keys) == set(whole.keys)
    if not is_whole or [form[0] for form in forms] != [tuple(key.size for key in keys)]:
        return None
    others = [node for node in addends if node not in reads]
    if len(set(pulls)) < len(pulls) or any(map(is_pull, postorder(others))):
        return None
    rest = table("set", pulls[0].dims, keys, keys, total(others)) if others else None
    below = postorder(reads, lambda node: not isinstance(node, Product))
    steps: list[Node] = [node for node in below if isinstance(node, Load | Tensor)]
    return Total(pulls, rest, tuple(map(cell.index, whole.keys)), steps)


def _addends(node: Node, depth: int = _DEEPEST) -> list[Node]:
    match node:
        case Apply(op="add", args=(a, b)) if depth:
            return _addends(a, depth - 1) + _addends(b, depth - 1)
        case Apply(op="sub", args=(a, b)) if depth:
            return [*_addends(a, depth - 1), apply("neg", b)]
    return [node]


def pulls_in(whole: Tensor) -> list[Product]:
    """Those of which it is the plain sum. A pairing's kernels keep a total to themselves."""
    if isinstance(whole, Product):
        return [whole] if is_pull(whole) and not whole.term else []
    found = as_total(whole) if isinstance(whole, Table) else None
    is_plain = found and not found.rest and found.order == tuple(range(len(whole.dims)))
    return found.pulls if found and is_plain else []
