"""Finds uses of a pairing or a sized product that plain loops serve better."""

from __future__ import annotations

from lossc.ir.linear import solve
from lossc.ir.nodes import Apply, Index, Input, Load, Node, Product, Reduce, postorder
from lossc.ir.operands import summed_dims
from lossc.ir.program import Program


def needs_loops(program: Program) -> bool:
    nodes = list(postorder(program.roots))
    pairings = {node for node in nodes if isinstance(node, Product) and node.term}
    whole = {node.tensor for node in nodes if isinstance(node, Load) and covers_its_tensor(node)}
    return not pairings <= whole or any(map(_compares_with_a_loop, nodes))


def covers_its_tensor(read: Load) -> bool:
    """False for a diagonal, a band, a few columns and labels, which loops compute without the rest."""
    return len({index for index, is_whole in spans(read) if is_whole}) == len(read.subscripts)


def spans(read: Load) -> list[tuple[Index, bool]]:
    """Each subscript's index, if it has just one, and whether that runs over the dimension."""
    pairs = zip(map(solve, read.subscripts), read.tensor.dims, strict=True)
    return [(index, dim in postorder([index.size])) for index, dim in pairs if index]


def _compares_with_a_loop(test: Node) -> bool:
    """True if a product meets what may be one of its own entries, added up in another order."""
    if not (isinstance(test, Apply) and test.op in ("eq", "ne", "lt", "le")):
        return False
    nodes = list(postorder([test], lambda node: not isinstance(node, Product)))
    return any(
        {index.size for index in fold.over} >= {*summed_dims(whole)}
        and _may_be_an_entry(fold, whole)
        for whole in nodes
        if isinstance(whole, Product)
        for fold in nodes
        if isinstance(fold, Reduce) and fold.op == "sum"
    )


def _may_be_an_entry(fold: Reduce, whole: Product) -> bool:
    if whole.term:
        return _operations(fold) >= _operations(whole.term)
    return _inputs(fold) >= _inputs(whole)


def _inputs(root: Node) -> set[Input]:
    return {node for node in postorder([root]) if isinstance(node, Input)}


def _operations(root: Node) -> set[str]:
    nodes = postorder([root], lambda node: not isinstance(node, Product))
    return {node.op for node in nodes if isinstance(node, Apply)}
