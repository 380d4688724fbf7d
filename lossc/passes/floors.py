"""Spells a function less its value at 0, as robust losses have it, so that small residuals count."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from lossc.ir.build import apply, const, equals, select
from lossc.ir.nodes import Apply, Const, Node
from lossc.passes.logarithms import Logarithms
from lossc.passes.signs import is_never_negative

Found = tuple[str, Node] | None  # the rule, and what it gives


def above_the_floor(node: Apply) -> Found:
    return _in_either_order(node, _rise)


def power_less_one(logs: Logarithms, node: Apply) -> Found:
    return _in_either_order(node, functools.partial(_rise_of_a_power, logs))


def _in_either_order(node: Apply, rise: Callable[[Node, Node], Found]) -> Found:
    match node.op, node.args:
        case "sub", (a, b):
            if found := rise(b, a):
                return found[0], apply("neg", found[1])
            return rise(a, b)
        case "add", (a, Const() as b) | (Const() as b, a):
            return rise(a, apply("neg", b))
    return None


def _rise(value: Node, floor: Node) -> Found:
    match value:
        case Apply(op="sqrt", args=(x,)) | Apply(op="pow", args=(x, Const(value=0.5))):
            if part := _beside_the_square(x, floor):
                is_near = apply("lt", value, apply("mul", 2.0, floor))
                near = apply("div", part, apply("add", value, floor))
                plain = apply("sub", value, floor)  # its slope is cheaper, and does not cancel
                both = apply("sloped", select(is_near, near, plain), plain, 1.0)
                return "sqrt(u + c ** 2) - c is u / (sqrt(u + c ** 2) + c) near 0", both
        case _ if not equals(floor, 1):
            return None
        case Apply(op="cos", args=(x,)):
            return "1 - cos(x) is 2 * sin(x / 2) ** 2", apply("neg", _twice_the_square("sin", x))
        case Apply(op="cosh", args=(x,)):
            return "cosh(x) - 1 is 2 * sinh(x / 2) ** 2", _twice_the_square("sinh", x)
    return None


def _rise_of_a_power(logs: Logarithms, value: Node, floor: Node) -> Found:
    match value:
        case Apply(op="pow", args=(x, power)) if not (_is_whole(power) or equals(power, 0.5)):
            part = _beside_the_square(x, floor)
            # A negative base has whole powers, but no logarithm.
            if equals(floor, 1) and part and is_never_negative(part):
                exponent = apply("mul", power, _log1p(logs, part))
                return "(1 + u) ** a - 1 is expm1(a * log1p(u))", apply("expm1", exponent)
    return None


def _log1p(logs: Logarithms, part: Node) -> Node:
    if logs.may_overflow(part) and (log := logs.log(part)):
        return apply("softplus", log)
    # Where it overflows, a slope of 0 would win against the infinite power.
    slope = select(apply("isinf", part), const(1.0), apply("div", 1.0, apply("add", 1.0, part)))
    return apply("sloped", apply("log1p", part), part, slope)


def _beside_the_square(total: Node, root: Node) -> Node | None:
    match total:
        case Apply(op="add", args=(a, b)):
            return b if _is_square(a, root) else a if _is_square(b, root) else None
        case Apply(op="sub", args=(a, b)) if _is_square(a, root):
            return apply("neg", b)
    return None


def _is_square(square: Node, root: Node) -> bool:
    if isinstance(square, Const) and isinstance(root, Const):  # as 1e-6 is of 1e-3
        return math.isclose(square.value, root.value * root.value, rel_tol=1e-15)
    squares = (apply("pow", root, 2), apply("mul", root, root))
    return square in squares or root in (apply("sqrt", square), apply("pow", square, 0.5))


def _twice_the_square(op: str, angle: Node) -> Node:
    return apply("mul", 2.0, apply("pow", apply(op, apply("mul", 0.5, angle)), 2))


def _is_whole(power: Node) -> bool:
    return isinstance(power, Const) and power.value % 1 == 0
