"""Respells differences whose two sides hold the same exponential, which would cancel."""

from __future__ import annotations

from collections.abc import Iterator

from lossc.ir.build import all_of, apply, const, mask, unmask
from lossc.ir.indexing import fresh_indices, reduce, substitute
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import Apply, Index, Load, Node, Reduce, postorder
from lossc.passes.bounds import one_less
from lossc.passes.pools import factor_pairs, mirrored

_MOST_ADDENDS = 4


def without_own_term(whole: Node, own: Node, depth: int = _MOST_ADDENDS) -> Node | None:
    """`sum(exp(x[j])) - exp(x[i])` as a sum over the others, also among further addends.

    Not where each term in turn is left out of one sum: that gradient would cancel instead.
    """
    match whole, own:
        case Reduce(op="sum", body=Apply(op="exp")), Apply(op="exp") if own.free <= whole.free:
            place = place_of_term(whole.over, whole.body, own)
            if place and all(_is_in_range(*pair, own) for pair in place.items()):
                over = fresh_indices((index.size for index in whole.over), whole.free)
                renaming = dict(zip(whole.over, over, strict=True))
                is_own = all_of(apply("eq", renaming[index], at) for index, at in place.items())
                others = mask(apply("not", is_own), substitute(whole.body, renaming))
                return reduce("sum", over, others)
        case Apply(op="add", args=(a, b)), _ if depth:
            if rest := without_own_term(a, own, depth - 1):
                return apply("add", rest, b)
            if rest := without_own_term(b, own, depth - 1):
                return apply("add", a, rest)
    return None


def _is_in_range(index: Index, place: Node, term: Node) -> bool:
    """Or else it is an error, since the term reads there under no condition."""
    parts = postorder([term], lambda node: getattr(node, "op", "") != "select")
    reads = (zip(n.subscripts, n.tensor.dims, strict=True) for n in parts if isinstance(n, Load))
    is_own = isinstance(place, Index) and place.size is index.size
    return is_own or any((place, index.size) in read for read in reads)


def rest_of_a_mixture(first: Node, second: Node) -> Node | None:
    """1 less `w * p + v * (1 - p)` is `w * (1 - p) + v * p + (1 - w - v)`, for a sigmoid `p`."""
    for w, p in _weighted(first):
        for v, q in _weighted(second):
            if q is mirrored(p):
                opposite = apply("add", apply("mul", w, q), apply("mul", v, p))
                is_whole = one_less(w) is v or one_less(v) is w
                return (
                    opposite if is_whole else apply("add", opposite, apply("sub", one_less(w), v))
                )
    return None


def _weighted(term: Node) -> Iterator[tuple[Node, Node]]:
    conditions, value = unmask(term, const(0.0))
    return ((mask(all_of(conditions), weight), chance) for weight, chance in factor_pairs(value))
