"""Runs one stage a chunk of rows at a time: products in, the kernel, products out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Mapping
from typing import Any

from lossc.runtime.arrays import ITEM_BYTES
from lossc.runtime.chunks import cut_rows
from lossc.runtime.operands import Operands
from lossc.runtime.pairings import Pairings
from lossc.runtime.pulls import Arrays, Pulls
from lossc.runtime.stages import ROWS, Tile

Shapes = Mapping[str, tuple[int, ...]]
# Takes the chunk's own arrays, those to write into, and the results' shapes.
Launch = Callable[[Arrays, Arrays, Shapes], Arrays]
_NOTHING = {"sum": 0, "max": -math.inf, "peak": -math.inf, "min": math.inf}
_THICK, _MANY_ROWS = 128, 1024
_MOVE = 32  # gathering and scattering a row takes as long as the products with so many columns


class Sweep:
    def __init__(self, operands: Operands, pairings: Pairings, launch: Launch) -> None:
        self.operands, self.pairings, self.launch = operands, pairings, launch
        self.step, self.budget, self.algebra = operands.step, operands.budget, operands.algebra
        self.get, self.like, self.shape = operands.get, operands.like, operands.shape
        self.shapes, self.dtypes = self.budget.shapes, self.budget.stages.dtypes
        self.count = math.prod(self.shape)
        self._pulled = self.count  # how many of `rows` have gradients

    @functools.cached_property
    def rows(self) -> Any:
        """The positions of those that it does not skip."""
        if (mask := self._worth_skipping(self.step.needed)) is not None:
            return self.algebra.nonzero(mask)
        return self.algebra.arange(self.count, self.like)

    def _worth_skipping(self, name: str | None) -> Any:
        """That mask, unless moving a thin product's rows would take longer. All sweeps decide alike."""
        if not (name and self.operands.can_skip):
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

    def keep_the_chosen(self, kept: Arrays) -> None:
        """Drops the others from `rows`, and from the tiles that it will take over."""
        if (mask := self._worth_skipping(self.step.chosen)) is None:
            return
        places = self.algebra.nonzero(mask[self.rows])
        if len(places) == len(self.rows):
            return
        self.rows = self.rows[places]
        for name in (tile.name for tile in self.step.tiles if tile.name in kept):
            tile, kept[name] = kept[name], kept[name][: len(places)]
            step = max(self.budget.scratch // max(tile.shape[1] * tile.dtype.itemsize, 1), 1)
            for start in range(0, len(places), step):  # a row never moves down
                some = places[start : start + step]
                tile[start : start + len(some)] = tile[some]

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
        self.totals = totals = self._started_totals(self._has_all_in_order and self.count > 0)
        get, whole = self.get, chunks if self._has_all_in_order else None
        self.pulls = Pulls(
            self.operands, self.pairings, lambda n: totals[n] if n in totals else get(n), whole
        )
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
            for name, total in (self.totals | self.pulls.totals).items()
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
        addends = [pull.addend for pull in step.pulls if pull.addend]
        shapes |= {name: (count, *shapes[name][1:]) for name in addends}
        chunk = {ROWS: chosen}
        for tile in step.tiles:
            chunk[tile.name] = self._tile(tile, chosen, where).reshape(shapes[tile.name])
        homes = {
            name: self._room(self.budget.in_place.get(name, name), count) for name in gradients
        }
        out = {name: x.reshape(shapes[name]) for name, x in homes.items()}
        # JAX's tile is a new array, and not the room that it was given.
        out |= {name: chunk[tile] for name, tile in self.budget.in_place.items() if name in out}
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
        if live:
            matrices = {name: found[name].reshape(homes[name].shape) for name in gradients}
            pulled = {name: (x.T if step.is_turned else x)[:live] for name, x in matrices.items()}
            self.pulls.run(pulled | {n: found[n][:live] for n in addends}, chosen, where, start)
        algebra.end_chunk([*self.pulls.totals.values(), *totals.values()])
        return chunk

    def _tile(self, tile: Tile, chosen: Any, where: Any) -> Any:
        if tile.name in self.ready:
            return self.ready[tile.name]
        own = self.algebra.after_last_chunk(self.operands.swept_rows(tile.own, tile, chosen, where))
        other = self.operands.opposite(tile.other, tile, where)
        left, right = (other, own) if self.step.is_turned else (own, other)
        room = self._room(tile.name, len(chosen)).reshape(*left.shape[:-1], right.shape[-2])
        if tile.kernel is not None:
            return self.pairings.tile(tile.kernel, left, right, room)
        return self.algebra.multiply_in_blocks(
            left, right.swapaxes(-1, -2), room, self.budget.scratch
        )

    def _room(self, buffer: str, count: int) -> Any:
        """A dense matrix for a chunk of `count` rows."""
        room = self.buffers[buffer][:count]
        return room.reshape(room.shape[::-1]) if self.step.is_turned else room

    def _started_totals(self, is_filled: bool) -> Arrays:
        """What the chunks' kernels add to. Rows that no chunk fills must be zero."""
        step, algebra, totals = self.step, self.algebra, {}
        for name in step.sliced:
            shape = self.count, *self.shapes[name][step.rank :]
            total = algebra.empty(shape, self.dtypes[name], self.like)
            totals[name] = total if is_filled else algebra.assign(total, ..., 0)
        sums = [(name, "sum") for _, *names in step.rescaled for name in names]
        for name, op in (*step.folded, *sums):
            dtype, nothing = self.dtypes[name], _NOTHING[op]
            if "float" not in dtype:
                nothing = max(min(nothing, 2**63 - 1), -(2**63))
            elif op == "sum":
                dtype = algebra.wide
            total = algebra.empty(self.shapes[name], dtype, self.like)
            totals[name] = algebra.assign(total, ..., nothing)
        return totals
