"""Recognises the sums that are products, and leaves to the library those that a variant names."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from lossc.ir.build import all_of, apply, const, mask, product, total, unmask
from lossc.ir.indexing import opened, reduce
from lossc.ir.nodes import Index, Input, Node, Reduce, postorder
from lossc.ir.printer import show
from lossc.passes.addends import addends
from lossc.passes.contractions import Contraction, contractions, pairings, with_a_lone_index_summed
from lossc.passes.coordinates import find_coordinates
from lossc.passes.folds import fold
from lossc.passes.formulas import to_formula
from lossc.passes.routes import routes
from lossc.runtime.signature import SizedProduct

_ZERO, _ONE = const(0), const(1)
_MOST_GROWTH = 2  # of stored operands, over the inputs that they come from
_LEAST_SHRINKING = 4  # or else from the product to them
# How often each stored difference must be used, and how many there may be.
_DIFFERENCES, _DIFFERENCES_IN_EXPONENTIALS = (32, 2**23), (8, 2**26)


class ProductFinder:
    """Gives a reduction as a read of a product, if the variant leaves it to the library."""

    def __init__(self, takes_plain: bool = False, takes_sized: Container[str] = ()) -> None:
        self.takes_plain, self.takes_sized = takes_plain, takes_sized
        self.sized: dict[str, SizedProduct] = {}  # all that it met

    def find(
        self,
        function: str,
        over: Sequence[Index],
        body: Node,
        condition: Node,
        outer: Sequence[Index],
    ) -> Node | None:
        if function not in ("sum", "mean"):
            return None
        term = mask(condition, body)
        if find_coordinates(over, term):
            return None
        ways = contractions(over, term, outer)
        if ways and ways[0].is_plain and function == "sum":
            chosen = next(filter(self._takes, ways[1:]), ways[0])
            return chosen.read if self.takes_plain else None
        found = self.find_sized(over, term, outer) or self._with_an_inner_sum(over, term, outer)
        if found and function == "mean":
            return apply("per", found, fold("sum", over, const(1.0), condition))
        return found

    def _with_an_inner_sum(
        self, over: Sequence[Index], term: Node, outer: Sequence[Index]
    ) -> Node | None:
        """A sum of sums that each stay in loops may be one large product."""
        conditions, inner = unmask(term, const(0.0))
        if not (isinstance(inner, Reduce) and inner.op == "sum" and inner.free == term.free):
            return None
        own, body = opened(inner, {*outer, *over})
        both, body = [*over, *own], mask(all_of(conditions), body)
        return self.find_sized(both, body, outer) or self._with_an_inner_sum(both, body, outer)

    def find_sized(self, over: Sequence[Index], term: Node, outer: Sequence[Index]) -> Node | None:
        """The whole term, or else each addend that costs as much, or else with stacked operands."""
        if len(term.free) < 3:  # a row, a column and a term
            return None
        if fewer := with_a_lone_index_summed(over, term):
            return self.find_sized(*fewer, outer)
        if found := self._sized(over, term, outer):
            return found
        parts = addends(term)
        mixed = [part for part in parts if part.free == term.free]
        if len(parts) > 1 and mixed and all(any(_steps(over, x, outer)) for x in mixed):
            sums = {part: self._sized(over, part, outer) for part in parts}
            is_taken = all(sums[part] for part in mixed)
            return total(sums[x] or reduce("sum", over, x) for x in parts) if is_taken else None
        if any(_steps(over, term, outer)):
            return None
        # An addend that lacks a side would only take a slot. Several that have both share work.
        parts, core = (parts, mixed[0]) if len(mixed) == 1 else ([term], term)
        found = self._sized(over, core, outer, may_stack=True)
        return found and total(found if x is core else reduce("sum", over, x) for x in parts)

    def _sized(
        self,
        over: Sequence[Index],
        term: Node,
        outer: Sequence[Index],
        stored: Node = _ZERO,
        may_stack: bool = False,
    ) -> Node | None:
        chains = routes(over, term, outer) if stored is _ZERO else []
        self.sized |= {choice.name: choice for choice, _ in chains}
        if chain := next((x for choice, x in chains if choice.name in self.takes_sized), None):
            return chain
        sums = [self._from(*step, outer, stored) for step in _steps(over, term, outer, may_stack)]
        return next(filter(None, sums), None)

    def _from(
        self, ways: list[Contraction], rest: list[Index], outer: Sequence[Index], stored: Node
    ) -> Node | None:
        ways = [replace(way, stored=apply("add", way.stored, stored)) for way in ways]
        taken = list(filter(self._takes, ways))
        first = (taken or ways)[0]
        rows, columns, _, batch = first.sizes
        cells = product([rows, columns, batch])
        onward = self._sized(rest, first.read, outer, cells) if rest else None
        return (onward or reduce("sum", rest, first.read)) if taken else None

    def _takes(self, found: Contraction) -> bool:
        name = "pairs of " * found.is_pairing + " x ".join(map(show, found.sizes))
        name += f" in {show(found.copies)} copies" * (found.copies is not _ONE)
        name += f" with {show(found.trailing)} first" if found.trailing else ""
        name += f" storing {show(found.stored)}" * (found.stored is not _ZERO)
        name += " differences" * found.stores_differences
        name += " under a mask" * found.masks_by_zeros
        has_exponentials = found.has_exponentials and not found.trailing
        name += " of exponentials" * has_exponentials
        sizes = tuple(map(to_formula, found.sizes))
        limits = to_formula(found.copies), found.trailing and to_formula(found.trailing)
        fits = found.stored is _ZERO or to_formula(_fits(found))
        is_bulky = found.is_stacked or found.stores_differences or found.is_guarded
        is_bulky |= found.is_pairing and has_exponentials
        self.sized[name] = SizedProduct(
            name,
            sizes,
            found.is_pairing,
            *limits,
            fits=fits,
            masks_by_zeros=found.masks_by_zeros,
            has_exponentials=has_exponentials,
            follows_a_product=has_exponentials and found.follows_a_product,
            is_bulky=is_bulky and (name not in self.sized or self.sized[name].is_bulky),
        )
        return name in self.takes_sized


def _steps(
    over: Sequence[Index], term: Node, outer: Sequence[Index], may_stack: bool = False
) -> Iterator[tuple[list[Contraction], list[Index]]]:
    """The ways over all indices at once, or else over one, as in a bilinear form; and those left."""
    choices = dict.fromkeys([tuple(over), *((index,) for index in reversed(over))])
    orders = itertools.product((False, True), (contractions, pairings), choices)
    met: set[tuple[Index, ...]] = set()
    for has_exponentials, recognise, inner in orders:
        rest = [index for index in over if index not in inner]
        ways = [
            way
            for way in (() if inner in met else recognise(inner, term, [*outer, *rest]))
            if way.has_exponentials == has_exponentials and way.is_optional and not way.trailing
            if may_stack or not way.is_stacked
        ]
        if ways:
            yield ways, rest
            met.update([inner] if rest else choices)


def _fits(found: Contraction) -> Node:
    if found.stores_differences:
        uses, most = _DIFFERENCES_IN_EXPONENTIALS if found.has_exponentials else _DIFFERENCES
        is_reused = apply("le", uses, apply("min", *found.sizes[:2]))
        return apply("and", is_reused, apply("le", found.stored, most))
    inputs = (node for node in postorder([found.read]) if isinstance(node, Input))
    room = total(product(each.dims) for each in inputs)
    rows, columns, _, batch = found.sizes
    share = apply("floordiv", product([rows, columns, batch]), _LEAST_SHRINKING)
    return apply("le", found.stored, apply("max", apply("mul", _MOST_GROWTH, room), share))
