"""Turns expressions over sizes and options into formulas that the runtime can evaluate."""

from __future__ import annotations

from lossc.ir.nodes import Apply, Const, Index, Node, Symbol, is_group, postorder
from lossc.ir.printer import show
from lossc.runtime.formula import OPERATIONS, Formula
from lossc.runtime.signature import Dim

_MAX_TERMS = 200


def to_formula(root: Node) -> Formula | None:
    """None if the expression reads data, or is more than the runtime evaluates."""
    formulas: dict[Node, Formula] = {}
    terms: dict[Node, int] = {}
    for node in postorder([root], lambda node: isinstance(node, Apply)):
        if isinstance(node, Const | Symbol):
            formulas[node] = node.value if isinstance(node, Const) else node.name
        elif isinstance(node, Apply) and node.op in OPERATIONS:
            formulas[node] = [node.op, *(formulas[arg] for arg in node.args)]
        else:
            return None
        terms[node] = 1 + sum(terms[child] for child in node.children)
    return formulas[root] if terms[root] <= _MAX_TERMS else None


def decided_by_host(roots: list[Node]) -> set[Node]:
    """Where float options turn into a size, which must have one value inside and outside a kernel."""
    nodes = list(postorder(roots))
    in_sizes = set(postorder(node.size for node in nodes if isinstance(node, Index)))
    return {
        node
        for node in nodes
        if isinstance(node, Apply) and node.kind != "float" and node.args[0].kind == "float"
        if (node.op == "int" or node in in_sizes) and to_formula(node) is not None
    }


def to_dim(size: Node) -> Dim:
    return Dim(show(size), to_formula(size), is_group(size))
