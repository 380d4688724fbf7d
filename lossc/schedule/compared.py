"""Gives a float sum one value wherever it is compared with itself.

An argmax, a rank and the gradient of a maximum all do that. A sum that two kernels add up in
different orders would differ in its last bits, and the maximum would then equal none of its terms.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

from lossc.ir.indexing import substitute, table
from lossc.ir.nodes import (
    Apply,
    Load,
    Node,
    Reduce,
    Scan,
    Table,
    Tensor,
    in_order,
    is_group,
    postorder,
)
from lossc.ir.program import Program
from lossc.schedule import loops as ir
from lossc.schedule.cost import vectors_in_a_tile
from lossc.schedule.jobs import surface


def order_of_terms(kernel: ir.Kernel, nest: Iterable[ir.Loop], is_cpu: bool) -> Hashable:
    """Equal for two nests of loops only if they add their terms in the same order."""
    order: list[Hashable] = []
    for loop in nest:
        counter = loop.counter
        can_turn = any(isinstance(s, ir.ScanStep) for s in loop.body) or (
            counter.is_lanes and not is_cpu
        )
        order += [counter.size, loop.reverse and can_turn]
        if counter.is_lanes:
            order.append(vectors_in_a_tile(kernel) if is_cpu else kernel)
        if is_group(counter.size):  # its blocks follow the arrays that the kernel reads
            order.append(kernel)
    return tuple(order)


def unsteady_sums(program: Program, orders: Mapping[Node, set[Hashable]]) -> dict[Node, Load]:
    """The compared sums that are added up in several orders, each with a read to replace it by."""
    pairs = list(_compared_sums(program))
    folds = {fold for sides in pairs for side in sides for fold in side}
    general_first = sorted(folds, key=lambda f: (-len(f.free), len([*postorder([f])]), f.digest))
    reads = {
        fold: next(read for other in general_first if (read := _as_read_of(other, fold)))
        for fold in folds
    }
    spellings: dict[Node, set[Node]] = defaultdict(set)
    for sides in pairs:
        shared = set.intersection(*({reads[fold].tensor for fold in side} for side in sides))
        for fold in itertools.chain(*sides):
            if reads[fold].tensor in shared:
                spellings[reads[fold].tensor].add(fold)
    return {
        fold: reads[fold]
        for alike in spellings.values()
        if len(set().union(*(orders.get(fold, ()) for fold in alike))) > 1
        for fold in alike
    }


def _compared_sums(program: Program) -> Iterator[list[set[Node]]]:
    """The sums within two different folds or tables, one from each side of a comparison."""

    @functools.cache
    def sums_within(part: Node) -> set[Node]:
        return set(filter(_is_rounded, postorder([part])))

    is_above_a_sum: dict[Node, bool] = {}
    for node in postorder(program.roots):
        sides = [is_above_a_sum[child] for child in node.children]
        is_above_a_sum[node] = _is_rounded(node) or any(sides)
        if _is_exact_test(node) and all(sides):
            parts = (
                [part for part in surface(side) if isinstance(part, Reduce | Scan | Table)]
                for side in node.children
            )
            for left, right in itertools.product(*parts):
                if left is not right:
                    yield [sums_within(left), sums_within(right)]


def _is_rounded(node: Node) -> bool:
    is_sum = isinstance(node, Reduce | Scan) and node.op in ("sum", "decay", "segment")
    return is_sum and node.kind == "float"


def _is_exact_test(node: Node) -> bool:
    """A peak only keeps exponents in range, so nothing hangs on its last bits."""
    is_test = isinstance(node, Apply) and node.op in ("eq", "ne", "lt", "le")
    return is_test and not any(
        isinstance(side, Reduce | Scan) and side.op == "peak" for side in node.children
    )


def _as_read_of(general: Node, fold: Node) -> Load | None:
    """The fold as a read of another's table, if it is that one at some subscripts."""
    indices = in_order(general.free)
    places: dict[Node, set[Node]] = defaultdict(set)  # by the size that they run over
    for index in fold.free:
        places[index.size].add(index)
    for node in postorder([fold], lambda node: not isinstance(node, Tensor)):
        if isinstance(node, Load):
            for place, size in zip(node.subscripts, node.tensor.dims, strict=True):
                places[size] |= {place} if place.free <= fold.free else set()
    choices = (sorted(places[index.size], key=lambda place: place.digest) for index in indices)
    for chosen in itertools.product(*choices):
        if substitute(general, dict(zip(indices, chosen, strict=True))) is fold:
            whole = table("set", [index.size for index in indices], indices, indices, general)
            return Load(fold.kind, whole, chosen)
    return None
