"""What a pairing's term reads in place of its two operands.

An operand may *stack* several arrays, such as a mean and a variance. The first dimension that is
summed over then counts those *slots*, and the term reads them side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lossc.ir.build import const
from lossc.ir.indexing import load
from lossc.ir.nodes import Const, Input, Load, Node, Product, postorder
from lossc.ir.program import rewrite

_NAMES = "$left", "$right"


def stand_in(side: int, dims: Sequence[Node]) -> Input:
    """`dims` holds the number of slots, or nothing where neither side has several."""
    return Input("float", tuple(dims), _NAMES[side])


def stand_ins(term: Node) -> list[Input]:
    found = {node.name: node for node in postorder([term]) if isinstance(node, Input)}
    return [found[name] for name in _NAMES]


def slots_of(operand: Input) -> list[tuple[Node, ...]]:
    """The subscripts of each."""
    match operand.dims:
        case (Const(value=count),):
            return [(const(slot),) for slot in range(int(count))]
    return [()]


def summed_dims(whole: Product) -> tuple[Node, ...]:
    """Without that of the slots."""
    slots = len(stand_ins(whole.term)[0].dims) if whole.term else 0
    return whole.left.dims[slots - whole.inner :]


def with_operands(formula: Node, read: Callable[[int, Load], Node]) -> Node:
    """`read` gives the replacement for a read of one side's stand-in."""
    new: dict[Node, Node] = {
        node: read(_NAMES.index(node.tensor.name), node)
        for node in postorder([formula])
        if isinstance(node, Load) and isinstance(node.tensor, Input) and node.tensor.name in _NAMES
    }
    return rewrite([formula], lambda node: node, new)[formula]


def with_sides_swapped(term: Node) -> Node:
    return with_operands(
        term, lambda side, x: load(stand_in(1 - side, x.tensor.dims), x.subscripts)
    )
