"""What a *pool* of sigmoids lacks of 1: their maximum, minimum, product or weighted mean.

A share `a / (a + b)` counts as one too, and so does a softmax's leading class.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lossc.ir.build import all_of, apply, const, identity, mask, select, unmask
from lossc.ir.indexing import fresh_indices, reduce, substitute
from lossc.ir.nodes import Apply, Const, Index, Load, Node, Reduce, Scan, Table
from lossc.passes.cells import cell_as_fold

LEADS = -0.5  # a log-probability above it is its row's only peak
_OPPOSITES = {"max": "min", "min": "max"}
_MOST_FACTORS, _MOST_TERMS = 8, 4
_ZERO = const(0.0)


def as_written(node: Node) -> Node:
    """The filtered fold that a scan or a histogram stands for. Only `reduce` may build on it."""
    match node:
        case Scan(op="sum" | "max" | "min", args=(body,)):
            (index,) = over = fresh_indices([node.index.size], node.free)
            ends = (node.index, index) if node.reverse else (index, node.index)
            op, tests = node.op, [apply("lt" if node.exclusive else "le", *ends)]
            term = substitute(body, {node.index: index})
        case Load(tensor=Table(op="sum" | "max" | "min")):
            return cell_as_fold(node)
        case _:
            return node
    conditions, value = unmask(term, nothing := identity(op, node.kind))
    return Reduce(node.kind, op, tuple(over), select(all_of(tests + conditions), value, nothing))


def _as_a_pool(node: Node) -> Node:
    """A histogram that is read at labels would not become one again."""
    is_plain = not isinstance(node, Load) or all(isinstance(i, Index) for i in node.subscripts)
    return as_written(node) if is_plain else node


def rest_of_a_pool(pool: Node) -> Node | None:
    match _as_a_pool(pool):
        case Reduce(op="max" | "min") as fold:
            conditions, term = unmask(fold.body, identity(fold.op, "float"))
            if other := mirrored(term):
                op = _OPPOSITES[fold.op]
                body = select(all_of(conditions), other, identity(op, "float"))
                return reduce(op, fold.over, body)
        case Apply(op="div", args=(part, whole)) if others := _without(part, whole):
            return apply("div", others, whole)
        case Apply(op="pow", args=(whole, Const(value=-1))):
            return rest_of_a_pool(apply("div", 1.0, whole))
        case Apply(op="per" | "div" as op, args=(total, whole)):
            if not (isinstance(part := _as_a_pool(total), Reduce) and part.op == "sum"):
                return None
            if others := _mirrored_sum(part, lambda weight: (weight, whole)):
                return apply(op, others, whole)
            return _rest_if_counted(pool, part, whole)
        case Apply(op="mul"):
            for a, b in factor_pairs(pool):
                match a, b:
                    case Apply(op="div", args=(Const(value=1), whole)), Reduce(op="sum"):
                        return rest_of_a_pool(apply("div", b, whole))
                    case Const(value=share), Reduce(op="sum") as part if share > 0:
                        return _rest_if_counted(pool, part, const(1 / share))
            return _rest_of_a_product(pool)
        case Apply(op="add", args=(first, second)):
            for floor, term in ((first, second), (second, first)):
                room = mirrored(floor) or apply("sub", 1.0, floor)
                for weight, chance in factor_pairs(term):
                    if weight is room and (other := mirrored(chance)):
                        return apply("mul", room, other)
        case Reduce(op="sum") as fold:
            return _mirrored_sum(fold, _as_quotient)
    return None


def _without(part: Node, whole: Node) -> Node | None:
    """The other addends, if all of the part's are among the whole's."""
    if rest := _without_one(part, whole):
        return rest
    if isinstance(part, Apply) and part.op == "add" and (rest := _without_one(part.args[1], whole)):
        return _without(part.args[0], rest)
    return None


def _without_one(part: Node, whole: Node, depth: int = _MOST_TERMS) -> Node | None:
    if depth and isinstance(whole, Apply) and whole.op in ("add", "sub"):
        a, b = whole.args  # 1 - softmax is -expm1, whose sign moves out of its sum
        for term, other in ((a, b), (b, a)) if whole.op == "add" else [(a, apply("neg", b))]:
            if term is part:
                return other
            if rest := _without_one(part, term, depth - 1):
                return apply("add", rest, other)
    return None


def _mirrored_sum(part: Reduce, share: Callable[[Node], tuple[Node, ...]]) -> Node | None:
    """If the weights add up to 1. `share` gives a weight with what divides it."""
    conditions, term = unmask(part.body, _ZERO)
    kept = all_of(conditions)
    for weight, chance in factor_pairs(term):
        own, whole = share(weight)
        if (other := mirrored(chance)) and reduce("sum", part.over, mask(kept, own)) is whole:
            return reduce("sum", part.over, mask(kept, apply("mul", weight, other)))
    return None


def _rest_if_counted(pool: Node, part: Reduce, whole: Node) -> Node | None:
    """Only the data can tell whether a divisor, such as a length, counts the terms."""
    count = reduce("sum", part.over, mask(all_of(unmask(part.body, _ZERO)[0]), const(1.0)))
    others = _mirrored_sum(part, lambda weight: (weight, count))
    if not others:
        return None
    spare = apply("sub", whole, count)  # 0 where it is used, but it has the divisor's slope
    rest = apply("div", apply("add", others, spare), whole)
    return select(apply("eq", count, whole), rest, apply("sub", 1.0, pool))


def _rest_of_a_product(pool: Node, depth: int = _MOST_FACTORS) -> Node | None:
    """1 - a * b is (1 - a) + a * (1 - b)."""
    if not (depth and isinstance(pool, Apply) and pool.op == "mul"):
        return mirrored(pool)
    a, b = (_rest_of_a_product(factor, depth - 1) for factor in pool.args)
    return a and b and apply("add", a, apply("mul", pool.args[0], b))


def _as_quotient(node: Node) -> tuple[Node, ...]:
    return node.args if isinstance(node, Apply) and node.op == "div" else (node, const(1.0))


def mirrored(chance: Node) -> Node | None:
    """1 less a sigmoid."""
    match chance:
        case Apply(op="sigmoid", args=(x,)):
            return apply("sigmoid", apply("neg", x))
    return None


def beside_the_peak(whole: Reduce) -> Node:
    is_peak = apply("eq", whole.body, reduce("peak", whole.over, whole.body))
    other = select(is_peak, _ZERO, apply("exp", apply("sub", whole.body, whole)))
    return reduce("sum", whole.over, other)


def softmax_parts(chance: Node) -> tuple[Node, Reduce] | None:
    """Its own term, and the logsumexp."""
    match chance:
        case Apply(op="exp", args=(Apply(op="sub", args=(own, Reduce(op="logsumexp") as whole)),)):
            return own, whole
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
