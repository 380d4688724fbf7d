"""Gives each way in which a product is read a product of its own, so that one chunk serves them all.

`z[j, i]` beside `z[i, j]` becomes an entry of the transposed product, and `z[i + 1, j]` or
`z[a[k], j]` one of the product of those rows.
"""

from __future__ import annotations

import functools

from lossc.ir.indexing import load
from lossc.ir.nodes import Apply, Index, Load, Node, Product, Tensor, in_order, postorder
from lossc.ir.operands import with_sides_swapped
from lossc.ir.program import Program
from lossc.passes.picks import inlined, picked_operand, read_of_picked, reads_of

_JUMPS = ("sign", "floor", "ceil", "floordiv", "mod")


def with_reads_apart(program: Program) -> Program:
    for respell in (_by_rows, _by_orientation):
        # Outermost first, since a change within an operand makes its product a new node.
        for whole in reversed([n for n in postorder(program.roots) if isinstance(n, Product)]):
            direct = program.rewrite(functools.partial(inlined, whole=whole))
            if not is_compared_with_itself(direct, whole):
                program = respell(direct, whole)
    return program


def is_compared_with_itself(program: Program, whole: Tensor) -> bool:
    """Then it stays one product: an entry that two shared might differ in its last bits."""
    nodes = (node for node in postorder(program.roots) if isinstance(node, Apply))
    tests = (node for node in nodes if node.kind != "float" or node.op in _JUMPS)
    return any(len(reads_of([test], whole)) > 1 for test in tests)


def sides_of(read: Load) -> tuple[tuple[Index, ...], tuple[Index, ...]] | None:
    """The indices of its rows and of its columns, if it reads every pair of them."""
    if not isinstance(whole := read.tensor, Product):
        return None
    batch = read.subscripts[: whole.batch]
    rows, columns = (
        in_order(
            {i for place in whole.across(side, read.subscripts) for i in place.free} - {*batch}
        )
        for side in (1, 0)
    )
    is_dense = rows and columns and {*rows}.isdisjoint(columns)
    return (rows, columns) if is_dense and _has_plain_batch(read) else None


def _has_plain_batch(read: Load) -> bool:
    assert isinstance(read.tensor, Product)
    return _are_plain(read.subscripts[: read.tensor.batch], read.tensor.dims[: read.tensor.batch])


def _are_plain(places: tuple[Node, ...], dims: tuple[Node, ...]) -> bool:
    return tuple(p.size for p in dict.fromkeys(places) if isinstance(p, Index)) == dims


def _by_rows(program: Program, whole: Product) -> Program:
    """Single entries, such as a label's, go with the rows that they lie in."""
    reads, new = list(filter(_has_plain_batch, reads_of(program.roots, whole))), dict[Node, Node]()
    for side in (1, 0):
        places = {read: whole.along(side, read.subscripts) for read in reads}
        operands = {read: picked_operand(whole, side, places[read]) for read in reads}
        dims = whole.along(side, whole.dims)
        moved = {operands[r] for r in reads if sides_of(r) and not _are_plain(places[r], dims)}
        new |= {r: read_of_picked(r, side, own) for r, own in operands.items() if own in moved}
    return program.replaced(new)


def _by_orientation(program: Program, whole: Product) -> Program:
    every = {sides_of(node) for node in postorder(program.roots) if isinstance(node, Load)}
    reads = reads_of(program.roots, whole)
    dense = {read: sides for read in reads if (sides := sides_of(read))}
    turned = [
        read
        for read, (rows, columns) in dense.items()
        if (columns, rows) in every and in_order([*rows, *columns])[0] in columns
    ]
    new = {read: _turned(read) for read in (reads if len(turned) == len(dense) > 0 else turned)}
    return program.replaced(new)


def _turned(read: Load) -> Node:
    whole = read.tensor
    assert isinstance(whole, Product)
    dims, places = (whole.along(1, x) + whole.across(1, x) for x in (whole.dims, read.subscripts))
    form = whole.batch, whole.inner, whole.term and with_sides_swapped(whole.term), None
    return load(Product("float", dims, "outer", whole.right, whole.left, *form), places)
