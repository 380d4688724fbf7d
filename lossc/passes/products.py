"""Recognises the sums that are products, and leaves to the library those that a variant names."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from dataclasses import replace

from lossc.ir.build import apply, const, mask, product, total
from lossc.ir.indexing import reduce
from lossc.ir.nodes import Index, Input, Node, postorder
from lossc.ir.printer import show
from lossc.passes.addends import addends
from lossc.passes.contractions import Contraction, contractions, pairings
from lossc.passes.folds import fold
from lossc.passes.formulas import to_formula
from lossc.runtime.signature import SizedProduct

_ZERO, _ONE = const(0), const(1)
_MOST_GROWTH = 2  # of stored operands, over the inputs that they come from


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
        ways = contractions(over, term, outer)
        if ways and ways[0].is_plain and function == "sum":
            chosen = next(filter(self._takes, ways[1:]), ways[0])
            return chosen.read if self.takes_plain else None
        found = self.find_sized(over, term, outer)
        if found and function == "mean":
            return apply("per", found, fold("sum", over, const(1.0), condition))
        return found

    def find_sized(self, over: Sequence[Index], term: Node, outer: Sequence[Index]) -> Node | None:
        return self._sized(over, term, outer) or self._sized_addends(over, term, outer)

    def _sized(
        self, over: Sequence[Index], term: Node, outer: Sequence[Index], stored: Node = _ZERO
    ) -> Node | None:
        """All indices at once, or else one after another, as within a bilinear form."""
        choices = dict.fromkeys([tuple(over), *((index,) for index in reversed(over))])
        orders = itertools.product((False, True), (contractions, pairings), choices)
        for has_exponentials, recognise, inner in orders:
            rest = [index for index in over if index not in inner]
            ways = recognise(inner, term, [*outer, *rest])
            ways = [way for way in ways if way.has_exponentials == has_exponentials]
            if ways := [way for way in ways if way.is_optional and not way.trailing]:
                ways = [replace(way, stored=apply("add", way.stored, stored)) for way in ways]
                taken = list(filter(self._takes, ways))
                first = (taken or ways)[0]
                rows, columns, _, batch = first.sizes
                cells = product([rows, columns, batch])
                onward = self._sized(rest, first.read, outer, cells) if rest else None
                return (onward or reduce("sum", rest, first.read)) if taken else None
        return None

    def _sized_addends(
        self, over: Sequence[Index], term: Node, outer: Sequence[Index]
    ) -> Node | None:
        """Only if that leaves to loops no addend that costs as much as the whole term."""
        if len(parts := addends(term)) < 2:
            return None
        sums = [(part, self._sized(over, part, outer)) for part in parts]
        is_taken = [bool(found) for part, found in sums if part.free == term.free]
        if not (is_taken and all(is_taken)):
            return None
        return total(found or reduce("sum", over, part) for part, found in sums)

    def _takes(self, found: Contraction) -> bool:
        name = "pairs of " * found.is_pairing + " x ".join(map(show, found.sizes))
        name += f" in {show(found.copies)} copies" * (found.copies is not _ONE)
        name += f" with {show(found.trailing)} first" if found.trailing else ""
        name += f" storing {show(found.stored)}" * (found.stored is not _ZERO)
        name += " under a mask" * found.masks_by_zeros
        has_exponentials = found.has_exponentials and not found.trailing
        name += " of exponentials" * has_exponentials
        sizes = tuple(map(to_formula, found.sizes))
        limits = to_formula(found.copies), found.trailing and to_formula(found.trailing)
        fits = found.stored is _ZERO or to_formula(_fits(found))
        self.sized[name] = SizedProduct(
            name,
            sizes,
            found.is_pairing,
            *limits,
            fits=fits,
            masks_by_zeros=found.masks_by_zeros,
            has_exponentials=has_exponentials,
            follows_a_product=has_exponentials and found.follows_a_product,
        )
        return name in self.takes_sized


def _fits(found: Contraction) -> Node:
    inputs = (node for node in postorder([found.read]) if isinstance(node, Input))
    room = total(product(each.dims) for each in inputs)
    return apply("le", found.stored, apply("mul", _MOST_GROWTH, room))
