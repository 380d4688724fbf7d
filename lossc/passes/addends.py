"""Opens a sum's term into addends that may each be a product, as a complex inner product's are."""

from __future__ import annotations

from lossc.ir.build import all_of, apply, const, mask, unmask
from lossc.ir.nodes import Apply, Node

_MOST_ADDENDS = 16  # a quaternion product has as many


def addends(term: Node) -> list[Node]:
    """A difference such as `x[i, d] - y[j, d]` stays whole, since taking it first keeps its digits."""
    conditions, whole = unmask(term, const(0.0))
    found: list[Node] = []
    pending = [whole]
    while pending:
        if len(found) + len(pending) > _MOST_ADDENDS:
            return [term]
        node = pending.pop()
        if node.free == whole.free and (halves := _halves(node)):
            pending += reversed(halves)
        else:
            found.append(node)
    return [mask(all_of(conditions), node) for node in found]


def _halves(node: Node) -> list[Node]:
    """A choice's branches, or the outermost sum's terms with the factors that stand around it."""
    if isinstance(node, Apply) and node.op == "select" and node.args[2] is not const(0.0):
        condition, then, otherwise = node.args
        return [mask(condition, then), mask(apply("not", condition), otherwise)]
    around: list[tuple[Apply, Node]] = []
    while isinstance(node, Apply):
        widest = [arg for arg in node.args if arg.free == node.free]
        if widest and node.op in ("add", "sub"):
            first, second = node.args
            halves = [first, second if node.op == "add" else apply("neg", second)]
            for outer, inner in reversed(around):
                halves = [_with(outer, inner, half) for half in halves]
            return halves
        is_linear = node.op in ("neg", "mul") or (node.op == "div" and widest == [node.args[0]])
        if not (is_linear and len(widest) == 1):
            break
        around.append((node, widest[0]))
        node = widest[0]
    return []


def _with(node: Apply, old: Node, new: Node) -> Node:
    return apply(node.op, *(new if arg is old else arg for arg in node.args))
