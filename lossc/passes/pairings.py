"""Recognises a sum over a function of two operands, such as the distance between each two vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lossc.ir.indexing import load
from lossc.ir.nodes import OPERANDS, Apply, Index, Input, Node, postorder
from lossc.ir.program import rewrite

# A stable spelling of what lies around the sum may need to see these.
_EXPONENTIALS = ("exp", "expm1", "sigmoid", "erf", "erfc")


class Paired(NamedTuple):
    term: Node  # in terms of the `OPERANDS`
    left: Node
    right: Node
    scales: list[tuple[str, Node]]  # "mul" or "div", and by what


def paired(over: Sequence[Index], body: Node, outer: Sequence[Index]) -> Paired | None:
    """Of the indices that only one operand has, the left one has the first in `outer`."""
    inner = frozenset(over)
    body, scales = unscaled(body, inner)

    def is_mixed(node: Node) -> bool:
        return isinstance(node, Apply) and node.free == body.free

    nodes = list(postorder([body], is_mixed))
    operands = [node for node in nodes if not (is_mixed(node) or _is_constant(node))]
    if body.kind != "float" or len(operands) != 2:
        return None
    if not all(node.kind == "float" and inner < node.free < body.free for node in operands):
        return None
    if any(isinstance(node, Apply) and node.op in _EXPONENTIALS for node in nodes):
        return None
    first = next(i for i in outer if (i in operands[0].free) != (i in operands[1].free))
    left, right = operands if first in operands[0].free else operands[::-1]
    stand_ins = dict(zip((left, right), (load(operand, ()) for operand in OPERANDS), strict=True))
    return Paired(rewrite([body], lambda node: node, stand_ins)[body], left, right, scales)


def _is_constant(node: Node) -> bool:
    """True for what options and sizes alone make up."""
    return not any(isinstance(part, Index | Input) for part in postorder([node]))


def unscaled(body: Node, inner: frozenset[Index]) -> tuple[Node, list[tuple[str, Node]]]:
    """A term without the factors that a sum over `inner` can take afterwards, and those in order."""
    scales: list[tuple[str, Node]] = []
    while True:
        match body:
            case Apply(op="mul" | "div" as op, args=(rest, scale)) if inner.isdisjoint(scale.free):
                pass
            case Apply(op="mul" as op, args=(scale, rest)) if inner.isdisjoint(scale.free):
                pass
            case _:
                return body, scales
        body = rest
        scales.insert(0, (op, scale))
