"""Spares powers their logarithms: as products with at most one square root, or from another power."""

from __future__ import annotations

import functools

from lossc.ir.build import apply
from lossc.ir.nodes import Apply, Const, Node, postorder
from lossc.ir.program import Program

_LARGEST = 8


def is_a_product(power: Node) -> bool:
    return isinstance(power, Const) and abs(power.value) <= _LARGEST and 2 * power.value % 1 == 0


def as_a_product(base: Node, power: float) -> Node:
    whole, half = divmod(abs(power), 1)
    factors = [base] * int(whole) + [apply("sqrt", base)] * bool(half)
    result = functools.reduce(functools.partial(apply, "times"), factors)
    return result if power > 0 else apply("div", 1.0, result)


def slope_of_a_power(node: Apply) -> Node:
    """By its base, from the power itself."""
    base, power = node.args
    plain = _one_lower(base, power)
    return apply("mul", power, apply("sloped", apply("lower_power", base, power, node), plain, 1.0))


def without_idle_powers(program: Program) -> Program:
    """Where only a slope needs a power, it takes the lower one directly."""

    def is_a_slope(node: Node) -> bool:
        return isinstance(node, Apply) and node.op == "lower_power"

    needed = set(postorder(program.roots, lambda node: not is_a_slope(node)))
    plain = {
        slope: _one_lower(*slope.children[:2])
        for slope in filter(is_a_slope, needed)
        if slope.children[2] not in needed
    }
    return program.replaced_outermost(plain) if plain else program


def _one_lower(base: Node, power: Node) -> Node:
    return apply("pow", base, apply("sub", power, 1))
