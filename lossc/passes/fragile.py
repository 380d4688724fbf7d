"""Tells whether a product of exponentials needs a rewrite that opens its sum, which only loops allow."""

from __future__ import annotations

from collections.abc import Iterable

from lossc.ir.nodes import Apply, Const, Node, Product, Reduce, Scan, Table, postorder
from lossc.ir.program import Program
from lossc.passes.addends import addends
from lossc.passes.complements import COMPLEMENT
from lossc.passes.contractions import may_contract_exponentials
from lossc.passes.entropies import ENTROPY
from lossc.passes.extremes import EXTREME
from lossc.passes.labels import ANGLE
from lossc.passes.logarithms import Logarithms
from lossc.passes.pairings import has_exponential
from lossc.passes.stabilise import QUOTIENT, Rewrite

_SMALLEST_GUARD = 1e-20  # beside it, the terms that underflow are lost in rounding
_HARMLESS = (ANGLE, ENTROPY, EXTREME)
_OPAQUE = ("exp", "sigmoid", "log", "log_sigmoid", "softplus", "logsumexp", "peak")


def multiplies_exponentials(program: Program) -> bool:
    products = (node for node in postorder(program.roots) if isinstance(node, Product))
    return any(has_exponential(side.body) for each in products for side in (each.left, each.right))


def loses_a_rewrite(stabilised: Program, in_loops: Iterable[Rewrite]) -> bool:
    """`in_loops` are the rewrites of the same program with those products left as sums."""
    logs = Logarithms()
    nodes = list(postorder(stabilised.roots))
    for node in nodes:
        logs.meet(node)
    are_in_range = not any(isinstance(n, Product) and logs.may_overflow(n) for n in nodes)

    def is_needed(rewrite: Rewrite) -> bool:
        for node in postorder([rewrite.before]):
            logs.meet(node)
        reached = list(postorder([rewrite.before], lambda n: n is rewrite.before or _is_open(n)))
        sums = set(filter(_may_be_a_product, reached))
        if rewrite.rule == COMPLEMENT:
            return bool(sums)
        if rewrite.rule == QUOTIENT and getattr(rewrite.before, "op", "") == "mul":
            return True  # those may be factors of one term, which a product parts
        opened = sums.difference(postorder([rewrite.after]))
        if any(map(logs.may_overflow, opened)):
            return not (rewrite.rule == QUOTIENT and are_in_range)  # an operand took the divisor
        is_magnified = bool(sums) and any(map(logs.may_overflow, reached))
        return is_magnified or not _is_guarded(reached, opened)

    return any(is_needed(rewrite) for rewrite in in_loops if rewrite.rule not in _HARMLESS)


def _is_open(node: Node) -> bool:
    return getattr(node, "op", "") not in _OPAQUE


def _may_be_a_product(node: Node) -> bool:
    match node:
        case Reduce(op="sum") | Table(op="sum"):
            body, over = node.body, node.over
        case Scan(op="sum"):
            body, over = node.args[0], (node.index,)
        case _:
            return False
    return any(may_contract_exponentials(part, over) for part in addends(body))


def _is_guarded(reached: list[Node], sums: set[Node]) -> bool:
    """True if each way up from the sums meets a number beside which their underflow is lost."""
    bare = set(sums)
    for node in reached:
        if not (bare.isdisjoint(node.children) or _is_a_guard(node)):
            bare.add(node)
    return reached[-1] not in bare


def _is_a_guard(node: Node) -> bool:
    match node:
        case Apply(op="log1p"):
            return True
        case (
            Apply(op="add" | "max", args=(Const() as least, _) | (_, Const() as least))
            | Apply(op="clamp", args=(_, Const() as least, _))
        ):
            return least.value >= _SMALLEST_GUARD
    return False
