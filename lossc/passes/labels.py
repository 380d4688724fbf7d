"""Computes a costly branch that only a label takes at that label, rather than for every class.

A costly function of a one-hot target, smoothed or not, is computed once for each of its two values.
So is the cosine of an angle to which such a target adds a margin.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from lossc.ir.build import FALSE, TRUE, apply, conjuncts, const, select
from lossc.ir.indexing import substitute
from lossc.ir.nodes import Apply, Const, Index, Load, Node, postorder
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import Program, rewrite
from lossc.passes.stabilise import Rewrite

ANGLE = "cos(acos(x)) is x"


def pin_to_labels(program: Program, note: Callable[[Rewrite], None]) -> Program:
    """Only where that label's value is needed anyway, so that `out=` may still be the input."""
    program = program.rewrite(lambda node: _without_angle(_once_a_case(node), note))
    needed = set(postorder(program.roots))
    return program.rewrite(lambda node: _pinned(node, needed))


def _once_a_case(node: Node) -> Node:
    if isinstance(node, Apply) and PRIMITIVES[node.op].is_costly:
        match [leaf for leaf in _leaves(node) if leaf.free]:
            case [Node(kind="bool") as test]:
                return select(test, *_cases(node, test))
    return node


def _without_angle(node: Node, note: Callable[[Rewrite], None]) -> Node:
    if not (isinstance(node, Apply) and node.op == "cos"):
        return node
    found = _undone(node)
    for test in (leaf for leaf in _leaves(node) if leaf.kind == "bool"):
        cases = _cases(node, test)
        if found is node and any(_undone(case) is not case for case in cases):
            found = select(test, *map(_undone, cases))
    if found is not node:
        note(Rewrite(ANGLE, node, found))
    return found


def _cases(node: Node, test: Node) -> list[Node]:
    given = ({leaf: leaf for leaf in _leaves(node)} | {test: held} for held in (TRUE, FALSE))
    return [rewrite([node], lambda part: part, each)[node] for each in given]


def _leaves(node: Node) -> list[Node]:
    """They stay whole: within a fold among them, the same test speaks of other elements."""

    def is_step(part: Node) -> bool:
        return isinstance(part, Apply) and part.kind == "float" and bool(part.free)

    return [part for part in postorder([node], is_step) if not is_step(part)]


def _undone(node: Node) -> Node:
    """An angle that gets no margin has the cosine that it came from."""
    match node:
        case Apply(op="cos", args=(Apply(op="acos", args=(x,)),)):
            unit = select(apply("lt", 1, apply("abs", x)), const(math.nan), const(1.0))
            return x if _is_clipped_to_a_cosine(x) else apply("mul", x, unit)
    return node


def _is_clipped_to_a_cosine(x: Node) -> bool:
    match x:
        case Apply(op="clamp", args=(_, Const(value=low), Const(value=high))):
            return max(abs(low), abs(high)) <= 1
    return False


def _pinned(node: Node, needed: set[Node]) -> Node:
    if not (isinstance(node, Apply) and node.op == "select" and node.kind == "float"):
        return node
    condition, then, otherwise = node.args
    for test in conjuncts(condition):
        then = _at_label(test, "eq", then, otherwise, needed)
    return select(condition, then, _at_label(condition, "ne", otherwise, then, needed))


def _at_label(test: Node, op: str, branch: Node, other: Node, needed: set[Node]) -> Node:
    if isinstance(test, Apply) and test.op == op:
        for index, label in itertools.permutations(test.args):
            is_label = isinstance(label, Load) and index not in label.free
            if (
                isinstance(index, Index)
                and is_label
                and _costly(branch, index) - _costly(other, index)
            ):
                pinned = substitute(branch, {index: label})
                return pinned if pinned in needed else branch
    return branch


def _costly(root: Node, index: Index) -> set[Node]:
    nodes = postorder([root], lambda node: isinstance(node, Apply) and index in node.free)
    steps = (node for node in nodes if isinstance(node, Apply) and index in node.free)
    return {step for step in steps if PRIMITIVES[step.op].is_costly}
