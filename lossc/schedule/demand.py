"""Finds the work that a kernel can skip: unused options, untaken branches, and rows that are left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

from lossc.ir.build import TRUE, apply, conjuncts, select
from lossc.ir.conditions import if_false, weight_tests
from lossc.ir.nodes import Apply, Const, Index, Node, Reduce, Scan, Symbol, postorder
from lossc.ir.program import rewrite
from lossc.schedule.cost import cost_of_step

Demand = frozenset[Node]
_ROW_CONDITIONS_TRIED = 4
_CHEAPEST_SKIPPED = 28  # operations; a cheaper branch does not repay the test


def demands(roots: list[Node], is_inside: Callable[[Node], bool]) -> dict[Node, Demand]:
    """For each node, conditions on the options that all hold whenever its value matters."""
    order = list(postorder(roots, is_inside))
    fixed: set[Node] = set()  # what depends on options and sizes alone
    factors: dict[Node, Demand] = {}  # conditions that hold unless the node is 0
    for node in order:
        if not is_inside(node):
            continue
        if isinstance(node, Const | Symbol) or (isinstance(node, Apply) and fixed >= {*node.args}):
            fixed.add(node)
            if node.kind == "float" and not isinstance(node, Const):
                factors[node] = frozenset([apply("ne", node, 0)])
        elif isinstance(node, Apply) and node.op in ("mul", "neg"):
            factors[node] = Demand().union(*(factors.get(arg, ()) for arg in node.args))
    demand: dict[Node, Demand] = dict.fromkeys(roots, Demand())
    for node in reversed(order):
        if not is_inside(node):
            continue
        extra = [Demand()] * len(node.children)
        if isinstance(node, Apply) and node.op == "select":
            extra[1] = frozenset(fixed.intersection(conjuncts(node.args[0])))
            extra[2] = frozenset([apply("not", node.args[0])] if node.args[0] in fixed else [])
        elif isinstance(node, Apply) and node.op == "mul":
            extra = [factors.get(arg, Demand()) for arg in reversed(node.args)]
        for child, more in zip(node.children, extra, strict=True):
            wanted = Demand() if child in fixed else demand[node] | more
            demand[child] = demand.get(child, wanted) & wanted
    return demand


def costly_branches(roots: list[Node], is_inside: Callable[[Node], bool]) -> dict[Node, Demand]:
    """For each float step within such branches, the conditions on the data that lead there."""
    order = list(postorder(roots, is_inside))
    known = {*order, *(apply("not", node) for node in order if node.kind == "bool")}
    taken: dict[Node, Demand] = dict.fromkeys(roots, Demand())
    forks: set[Node] = set()  # a mere mask is seldom false for a whole tile
    for node in filter(is_inside, reversed(order)):
        # A fold's terms come in an earlier pass than the conditions around it.
        wanted = [taken[node] if isinstance(node, Apply) else Demand()] * len(node.children)
        if isinstance(node, Apply) and node.op == "select":
            for side, condition in enumerate([node.args[0], apply("not", node.args[0])], 1):
                wanted[side] |= known.intersection(conjuncts(condition))
                forks.update(() if isinstance(node.args[-side], Const) else conjuncts(condition))
        for child, conditions in zip(node.children, wanted, strict=True):
            own = frozenset(c for c in conditions if c.free and c.free <= child.free)
            taken[child] = taken.get(child, own) & own
    steps = [n for n in order if isinstance(n, Apply) and is_inside(n) and n.kind == "float"]
    spared = Counter[Node]()
    for step in steps:
        spared.update(dict.fromkeys(taken[step], cost_of_step(step.op)))
    worthwhile = {fork for fork in forks if spared[fork] >= _CHEAPEST_SKIPPED}
    return {step: taken[step] & worthwhile for step in steps}


def row_shortcut(
    roots: list[Node], rows: frozenset[Index], is_inside: Callable[[Node], bool]
) -> tuple[Node, list[Node], list[Node]] | None:
    """A condition on the row without which no fold is needed, and the roots with and without it."""

    def has_folds(nodes: list[Node]) -> bool:
        parts = postorder(nodes, is_inside)
        return any(isinstance(node, Reduce | Scan) and is_inside(node) for node in parts)

    if not has_folds(roots):
        return None
    nodes = list(postorder(roots, is_inside))
    outside = {node: node for node in nodes if not is_inside(node)}

    # The folds stay the very nodes that the kernel was cut by.
    folds: dict[Node, Node] = {node: node for node in nodes if isinstance(node, Reduce | Scan)}

    def given(values: list[Node], known: Mapping[Node, Node]) -> list[Node]:
        new = rewrite(values, lambda node: node, {**outside, **known})
        return [new[value] for value in values]

    def spares_folds(condition: Node, values: list[Node] = roots) -> bool:
        without = given(values, if_false(condition))
        # Simplifying a fold may have made a table of it, which no kernel fills.
        leaves = postorder([condition, *without], is_inside)
        is_stored = all(is_inside(node) or node in outside for node in leaves)
        return is_stored and not has_folds([condition, *without])

    masks = [node for node in reversed(nodes) if isinstance(node, Apply) and node.op == "select"]
    conditions = dict.fromkeys(c for mask in masks for c in conjuncts(mask.args[0]))
    candidates = [c for c in conditions if c.free and c.free <= rows][:_ROW_CONDITIONS_TRIED]
    wanted: Node = TRUE
    taken = skipped = roots
    for condition in dict.fromkeys(candidates + weight_tests(roots, rows, spares_folds)):
        if spares_folds(condition, taken):
            without = given(taken, if_false(condition))
            skipped = [select(wanted, *pair) for pair in zip(without, skipped, strict=True)]
            taken = given(taken, folds | {condition: TRUE})
            wanted = apply("and", wanted, condition)
    return None if wanted is TRUE else (wanted, taken, skipped)
