"""Subtracts a normaliser from its own term first, wherever a sum has put the two.

Any other order rounds at the size of the logits, and so loses a large offset's or a confident row's digits.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from lossc.ir.build import FALSE, TRUE, all_of, apply, const, convert, mask, select, unmask
from lossc.ir.indexing import reduce, substitute
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import Apply, Const, Node, Reduce
from lossc.ir.primitives import SIGNS
from lossc.passes.logarithms import NOTHING

_DEEPEST = 4
_ZERO = const(0.0)
_Path = tuple[int, ...]  # the operands that lead from a sum to one of its parts


def with_paired_normaliser(node: Node) -> Node | None:
    parts = list(_parts(node, (), 1))[1:]
    for (here, sign, whole), (there, other_sign, own) in itertools.permutations(parts, 2):
        are_apart = here[: len(there)] != there and there[: len(here)] != here
        may_pair = are_apart and sign != other_sign and own.free == node.free
        if may_pair and (gap := _less_its_term(whole, own)):
            rest = _without(node, {here, there})
            return apply("add" if sign > 0 else "sub", rest, gap)
    return None


def _parts(node: Node, path: _Path, sign: int) -> Iterator[tuple[_Path, int, Node]]:
    """A sum and those within it, down to its addends. One that is a pair already stays whole."""
    yield path, sign, node
    if (
        isinstance(node, Apply)
        and node.op in SIGNS
        and len(path) < _DEEPEST
        and not _is_a_pair(node)
    ):
        for place, (arg, own) in enumerate(zip(node.args, SIGNS[node.op], strict=True)):
            yield from _parts(arg, (*path, place), sign * own)


def _is_a_pair(node: Apply) -> bool:
    return node.op == "sub" and any(itertools.starmap(_is_term, itertools.permutations(node.args)))


def _without(node: Node, paths: set[_Path]) -> Node:
    if () in paths:
        return _ZERO
    if not (paths and isinstance(node, Apply)):
        return node
    within = ({path[1:] for path in paths if path[0] == place} for place in range(len(node.args)))
    return apply(node.op, *map(_without, node.args, within))


def _is_term(whole: Node, own: Node) -> bool:
    if not (isinstance(whole, Reduce) and whole.op == "logsumexp" and whole.free <= own.free):
        return False
    return place_of_term(whole.over, unmask(whole.body, NOTHING)[1], own) is not None


def _less_its_term(whole: Node, own: Node) -> Node | None:
    """`whole - own`, for a logsumexp and its term or its mean term, both perhaps under one factor."""
    if _is_term(whole, own):
        return apply("sub", whole, own)
    match whole, own:
        case Reduce(op="logsumexp"), Reduce(op="sum"):
            return _entropy(whole, own)
        case Apply(op="mul"), Apply(op="mul"):
            orders = itertools.product(*map(itertools.permutations, (whole.args, own.args)))
            for (factor, a), (same, b) in orders:
                if factor is same and _is_term(a, b):
                    return apply("mul", factor, apply("sub", a, b))
    return None


def _entropy(whole: Reduce, mean: Reduce) -> Node | None:
    """The chances add up to 1, so each term can take its share of the logsumexp."""
    if whole.free != mean.free or [i.size for i in whole.over] != [i.size for i in mean.over]:
        return None
    body = substitute(whole.body, dict(zip(whole.over, mean.over, strict=True)))
    conditions, term = unmask(body, NOTHING)
    for own, kept in ((term, all_of(conditions)), (body, TRUE)):
        chance = apply("exp", log := apply("sub", own, whole))
        if mean.body in (mask(kept, apply("mul", *x)) for x in ((chance, own), (own, chance))):
            terms = reduce("sum", mean.over, mask(kept, apply("mul", chance, log)))
            is_empty = FALSE if kept is TRUE else apply("eq", whole, NOTHING)
            return apply("sub", mask(is_empty, NOTHING), terms)
    return None


def logistic_loss(node: Apply) -> Node | None:
    """`n * softplus(x) - y * x` with both terms taken from the side on which they are small."""
    signed = zip(node.args, SIGNS[node.op], strict=True) if node.op in ("add", "sub") else ()
    for (curve, sign), (line, other_sign) in itertools.permutations(signed, 2):
        conditions, term = unmask(line, _ZERO)
        for x, count in _softplus_terms(curve):
            for own, way in ((x, -sign * other_sign), (apply("neg", x), sign * other_sign)):
                label = _cofactor(term, own)
                if label and (conditions or label.free):
                    is_above = apply("lt", 0, x)
                    hits = mask(all_of(conditions), apply("mul", way, label))
                    miss = apply("sub", apply("mul", count, convert(is_above, "float")), hits)
                    # Each shares its exponential with a sigmoid of x.
                    tail = select(is_above, *(apply("softplus", z) for z in (apply("neg", x), x)))
                    both = apply("add", apply("mul", count, tail), apply("mul", miss, x))
                    return apply("mul", sign, both)
    return None


def _softplus_terms(node: Node) -> Iterator[tuple[Node, Node]]:
    """The ways to read it as a multiple of a softplus: that one's argument, and the factor."""
    factors = node.children if getattr(node, "op", "") == "mul" else (node, const(1.0))
    for smooth, factor in itertools.permutations(factors):
        match smooth:
            case Apply(op="softplus", args=(x,)):
                yield x, factor
            case Apply(op="log_sigmoid", args=(x,)):
                yield apply("neg", x), apply("neg", factor)


def _cofactor(term: Node, x: Node) -> Node | None:
    """What multiplies x in a product, also as `y * s / T` does `s / T`."""
    match term, x:
        case _ if term is x:
            return const(1.0)
        case Apply(op="mul", args=(a, b)), _ if x in (a, b):
            return b if a is x else a
        case Apply(op="mul", args=(Const() as k, rest)), Apply(op="mul", args=(same, own)):
            return _cofactor(rest, own) if k is same else None
        case Apply(op="div", args=(above, below)), Apply(op="div", args=(own, same)):
            return _cofactor(above, own) if below is same else None
    return None
