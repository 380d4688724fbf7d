"""Recognises a baseline plus discounted sums, as the rate of a Hawkes process is.

Its logarithm stays as it is written: the baseline keeps it from 0, and a scale would cost each sum its scan.
"""

from __future__ import annotations

from lossc.ir.nodes import Apply, Node, postorder
from lossc.passes.logarithms import Logarithms
from lossc.passes.scans import is_discounted


def is_a_rate(logs: Logarithms, total: Node) -> bool:
    def is_open(node: Node) -> bool:
        return isinstance(node, Apply) and node.op == "add" and logs.may_overflow(node)

    terms = [node for node in postorder([total], is_open) if not is_open(node)]
    sums = [term for term in terms if logs.may_overflow(term)]
    if logs.log(total):  # the language promises that a sum of bare exponentials is a logsumexp
        return False
    return 0 < len(sums) < len(terms) and all(_is_decay(logs, term) for term in sums)


def _is_decay(logs: Logarithms, node: Node) -> bool:
    while isinstance(node, Apply) and node.op == "mul":
        node, other = sorted(node.args, key=logs.may_overflow, reverse=True)
        if logs.may_overflow(other):
            return False
    return is_discounted(node, logs.may_overflow)
