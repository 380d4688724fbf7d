"""Spells exp(x) - 1 - x, in any order and among other addends, so that a small x counts.

A Gaussian's KL divergence has it, and so do the estimate of a KL from samples, LINEX and QLIKE.
"""

from __future__ import annotations

import math

from lossc.ir.build import apply, const, select
from lossc.ir.nodes import Apply, Const, Node
from lossc.ir.primitives import SIGNS
from lossc.passes.logarithms import Logarithms

_RULE = "exp(x) - 1 - x is a series near 0"
_DEEPEST = 6
_REACH, _LAST_POWER = 0.5, {"float32": 8, "float64": 15}  # of the series
_ZERO, _ONE = const(0.0), const(1.0)
Addend = tuple[int, Node]  # its sign first


def above_the_tangent(logs: Logarithms, node: Apply, real: str) -> tuple[str, Node] | None:
    if node.op not in ("add", "sub"):
        return None
    for sign, term in _addends(node, 1):
        match term:
            case Apply(op="expm1", args=(x,)):
                others = _addends(x, -sign)
            case Apply(op="log1p", args=(argument,)):
                x, others = term, _addends(argument, -sign)
            case Apply(op="log", args=(argument,)):
                x, others = term, [(sign, _ONE), *_addends(argument, -sign)]
            case Apply() if log := logs.log(term):
                x, others = log, [(-sign, _ONE), *_addends(log, -sign)]
            case _:
                continue
        if rest := _without(node, [(sign, term), *others]):
            is_near, series = apply("lt", apply("abs", x), _REACH), _series(x, real)
            if x is term:
                gap = apply("neg", apply("sloped", series, *_slope_of_a_logarithm(term, is_near)))
            else:
                slope = select(is_near, apply("add", x, series), _less_one(term))
                gap = apply("sloped", series, x, apply("sloped", slope, term, 1.0))
            regrouped = apply("add" if sign > 0 else "sub", rest, gap)
            return _RULE, apply("sloped", select(is_near, regrouped, node), regrouped, 1.0)
    return None


def _series(x: Node, real: str) -> Node:
    total: Node = const(1 / math.factorial(_LAST_POWER[real]))
    for power in range(_LAST_POWER[real] - 1, 1, -1):
        total = apply("fma", total, x, 1 / math.factorial(power))
    return apply("times", total, apply("times", x, x))


def _less_one(exponential: Apply) -> Node:
    return exponential if exponential.op == "expm1" else apply("sub", exponential, 1.0)


def _slope_of_a_logarithm(log: Apply, is_near: Node) -> tuple[Node, Node]:
    """Its argument, and the slope of r - 1 - log(r) by that."""
    (x,) = log.args
    whole, excess = (x, apply("sub", x, 1.0)) if log.op == "log" else (apply("add", 1.0, x), x)
    inverse = apply("div", 1.0, whole)
    slope = select(is_near, apply("times", excess, inverse), apply("sub", 1.0, inverse))
    return x, apply("sloped", slope, inverse, -1.0)


def _addends(node: Node, sign: int, depth: int = _DEEPEST) -> list[Addend]:
    if not (depth and isinstance(node, Apply) and node.op in SIGNS):
        return [_unsigned(sign, node)]
    pairs = zip(SIGNS[node.op], node.args, strict=True)
    return [addend for own, arg in pairs for addend in _addends(arg, sign * own, depth - 1)]


def _unsigned(sign: int, node: Node) -> Addend:
    match node:
        case Const(value=value) if value < 0:
            return -sign, const(-value)
        case Apply(op="mul", args=(Const(value=factor), x)) if factor < 0:
            return -sign, apply("mul", -factor, x)
    return sign, node


def _without(whole: Node, addends: list[Addend]) -> Node | None:
    """The others keep their brackets. None unless it has all of these."""
    wanted = list(addends)

    def rest(node: Node, sign: int, depth: int) -> Node:
        if depth and isinstance(node, Apply) and node.op in SIGNS:
            pairs = zip(SIGNS[node.op], node.args, strict=True)
            return apply(node.op, *(rest(arg, sign * own, depth - 1) for own, arg in pairs))
        if (addend := _unsigned(sign, node)) in wanted:
            wanted.remove(addend)
            return _ZERO
        return node

    found = rest(whole, 1, _DEEPEST)
    return None if wanted else found
