"""Recognises a sum over a function of two sides' values, such as the distance between each two vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lossc.ir.build import apply, const, convert
from lossc.ir.indexing import load
from lossc.ir.nodes import Apply, Const, Index, Input, Node, postorder
from lossc.ir.operands import slots_of, stand_in
from lossc.ir.program import rewrite
from lossc.passes.logarithms import Logarithms

# A stable spelling of what lies around the sum may need to see these.
_EXPONENTIALS = ("exp", "expm1", "sigmoid", "erf", "erfc")
# No stable spelling and no jump depends on how the operands of these were computed.
_PIECEWISE_POLYNOMIAL = ("add", "sub", "neg", "mul", "times", "abs", "relu", "min", "max", "select")
_MOST_SLOTS = 4  # each has a panel, and a tile of sums in a gradient's kernel


class Paired(NamedTuple):
    term: Node  # in terms of `ir/operands.py`
    left: list[Node]
    right: list[Node]
    scales: list[tuple[str, Node]]  # "mul" or "div", and by what


def paired(over: Sequence[Index], body: Node, outer: Sequence[Index]) -> Paired | None:
    """Of the indices that only one side has, the left one has the first in `outer`."""
    inner = frozenset(over)
    body, scales = unscaled(body, inner)
    owns = {operand.free for operand in operands_of(body)}
    sides = [own for own in owns if not any(own < other for other in owns)]
    if body.kind != "float" or len(sides) != 2 or not all(inner < own for own in sides):
        return None
    first = next(i for i in outer if (i in sides[0]) != (i in sides[1]))
    columns = sides[first in sides[0]]
    body = _respelled(body)
    operands = operands_of(body)
    right = [node for node in operands if node.free <= columns]
    left = [node for node in operands if node not in right]
    if not (0 < len(left) <= _MOST_SLOTS and 0 < len(right) <= _MOST_SLOTS):
        return None
    if any(node.kind == "int" for node in operands) or _needs_a_rewrite(body):
        return None
    new: dict[Node, Node] = {}
    for side, own in enumerate([left, right]):
        operand = stand_in(side, [const(len(own))] * (len(operands) > 2))
        for node, slot in zip(own, slots_of(operand), strict=True):
            new[node] = convert(load(operand, slot), node.kind)
    return Paired(rewrite([body], lambda node: node, new)[body], left, right, scales)


def operands_of(term: Node) -> list[Node]:
    """Its largest parts that lack one of its indices, and its reads that lack none."""
    nodes = postorder([term], lambda node: _is_mixed(node, term))
    return [node for node in nodes if not (_is_mixed(node, term) or _is_constant(node))]


def has_exponential(factor: Node) -> bool:
    """True if a stable spelling may need the quotient or the logarithm around it."""
    parts = postorder([factor], lambda node: isinstance(node, Apply) and node.op != "log")
    return any(isinstance(part, Apply) and part.op in ("exp", "sigmoid") for part in parts)


def _is_mixed(node: Node, term: Node) -> bool:
    return isinstance(node, Apply) and node.free == term.free


def _mixed_steps(term: Node) -> list[Node]:
    return [n for n in postorder([term], lambda n: _is_mixed(n, term)) if _is_mixed(n, term)]


def _is_constant(node: Node) -> bool:
    """True for what options and sizes alone make up."""
    return not any(isinstance(part, Index | Input) for part in postorder([node]))


def _is_polynomial(node: Node) -> bool:
    match node:
        case Apply(op="pow", args=(_, Const(value=power))):
            return power >= 1
    return isinstance(node, Apply) and node.op in _PIECEWISE_POLYNOMIAL


def _needs_a_rewrite(term: Node) -> bool:
    steps = _mixed_steps(term)
    if any(isinstance(step, Apply) and step.op in _EXPONENTIALS for step in steps):
        return True
    within = postorder((n for n in steps if not _is_polynomial(n)), lambda n: _is_mixed(n, term))
    return any(has_exponential(node) for node in within if not _is_mixed(node, term))


def _respelled(term: Node) -> Node:
    """With the slow steps that one side can take alone moved into its operands."""

    def is_quotient(node: Node) -> bool:
        is_division = isinstance(node, Apply) and node.op == "div"
        return is_division and [_is_mixed(x, term) for x in node.children] == [True, False]

    def respell(node: Node) -> Node:
        if node in exact or not _is_mixed(node, term):
            return node
        if is_quotient(node):  # IEEE's product, so that 0 / 0 is still NaN
            return apply("times", node.children[0], apply("div", 1, node.children[1]))
        match node:
            case Apply(op="log", args=(Apply(op="div" | "mul" as op, args=(a, b)),)):
                is_apart = not (_is_mixed(a, term) or _is_mixed(b, term))
                if is_apart and _are_chances(a, b):
                    return apply("sub" if op == "div" else "add", apply("log", a), apply("log", b))
        return node

    steps = _mixed_steps(term)
    others = (step for step in steps if not (_is_polynomial(step) or is_quotient(step)))
    exact = set(postorder(x for step in others for x in step.children))
    return rewrite([term], respell, {node: node for node in operands_of(term)})[term]


def _are_chances(*nodes: Node) -> bool:
    """True if exponentials make up each, so that loops would take their logarithms apart too."""
    logs = Logarithms()
    for node in postorder(nodes):
        logs.meet(node)
    return all(map(logs.log, nodes))


def unscaled(body: Node, inner: frozenset[Index]) -> tuple[Node, list[tuple[str, Node]]]:
    """A term without the factors that a sum over `inner` can take afterwards, and those in order."""
    scales: list[tuple[str, Node]] = []
    while True:
        match body:
            case Apply(op="mul" | "div" as op, args=(rest, scale)) if inner.isdisjoint(scale.free):
                pass
            case Apply(op="mul" as op, args=(scale, rest)) if inner.isdisjoint(scale.free):
                pass
            case _:
                return body, scales
        body = rest
        scales.insert(0, (op, scale))
