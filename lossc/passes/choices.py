"""Collects the ways to spare or shrink a product, among which a call's sizes later choose."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from lossc.ir.nodes import Node
from lossc.ir.program import Program, Result
from lossc.passes.cells import with_single_cells
from lossc.passes.chains import with_chained_products
from lossc.passes.entries import with_single_entries
from lossc.passes.picks import with_picked_operands
from lossc.passes.products import ProductFinder
from lossc.runtime.signature import Entries, SizedProduct


class Choices:
    def __init__(self, sized: Iterable[SizedProduct]) -> None:
        self.entries: dict[str, Entries] = {}
        self.finder = ProductFinder()
        self.finder.sized |= {each.name: each for each in sized}

    def with_single_entries(self, roots: list[Node]) -> list[Node]:
        def takes(found: Entries) -> bool:
            self.entries[found.name] = found
            return True

        return [with_single_entries(_alone(root), takes, self.finder).roots[0] for root in roots]

    def add_followers(self, sized: Iterable[SizedProduct]) -> None:
        for each in sized:
            if each.follows_a_product or each.name not in self.finder.sized:
                self.finder.sized[each.name] = replace(each, follows_a_product=True)

    def add_picks(self, roots: list[Node]) -> None:
        def takes(found: SizedProduct) -> bool:
            self.finder.sized[found.name] = found
            return True

        for root in dict.fromkeys([*roots, *self.with_single_entries(roots)]):
            with_picked_operands(_alone(root), takes)
            with_chained_products(_alone(root), takes)


def without_histograms(roots: list[Node]) -> list[Node]:
    """Each as it is computed where nothing else is asked for."""
    return [with_single_cells(_alone(root)).roots[0] for root in roots]


def _alone(root: Node) -> Program:
    return Program({"": Result((), root)}, {})
