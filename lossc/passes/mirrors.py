"""A gradient over pairs has functions of both `x[i] - x[j]` and `x[j] - x[i]`. Even ones become one.

The differences themselves stay apart, since a zero's sign would change.
"""

from __future__ import annotations

from collections.abc import Iterator

from lossc.ir.build import apply
from lossc.ir.nodes import Apply, Node, postorder
from lossc.ir.program import Program

_MOST_SCALES = 3


def with_shared_mirrors(program: Program) -> Program:
    nodes = set(postorder(program.roots))
    shared = {
        n: twin for n in nodes for twin in _twins(n) if twin in nodes and twin.digest < n.digest
    }
    return program.replaced(shared) if shared else program


def _twins(node: Node) -> Iterator[Node]:
    match node:
        case Apply(op="abs", kind="float", args=(x,)):
            yield from (apply("abs", y) for y in _negatives(x))
        case Apply(op="mul" | "times", kind="float", args=(x, again)) if x is again:
            yield from (apply(node.op, y, y) for y in _negatives(x))


def _negatives(x: Node, scales: int = _MOST_SCALES) -> Iterator[Node]:
    match x:
        case Apply(op="sub", args=(a, b)) if a.free != b.free:
            yield apply("sub", b, a)
        case Apply(op="mul" | "div", args=(a, b)) if scales:
            yield from (apply(x.op, y, b) for y in _negatives(a, scales - 1))
            yield from (apply(x.op, a, y) for y in _negatives(b, scales - 1) if x.op == "mul")
