"""Takes the logarithm of a product of powers whose exponents are data, as in `p ** y * (1 - p) ** (1 - y)`."""

from __future__ import annotations

from collections.abc import Callable

from lossc.ir.build import all_of, apply, product, select, total
from lossc.ir.nodes import Apply, Node
from lossc.passes.weighted import Splitter, is_data, logarithm

_DEEPEST = 4


def log_of_powers(splitter: Splitter, node: Node, log: Callable[[Node], Node]) -> Node | None:
    """Where their bases are positive, it needs no power, and none can leave the range."""
    factors = _factors(node, 1, _DEEPEST)
    powers = [(x, sign) for x, sign in factors if _has_a_data_power(x)]
    if not powers:
        return None
    parts = [(x.children[0], x.children[1], sign) for x, sign in powers]
    terms = [apply("mul", apply("mul", sign, power), log(base)) for base, power, sign in parts]
    others = [each for each in factors if each not in powers]
    above, below = (product(x for x, sign in others if sign == way) for way in (1, -1))
    rest = log(apply("div", above, below)) if others else 0.0
    are_positive = all_of(apply("lt", 0, base) for base, _, _ in parts)
    whole = splitter.split(node)
    return whole and select(are_positive, apply("add", total(terms), rest), logarithm(whole))


def _has_a_data_power(node: Node) -> bool:
    """True for a power, if it is one by data or, as `(1 + x ** a) ** 2` does, holds one."""
    if not (isinstance(node, Apply) and node.op == "pow"):
        return False
    base, power = node.args
    addends = base.children if getattr(base, "op", "") == "add" else ()
    return is_data(power) or any(map(_has_a_data_power, addends))


def _factors(node: Node, sign: int, depth: int) -> list[tuple[Node, int]]:
    """Each with -1 if it divides."""
    if not (depth and isinstance(node, Apply) and node.op in ("mul", "div")):
        return [(node, sign)]
    signs = sign, sign if node.op == "mul" else -sign
    pairs = zip(node.args, signs, strict=True)
    return [factor for arg, own in pairs for factor in _factors(arg, own, depth - 1)]
