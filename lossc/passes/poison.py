"""Makes results NaN wherever bad data reaches, for a target whose calls cannot wait to raise."""

from __future__ import annotations

import math
from dataclasses import replace

from lossc.ir.build import apply, const, select
from lossc.ir.indexing import reduce
from lossc.ir.nodes import Apply, Index, Load, Node, Product, Table
from lossc.ir.primitives import SIGNS
from lossc.ir.program import Program, Result
from lossc.passes.witnesses import NO_FAULT


def poison(program: Program) -> Program:
    witnesses = [check.node for check in program.checks.values()]

    def poisoned(node: Node, indices: tuple[Index, ...]) -> Node:
        if isinstance(node, Apply) and _is_pulled(node):
            return apply(node.op, *(poisoned(term, indices) for term in node.args))
        for witness in witnesses if node.kind == "float" and not _is_pulled(node) else ():
            own = reduce("min", witness.free.difference(indices), witness)
            node = select(apply("ne", own, NO_FAULT), const(math.nan), node)
        return node

    def visit(node: Node) -> Node:
        """An operand's gradient gets its NaN through the product, and needs no pass of its own."""
        if not (isinstance(node, Product) and _passes_nan_on(node)):
            return node
        old = node.left
        new = Table(old.kind, old.dims, old.op, old.over, old.keys, poisoned(old.body, old.over))
        return node.of(node.dims, new, node.right)

    program = program.rewrite(visit)
    results = {
        n: Result(r.indices, poisoned(r.node, r.indices)) for n, r in program.results.items()
    }
    return replace(program, results=results)


def _is_pulled(node: Node) -> bool:
    """True for an operand's gradient, and for a sum that has one."""
    if isinstance(node, Apply):
        return node.op in SIGNS and any(map(_is_pulled, node.args))
    return (
        isinstance(node, Load) and isinstance(node.tensor, Product) and _passes_nan_on(node.tensor)
    )


def _passes_nan_on(product: Product) -> bool:
    """Zero wins in a pairing's kernels, but not in the library's."""
    return product.role != "outer" and not product.term
