"""Spells inverse hyperbolic functions, and 1 less a square or a product, so that they keep their digits."""

from __future__ import annotations

from lossc.ir.build import apply, select
from lossc.ir.nodes import Apply, Const, Node
from lossc.passes.bounds import clipped
from lossc.passes.floors import Found
from lossc.passes.logarithms import is_log_of_chance
from lossc.passes.powers import is_a_product

_HUGE = 2.0**60  # beside which 1 is lost, in float64 too
_COFUNCTIONS = {"cos": "sin", "sin": "cos"}


def by_an_identity(node: Apply) -> Found:
    match node.op, node.args:
        case "acosh", (total,) if u := _beside_one(total):
            root = apply("mul", apply("sqrt", u), apply("sqrt", apply("add", u, 2.0)))
            value = select(apply("lt", u, 1), apply("log1p", apply("add", u, root)), node)
            slope = apply("mul", apply("rsqrt", u), apply("rsqrt", apply("add", u, 2.0)))
            return "acosh(1 + u) keeps the digits of u", apply("sloped", value, u, slope)
        case "sub", (Const(value=1), x) if exponent := exponent_of_a_product(x):
            return "1 - exp(a) * exp(b) is -expm1(a + b)", apply("neg", apply("expm1", exponent))
        case "sub", (Const(value=1), x) if (base := _base_of_a_square(x)) and _is_tanh(base):
            return "1 - tanh(x) ** 2 is 4 * sigmoid(2 * x) * sigmoid(-2 * x)", _squared_sech(base)
    return None


def inverse_hyperbolic(argument: Node) -> Found:
    """For the logarithm of this."""
    match argument:
        case Apply(op="add", args=(a, b)) if x := _under_root(a, b) or _under_root(b, a):
            return "log(x + sqrt(x ** 2 + 1)) is asinh(x)", apply("asinh", x)
        case Apply(op="div", args=(a, b)) if x := _half_the_gap(a, b):
            # Both sides stay in sight, since later rules may have better forms for them.
            is_below = apply("lt", x, 0)
            size = apply(
                "log1p", apply("div", apply("mul", 2.0, apply("abs", x)), select(is_below, a, b))
            )
            value = select(is_below, apply("neg", size), size)
            both = apply("sloped", value, apply("log", argument), 1.0)
            return "log((1 + x) / (1 - x)) is log1p(2 * x / (1 - x))", both
    return None


def rest_of_a_square(square: Node) -> Node | None:
    """1 less it, for where it is near 1."""
    match _base_of_a_square(square):
        case Apply(op="cos" | "sin" as op, args=(angle,)):
            return apply("pow", apply(_COFUNCTIONS[op], angle), 2)
        case Apply() as base if (clip := clipped(base)) and _is_tanh(clip[0]):
            is_clipped = apply("or", apply("lt", base, clip[0]), apply("lt", clip[0], base))
            at_a_bound = apply("mul", apply("sub", 1.0, base), apply("add", 1.0, base))
            return select(is_clipped, at_a_bound, _squared_sech(clip[0]))
    return None


def log_beside_a_power(part: Node) -> Found:
    """log(1 + x ** a), which is finite long after the power has overflowed."""
    match part:
        case Apply(op="pow", args=(base, power)) if not is_a_product(power):
            is_huge = apply("and", apply("lt", _HUGE, part), apply("lt", 0, base))
            far = apply("mul", power, apply("log", base))
            return "log(1 + x ** a) is a * log(x) far out", select(
                is_huge, far, apply("log1p", part)
            )
    return None


def _is_tanh(node: Node) -> bool:
    return isinstance(node, Apply) and node.op == "tanh"


def _squared_sech(tanh: Node) -> Node:
    halves = (apply("sigmoid", apply("mul", sign, *tanh.children)) for sign in (2.0, -2.0))
    return apply("mul", 4.0, apply("mul", *halves))


def exponent_of_a_product(node: Node) -> Node | None:
    """A softmax has rules of its own."""

    def exponent(factor: Node) -> Node | None:
        match factor:
            case Apply(op="exp", args=(x,)) if not is_log_of_chance(x):
                return x
        return None

    match node:
        case Apply(op="pow", args=(base, Const() as power)) if x := exponent(base):
            return apply("mul", power, x)
        case Apply(op="mul", args=(a, b)) if (x := exponent(a)) and (y := exponent(b)):
            return apply("add", x, y)
    return None


def _base_of_a_square(node: Node) -> Node | None:
    match node:
        case Apply(op="pow", args=(base, Const(value=2))):
            return base
        case Apply(op="mul", args=(a, b)) if a is b:
            return a
    return None


def _beside_one(total: Node) -> Node | None:
    match total:
        case Apply(op="add", args=(Const(value=1), x) | (x, Const(value=1))):
            return x
    return None


def _under_root(x: Node, root: Node) -> Node | None:
    """x, if the root is that of x ** 2 + 1."""
    match root:
        case Apply(op="sqrt", args=(total,)) | Apply(op="pow", args=(total, Const(value=0.5))):
            square = _beside_one(total)
            return x if square and _base_of_a_square(square) is x else None
    return None


def _half_the_gap(above: Node, below: Node) -> Node | None:
    """x, if these are 1 + x and 1 - x, and -x if they are the other way round."""
    if (x := _beside_one(above)) and below is apply("sub", 1.0, x):
        return x
    return apply("neg", x) if (x := _beside_one(below)) and above is apply("sub", 1.0, x) else None
