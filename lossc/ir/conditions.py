"""Finds the conditions on a row without which a term adds nothing."""

from __future__ import annotations

from collections.abc import Iterable

from lossc.ir.build import FALSE, conjuncts, const, equals
from lossc.ir.nodes import Apply, Index, Input, Node, Product, Scan, Tensor, postorder
from lossc.ir.program import rewrite

_CONDITIONS_TRIED = 8


def row_conditions(body: Node, indices: Iterable[Index]) -> list[Node]:
    """Conditions on these indices that depend on the call's inputs alone."""
    nodes = postorder([body], lambda node: not isinstance(node, Tensor))
    masks = [n.args[0] for n in nodes if isinstance(n, Apply) and n.op == "select"]
    found = dict.fromkeys(c for mask in reversed(masks) for c in conjuncts(mask))
    rows = set(indices)
    return [c for c in found if c.free and c.free <= rows and _is_early(c)][:_CONDITIONS_TRIED]


def _is_early(condition: Node) -> bool:
    return not any(
        isinstance(node, Product) or (isinstance(node, Input) and node.name.startswith("$t"))
        for node in postorder([condition])
    )


def vanishes(term: Node, nothing: Node, condition: Node) -> bool:
    """Within a fold along the condition's indices, it speaks of other rows than this one."""
    elsewhere: dict[Node, Node] = {
        node: node
        for node in postorder([term])
        if not condition.free <= node.free
        or (isinstance(node, Scan) and node.index in condition.free)
    }
    return rewrite([term], _unsigned, {**elsewhere, condition: FALSE})[term] is nothing


def _unsigned(node: Node) -> Node:
    return const(0, node.kind) if equals(node, 0) else node
