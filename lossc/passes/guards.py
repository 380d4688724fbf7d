"""Takes log(p + eps) of a sigmoid or a softmax with one logarithm.

The sum cannot underflow, so it needs no logaddexp. What it rounds off near 1 is added afterwards.
"""

from __future__ import annotations

from lossc.ir.build import TRUE, apply, const, mask
from lossc.ir.matching import place_of_term
from lossc.ir.nodes import Apply, Const, Node
from lossc.passes.logarithms import LARGEST_GUARD, Logarithms
from lossc.passes.pools import LEADS, beside_the_peak, mirrored, softmax_parts

_LEAST = 1e-20


def guarded_log(logs: Logarithms, total: Node) -> Node | None:
    match total:
        case Apply(op="add", args=(Const() as eps, chance) | (chance, Const() as eps)):
            found, log = _rest(chance), logs.log(chance)
            if found and log and _LEAST <= eps.value <= LARGEST_GUARD:
                is_known, rest = found
                lost = apply("sub", apply("sub", eps, rest), apply("sub", total, 1.0))
                value = apply("add", apply("log", total), mask(is_known, lost))
                # The quotient is cheap, but its own slope would cancel in a Hessian.
                share = apply("sigmoid", apply("sub", log, apply("log", eps)))
                slope = apply("sloped", apply("div", chance, total), share, 1.0)
                return apply("sloped", value, log, slope)
    return None


def _rest(chance: Node) -> tuple[Node, Node] | None:
    """Where 1 less the chance is known, and its value there."""
    if rest := mirrored(chance):
        return TRUE, rest
    if not (parts := softmax_parts(chance)):
        return None
    own, whole = parts
    # Only a term of the sum is sure to stay below 1.
    if not place_of_term(whole.over, whole.body, own):
        return None
    return apply("lt", const(LEADS), *chance.children), beside_the_peak(whole)
