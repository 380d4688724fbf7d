"""What a maximum, a minimum or a weighted mean of sigmoids lacks of 1, from their mirror images."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lossc.ir.build import all_of, apply, const, identity, mask, select, unmask
from lossc.ir.indexing import reduce
from lossc.ir.nodes import Apply, Const, Node, Reduce

_OPPOSITES = {"max": "min", "min": "max"}


def rest_of_a_pool(pool: Node) -> Node | None:
    match pool:
        case Reduce(op="max" | "min"):
            conditions, term = unmask(pool.body, identity(pool.op, "float"))
            if other := mirrored(term):
                op = _OPPOSITES[pool.op]
                body = select(all_of(conditions), other, identity(op, "float"))
                return reduce(op, pool.over, body)
        case Apply(op="per" | "div", args=(Reduce(op="sum") as part, whole)):
            others = _mirrored_sum(part, lambda weight: (weight, whole))
            return others and apply(pool.op, others, whole)
        case Reduce(op="sum"):
            return _mirrored_sum(pool, _as_quotient)
    return None


def _mirrored_sum(part: Reduce, share: Callable[[Node], tuple[Node, ...]]) -> Node | None:
    """If the weights add up to 1. `share` gives a weight with what divides it."""
    conditions, term = unmask(part.body, const(0.0))
    kept = all_of(conditions)
    for weight, chance in factor_pairs(term):
        own, whole = share(weight)
        if (other := mirrored(chance)) and reduce("sum", part.over, mask(kept, own)) is whole:
            return reduce("sum", part.over, mask(kept, apply("mul", weight, other)))
    return None


def _as_quotient(node: Node) -> tuple[Node, ...]:
    return node.args if isinstance(node, Apply) and node.op == "div" else (node, const(1.0))


def mirrored(chance: Node) -> Node | None:
    """1 less a sigmoid."""
    match chance:
        case Apply(op="sigmoid", args=(x,)):
            return apply("sigmoid", apply("neg", x))
    return None


def factor_pairs(term: Node) -> list[tuple[Node, Node]]:
    """The ways to see it as a product, in both orders."""
    a, b = term.args if isinstance(term, Apply) and term.op == "mul" else (term, const(1.0))
    return [(a, b), (b, a)]


def sigmoid_factors(log: Node) -> Iterator[tuple[Node, Node]]:
    """The ways to see exp(log) as the exponential of something times a sigmoid."""
    match log:
        case Apply(op="add", args=(a, b)):
            pairs = [(a, b), (b, a)]
        case Apply(op="mul", args=(Const(value=2), a)):
            pairs = [(a, a)]
        case _:
            pairs = []
    for rest, own in pairs:
        if isinstance(own, Apply) and own.op == "log_sigmoid":
            yield rest, apply("sigmoid", *own.args)
