"""Under a softmax's own filter, spells a chance as its logsumexp spells that term.

The two then share one exponential.
"""

from __future__ import annotations

from lossc.ir.build import all_of, apply, conjuncts, select, unmask
from lossc.ir.comparisons import sides_with_one_source
from lossc.ir.indexing import substitute
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import Apply, Index, Node, Reduce, postorder
from lossc.ir.program import Program, rewrite
from lossc.passes.logarithms import NOTHING


def with_filtered_chances(program: Program) -> Program:
    filters: dict[Node, tuple[set[Node], Node]] = {}  # each chance's filter, and its other spelling

    def visit(node: Node) -> Node:
        match node:
            case Apply(op="exp" | "expm1") if found := _as_its_own_term(node):
                needed, spelling, is_picked = found
                if is_picked:  # a few, which must have the bits that they have among the others
                    return select(all_of(needed), spelling, node)
                filters[node] = set(needed), spelling
            case Apply(op="select", args=(kept, then, otherwise)) if filters:
                return select(kept, _given(set(conjuncts(kept)), then, filters), otherwise)
        return node

    return program.rewrite(visit, postorder(sides_with_one_source(program)))


def _given(conditions: set[Node], root: Node, filters: dict[Node, tuple[set[Node], Node]]) -> Node:
    def is_step(node: Node) -> bool:
        return isinstance(node, Apply) and node not in filters

    # Within a fold, the same condition speaks of other elements.
    leaves = {node: node for node in postorder([root], is_step) if not is_step(node)}
    for chance in leaves.keys() & filters.keys():
        needed, spelling = filters[chance]
        leaves[chance] = spelling if needed <= conditions else chance
    return rewrite([root], lambda node: node, leaves)[root]


def _as_its_own_term(chance: Apply) -> tuple[list[Node], Node, bool] | None:
    """Its filter, its spelling under that, and whether a label or a number picks it."""
    match chance.args:
        case (Apply(op="sub", args=(own, Reduce(op="logsumexp") as whole)),):
            conditions, term = unmask(whole.body, NOTHING)
            if conditions and (place := place_of_term(whole.over, term, own)):
                spelling = apply(chance.op, apply("sub", substitute(whole.body, place), whole))
                is_picked = not all(isinstance(at, Index) for at in place.values())
                return [substitute(c, place) for c in conditions], spelling, is_picked
    return None
