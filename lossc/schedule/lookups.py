"""Computes a function of a histogram's cells once for each cell, and not for each element that looks it up."""

from __future__ import annotations

from lossc.ir.build import const, in_range, select
from lossc.ir.indexing import fresh_indices, load, table
from lossc.ir.nodes import (
    Apply,
    Index,
    Load,
    Node,
    elementwise,
    in_order,
    is_histogram,
    postorder,
    reads_data,
)
from lossc.ir.program import Program, rewrite
from lossc.schedule.cost import COSTLY


def with_tabled_lookups(program: Program) -> Program:
    while found := _first_lookups(program.roots):
        program = program.replaced(found)
    return program


def _first_lookups(roots: list[Node]) -> dict[Node, Node]:
    nodes = list(postorder(roots))
    reads = (node for node in nodes if isinstance(node, Load) and is_histogram(node.tensor))
    for read in sorted(reads, key=lambda read: -len(read.subscripts)):
        match [pair for pair in enumerate(read.subscripts) if reads_data(pair[1])]:
            case [(axis, key)] if values := _worth_a_table(roots, nodes, read, key):
                return {value: _looked_up(value, key, read.tensor.dims[axis]) for value in values}
    return {}


def _worth_a_table(roots: list[Node], nodes: list[Node], read: Load, key: Node) -> list[Node]:
    """The largest functions of the read's cell alone, if they spare a gather or a costly step."""
    rows = frozenset[Index]().union(*(place.free for place in read.subscripts if place is not key))
    size = read.tensor.dims[read.subscripts.index(key)]
    work: dict[Node, set[Node]] = {}  # for each such function, those steps within it
    for node in nodes:
        if node is key or node in rows or not node.free:
            work[node] = set()
        elif isinstance(node, Load) and all(place in work for place in node.subscripts):
            pairs = zip(node.subscripts, node.tensor.dims, strict=True)
            varying = [(place, dim) for place, dim in pairs if not place.free <= rows]
            if varying in ([], [(key, size)]):
                work[node] = {node} if varying else set()
        elif isinstance(node, Apply) and all(arg in work for arg in node.args):
            steps = set[Node]().union(*(work[arg] for arg in node.args))
            work[node] = steps | {node} if steps and node.op in COSTLY else steps
    needed = {*roots, *(child for node in nodes if node not in work for child in node.children)}
    found = [node for node in work if node in needed and read in work[node] and len(work[node]) > 1]
    return [
        node for node in found if not any(n in found for n in elementwise(node) if n is not node)
    ]


def _looked_up(value: Node, key: Node, size: Node) -> Node:
    (cell,) = fresh_indices([size], value.free)
    steps = list(postorder([value], lambda node: isinstance(node, Apply) and node is not key))
    leaves = {node: node for node in steps if not isinstance(node, Apply) or node is key}
    reads = [node for node in leaves if isinstance(node, Load) and key in node.subscripts]
    at_the_cell: dict[Node, Node] = {
        read: load(read.tensor, [cell if place is key else place for place in read.subscripts])
        for read in reads
    }
    inside, outside = (
        rewrite([value], lambda node: node, leaves | new)[value]
        for new in (at_the_cell | {key: cell}, {read: const(0, read.kind) for read in reads})
    )
    indices = in_order(inside.free)
    whole = table("set", [index.size for index in indices], indices, indices, inside)
    found = load(whole, [key if index is cell else index for index in indices])
    return found if outside is const(0, value.kind) else select(in_range(key, size), found, outside)
