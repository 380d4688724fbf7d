"""Recognises terms that are computed for each pair of two indices, from values at either one."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from lossc.ir.build import apply, conjuncts, convert, equals, mask
from lossc.ir.nodes import (
    Apply,
    Const,
    Index,
    Load,
    Node,
    Tensor,
    elementwise,
    in_order,
    postorder,
)
from lossc.ir.program import rewrite

Indices = frozenset[Index]
_FLAG_STEPS = "add", "sub", "neg", "float", "select"
_MIXING = "add", "sub", "div", "max", "min"


def partners(steps: Collection[Node], own: Index) -> Indices:
    """The indices that meet this one only in arithmetic, and in no read or fold."""
    met = [step for step in steps if own in step.free]
    sources = (step.free for step in met if not isinstance(step, Apply))
    return Indices().union(*(step.free for step in met)).difference(*sources, [own])


def is_a_mask(condition: Node, own: Index) -> bool:
    """True if data at that index decides it."""
    return any(isinstance(part, Load) and own in part.free for part in postorder([condition]))


def with_flags_as_masks(roots: Collection[Node]) -> dict[Node, Node]:
    """What each node becomes if factors such as `y[i]` and `1 - y[j]` are tested for 0, which wins."""
    ones = (n.children for n in postorder(roots) if getattr(n, "op", "") == "sub")
    complemented = {x.children[0] for one, x in ones if equals(one, 1) and isinstance(x, Load)}

    def is_a_flag(factor: Node) -> bool:
        steps = [step for step in elementwise(factor) if not isinstance(step, Const)]
        match [step for step in steps if getattr(step, "op", "") not in _FLAG_STEPS]:
            case [Load(tensor=read)]:
                return read.kind != "float" or read in complemented
        return False

    def tested(factor: Node) -> Node:
        match factor:
            case Apply(op="float", args=(Apply(op="select", args=(test, x, Const(value=0))),)):
                return mask(test, tested(convert(x, "float")))
            case Apply(op="select", args=(_, _, Const(value=0))):
                return factor
        return mask(apply("ne", factor, 0), factor) if is_a_flag(factor) else factor

    def visit(node: Node) -> Node:
        is_a_product = getattr(node, "op", "") == "mul" and node.kind == "float"
        return apply("mul", *map(tested, node.children)) if is_a_product else node

    return rewrite(roots, visit)


def masked_sides(roots: Collection[Node]) -> Iterator[tuple[Index, tuple[Index, ...]]]:
    """The indices at which a mask leaves out whole lines of pairs, each with its partners."""
    for node in postorder(map(with_flags_as_masks(roots).__getitem__, roots)):
        if getattr(node, "op", "") == "select" and isinstance(node.children[2], Const):
            test, term, _ = node.children
            steps = list(postorder([term], lambda step: not isinstance(step, Tensor)))
            # Pairs that are only compared or multiplied have cheaper ways.
            sums = [n.free for n in steps if n.kind == "float" and getattr(n, "op", "") in _MIXING]
            for part in conjuncts(test):
                for own in (i for i in in_order(part.free) if any(i in free for free in sums)):
                    others = partners(steps, own) - part.free
                    if is_a_mask(part, own) and any(own in x and x & others for x in sums):
                        yield own, in_order(others)
