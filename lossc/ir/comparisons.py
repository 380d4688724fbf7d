"""Finds the comparisons that a last bit can decide: of a sum or a formula with itself."""

from __future__ import annotations

from collections.abc import Iterator

from lossc.ir.nodes import (
    WEIGHTED_SCANS,
    Apply,
    Const,
    Node,
    Product,
    Reduce,
    Scan,
    Tensor,
    is_peak,
    postorder,
)
from lossc.ir.program import Program

_TESTS = ("eq", "ne", "lt", "le")


def is_sum(node: Node) -> bool:
    adds = isinstance(node, Reduce | Scan) and node.op in ("sum", *WEIGHTED_SCANS)
    return adds and node.kind == "float"


def exact_tests(program: Program) -> Iterator[Node]:
    """Comparisons with a sum on each side. A peak only keeps exponents in range, and is left out."""
    with_sums: set[Node] = set()
    for node in postorder(program.roots):
        if is_sum(node) or isinstance(node, Product) or not with_sums.isdisjoint(node.children):
            with_sums.add(node)
        test = _comparison(node) if node in with_sums else None
        if test and all(x in with_sums and not is_peak(x) for x in test.children):
            yield test


def compared_sums(program: Program) -> list[Node]:
    """A pass must leave their spellings alone, by which the schedule knows two for the same sum."""
    return list(filter(is_sum, postorder(exact_tests(program))))


def sides_that_must_agree(program: Program) -> list[Node]:
    """Those of comparisons that may meet one formula at two subscripts, as `p[k] > p[label]` does.

    If there is one, the others come too: they may share a side with it.
    """
    is_moved = any(len(uses) > len(dict(uses)) for uses in map(_uses, _related_tests(program)))
    return sides_with_one_source(program) if is_moved else []


def sides_with_one_source(program: Program) -> list[Node]:
    return [side for test in _related_tests(program) for side in test.children]


def _related_tests(program: Program) -> list[Node]:
    tests = filter(None, map(_comparison, postorder(program.roots)))
    return [test for test in tests if test.children[0].kind == "float" and _shares_a_source(test)]


def _comparison(node: Node) -> Node | None:
    """The node whose two children this one compares: itself, or the difference in `a - b > 0`."""
    match node:
        case Apply(op="sign", args=(x,)):
            return _difference(x)
        case Apply(args=(Const(value=0), x) | (x, Const(value=0))) if node.op in _TESTS:
            return _difference(x)
        case (
            Apply(args=(Const(value=1), Apply(op="div") as x))
            | Apply(args=(Apply(op="div") as x, Const(value=1)))
        ) if node.op in _TESTS:
            return x if _shares_a_source(x) else None
    return node if isinstance(node, Apply) and node.op in _TESTS else None


def _difference(node: Node) -> Node | None:
    while isinstance(node, Apply) and node.op in ("abs", "neg"):
        (node,) = node.args
    is_difference = isinstance(node, Apply) and (node.op, node.kind) == ("sub", "float")
    return node if is_difference and _shares_a_source(node) else None


def _shares_a_source(pair: Node) -> bool:
    left, right = (dict(_uses(side)) for side in pair.children)
    return not left.keys().isdisjoint(right)


def _uses(root: Node) -> set[tuple[Node, Node]]:
    """Each tensor of floats and each logsumexp, with a node that reads it."""
    return {
        (source, node)
        for node in postorder([root])
        for source in node.children
        if (isinstance(source, Tensor) and source.kind == "float")
        or getattr(source, "op", "") == "logsumexp"
    }
