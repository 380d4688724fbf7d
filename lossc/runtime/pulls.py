"""Multiplies each chunk's gradient by the operands, and adds those products up to their gradients."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from lossc.runtime.algebra import Block
from lossc.runtime.operands import Operands
from lossc.runtime.pairings import Pairings
from lossc.runtime.stages import Pull

Arrays = dict[str, Any]
_MIRRORED_TERMS = 256  # with fewer, a product is as quick as a transposition


class Pulls:
    def __init__(
        self,
        operands: Operands,
        pairings: Pairings,
        get_mask: Callable[[str], Any],
        chunks: list[slice] | None,
    ) -> None:
        """`chunks` is None unless they hold all the rows, in order."""
        self.operands, self.pairings, self.get_mask = operands, pairings, get_mask
        self.step, self.budget, self.algebra = operands.step, operands.budget, operands.algebra
        self.mirrors = self._mirrors(chunks) if chunks else {}
        self.pulls = [pull for pull in self.step.pulls if pull not in self.mirrors.values()]
        counts = Counter(pull.name for step in self.budget.stages.steps for pull in step.pulls)
        counts.subtract(pull.name for pull in self.mirrors)
        self.shared = {name for name, count in counts.items() if count > 1}
        by_name = {pull.name: pull for pull in self.pulls}
        self.totals = {name: self._start(pull, bool(chunks)) for name, pull in by_name.items()}
        self.last_own = {pull.name: pull for pull in self.pulls if pull.is_own}
        self.opposite = {
            pull: self._alive(pull, operands.matrix(pull.operand, pull), ...)
            for pull in self.pulls
            if pull.is_own and (pull.live is None or self.budget.masked_bytes(self.step))
        }

    def _mirrors(self, chunks: list[slice]) -> dict[Pull, Pull]:
        """Where chunks hold whole Gram matrices, adding a gradient's transpose spares a product."""
        found = {}
        for own, other in self.step.mirrors():
            *_, rows, terms = self.operands.matrix_shape(own.name, own)
            is_whole = self.operands.fans[own] == 1 and not any(x.start % rows for x in chunks)
            is_wide = self.budget.stages.dtypes[own.gradient] == self.budget.real
            if is_whole and is_wide and terms >= max(rows, _MIRRORED_TERMS):
                found[own] = other
        return found

    def _start(self, pull: Pull, is_filled: bool) -> Any:
        """Rows that no chunk fills must be zero."""
        name, like = pull.name, self.operands.like
        shape, dtype = self.operands.matrix_shape(name, pull), self.budget.stages.dtypes[name]
        if name in self.budget.begun_before(self.step):
            return self.operands.get(name).reshape(shape)
        if name in self.budget.transposed:
            flipped = *shape[:-2], shape[-1], shape[-2]
            total = self.algebra.empty(flipped, dtype, like).swapaxes(-1, -2)
        else:
            total = self.algebra.empty(shape, dtype, like)
        is_set = is_filled and name not in self.shared
        return total if is_set else self.algebra.assign(total, ..., 0)

    def run(self, found: Arrays, chosen: Any, where: Any, start: int) -> None:
        """Takes the gradients and addends that the kernel found, with the chunk's rows first."""
        unfinished = {pull.name: found[pull.addend] for pull in self.pulls if pull.addend}
        for pull in self.pulls:
            gradient = self._as_matrix(pull, found[pull.gradient], where)
            products, rows = self.operands.locate(pull, where)
            is_begun = start % math.prod(self.operands.shape[pull.batch :]) > 0
            if pull.kernel is not None:
                self._pair(pull, gradient, chosen, where, is_begun)
            elif pull.is_own:
                self._own(pull, gradient, where, unfinished)
            else:
                own = self.operands.swept_rows(pull.operand, pull, chosen, where)
                factors = gradient.swapaxes(-1, -2), self._alive(pull, own, rows)
                self._in_place(pull, products, *factors, is_begun or pull.name in self.shared)

    def _as_matrix(self, pull: Pull, gradient: Any, where: Any) -> Any:
        if pull.batch:
            products = self.operands.locate(pull, where)[0]
            count = products.stop - products.start
            gradient = gradient.reshape(count, len(gradient) // count, gradient.shape[-1])
        elif (fan := self.operands.fans[pull]) > 1:
            gradient = gradient.reshape(len(gradient) * fan, gradient.shape[-1] // fan)
        with np.errstate(all="ignore"):
            return gradient + gradient.swapaxes(-1, -2) if pull in self.mirrors else gradient

    def _own(self, pull: Pull, gradient: Any, where: Any, unfinished: Arrays) -> None:
        """It goes straight to its place, or joins its rows' other parts, which the last one rounds."""
        name, total, opposite = pull.name, self.totals[pull.name], self.opposite.get(pull)
        (products, rows), adds = self.operands.locate(pull, where), name in self.shared
        would_round = adds and self.budget.stages.dtypes[name] != self.budget.real
        is_direct = isinstance(where, slice) and not (would_round or name in unfinished)
        if opposite is None:
            summed = self._masked_in_blocks(pull, gradient, products)
        elif is_direct and gradient.dtype == opposite.dtype == total.dtype:
            self._in_place(pull, rows, gradient, opposite[products], adds)
            return
        else:
            room, scratch = self._wide(pull, gradient), self.budget.scratch
            summed = self.algebra.multiply(gradient, opposite[products], room, False, scratch)
        with np.errstate(all="ignore"):
            if name in unfinished:
                summed += unfinished.pop(name).reshape(summed.shape)
            if pull is not self.last_own[name]:
                unfinished[name] = summed
                return
            if adds:
                summed += total[rows]
        self._store(pull, rows, summed)

    def _pair(self, pull: Pull, gradient: Any, chosen: Any, where: Any, is_begun: bool) -> None:
        assert pull.kernel is not None
        products, rows = self.operands.locate(pull, where)
        swept, whole = (pull.subject, pull.operand) if pull.is_own else (pull.operand, pull.subject)
        own = self.operands.swept_rows(swept, pull, chosen, where)
        others = self.operands.opposite(whole, pull, where)
        if pull.is_own:
            room = self.algebra.assign(self._wide(pull, gradient), ..., 0)
            self._store(pull, rows, self.pairings.pull(pull.kernel, gradient, own, others, room))
            return
        part = self.totals[pull.name][products]
        room = part if is_begun else self.algebra.assign(part, ..., 0)
        filled = self.pairings.pull(pull.kernel, gradient.swapaxes(-1, -2), others, own, room)
        if filled is not part:
            self._store(pull, products, filled)

    def _in_place(self, pull: Pull, place: Any, a: Any, b: Any, adds: bool) -> None:
        part = self.totals[pull.name][place]
        if (filled := self.algebra.multiply(a, b, part, adds, self.budget.scratch)) is not part:
            self._store(pull, place, filled)

    def _store(self, pull: Pull, place: Any, values: Any) -> None:
        rounded = self.algebra.library.convert(values, self.budget.stages.dtypes[pull.name])
        self.totals[pull.name] = self.algebra.assign(self.totals[pull.name], place, rounded)

    def _wide(self, pull: Pull, gradient: Any) -> Any:
        shape = *gradient.shape[:-1], self.totals[pull.name].shape[-1]
        return self.algebra.empty(shape, self.budget.real, self.operands.like)

    def _masked_in_blocks(self, pull: Pull, gradient: Any, products: Any) -> Any:
        """For an opposite operand whose masked copy the budget has no room for."""
        total, scratch = self._wide(pull, gradient), self.budget.scratch // 2
        row_bytes = math.prod(total.shape) // total.shape[-2] * total.dtype.itemsize
        size = max(scratch // max(row_bytes, 1), 1)
        opposite = self.operands.matrix(pull.operand, pull)[products]
        algebra, live = self.algebra, self._live(pull)[products]

        def add(total: Any, block: Block) -> Any:
            rows = self._masked(*(algebra.take(x, block, -2) for x in (opposite, live)))
            return algebra.multiply(algebra.take(gradient, block, -1), rows, total, True, scratch)

        return algebra.over_blocks(algebra.assign(total, ..., 0), gradient.shape[-1], size, add)

    def _live(self, pull: Pull) -> Any:
        assert pull.live is not None
        shape = self.operands.matrix_shape(pull.operand, pull)
        return self.get_mask(pull.live).reshape(*shape[:-1], 1)

    def _alive(self, pull: Pull, rows: Any, where: Any) -> Any:
        return rows if pull.live is None else self._masked(rows, self._live(pull)[where])

    def _masked(self, rows: Any, live: Any) -> Any:
        """A row that the loss leaves out may hold NaN, which a zero gradient would not cancel."""
        xp = self.algebra.xp
        is_harmless = self.operands.can_skip and xp.isfinite(rows[~live[..., 0]]).all()
        return rows if is_harmless else xp.where(live, rows, 0)
