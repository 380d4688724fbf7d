"""Spells the tails of erf with erfc and those of tanh with a sigmoid, which keep their digits."""

from __future__ import annotations

from lossc.ir.build import apply, select
from lossc.ir.nodes import Apply, Const, Node

_CORE = 0.5  # within it erf is the smaller, and so the more exact in a difference


def with_exact_tails(node: Apply) -> tuple[str, Node] | None:
    """The rule and the new spelling, for a sum or a difference of equal multiples."""
    if node.op not in ("add", "sub"):
        return None
    (factor, first), (other, second) = map(_multiple, node.args)
    if factor == 2 * other and node.op == "sub":
        match first, second:
            case None, Apply(op="erfc", args=(x,)):
                return "2 - erfc(x) is erfc(-x)", apply("mul", other, _erfc_of_minus(x))
    found = _of_unit_terms(node.op, first, second) if factor == other else None
    return found and (found[0], apply("mul", factor, found[1]))


def _multiple(node: Node) -> tuple[float, Node | None]:
    """A constant factor, and the rest unless that is 1."""
    match node:
        case Const():
            return float(node.value), None
        case Apply(op="mul", args=(Const() as factor, rest) | (rest, Const() as factor)):
            return float(factor.value), rest
    return 1.0, node


def _of_unit_terms(op: str, first: Node | None, second: Node | None) -> tuple[str, Node] | None:
    match op, (first, second):
        case "sub", (None, Apply(op="erf", args=(x,))):
            return "1 - erf(x) is erfc(x)", apply("erfc", x)
        case "add", (None, Apply(op="erf", args=(x,))) | (Apply(op="erf", args=(x,)), None):
            return "1 + erf(x) is erfc(-x)", _erfc_of_minus(x)
        case "sub", (None, Apply(op="tanh", args=(x,))):
            return "1 - tanh(x) is 2 * sigmoid(-2 * x)", _above_minus_one(apply("neg", x))
        case "add", (None, Apply(op="tanh", args=(x,))) | (Apply(op="tanh", args=(x,)), None):
            return "1 + tanh(x) is 2 * sigmoid(2 * x)", _above_minus_one(x)
        case "sub", (Apply(op="erfc", args=(low,)), Apply(op="erfc", args=(high,))):
            return "a difference of erfc is taken in the nearer tail", _between(low, high)
        case "sub", (Apply(op="erf", args=(high,)), Apply(op="erf", args=(low,))):
            nearest = apply("min", apply("abs", low), apply("abs", high))
            plain = apply("sub", apply("erf", high), apply("erf", low))
            both = select(apply("lt", _CORE, nearest), _between(low, high), plain)
            return "a difference of erf is taken in the nearer tail", both
    return None


def _above_minus_one(x: Node) -> Node:
    return apply("mul", 2.0, apply("sigmoid", apply("mul", 2.0, x)))


def _erfc_of_minus(x: Node) -> Node:
    return apply("erfc", apply("neg", x))


def _between(low: Node, high: Node) -> Node:
    """erfc(low) - erfc(high), mirrored where both would be near 2."""
    is_mirrored = apply("lt", low, apply("neg", high))
    ends = (select(is_mirrored, apply("neg", b), a) for a, b in ((low, high), (high, low)))
    return apply("sub", *(apply("erfc", end) for end in ends))
