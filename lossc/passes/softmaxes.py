"""Shortcuts for an expanded softmax: exponentials below a peak, times a scale that the row shares."""

from __future__ import annotations

import functools

from lossc.ir.build import all_of, apply, const, identity, mask, unmask
from lossc.ir.indexing import reduce, substitute
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import Apply, Const, Index, Load, Node, Reduce, postorder
from lossc.ir.peaks import peak_and_sums
from lossc.passes.powers import as_a_product

_SHARED_POWERS = 1, 2, 3, 4  # each factor adds the exponential's error once more
_DEEPEST = 6
_PRODUCTS = ("mul", "times")
_ZERO, _ONE = const(0.0), const(1.0)


def is_below_peak(node: Node) -> bool:
    match node:
        case Apply(op="sub", args=(term, Reduce(op="peak") as peak)):
            if isinstance(term, Reduce) and term.op == "max" and _is_among(term, peak):
                return True
            # At a label too, so that a chance has the same bits there.
            return peak.body is term or bool(place_of_term(peak.over, peak.body, term))
        case Apply(op="sub", args=(term, Apply(op="select", args=(is_above, higher, other)))):
            return higher is term and term.kind == "float" and is_above is apply("lt", other, term)
        case Apply(op="times", args=(Const(value=power), gap)):
            return power > 0 and is_below_peak(gap)
    return False


def _is_among(extreme: Reduce, peak: Reduce) -> bool:
    """True if the maximum is over some of the peak's terms."""
    nothing = identity("max", "float")
    conditions, term = unmask(extreme.body, nothing)
    if [i.size for i in peak.over] != [i.size for i in extreme.over]:
        return False
    own = substitute(peak.body, dict(zip(peak.over, extreme.over, strict=True)))
    needed, own = unmask(own, nothing)
    return own is term and {*needed} <= {*conditions} and peak.free.isdisjoint(extreme.over)


def exponential(x: Node) -> Node:
    if not is_below_peak(x):
        return apply("exp", x)
    match x:
        case Apply(op="times", args=(Const(value=power), gap)) if power in _SHARED_POWERS:
            return as_a_product(exponential(gap), power)
    return apply("exp_nonpositive", x)


def regrouped(scale: Node, other: Node) -> Node | None:
    """Takes a row's scale into its softmax's normaliser, which is at most 1 and so safe to move."""
    match other:
        case Apply(op="times", args=(Apply(op="exp_nonpositive") as term, share)):
            if scale.free <= share.free < term.free:
                return apply("mul", term, apply("mul", scale, share))
    return None


def scaled_rest(fold: Reduce) -> Node | None:
    """A sum of a softmax without its peak is a multiple of the sum that its logsumexp takes anyway."""
    match fold.op, fold.body:
        case "sum", Apply(
            op="select",
            args=(Apply(op="eq") as test, Const(value=0), Apply(op="mul" | "times") as term)
            | (Apply(op="ne") as test, Apply(op="mul" | "times") as term, Const(value=0)),
        ):
            (below, scale), (own, peak) = term.args, test.args
            whole, others, _ = peak_and_sums(fold.over, own)
            is_own = peak is whole and below is exponential(apply("sub", own, peak))
            if is_own and scale.free.isdisjoint(fold.over):
                return apply(term.op, others, scale)
    return None


def unscaled_sum(fold: Reduce) -> Node | None:
    """A sum of products of chances and positions, with the row's scales outside it.

    It then need not wait for the normalisers. Any other factor could overflow without them, and
    addends that were summed apart would no longer cancel in a leading class.
    """
    if (fold.op, fold.kind) != ("sum", "float"):
        return None
    conditions, term = unmask(fold.body, _ZERO)
    factors = _varying_factors(fold.over, term, _DEEPEST)
    others = [x for x in factors if getattr(x, "op", "") != "exp_nonpositive"]
    if others == factors or not all(_is_a_position(fold.over, x) for x in others):
        return None
    factors.sort(key=lambda factor: factor.digest)  # the value and the gradient then share the sum
    bare = mask(all_of(conditions), functools.reduce(_product, factors))
    return _with_sum(fold.over, term, reduce("sum", fold.over, bare))


def _product(a: Node, b: Node) -> Node:
    return apply("times" if a is b else "mul", a, b)


def _varying_factors(over: tuple[Index, ...], term: Node, depth: int) -> list[Node]:
    if term.free.isdisjoint(over):
        return []
    if depth and isinstance(term, Apply) and term.op in _PRODUCTS:
        return [factor for arg in term.args for factor in _varying_factors(over, arg, depth - 1)]
    return [term]


def _with_sum(over: tuple[Index, ...], term: Node, total: Node) -> Node:
    """The sum stands in for the first factor that varies, so that the scales keep their order."""
    if term.free.isdisjoint(over):
        return term
    if not (isinstance(term, Apply) and term.op in _PRODUCTS):
        return total
    a, b = term.args
    rest = total if a.free.isdisjoint(over) else _ONE
    return apply("mul", _with_sum(over, a, total), _with_sum(over, b, rest))


def _is_a_position(over: tuple[Index, ...], factor: Node) -> bool:
    reads = (node for node in postorder([factor]) if isinstance(node, Load))
    return getattr(factor, "op", "") == "float" and all(r.free.isdisjoint(over) for r in reads)
