"""Multiplies only the rows that a spec picks from a matrix product, such as the masked tokens'."""

from __future__ import annotations

from collections.abc import Iterable

from lossc.ir.build import all_of, apply, in_range, mask
from lossc.ir.comparisons import exact_tests
from lossc.ir.indexing import fresh_indices, load, reduce, substitute, table
from lossc.ir.nodes import Index, Load, Node, Product, Table, in_order, postorder
from lossc.ir.program import Program

Places = tuple[Node, ...]


def with_picked_operands(program: Program) -> Program:
    """Products come outermost first, since one that is picked from may pick from its operand."""
    tried: set[Node] = set()
    while untried := [n for n in postorder(program.roots) if _is_plain(n) and n not in tried]:
        tried.add(whole := untried[-1])
        assert isinstance(whole, Product)
        program = _picked(program, whole, 0) or _picked(program, whole, 1) or program
    return program


def _is_plain(node: Node) -> bool:
    return isinstance(node, Product) and not (node.batch or node.term)


def _reads(roots: Iterable[Node], whole: Product) -> list[Load]:
    return [node for node in postorder(roots) if isinstance(node, Load) and node.tensor is whole]


def _are_picked(places: Places) -> bool:
    return _has_labels(places) or not all(place.free for place in places)


def _has_labels(places: Places) -> bool:
    return any(isinstance(node, Load) for node in postorder(places))


def _indices(places: Places) -> frozenset[Index]:
    return frozenset[Index]().union(*(place.free for place in places))


def _picked(program: Program, whole: Product, side: int) -> Program | None:
    """None if the spec also reads that side in full, or only reads single entries."""
    program = program.rewrite(lambda node: _inlined(node, whole))
    reads = {read: whole.along(side, read.subscripts) for read in _reads(program.roots, whole)}
    if not all(map(_are_picked, reads.values())):
        return None
    owns = {read: _operand(whole, side, places) for read, places in reads.items()}
    operands = {owns[read] for read in reads if _is_of_a_matrix(read, whole)}
    if len({*owns.values()}) > 1 and (
        not all(map(_has_labels, reads.values()))  # fixed places may well cover the side
        or whole in postorder(exact_tests(program))  # an entry spelled twice would not equal itself
    ):
        return None

    def visit(node: Node) -> Node:
        if not (isinstance(node, Load) and node.tensor is whole):
            return node
        places, across = whole.along(side, node.subscripts), whole.across(side, node.subscripts)
        if (own := _operand(whole, side, places)) not in operands:
            return _entry(whole, node.subscripts)
        rows, other = in_order(_indices(places)), whole.children[1 - side]
        assert isinstance(other, Table)
        left, right = (other, own) if side else (own, other)
        dims = left.dims[: -whole.inner] + right.dims[: -whole.inner]
        return load(whole.of(dims, left, right), (*across, *rows) if side else (*rows, *across))

    return program.rewrite(visit) if operands else None


def _is_of_a_matrix(read: Load, whole: Product) -> bool:
    rows, columns = (_indices(whole.along(side, read.subscripts)) for side in (0, 1))
    return bool(rows and columns) and rows.isdisjoint(columns)


def _inlined(read: Node, whole: Product) -> Node:
    """Undoes the table that a fold became when it was read at picked places."""
    if not (isinstance(read, Load) and isinstance(stored := read.tensor, Table)):
        return read
    if stored.op != "set" or not (_are_picked(read.subscripts) and _reads([stored], whole)):
        return read
    holders = [Index("int", index.size, -1 - index.number) for index in stored.over]
    body = substitute(stored.body, dict(zip(stored.over, holders, strict=True)))
    inside = all_of(map(in_range, read.subscripts, stored.dims))
    return mask(inside, substitute(body, dict(zip(holders, read.subscripts, strict=True))))


def _element(operand: Table, places: Places) -> Node:
    found = substitute(operand.body, dict(zip(operand.over, places, strict=True)))
    return mask(all_of(map(in_range, places, operand.dims)), found)


def _operand(whole: Product, side: int, places: Places) -> Table:
    old, rows = whole.right if side else whole.left, in_order(_indices(places))
    terms = fresh_indices(old.dims[-whole.inner :], rows)
    keys = *rows, *terms
    return table("set", [key.size for key in keys], keys, keys, _element(old, (*places, *terms)))


def _entry(whole: Product, subscripts: Places) -> Node:
    terms = fresh_indices(whole.left.dims[-whole.inner :], _indices(subscripts))
    factors = (
        _element(operand, (*whole.along(side, subscripts), *terms))
        for side, operand in enumerate([whole.left, whole.right])
    )
    return reduce("sum", terms, apply("mul", *factors))
