"""A logsumexp as a peak and two sums: of exp(term - peak) below it, and of the terms that reach it.

Parts of the terms can each be summed under a peak of their own, and be rescaled afterwards.
"""

from __future__ import annotations

from collections.abc import Collection

from lossc.ir.build import apply, const, convert, select
from lossc.ir.indexing import reduce
from lossc.ir.nodes import Index, Node, Reduce, postorder


def terms_under(peak: Node, body: Node) -> tuple[Node, Node]:
    is_peak = apply("eq", body, peak)
    below = apply("exp_nonpositive", apply("sub", body, peak))
    return select(is_peak, const(0.0), below), convert(is_peak, "float")


def peak_and_sums(over: Collection[Index], body: Node) -> tuple[Node, Node, Node]:
    peak = reduce("peak", over, body)
    others, ties = (reduce("sum", over, term) for term in terms_under(peak, body))
    return peak, others, ties


def as_peak_sum(node: Node) -> tuple[Reduce, int] | None:
    """The peak, and which of its two sums the node is."""
    for peak in postorder([node]) if isinstance(node, Reduce) and node.op == "sum" else ():
        if isinstance(peak, Reduce) and peak.op == "peak" and peak.free == node.free:
            sums = peak_and_sums(peak.over, peak.body)[1:]
            if node in sums:
                return peak, sums.index(node)
    return None
