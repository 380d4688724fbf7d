"""The language's reductions, in terms of the IR's folds."""

from __future__ import annotations

from collections.abc import Sequence

from lossc.ir.build import TRUE, apply, const, convert, flat_position, identity, mask, select, total
from lossc.ir.indexing import reduce, substitute
from lossc.ir.nodes import Apply, Const, Index, Node, Reduce, postorder
from lossc.passes.scope import Instance

REDUCTIONS = ("sum", "mean", "max", "min", "logsumexp", "argmax", "argmin")
_MOST_POWERS = 9  # up to the eighth, a power is a product


def fold(function: str, over: Sequence[Index], body: Node, condition: Node) -> Node:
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
    if function == "sum" and len(over) == 1 and (powers := _few_powers(term, over[0])):
        return total(powers)
    return reduce(function, over, term)


def _few_powers(term: Node, index: Index) -> list[Node]:
    """A short polynomial's terms, whose exponents are then constants and need no logarithm."""
    if not (isinstance(index.size, Const) and index.size.value <= _MOST_POWERS):
        return []
    parts = [node for node in postorder([term], lambda n: index in n.free) if index in node.free]
    exponents = (node.children[1] for node in parts if getattr(node, "op", "") == "pow")
    is_plain = all(isinstance(node, Apply | Index) for node in parts)
    if not (is_plain and any(exponent.free == {index} for exponent in exponents)):
        return []
    return [substitute(term, {index: const(n)}) for n in range(int(index.size.value))]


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
