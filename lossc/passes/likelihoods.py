"""Takes the logarithm of a product of powers whose exponents are data, as in `p ** y * (1 - p) ** (1 - y)`."""

from __future__ import annotations

from collections.abc import Callable

from lossc.ir.build import all_of, apply, product, select, total
from lossc.ir.nodes import Apply, Node
from lossc.passes.weighted import Splitter, is_data, logarithm

_DEEPEST = 4


def log_of_powers(splitter: Splitter, node: Node, log: Callable[[Node], Node]) -> Node | None:
    """Where their bases are positive, it needs no power, and none can leave the range."""
    factors = _factors(node, _DEEPEST)
    powers = [x for x in factors if getattr(x, "op", "") == "pow" and is_data(x.children[1])]
    if not powers:
        return None
    terms = [apply("mul", power, log(base)) for base, power in (x.children for x in powers)]
    rest = log(product(x for x in factors if x not in powers)) if powers != factors else 0.0
    are_positive = all_of(apply("lt", 0, x.children[0]) for x in powers)
    whole = splitter.split(node)
    return whole and select(are_positive, apply("add", total(terms), rest), logarithm(whole))


def _factors(node: Node, depth: int) -> list[Node]:
    if depth and isinstance(node, Apply) and node.op == "mul":
        return [factor for arg in node.args for factor in _factors(arg, depth - 1)]
    return [node]
