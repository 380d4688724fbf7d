"""The orders in which a sum over several indices is a chain of products, as `x @ a @ b` is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lossc.ir.build import all_of, apply, const, equals, mask, product, total, unmask
from lossc.ir.nodes import Index, Node, in_order
from lossc.ir.printer import show
from lossc.passes.contractions import Contraction, contractions
from lossc.passes.formulas import to_formula
from lossc.runtime.signature import SizedProduct

_MOST_INDICES = 4  # all of whose orders are tried
_MOST_STORED = 2**28  # elements between the products

Route = tuple[Contraction, ...]


def routes(
    over: Sequence[Index], term: Node, outer: Sequence[Index]
) -> list[tuple[SizedProduct, Node]]:
    """Each as one choice, with the sum that it gives. A call's sizes pick the cheapest."""
    if not 1 < len(over) <= _MOST_INDICES or _step(over, term, outer):
        return []
    found = list(_routes(over, term, outer))
    in_loops = product(index.size for index in in_order(term.free))
    works = [total(product(step.sizes) for step in route) for route in found]
    rivals = tuple(map(to_formula, (in_loops, *works)))

    def choice(route: Route, work: Node) -> SizedProduct:
        name = f"a chain of {show(work)} for {show(in_loops)}"
        fits = to_formula(apply("le", _stored(route), _MOST_STORED))
        return SizedProduct(name, (to_formula(work), 1, 1, 1), fits=fits, rivals=rivals)

    pairs = zip(found, works, strict=True) if None not in rivals else ()
    return [(choice(route, work), route[-1].read) for route, work in pairs]


def _routes(over: Sequence[Index], term: Node, outer: Sequence[Index]) -> Iterator[Route]:
    if whole := _step(over, term, outer):
        yield (whole,)
        return
    for index in reversed(over) if len(over) > 1 else ():
        rest = [other for other in over if other is not index]
        if first := _step([index], term, [*outer, *rest]):
            yield from ((first, *onward) for onward in _routes(rest, first.read, outer))


def _step(over: Sequence[Index], term: Node, outer: Sequence[Index]) -> Contraction | None:
    """Only such a product as loops have no other reason to keep than its size."""
    conditions, value = unmask(term, const(0.0))
    later = [condition for condition in conditions if condition.free.isdisjoint(over)]
    own = all_of(condition for condition in conditions if condition not in later)
    for way in contractions(over, mask(own, value), outer)[:1]:
        is_unusual = way.has_exponentials or way.masks_by_zeros or way.stores_differences
        if way.is_optional and equals(way.copies, 1) and not is_unusual:
            return replace(way, read=mask(all_of(later), way.read))
    return None


def _stored(route: Route) -> Node:
    results = (product([*step.sizes[:2], step.sizes[3]]) for step in route[:-1])
    return total([*results, *(step.stored for step in route)])
