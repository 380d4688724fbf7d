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
    plain = apply("pow", base, apply("sub", power, 1))
    return apply("mul", power, apply("sloped", apply("lower_power", base, power, node), plain, 1.0))


def without_idle_powers(program: Program) -> Program:
    """Where only a slope needs a power, it takes the lower one directly."""
    needed = list(postorder(program.roots, lambda node: getattr(node, "op", "") != "lower_power"))
    slopes = [node.children for node in needed if getattr(node, "op", "") == "lower_power"]
    plain = {
        apply("lower_power", base, power, whole): apply("pow", base, apply("sub", power, 1))
        for base, power, whole in slopes
        if whole not in needed
    }
    return program.replaced_outermost(plain) if plain else program
