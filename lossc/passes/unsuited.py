"""Finds uses of a sized product that plain loops serve better."""

from __future__ import annotations

from lossc.ir.nodes import Apply, Load, Node, Product, Reduce, postorder
from lossc.ir.program import Program


def needs_loops(program: Program) -> bool:
    nodes = list(postorder(program.roots))
    sized = {node for node in nodes if isinstance(node, Product) and not node.is_plain}
    # Loops compute a diagonal, or the entries at labels, without the rest.
    whole = {n.tensor for n in nodes if isinstance(n, Load) and len(n.free) >= len(n.subscripts)}
    return not sized <= whole or any(map(_compares_with_a_loop, nodes))


def _compares_with_a_loop(test: Node) -> bool:
    """True if a pairing meets what may be one of its own entries, added up in another order."""
    if not (isinstance(test, Apply) and test.op in ("eq", "ne", "lt", "le")):
        return False
    sides = [{*postorder([arg], lambda node: not isinstance(node, Product))} for arg in test.args]
    return any(
        {index.size for index in fold.over} == {*whole.left.dims[-whole.inner :]}
        for ours, theirs in (sides, sides[::-1])
        for whole in ours
        if isinstance(whole, Product) and whole.term
        for fold in theirs - ours
        if isinstance(fold, Reduce) and fold.op == "sum"
    )
