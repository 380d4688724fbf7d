"""The language's reductions, in terms of the IR's folds."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from lossc.ir.build import TRUE, apply, const, convert, flat_position, identity, mask, select, total
from lossc.ir.indexing import has_product, reduce, substitute
from lossc.ir.nodes import Apply, Const, Index, Load, Node, Reduce, Scan, Table, postorder
from lossc.passes.pairings import has_exponential
from lossc.passes.scope import Instance

REDUCTIONS = ("sum", "mean", "max", "min", "logsumexp", "argmax", "argmin")
_MOST_POWERS = 9  # up to the eighth, a power is a product
MOST_COORDINATES = 4


def fold(function: str, over: Sequence[Index], body: Node, condition: Node) -> Node:
    if function == "max" and _matches_a_position(body, over):
        hits, terms = (fold("sum", over, each, condition) for each in (body, TRUE))
        return select(apply("lt", 0, terms), apply("min", hits, 1), identity("max", "int"))
    if function in ("mean", "logsumexp") or body.kind == "bool":
        body = convert(body, "float" if function in ("mean", "logsumexp") else "int")
    if function == "mean":
        count = fold("sum", over, const(1.0), condition)
        return apply("per", fold("sum", over, body, condition), count)
    if function in ("argmax", "argmin"):
        is_best = apply("eq", body, fold(function.removeprefix("arg"), over, body, condition))
        if body.kind == "float":
            is_best = apply("or", is_best, apply("isnan", body))
        position = flat_position(over, (index.size for index in over))
        first = fold("min", over, position, apply("and", condition, is_best))
        return select(apply("eq", first, identity("min", "int")), const(-1), first)
    term = select(condition, body, identity(function, body.kind))
    if function == "sum" and (_has_few_powers(term, over) or _shuffles_coordinates(term, over)):
        return total(substitute(term, place) for place in every_place(over))
    return reduce(function, over, term)


def _matches_a_position(test: Node, over: Sequence[Index]) -> bool:
    """True for `labels[k] == v`, whose count is a histogram."""
    sides = itertools.permutations(test.children) if getattr(test, "op", "") == "eq" else ()
    return any(isinstance(a, Index) and a not in over and isinstance(b, Load) for a, b in sides)


def every_place(indices: Sequence[Index]) -> Iterator[dict[Index, Node]]:
    ranges = (map(const, range(literal_length(index))) for index in indices)
    return (dict(zip(indices, each, strict=True)) for each in itertools.product(*ranges))


def literal_length(index: Index) -> int:
    """0 unless it is a literal."""
    return max(int(index.size.value), 0) if isinstance(index.size, Const) else 0


def _has_few_powers(term: Node, over: Sequence[Index]) -> bool:
    """True for a short polynomial. Spelled out, its exponents are constants and need no logarithm."""
    if len(over) > 1 or not 0 < literal_length(index := over[0]) <= _MOST_POWERS:
        return False
    parts = [node for node in postorder([term], lambda n: index in n.free) if index in node.free]
    exponents = (node.children[1] for node in parts if getattr(node, "op", "") == "pow")
    is_plain = all(isinstance(node, Apply | Index) for node in parts)
    return is_plain and any(exponent.free == {index} for exponent in exponents)


def _shuffles_coordinates(term: Node, over: Sequence[Index]) -> bool:
    """True for a cross product, or a matrix given by cases. Spelled out, no subscript is left to compute."""

    def are_coordinates(indices: Collection[Index]) -> bool:
        return len(indices) <= 3 and all(0 < literal_length(i) <= MOST_COORDINATES for i in indices)

    if len(over) > 2 or not are_coordinates(over) or has_product(term):
        return False
    steps = postorder([term], lambda node: isinstance(node, Apply | Load))
    parts = [node for node in steps if not node.free.isdisjoint(over)]
    # Inner folds would be repeated, and the stable rewrites need a sum of exponentials whole.
    sources = (node.tensor if isinstance(node, Load) else node for node in parts)
    if any(isinstance(node, Reduce | Scan | Table) for node in sources) or has_exponential(term):
        return False
    tests = (node for node in parts if isinstance(node, Apply) and node.op in ("mod", "eq", "ne"))
    return any(are_coordinates(node.free) for node in tests)


def is_best_of_all(position: Node, size: Node) -> bool:
    """True for an argmax or argmin over a whole dimension, which is in range unless that is empty."""
    return any(
        position is fold(f"arg{best.op}", best.over, best.body, TRUE)
        for best in (postorder([position]) if isinstance(position, Apply) else ())
        if isinstance(best, Reduce) and best.op in ("max", "min") and best.kind == "float"
        if [index.size for index in best.over] == [size]
    )


def mean_parts(instance: Instance) -> tuple[Node, Node]:
    """The numerator and the denominator of a loss's mean."""
    indices = instance.elements.indices
    weight = mask(instance.where, convert(instance.weight.node, "float"))
    return reduce("sum", indices, instance.elements.value.node), reduce("sum", indices, weight)
