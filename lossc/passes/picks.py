"""Multiplies only the rows that a spec picks from a matrix product, such as the masked tokens'."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from lossc.ir.build import all_of, in_range, mask, product
from lossc.ir.indexing import fresh_indices, load, substitute, table
from lossc.ir.nodes import (
    Index,
    Load,
    Node,
    Product,
    Table,
    Tensor,
    in_order,
    postorder,
    reads_data,
)
from lossc.ir.printer import show
from lossc.ir.program import Program
from lossc.passes.formulas import to_formula
from lossc.runtime.signature import SizedProduct

Places = tuple[Node, ...]
Takes = Callable[[SizedProduct], bool]


def with_picked_operands(program: Program, takes: Takes) -> Program:
    """Products come outermost first, since one that is picked from may pick from its operand."""
    tried: set[Node] = set()
    while untried := [n for n in postorder(program.roots) if can_pick_from(n) and n not in tried]:
        tried.add(whole := untried[-1])
        assert isinstance(whole, Product)
        direct = program.rewrite(functools.partial(inlined, whole=whole))
        program = _picked(direct, whole, 0, takes) or _picked(direct, whole, 1, takes) or program
    return program


def can_pick_from(node: Node) -> bool:
    return isinstance(node, Product) and node.inner == 1 and not (node.batch or node.term)


def reads_of(roots: Iterable[Node], whole: Tensor) -> list[Load]:
    return [node for node in postorder(roots) if isinstance(node, Load) and node.tensor is whole]


def are_picked(places: Places) -> bool:
    return any(not p.free or reads_data(p) for p in places)


def _indices(places: Places) -> tuple[Index, ...]:
    return in_order(frozenset[Index]().union(*(place.free for place in places)))


def _picked(program: Program, whole: Product, side: int, takes: Takes) -> Program | None:
    """Only if all reads pick alike: an entry that two products shared would not equal itself."""
    reads = [whole.along(side, read.subscripts) for read in reads_of(program.roots, whole)]
    if not all(are_picked(places) and _indices(places) for places in reads):
        return None
    operands = {picked_operand(whole, side, places) for places in reads}
    if len(operands) != 1:
        return None
    (own,), other = operands, whole.left if side else whole.right
    if not takes(_sized(own, other, whole.along(side, whole.dims))):
        return None
    new = {read: read_of_picked(read, side, own) for read in reads_of(program.roots, whole)}
    return program.replaced(new)


def _sized(own: Table, other: Table, among: Places) -> SizedProduct:
    sizes = [product(dims) for dims in (own.dims[:-1], other.dims[:-1], own.dims[-1:], ())]
    name = f"{' x '.join(map(show, sizes))} among {show(product(among))}"
    return SizedProduct(name, tuple(map(to_formula, sizes)), among=to_formula(product(among)))


def inlined(read: Node, whole: Product) -> Node:
    """Undoes the table that a fold became when it was read at picked places."""
    if not (isinstance(read, Load) and isinstance(stored := read.tensor, Table)):
        return read
    if stored.op != "set" or not (are_picked(read.subscripts) and reads_of([stored], whole)):
        return read
    return entry_of(read)


def entry_of(read: Load) -> Node:
    """What a table sets there. Placeholders keep its folds from becoming tables again."""
    stored = read.tensor
    assert isinstance(stored, Table)
    holders = [Index("int", index.size, -1 - index.number) for index in stored.over]
    body = substitute(stored.body, dict(zip(stored.over, holders, strict=True)))
    inside = all_of(map(in_range, read.subscripts, stored.dims))
    return mask(inside, substitute(body, dict(zip(holders, read.subscripts, strict=True))))


def picked_operand(whole: Product, side: int, places: Places) -> Table:
    old, rows = whole.right if side else whole.left, _keys(whole, places)
    terms = fresh_indices(old.dims[-whole.inner :], rows)
    found = substitute(old.body, dict(zip(old.over, (*places, *terms), strict=True)))
    body, keys = mask(all_of(map(in_range, places, old.dims)), found), (*rows, *terms)
    return table("set", [key.size for key in keys], keys, keys, body)


def read_of_picked(read: Load, side: int, own: Table) -> Node:
    """The same entry, of the product that has `own` for that side's operand."""
    whole = read.tensor
    assert isinstance(whole, Product)
    left, right = (whole.left, own) if side else (own, whole.right)
    dims = left.dims[: -whole.inner] + right.dims[whole.batch : -whole.inner]
    batch, across = read.subscripts[: whole.batch], whole.across(side, read.subscripts)
    rows = _keys(whole, whole.along(side, read.subscripts))[whole.batch :]
    places = (*across, *rows) if side else (*rows, *across)
    return load(whole.of(dims, left, right), (*batch, *places))


def _keys(whole: Product, places: Places) -> tuple[Index, ...]:
    batch = (place for place in places[: whole.batch] if isinstance(place, Index))
    return tuple(dict.fromkeys([*batch, *_indices(places)]))
