"""Computes a costly branch that only a label takes at that label, rather than for every class.

A costly function of a one-hot target, smoothed or not, is computed once for each of its two values.
"""

from __future__ import annotations

import itertools

from lossc.ir.build import FALSE, TRUE, conjuncts, select
from lossc.ir.indexing import substitute
from lossc.ir.nodes import Apply, Index, Load, Node, postorder
from lossc.ir.primitives import PRIMITIVES
from lossc.ir.program import Program, rewrite


def pin_to_labels(program: Program) -> Program:
    """Only where that label's value is needed anyway, so that `out=` may still be the input."""
    program = program.rewrite(_once_a_case)
    needed = set(postorder(program.roots))
    return program.rewrite(lambda node: _pinned(node, needed))


def _once_a_case(node: Node) -> Node:
    def is_step(part: Node) -> bool:
        return isinstance(part, Apply) and part.kind == "float" and bool(part.free)

    if not (isinstance(node, Apply) and PRIMITIVES[node.op].is_costly):
        return node
    # They stay whole: within a fold among them, the same test speaks of other elements.
    leaves = {part: part for part in postorder([node], is_step) if not is_step(part)}
    match [leaf for leaf in leaves if leaf.free]:
        case [Node(kind="bool") as test]:
            given = (leaves | {test: held} for held in (TRUE, FALSE))
            cases = (rewrite([node], lambda part: part, each) for each in given)
            return select(test, *(case[node] for case in cases))
    return node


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
