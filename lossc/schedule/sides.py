"""Says which of a product's dimensions a sweep runs along, and which lie within a row of its tile."""

from __future__ import annotations

from dataclasses import dataclass

from lossc.ir.nodes import Node, Product
from lossc.passes.formulas import to_formula

Places = tuple[Node, ...]


@dataclass(frozen=True)
class Sides:
    """A side's last dimension may be its *fan*, such as a sample's views. Chunks hold all of it."""

    fan: str | int | None

    def has_fan(self, product: Product, side: int) -> bool:
        dims = product.along(side, product.dims)
        is_plain = len(dims) > 1 and not (product.batch or product.term)
        return self.fan is not None and is_plain and to_formula(dims[-1]) == self.fan

    def along(self, product: Product, side: int, items: Places) -> Places:
        return product.along(side, items)[: -1 if self.has_fan(product, side) else None]

    def across(self, product: Product, side: int, items: Places) -> Places:
        fan = product.along(side, items)[-1:] if self.has_fan(product, side) else ()
        return fan + product.across(side, items)
