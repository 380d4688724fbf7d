"""Keeps the digits of differences that vanish with a residual, such as Tukey's 1 - (1 - u) ** 3.

It follows the other rewrites, since its forms would hide an exponential or a scan from them.
"""

from __future__ import annotations

from collections.abc import Callable

from lossc.ir.build import apply, const, select
from lossc.ir.nodes import Apply, Const, Node
from lossc.ir.program import Program
from lossc.passes.floors import above_the_floor, power_less_one
from lossc.passes.identities import rest_of_a_square
from lossc.passes.logarithms import Logarithms
from lossc.passes.pools import mirrored, rest_of_a_pool
from lossc.passes.stabilise import Rewrite
from lossc.passes.tangents import above_the_tangent

_RULE = "near 1, the difference from 1 is taken through powers and quotients"
_LARGEST_POWER, _DEEPEST = 8, 4
_CURVED = ("pow", "div", "sqrt", "rsqrt")
_ONE = const(1.0)


def with_exact_remainders(program: Program, real: str, note: Callable[[Rewrite], None]) -> Program:
    logs = Logarithms()

    def rewritten(node: Node) -> Node:
        if not isinstance(node, Apply) or node.kind != "float":
            return node
        if found := above_the_tangent(logs, node, real) or _difference(logs, node):
            note(Rewrite(found[0], node, found[1]))
            return found[1]
        return node

    def visit(node: Node) -> Node:
        logs.meet(found := rewritten(node))
        return found

    return program.rewrite(visit)


def _difference(logs: Logarithms, node: Node) -> tuple[str, Node] | None:
    if not isinstance(node, Apply):
        return None
    if found := above_the_floor(node) or power_less_one(logs, node):
        return found
    match node.op, node.args:
        case "sub", (Const(value=1), value):
            return _from_one(node, value, -1.0)
        case ("sub", (value, Const(value=1))) | (
            "add",
            (value, Const(value=-1)) | (Const(value=-1), value),
        ):
            return _from_one(node, value, 1.0)
        case "log1p", (Apply(op="neg", args=(value,)),) if not rest_of_a_pool(value):
            if found := _difference(logs, apply("sub", 1.0, value)):
                return found[0], _log_of_the_rest(value, found[1])
    return None


def _log_of_the_rest(value: Node, rest: Node) -> Node:
    match rest:
        case Apply(op="neg", args=(Apply(op="expm1", args=(exponent,)),)):
            value = apply("exp", exponent)  # cheaper than the power
    return select(apply("lt", 0.5, value), apply("log", rest), apply("log1p", apply("neg", value)))


def _from_one(plain: Node, value: Node, sign: float) -> tuple[str, Node] | None:
    """For `plain`, which is sign * (value - 1)."""
    is_curved = getattr(value, "op", "") in _CURVED or rest_of_a_square(value)
    if not is_curved or not (excess := _excess(value, _DEEPEST)):
        return None
    both = select(apply("lt", apply("abs", plain), 0.5), apply("mul", sign, excess), plain)
    return _RULE, apply("sloped", both, plain, 1.0)


def _excess(value: Node, depth: int) -> Node | None:
    """value - 1, where that is small."""
    if rest := mirrored(value) or rest_of_a_square(value):
        return apply("neg", rest)
    if not (depth and isinstance(value, Apply)):
        return None
    match value.op, value.args:
        case "add", (Const(value=1), u) | (u, Const(value=1)):
            return u
        case "sub", (Const(value=1), u):
            return apply("neg", u)
        case "div", _ if rest := rest_of_a_pool(value):
            return apply("neg", rest)
        case "div", (Const(value=1), x) if inner := _excess(x, depth - 1):
            return apply("neg", apply("mul", inner, value))
        case ("sqrt", (x,)) | ("pow", (x, Const(value=0.5))) if inner := _excess(x, depth - 1):
            return apply("div", inner, apply("add", value, 1.0))
        case "rsqrt", (x,):
            return _excess(apply("div", 1.0, apply("sqrt", x)), depth)
        case "pow", (x, Const(value=power)) if power < 0:
            inner = _excess(apply("pow", x, -power), depth - 1)
            return inner and apply("neg", apply("mul", inner, value))
        case "pow", (x, Const(value=power)) if power in range(2, _LARGEST_POWER + 1):
            powers: Node = _ONE
            for _ in range(int(power) - 1):
                powers = apply("add", apply("mul", powers, x), 1.0)
            inner = _excess(x, depth - 1)
            return inner and apply("mul", inner, powers)
    return None
