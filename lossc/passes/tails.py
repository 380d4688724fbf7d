"""Spells the tails of erf with erfc and those of tanh with a sigmoid, which keep their digits."""

from __future__ import annotations

from math import inf

from lossc.ir.build import apply, const, select
from lossc.ir.nodes import Apply, Const, Node

_CORE = 0.5  # within it erf is the smaller, and so the more exact in a difference
_DEEPEST = 4
_LIMITS = {"sigmoid": {-inf: 0, inf: 1}, "erfc": {-inf: 2, inf: 0}, "expm1": {-inf: -1, 0.0: 0}}


def with_exact_tails(node: Apply) -> tuple[str, Node] | None:
    """The rule and the new spelling, for a sum or a difference of equal multiples."""
    if node.op == "mul" and (half := _halved(*_multiple(node))):
        return "half of 2 * sigmoid(x) is sigmoid(x)", half
    if node.op not in ("add", "sub"):
        return None
    if node.op == "sub" and (ends := _with_infinite_ends(*node.args)):
        bounded = apply("sub", *ends)
        exact = with_exact_tails(bounded) if isinstance(bounded, Apply) else None
        return exact or ("an end class has an infinite bound", bounded)
    (factor, first), (other, second) = map(_multiple, node.args)
    if factor == 2 * other and node.op == "sub":
        match first, second:
            case None, Apply(op="erfc", args=(x,)):
                return "2 - erfc(x) is erfc(-x)", apply("mul", other, _erfc_of_minus(x))
    if factor == other != 1 and node.op == "sub":
        match first, second:
            case None, Apply(op="sigmoid", args=(x,)):
                rest = apply("mul", factor, apply("sigmoid", apply("neg", x)))
                return "c - c * sigmoid(x) is c * sigmoid(-x)", rest
    found = _of_unit_terms(node.op, first, second) if factor == other else None
    return found and (found[0], _halved(factor, found[1]) or apply("mul", factor, found[1]))


def _halved(factor: float, node: Node | None) -> Node | None:
    match factor, node:
        case 0.5, Apply(op="mul", args=(Const(value=2), Apply(op="sigmoid") as chance)):
            return chance
    return None


def _with_infinite_ends(*operands: Node) -> list[Node] | None:
    """Two values of one distribution function, where a branch gives 0 or 1 in place of either."""
    found = [_as_a_limit(operand) or operand for operand in operands]
    ops = {getattr(_multiple(operand)[1], "op", "") for operand in found}
    return found if found != list(operands) and len(ops) == 1 else None


def _as_a_limit(node: Node) -> Node | None:
    """A padded distribution function has a branch for each end."""
    if not (isinstance(node, Apply) and node.op == "select"):
        return None
    kept, *branches = node.args
    for step in (1, -1):
        own, end = branches[::step]
        factor, inner = _multiple(_as_a_limit(own) or own)
        if isinstance(inner, Apply) and isinstance(end, Const):
            for bound, limit in _LIMITS.get(inner.op, {}).items():
                if factor * limit == end.value:
                    argument = select(kept, *(*inner.args, const(bound))[::step])
                    return apply("mul", factor, apply(inner.op, argument))
    return None


def in_the_nearer_tail(node: Node, depth: int = _DEEPEST) -> Node:
    """Mirrors a difference of sigmoids behind a guard, which keeps it from the logarithm's rule."""
    match node:
        case Apply(op="sub", args=(Apply(op="sigmoid", args=(a,)), Apply(op="sigmoid", args=(b,)))):
            mirrored = apply("sub", *(apply("sigmoid", apply("neg", end)) for end in (b, a)))
            return select(apply("lt", apply("neg", b), a), mirrored, node)
        case Apply(op="max" | "min" | "clamp" | "add" | "abs" | "select") if depth:
            return apply(node.op, *(in_the_nearer_tail(x, depth - 1) for x in node.args))
    return node


def _multiple(node: Node) -> tuple[float, Node | None]:
    """A constant factor, and the rest unless that is 1."""
    match node:
        case Const():
            return float(node.value), None
        case Apply(op="mul", args=(Const() as factor, rest) | (rest, Const() as factor)):
            return float(factor.value), rest
        case Apply(op="neg", args=(Apply(op="expm1") as rest,)):
            return -1.0, rest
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
