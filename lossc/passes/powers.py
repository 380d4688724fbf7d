"""Powers that need no logarithm: products, and at most one square root."""

from __future__ import annotations

import functools

from lossc.ir.build import apply
from lossc.ir.nodes import Const, Node

_LARGEST = 8


def is_a_product(power: Node) -> bool:
    return isinstance(power, Const) and abs(power.value) <= _LARGEST and 2 * power.value % 1 == 0


def as_a_product(base: Node, power: float) -> Node:
    whole, half = divmod(abs(power), 1)
    factors = [base] * int(whole) + [apply("sqrt", base)] * bool(half)
    result = functools.reduce(functools.partial(apply, "times"), factors)
    return result if power > 0 else apply("div", 1.0, result)
