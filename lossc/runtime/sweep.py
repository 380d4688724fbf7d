"""Runs one stage a chunk of rows at a time: products in, the kernel, products out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from lossc.runtime.algebra import Algebra
from lossc.runtime.budget import Budget
from lossc.runtime.stages import ROWS, Pull, Stage

Arrays = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
# Takes the chunk's own arrays, those to write into, and the results' shapes.
Launch = Callable[[Arrays, Arrays, Shapes], Arrays]
_NOTHING = {"sum": 0, "max": -math.inf, "peak": -math.inf, "min": math.inf}
_GOOD_ROWS = 128  # the matrix libraries work in tiles, which a multiple of this fills


def _chunk_size(rows: int, most: int) -> int:
    """All about alike, with no small last one."""
    grain = _GOOD_ROWS if rows > most >= _GOOD_ROWS else 1
    chunks = max(math.ceil(rows / (most // grain * grain)), 1)
    return max(math.ceil(rows / chunks / grain), 1) * grain


class Sweep:
    def __init__(
        self, step: Stage, budget: Budget, algebra: Algebra, get: Callable[[str], Any], like: Any
    ) -> None:
        self.step, self.budget, self.algebra, self.get, self.like = step, budget, algebra, get, like
        self.shapes, self.dtypes = budget.shapes, budget.stages.dtypes
        operands = [name for tile in step.tiles for name in (tile.own, tile.other)]
        operands += [pull.operand for pull in step.pulls]
        self.matrices = {name: get(name).reshape(self._as_matrix(name)) for name in operands}
        self.opposite = {pull: self._live_rows(pull, ...) for pull in step.pulls if pull.is_own}

    def run(self, count: int, launch: Launch) -> Arrays:
        """Sweeps `count` rows, and gives all that the stage computes."""
        step, algebra, most = self.step, self.algebra, self.budget.rows(self.step)
        is_on_host = algebra.library.view(self.like).device is None
        if step.needed and algebra.can_skip_rows and is_on_host:
            rows = algebra.nonzero(self.get(step.needed).reshape(-1))
        else:
            rows = algebra.arange(count, self.like)
        size = _chunk_size(len(rows), most)
        self._start_totals(count, is_filled=len(rows) == count > 0)
        self.buffers = {
            name: algebra.empty(
                (size, math.prod(self.shapes[name][1:])), self.dtypes[name], self.like
            )
            for name in self.budget.buffers(step)
        }
        for start in range(0, len(rows), size):
            chosen = rows[start : start + size]
            where = chosen if len(rows) < count else slice(start, start + size)
            self._chunk(chosen, where, start > 0, launch)
        return {
            name: algebra.library.convert(total, self.dtypes[name]).reshape(self.shapes[name])
            for name, total in self.totals.items()
        }

    def _chunk(self, chosen: Any, where: Any, adds: bool, launch: Launch) -> None:
        step, algebra, totals, count = self.step, self.algebra, self.totals, len(chosen)
        gradients = [pull.gradient for pull in step.pulls]
        shapes = dict(self.shapes)
        for name in {*self.buffers, *gradients}:
            others = shapes[name][1:]
            shapes[name] = (*others, count) if step.is_turned else (count, *others)
        shapes |= {name: (count, *totals[name].shape[1:]) for name in step.sliced}
        chunk = {ROWS: chosen}
        for tile in step.tiles:
            own, other = self.matrices[tile.own][where], self.matrices[tile.other]
            left, right = (other, own) if step.is_turned else (own, other)
            product = self._multiply(left, right.T, self._room(tile.name, count), adds=False)
            chunk[tile.name] = product.reshape(shapes[tile.name])
        homes = {
            name: self._room(self.budget.in_place.get(name, name), count) for name in gradients
        }
        found = launch(chunk, {name: x.reshape(shapes[name]) for name, x in homes.items()}, shapes)
        for name in step.sliced:
            totals[name] = algebra.assign(totals[name], where, found[name])
        for name, op in step.folded:
            totals[name] = algebra.fold(op, totals[name], found[name])
        for pull in step.pulls:
            name, gradient = pull.name, found[pull.gradient].reshape(homes[pull.gradient].shape)
            gradient = gradient.T if step.is_turned else gradient
            if pull.is_own:
                self._fill_rows(pull, gradient, where)
            else:
                totals[name] = self._multiply(
                    gradient.T, self._live_rows(pull, where), totals[name], adds
                )

    def _room(self, buffer: str, count: int) -> Any:
        """A dense matrix for a chunk of `count` rows."""
        room = self.buffers[buffer][:count]
        return room.reshape(room.shape[::-1]) if self.step.is_turned else room

    def _fill_rows(self, pull: Pull, gradient: Any, where: Any) -> None:
        """The product goes straight to its place, unless it is of a wider type."""
        algebra, name, opposite = self.algebra, pull.name, self.opposite[pull]
        total = self.totals[name]
        if isinstance(where, slice) and gradient.dtype == opposite.dtype == total.dtype:
            part = total[where]
            if (filled := self._multiply(gradient, opposite, part, adds=False)) is part:
                return
        else:
            part = algebra.empty((len(gradient), total.shape[1]), self.budget.real, self.like)
            filled = self._multiply(gradient, opposite, part, adds=False)
        rounded = algebra.library.convert(filled, self.dtypes[name])
        self.totals[name] = algebra.assign(total, where, rounded)

    def _multiply(self, a: Any, b: Any, into: Any, adds: bool) -> Any:
        return self.algebra.multiply(a, b, into, adds, self.budget.scratch)

    def _as_matrix(self, name: str) -> tuple[int, int]:
        return math.prod(self.shapes[name][:-1]), self.shapes[name][-1]

    def _start_totals(self, count: int, is_filled: bool) -> None:
        """What the chunks add to. Rows that no chunk fills must be zero."""
        step, algebra = self.step, self.algebra
        shapes: dict[str, tuple[int, ...]] = {p.name: self._as_matrix(p.name) for p in step.pulls}
        shapes |= {name: (count, *self.shapes[name][step.rank :]) for name in step.sliced}
        self.totals: Arrays = {}
        for name, shape in shapes.items():
            total = algebra.empty(shape, self.dtypes[name], self.like)
            self.totals[name] = total if is_filled else algebra.assign(total, ..., 0)
        for name, op in step.folded:
            dtype, nothing = self.dtypes[name], _NOTHING[op]
            if "float" not in dtype:
                nothing = max(min(nothing, 2**63 - 1), -(2**63))
            elif op == "sum":
                dtype = algebra.wide
            total = algebra.empty(self.shapes[name], dtype, self.like)
            self.totals[name] = algebra.assign(total, ..., nothing)

    def _live_rows(self, pull: Pull, where: Any) -> Any:
        """A row that the loss leaves out may hold NaN, which a zero gradient would not cancel."""
        rows = self.matrices[pull.operand][where]
        if pull.live is None:
            return rows
        return self.algebra.xp.where(self.get(pull.live).reshape(-1, 1)[where], rows, 0)
