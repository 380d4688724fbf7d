"""Runs one stage a chunk of rows at a time: products in, the kernel, products out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Mapping
from typing import Any

from lossc.runtime.algebra import Algebra
from lossc.runtime.arrays import ITEM_BYTES
from lossc.runtime.budget import Budget
from lossc.runtime.chunks import cut_rows
from lossc.runtime.matrices import matrix_parts
from lossc.runtime.pairings import Pairings
from lossc.runtime.stages import ROWS, Pull, Stage, Tile

Arrays = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]
# Takes the chunk's own arrays, those to write into, and the results' shapes.
Launch = Callable[[Arrays, Arrays, Shapes], Arrays]
_NOTHING = {"sum": 0, "max": -math.inf, "peak": -math.inf, "min": math.inf}
_THICK, _MANY_ROWS = 128, 1024
_MOVE = 32  # gathering and scattering a row takes as long as the products with so many columns


class Sweep:
    def __init__(
        self,
        step: Stage,
        budget: Budget,
        algebra: Algebra,
        pairings: Pairings,
        get: Callable[[str], Any],
        launch: Launch,
        like: Any,
        partner: Sweep | None = None,
    ) -> None:
        """A `partner` takes turns with it, so they share their copies of operands."""
        self.pairings, self.launch = pairings, launch
        self.step, self.budget, self.algebra, self.get, self.like = step, budget, algebra, get, like
        self.shapes, self.dtypes = budget.shapes, budget.stages.dtypes
        self.shape = self.shapes[next(iter(step.swept().values()))][: step.rank]
        self.fans = budget.fans(step)
        self.count = math.prod(self.shape)
        self._matrices: dict[tuple[str, tuple[int, ...]], Any] = (
            partner._matrices if partner else {}
        )
        is_on_host = algebra.library.view(like).device is None
        self._can_skip = algebra.can_skip_rows and is_on_host
        self.opposite = {
            pull: self._opposite_rows(pull, ...)
            for pull in step.pulls
            if pull.is_own and (pull.live is None or budget.masked_bytes(step))
        }
        self._pulled = self.count  # how many of `rows` have gradients

    @functools.cached_property
    def rows(self) -> Any:
        """The positions of those that it does not skip."""
        if (mask := self._worth_skipping(self.step.needed)) is not None:
            return self.algebra.nonzero(mask)
        return self.algebra.arange(self.count, self.like)

    def _worth_skipping(self, name: str | None) -> Any:
        """That mask, unless moving a thin product's rows would take longer. All sweeps decide alike."""
        if not (name and self._can_skip):
            return None
        mask, columns = self.get(name).reshape(-1), self.budget.most_columns
        if not 0 < columns < _THICK or self.count < _MANY_ROWS:
            return mask
        kept = int(mask.sum())
        return mask if (self.count - kept) * (columns + _MOVE) >= kept * _MOVE else None

    def put_gradients_first(self) -> None:
        """Reorders `rows`, so that the gradients' products can stop where the zeros begin."""
        if (mask := self._worth_skipping(self.step.pulled)) is not None:
            first, last = self.algebra.nonzero(mask), self.algebra.nonzero(~mask)
            self.rows, self._pulled = self.algebra.xp.concatenate([first, last]), len(first)

    @property
    def _has_all_in_order(self) -> bool:
        return len(self.rows) == self._pulled == self.count

    def chunks(self) -> list[slice]:
        """Of `rows`."""
        most, count = self.budget.rows(self.step), len(self.rows)
        is_aligned = self.budget.stages.has_batches and count == self.count
        return cut_rows(self.shape if is_aligned else (count,), most) if count else []

    def sample_sizes(self) -> list[int]:
        """How many of `rows` each sample has."""
        if self.step.needed and len(self.rows) < self.count:
            return list(self.get(self.step.needed).reshape(self.shape[0], -1).sum(1).tolist())
        return [math.prod(self.shape[1:])] * self.shape[0]

    def open(self, chunks: list[slice], inherited: Container[str]) -> None:
        """Makes room for these chunks, but for the tiles that another sweep will hand over."""
        self._start_totals(self.count, is_filled=self._has_all_in_order and self.count > 0)
        size = max((span.stop - span.start for span in chunks), default=0)
        names = (name for name in self.budget.buffers(self.step) if name not in inherited)
        self.buffers = {name: self._new_buffer(name, size) for name in names}

    def _new_buffer(self, name: str, rows: int) -> Any:
        dtype, width = self.dtypes[name], math.prod(self.shapes[name][1:])
        shape = rows, self.budget.pitch(self.step, name) // ITEM_BYTES[dtype]
        return self.algebra.empty(shape, dtype, self.like)[:, :width]

    def run(self, span: slice, kept: Arrays, heirs: Mapping[str, str]) -> None:
        """Takes its tiles out of `kept` if they are there, and puts in those that have heirs."""
        self.ready = {t.name: kept.pop(t.name) for t in self.step.tiles if t.name in kept}
        self.buffers |= self.ready
        chosen = self.rows[span]
        where = span if self._has_all_in_order else chosen
        for name, tile in self._chunk(chosen, where, span.start).items():
            if name in heirs:
                kept[heirs[name]] = tile.reshape(len(chosen), self.buffers[name].shape[1])

    def results(self) -> Arrays:
        """All that the stage has computed so far."""
        return {
            name: self.algebra.library.convert(total, self.dtypes[name]).reshape(self.shapes[name])
            for name, total in self.totals.items()
        }

    def _chunk(self, chosen: Any, where: Any, start: int) -> Arrays:
        """Gives the arrays that its kernel read."""
        step, algebra, totals, count = self.step, self.algebra, self.totals, len(chosen)
        gradients = [pull.gradient for pull in step.pulls]
        shapes = dict(self.shapes)
        for name in {*self.buffers, *gradients}:
            others = shapes[name][1:]
            shapes[name] = (*others, count) if step.is_turned else (count, *others)
        shapes |= {name: (count, *totals[name].shape[1:]) for name in step.sliced}
        chunk = {ROWS: chosen}
        for tile in step.tiles:
            chunk[tile.name] = self._tile(tile, chosen, where).reshape(shapes[tile.name])
        homes = {
            name: self._room(self.budget.in_place.get(name, name), count) for name in gradients
        }
        out = {name: x.reshape(shapes[name]) for name, x in homes.items()}
        found = self.launch(chunk, out, shapes)
        for name in step.sliced:
            totals[name] = algebra.assign(totals[name], where, found[name])
        for peak, below, ties in step.rescaled:
            parts = [(each[peak], each[below], each[ties]) for each in (totals, found)]
            for name, joined in zip((below, ties), algebra.sums_under_one_peak(parts), strict=True):
                totals[name] = algebra.assign(totals[name], ..., joined)
        for name, op in step.folded:
            totals[name] = algebra.fold(op, totals[name], found[name])
        live = min(max(self._pulled - start, 0), count)
        if live < count:
            chosen = where = chosen[:live]
        for pull in step.pulls if live else ():
            gradient = found[pull.gradient].reshape(homes[pull.gradient].shape)
            self._pull(
                pull, (gradient.T if step.is_turned else gradient)[:live], chosen, where, start
            )
        algebra.end_chunk(totals.values())
        return chunk

    def _tile(self, tile: Tile, chosen: Any, where: Any) -> Any:
        if tile.name in self.ready:
            return self.ready[tile.name]
        own = self.algebra.after_last_chunk(self._swept_rows(tile.own, tile, chosen, where))
        other = self._matrix(tile.other, tile)[self._locate(tile, where)[0]]
        left, right = (other, own) if self.step.is_turned else (own, other)
        room = self._room(tile.name, len(chosen)).reshape(*left.shape[:-1], right.shape[-2])
        if tile.kernel is not None:
            return self.pairings.tile(tile.kernel, left, right, room)
        return self.algebra.multiply_in_blocks(
            left, right.swapaxes(-1, -2), room, self.budget.scratch
        )

    def _locate(self, use: Tile | Pull, where: Any) -> tuple[Any, Any]:
        """A chunk's subscripts in the opposite operand, and in the swept one."""
        if (fan := self.fans[use]) > 1 and isinstance(where, slice):
            return ..., slice(where.start * fan, where.stop * fan)
        if fan > 1:
            return ..., (where[:, None] * fan + self.algebra.arange(fan, self.like)).reshape(-1)
        if not use.batch:
            return ..., where
        rows = math.prod(self.shape[use.batch :])
        products, first = slice(where.start // rows, -(-where.stop // rows)), where.start % rows
        return products, (products, slice(first, first + where.stop - where.start))

    def _room(self, buffer: str, count: int) -> Any:
        """A dense matrix for a chunk of `count` rows."""
        room = self.buffers[buffer][:count]
        return room.reshape(room.shape[::-1]) if self.step.is_turned else room

    def _pull(self, pull: Pull, gradient: Any, chosen: Any, where: Any, start: int) -> None:
        """The product goes straight to its place, unless it is of a wider type."""
        algebra, total = self.algebra, self.totals[pull.name]
        products, rows = self._locate(pull, where)
        if pull.batch:
            count = products.stop - products.start
            gradient = gradient.reshape(count, len(gradient) // count, gradient.shape[-1])
        elif (fan := self.fans[pull]) > 1:
            gradient = gradient.reshape(len(gradient) * fan, gradient.shape[-1] // fan)
        place, opposite = rows if pull.is_own else products, self.opposite.get(pull)
        adds = not pull.is_own and start % math.prod(self.shape[pull.batch :]) > 0
        if pull.kernel is not None:
            part = None if pull.is_own else total[place]
            into = self._wide(pull, gradient) if part is None else part
            into = into if adds else algebra.assign(into, ..., 0)
            filled = self.pairings.pull(
                pull.kernel, *self._paired(pull, gradient, chosen, where), into
            )
        elif not pull.is_own:
            part = total[place]
            own = self._alive(pull, self._swept_rows(pull.operand, pull, chosen, where), rows)
            filled = self._multiply(gradient.swapaxes(-1, -2), own, part, adds)
        elif opposite is None:
            part, filled = None, self._masked_in_blocks(pull, gradient, products)
        elif isinstance(where, slice) and gradient.dtype == opposite.dtype == total.dtype:
            part = total[place]
            filled = self._multiply(gradient, opposite[products], part, adds=False)
        else:
            part, filled = (
                None,
                self._multiply(
                    gradient, opposite[products], self._wide(pull, gradient), adds=False
                ),
            )
        if filled is not part:
            rounded = algebra.library.convert(filled, self.dtypes[pull.name])
            self.totals[pull.name] = algebra.assign(total, place, rounded)

    def _paired(self, pull: Pull, gradient: Any, chosen: Any, where: Any) -> tuple[Any, Any, Any]:
        """The gradient with the subject's rows first, the subject and the opposite operand."""
        swept, whole = (pull.subject, pull.operand) if pull.is_own else (pull.operand, pull.subject)
        rows = self._swept_rows(swept, pull, chosen, where)
        others = self._matrix(whole, pull)[self._locate(pull, where)[0]]
        return (
            (gradient, rows, others) if pull.is_own else (gradient.swapaxes(-1, -2), others, rows)
        )

    def _wide(self, pull: Pull, gradient: Any) -> Any:
        shape = *gradient.shape[:-1], self.totals[pull.name].shape[-1]
        return self.algebra.empty(shape, self.budget.real, self.like)

    def _masked_in_blocks(self, pull: Pull, gradient: Any, products: Any) -> Any:
        """For an opposite operand whose masked copy the budget has no room for."""
        total, scratch = self._wide(pull, gradient), self.budget.scratch // 2
        row_bytes = math.prod(total.shape) // total.shape[-2] * total.dtype.itemsize
        size = max(scratch // max(row_bytes, 1), 1)
        for start in range(0, max(gradient.shape[-1], 1), size):  # an empty product gives zeros
            block = slice(start, start + size)
            rows = self._opposite_rows(pull, (products, block) if pull.batch else block)
            total = self.algebra.multiply(gradient[..., block], rows, total, start > 0, scratch)
        return total

    def _multiply(self, a: Any, b: Any, into: Any, adds: bool) -> Any:
        return self.algebra.multiply(a, b, into, adds, self.budget.scratch)

    def _matrix_shape(self, name: str, use: Tile | Pull) -> tuple[int, ...]:
        return tuple(map(math.prod, matrix_parts(self.shapes[name], use)))

    def _matrix(self, name: str, use: Tile | Pull) -> Any:
        shape = self._matrix_shape(name, use)
        if (name, shape) not in self._matrices:  # it may be a copy
            self._matrices[name, shape] = self.get(name).reshape(shape)
        return self._matrices[name, shape]

    def _start_totals(self, count: int, is_filled: bool) -> None:
        """What the chunks add to. Rows that no chunk fills must be zero."""
        step, algebra = self.step, self.algebra
        shapes = {pull.name: self._matrix_shape(pull.name, pull) for pull in step.pulls}
        shapes |= {name: (count, *self.shapes[name][step.rank :]) for name in step.sliced}
        self.totals: Arrays = {}
        for name, shape in shapes.items():
            if name in self.budget.transposed:
                flipped = *shape[:-2], shape[-1], shape[-2]
                total = algebra.empty(flipped, self.dtypes[name], self.like).swapaxes(-1, -2)
            else:
                total = algebra.empty(shape, self.dtypes[name], self.like)
            self.totals[name] = total if is_filled else algebra.assign(total, ..., 0)
        sums = [(name, "sum") for _, *names in step.rescaled for name in names]
        for name, op in (*step.folded, *sums):
            dtype, nothing = self.dtypes[name], _NOTHING[op]
            if "float" not in dtype:
                nothing = max(min(nothing, 2**63 - 1), -(2**63))
            elif op == "sum":
                dtype = algebra.wide
            total = algebra.empty(self.shapes[name], dtype, self.like)
            self.totals[name] = algebra.assign(total, ..., nothing)

    def _swept_rows(self, name: str, use: Tile | Pull, chosen: Any, where: Any) -> Any:
        if use.batch or (use, name) not in self.budget.uneven:
            return self._matrix(name, use)[self._locate(use, where)[1]]
        places = (chosen // math.prod(self.shape[i + 1 :]) % n for i, n in enumerate(self.shape))
        return self.get(name)[tuple(places)].reshape(len(chosen) * self.fans[use], -1)

    def _opposite_rows(self, pull: Pull, where: Any) -> Any:
        return self._alive(pull, self._matrix(pull.operand, pull)[where], where)

    def _alive(self, pull: Pull, rows: Any, where: Any) -> Any:
        """A row that the loss leaves out may hold NaN, which a zero gradient would not cancel."""
        if pull.live is None:
            return rows
        live = self.totals[pull.live] if pull.live in self.step.sliced else self.get(pull.live)
        live = live.reshape(*self._matrix_shape(pull.operand, pull)[:-1], 1)[where]
        is_harmless = self._can_skip and self.algebra.xp.isfinite(rows[~live[..., 0]]).all()
        return rows if is_harmless else self.algebra.xp.where(live, rows, 0)
