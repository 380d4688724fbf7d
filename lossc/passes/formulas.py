"""Turns expressions over sizes and options into formulas that the runtime can evaluate."""

from __future__ import annotations

from lossc.ir.nodes import Apply, Const, Node, Symbol, is_group, postorder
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


def to_dim(size: Node) -> Dim:
    return Dim(show(size), to_formula(size), is_group(size))
