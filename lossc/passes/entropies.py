"""Takes the logarithm in `z * log(z)` as it is written, where z is a mean of chances.

Where z underflows, so does the product, and a logsumexp of its terms would save nothing. It would cost
digits, a pass for its peak, and the matrix product of a joint distribution.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import permutations

from lossc.ir.build import apply, const, select
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import Apply, Node, Reduce, postorder
from lossc.ir.program import Program, rewrite
from lossc.passes.logarithms import Logarithms, is_a_mean
from lossc.passes.stabilise import Rewrite, stabilised

ENTROPY = "a mean of chances that weighs its own logarithm needs no logsumexp"
_FLOORS = {"float32": 1e-37, "float64": 1e-307}
_SMALL = 1e-15  # from here on, other factors might take it out of range
_EXPONENTIALS = ("exp", "sigmoid")
_DEEPEST = 4


def with_plain_entropies(program: Program, real: str, note: Callable[[Rewrite], None]) -> Program:
    nodes = list(postorder(program.roots))
    wide: set[Node] = set()  # what holds an exponential, and so may scale an underflow up again
    for node in nodes:
        if getattr(node, "op", "") in _EXPONENTIALS or not wide.isdisjoint(node.children):
            wide.add(node)
    pairs = (node.children for node in nodes if getattr(node, "op", "") in ("mul", "div", "per"))
    scaled = set(postorder(x for pair in pairs for x, by in permutations(pair) if by in wide))
    scaled |= set(postorder(x for n in nodes if getattr(n, "op", "") == "log" for x in n.children))
    plain: dict[Node, Node] = {}
    for node in (n for n in nodes if getattr(n, "op", "") == "mul" and n not in scaled):
        for weight, other in permutations(node.children):
            match [factor for factor in _factors(weight) if factor[0] in wide]:
                case [(mean, "mul")] if is_a_mean(mean):
                    logs = {x: log for x in _addends(other) if (log := _plain_log(x, mean, real))}
                    if logs and _is_bounded(mean, real):
                        plain[node] = apply(
                            "mul", weight, rewrite([other], lambda x: x, logs)[other]
                        )
                        note(Rewrite(ENTROPY, node, plain[node]))
    return program.replaced_outermost(plain)


def _is_bounded(mean: Node, real: str) -> bool:
    logs, nodes = Logarithms(), list(postorder([stabilised(mean, real)]))
    for node in nodes:
        logs.meet(node)
    return logs.is_bounded(nodes[-1])


def _addends(node: Node) -> list[Node]:
    return list(postorder([node], lambda part: getattr(part, "op", "") in ("add", "sub", "neg")))


def _factors(node: Node, op: str = "mul", depth: int = _DEEPEST) -> list[tuple[Node, str]]:
    """Each with "mul" or "div"."""
    if not (depth and isinstance(node, Apply) and node.op in ("mul", "div")) or is_a_mean(node):
        return [(node, op)]
    second = "mul" if node.op == op else "div"
    return _factors(node.args[0], op, depth - 1) + _factors(node.args[1], second, depth - 1)


def _plain_log(log: Node, mean: Node, real: str) -> Node | None:
    """A marginal is at least the mean, and so underflows only with it. Two of them divide in turn."""
    factors = _factors(log.children[0]) if getattr(log, "op", "") == "log" else []
    own = [(x, op) for x, op in factors if x is mean or _is_a_marginal(x, mean)]
    if not own:
        return None
    rest = [factor for factor in factors if factor not in own]
    own.sort(key=lambda factor: factor[0] is not mean)
    # The other rewrites do not look into `sloped`.
    share = _product((apply("sloped", apply("add", x, _FLOORS[real]), x, 1.0), op) for x, op in own)
    apart = apply("add", apply("log", share), apply("log", _product(rest)))
    whole = apply("log", _product([(share, "mul"), *rest]))
    return select(apply("and", apply("le", 0, mean), apply("lt", mean, _SMALL)), apart, whole)


def _product(factors: Iterable[tuple[Node, str]]) -> Node:
    result: Node = const(1.0)
    for factor, op in factors:
        result = apply(op, result, factor)
    return result


def _is_a_marginal(node: Node, mean: Node) -> bool:
    match node:
        case Reduce(op="sum"):
            return bool(place_of_term(node.over, node.body, mean))
    return False
