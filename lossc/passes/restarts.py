"""Scans that start again with each group of neighbours."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lossc.ir.build import all_of, apply, const, convert, identity, in_range, mask, select
from lossc.ir.indexing import scan, substitute
from lossc.ir.nodes import Const, Index, Node
from lossc.passes.weighted import finite

_NOTHING = identity("peak", "float")


@dataclass(frozen=True)
class Groups:
    """The runs of equal keys along the index. Each running fold includes its own term."""

    index: Index
    key: Node
    reverse: bool

    @property
    def previous(self) -> Node:
        return apply("add", self.index, 1 if self.reverse else -1)

    @property
    def goes_on(self) -> Node:
        is_alike = apply("eq", self.key, self._before(self.key))
        return all_of([in_range(self.previous, self.index.size), is_alike])

    def sum(self, term: Node) -> Node:
        if term.kind == "float":
            return self._scan("discount", term, convert(self.goes_on, "float"))
        # Whole numbers lose nothing when the earlier groups are subtracted.
        starts = select(self.goes_on, self.index.size if self.reverse else const(0), self.index)
        start = self._scan("min" if self.reverse else "max", starts)
        earlier = scan("sum", self.index, term, reverse=self.reverse, exclusive=True)
        return apply("add", apply("sub", earlier, substitute(earlier, {self.index: start})), term)

    def peak(self, term: Node) -> Node:
        return self._scan("group_peak", term, convert(self.goes_on, "float"))

    def logsumexp(self, term: Node) -> tuple[Node, Node]:
        """Its peak, and the rest that the other terms add to the peak's 1."""
        peak = self.peak(term)
        level, before = apply("floor", peak), select(self.goes_on, self._before(peak), _NOTHING)
        smaller = apply("fade", select(apply("lt", before, term), before, term), level)
        drop = apply("fade", level, peak)
        rest = apply("mul", self._scaled_sum(smaller, level), drop)
        whole = self._scaled_sum(apply("exp", apply("sub", term, level)), level)
        return peak, apply("sloped", rest, whole, drop)

    def weighted_sum(self, kept: Node, weight: Node, log: Node) -> tuple[Node, Node]:
        """The sum of weight * exp(log - level), and that level."""
        peak = self.peak(select(apply("and", kept, apply("ne", weight, 0)), log, _NOTHING))
        if not isinstance(weight, Const):  # the zero weights before the first term have gradients
            later = select(apply("eq", peak, _NOTHING), _NOTHING, apply("neg", peak))
            peak = apply("neg", replace(self, reverse=not self.reverse).peak(later))
        level = apply("floor", finite(peak))
        term = apply("mul", weight, apply("exp", apply("gap", log, level)))
        return self._scaled_sum(mask(kept, term), level), level

    def _scaled_sum(self, term: Node, level: Node) -> Node:
        """Whole levels seldom change, so the roundings of their discounts do not add up."""
        discount = mask(self.goes_on, apply("fade", self._before(level), level))
        return self._scan("discount", term, discount)

    def _scan(self, op: str, *args: Node) -> Node:
        return scan(op, self.index, *args, reverse=self.reverse)

    def _before(self, node: Node) -> Node:
        return substitute(node, {self.index: self.previous})
