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
    is_power = isinstance(node, Apply) and node.op == "pow"
    return is_power and (is_data(node.children[1]) or _is_a_power_of_a_sum(node))


def _is_a_power_of_a_sum(node: Node) -> bool:
    """True for one such as `(1 + x ** a) ** 2`, which overflows long before its logarithm does."""
    match node:
        case Apply(op="pow", args=(Apply(op="add", args=addends), _)):
            return any(map(_has_a_data_power, addends))
    return False


def _factors(node: Node, sign: int, depth: int) -> list[tuple[Node, int]]:
    """Each with -1 if it divides. Other quotients stay whole, since their logarithms may cancel."""
    match node:
        case Apply(op="mul", args=args) if depth:
            return [factor for arg in args for factor in _factors(arg, sign, depth - 1)]
        case Apply(op="div", args=(above, below)) if depth:
            divisors = _factors(below, -sign, depth - 1)
            if any(_is_a_power_of_a_sum(x) for x, _ in divisors):
                return _factors(above, sign, depth - 1) + divisors
    return [(node, sign)]
