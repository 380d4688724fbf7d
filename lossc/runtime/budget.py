"""Fits a staged call into its memory budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lossc.errors import InputError
from lossc.runtime.arrays import ITEM_BYTES
from lossc.runtime.binding import Binding
from lossc.runtime.formula import extent
from lossc.runtime.kernel import Built
from lossc.runtime.matrices import (
    copied_bytes,
    lies_in_order,
    transposed_gradients,
    uneven_operands,
)
from lossc.runtime.plan import Plan
from lossc.runtime.stages import CHUNK, Pull, Stage, Tile
from lossc.runtime.strides import Placed
from lossc.runtime.teams import SORTED_CELL_BYTES
from lossc.runtime.variant import BUDGET

COPIES = "$copies"  # of a tile that the array library holds at once
_DEFAULT_ON_CPU, _DEFAULT_ON_GPU = 2**27, 5 * 2**29
_FEWEST_GOOD_ROWS = 64  # with fewer, a matrix product waits for memory
_MOST_SCRATCH_ON_CPU, _MOST_SCRATCH_ON_GPU = 2**22, 2**28
_ALIASING_BYTES, _PADDING_BYTES = 4096, 128


def flat_shape(array: Placed) -> tuple[int, ...]:
    return tuple(math.prod(array.view.shape[axis] for axis in axes) for axes in array.axes)


def table_bytes(plan: Plan, sizes: Mapping[str, Any], of_a_row: bool = False) -> int:
    """Of what a kernel stores whole, or else for each row of a chunk."""
    return sum(
        (SORTED_CELL_BYTES if table.is_sorted and plan.kernels else table.cell_bytes)
        * math.prod(extent(size, sizes) for size in table.dims)
        for table in plan.temporaries
        if table.role in ("table", "partial") and (CHUNK in table.dims) == of_a_row
    )


def _homes_of_results(built: Built) -> dict[str, str]:
    """For a gradient that the last stage finishes, as under a norm, the product that it may overwrite."""
    assert built.stages
    stages, found = built.stages, dict[str, str]()
    last = built.kernels[len(stages.steps) - 1].plan
    pulls = {pull.name for step in stages.steps for pull in step.pulls}
    spare = pulls.difference(source for source, _ in stages.aliases.values())
    for result, source in last.overwrites if stages.steps[-1].size is None else ():
        if source in spare and result in built.variant.request.results and result not in found:
            found[result] = source
            spare.remove(source)
    return found


class Budget:
    """Counts every array of a call but its inputs and results."""

    def __init__(self, binding: Binding, built: Built, values: Mapping[str, Any]) -> None:
        assert built.stages
        self.stages, self.real = built.stages, built.variant.real
        self._sizes = sizes = {**values, CHUNK: 1}
        self._copies: int = values.get(COPIES, 1)
        inputs = {name: flat_shape(binding.placed[name]) for name in binding.views}
        self.shapes = inputs | {
            name: tuple(extent(size, sizes) for size in dims)
            for name, dims in self.stages.dims.items()
        }
        self.results = {self.source(name) for name in built.variant.request.results}
        # A tile's memory can take over one of its gradients.
        pairs = [pair for kernel in built.kernels for pair in kernel.plan.overwrites]
        heirs = {tile: gradient for gradient, tile in pairs if gradient.endswith(f":{tile}")}
        self.in_place = {gradient: tile for tile, gradient in heirs.items()}
        chunked = {name for name, dims in self.stages.dims.items() if dims[:1] == (CHUNK,)}
        self.whole = self.stages.dims.keys() - chunked - self.stages.aliases.keys() - self.results
        self.homes = _homes_of_results(built)
        # A gradient in another order is copied out of its home.
        self.whole -= {home for name, home in self.homes.items() if lies_in_order(binding, name)}
        self.uneven = uneven_operands(binding, self.stages)
        self.transposed = transposed_gradients(binding, self.stages)
        copied, asked = copied_bytes(binding, self.stages), binding.values.get(BUDGET)
        plans = [kernel.plan for kernel in built.kernels[: len(self.stages.steps)]]
        self._row_tables = [table_bytes(plan, sizes, of_a_row=True) for plan in plans]
        tables = max(table_bytes(plan, sizes) for plan in plans)
        self.fixed = copied + sum(map(self._bytes, self.whole)) + self._folding_bytes() + tables
        self.is_asked = asked is not None
        self._is_on_host = is_on_host = built.variant.target == "c"
        default = _DEFAULT_ON_CPU if is_on_host else _DEFAULT_ON_GPU
        self.total = default + copied if asked is None else asked
        most_scratch = _MOST_SCRATCH_ON_CPU if is_on_host else _MOST_SCRATCH_ON_GPU
        # What chunks still get where whole arrays fill the default budget.
        self.spare = 0 if self.is_asked else default // 4
        self.scratch = min(max(self.total - self.fixed, self.spare // 8) // 8, most_scratch)
        self.can_borrow = self.total >= self.fixed and not binding.has_out and not is_on_host

    def source(self, name: str) -> str:
        """The array that is written, for a result that is a transposition of it in its own type."""
        aliases, dtypes = self.stages.aliases, self.stages.dtypes
        while name in aliases and dtypes.get(aliases[name][0]) == dtypes[name]:
            name = aliases[name][0]
        return name

    def _bytes(self, name: str) -> int:
        return math.prod(self.shapes[name]) * ITEM_BYTES[self.stages.dtypes[name]]

    def _folding_bytes(self) -> int:
        """Of the float64 totals that chunks fold into, and their copies for a sweep that follows."""
        steps, size = self.stages.steps, 0
        for step, following in zip(steps, (*steps[1:], Stage()), strict=True):
            names = [name for name, _ in step.folded] + [n for _, *ns in step.rescaled for n in ns]
            for name in names:
                size += 8 * math.prod(self.shapes[name]) + following.can_follow * self._bytes(name)
        return size

    def buffers(self, step: Stage) -> list[str]:
        """The arrays that hold a chunk."""
        gradients = dict.fromkeys(p.gradient for p in step.pulls if p.gradient not in self.in_place)
        return [*(tile.name for tile in step.tiles), *gradients]

    @functools.cached_property
    def most_columns(self) -> int:
        tiles = (tile for step in self.stages.steps for tile in step.tiles)
        return max((math.prod(self.shapes[tile.name][1:]) for tile in tiles), default=0)

    @property
    def most_cells(self) -> int:
        """Of any one product."""
        tiles = ((step, tile) for step in self._sweeps() for tile in step.tiles)
        sizes = (extent(s.size, self._sizes) * math.prod(self.shapes[t.name]) for s, t in tiles)
        return max(sizes, default=0)

    @property
    def gradient_copies(self) -> int:
        """Their bytes."""
        pulled = {pull.name for step in self._sweeps() for pull in step.pulls}
        return sum(map(self._bytes, pulled & self.whole))

    @property
    def stores_an_operand(self) -> bool:
        operands = (name for step in self._sweeps() for _, name, _ in step.operands())
        return not self.whole.isdisjoint(map(self.source, self.stages.dims.keys() & operands))

    def fans(self, step: Stage) -> dict[Tile | Pull, int]:
        """How many of an operand's rows go into each row of the sweep."""
        uses = step.swept().items()
        return {use: math.prod(self.shapes[name][step.rank : -use.inner]) for use, name in uses}

    def _fan(self, step: Stage) -> int:
        return max(self.fans(step).values())

    def pitch(self, step: Stage, buffer: str) -> int:
        """The bytes of a chunk's row. In whole pages, its columns would share a few cache sets."""
        size = self._bytes(buffer)
        is_plain = self._is_on_host and not step.is_turned and self._fan(step) == 1
        is_padded = is_plain and size and not size % _ALIASING_BYTES
        return size + _PADDING_BYTES if is_padded else size

    def row_bytes(self, step: Stage) -> int:
        """A row's tiles and their gradients, and copies of its operands and of their gradients."""
        widths = [math.prod(self.shapes[tile.own][-tile.inner :]) for tile in step.tiles]
        widths += [math.prod(self.shapes[pull.name][-pull.inner :]) for pull in step.pulls]
        slices = sum(math.prod(self.shapes[name][step.rank :]) for name in step.sliced)
        slices += sum(math.prod(self.shapes[p.addend][1:]) for p in step.pulls if p.addend)
        return (
            sum(self.pitch(step, name) for name in self.buffers(step))
            + (sum(widths) * self._fan(step) + slices) * ITEM_BYTES[self.real]
            + self._row_tables[self.stages.steps.index(step)]
            + 8
        )

    def _borrowed(self, step: Stage) -> int:
        """The room of results that do not exist yet: a later sweep's, or those rounded at the end."""
        later = self.stages.steps[self.stages.steps.index(step) + 1 :]
        unborn = {*self.stages.aliases, *(pull.name for each in later for pull in each.pulls)}
        unborn -= self.begun_before(step) | {pull.name for pull in step.pulls}
        return sum(map(self._bytes, self.results & unborn)) if self.can_borrow else 0

    def begun_before(self, step: Stage) -> set[str]:
        """The gradients that earlier sweeps have added to."""
        earlier = self.stages.steps[: self.stages.steps.index(step)]
        return {pull.name for each in earlier for pull in each.pulls}

    def _sweeps(self) -> list[Stage]:
        return [step for step in self.stages.steps if step.size is not None]

    def _room(self, step: Stage) -> int:
        return self.total + self._borrowed(step) - self.fixed - self.scratch

    def masked_bytes(self, step: Stage) -> int:
        """Of whole copies of the opposite operands without their dead rows; 0 if they do not fit."""
        size = sum(self._bytes(pull.operand) for pull in step.pulls if pull.is_own and pull.live)
        return size if 3 * size <= self._room(step) - self.row_bytes(step) else 0

    def _fitting_rows(self, step: Stage) -> int:
        return (self._room(step) - self.masked_bytes(step)) // self.row_bytes(step)

    def _contents(self, step: Stage) -> dict[object, str]:
        """Its tiles' names, by what they would hold in a single chunk. A device skips no rows."""
        rows = step.needed if self._is_on_host else None
        return {(replace(tile, name=""), rows, step.is_turned): tile.name for tile in step.tiles}

    def heirs_among(self, steps: Sequence[Stage]) -> dict[str, str]:
        """For a tile that its sweep leaves as it is, the next one that would hold the same."""
        heirs: dict[str, str] = {}
        latest: dict[object, str] = {}
        for step in steps:
            for content, name in self._contents(step).items():
                if content in latest and latest[content] not in self.in_place.values():
                    heirs[latest[content]] = name
                latest[content] = name
        return heirs

    @functools.cached_property
    def heirs(self) -> dict[str, str]:
        """The later tile that each one is kept for, if every sweep is then still a single chunk."""
        heirs = self.heirs_among(self._sweeps())
        sizes = {
            content: self._bytes(name) * extent(step.size, self._sizes)
            for step in self._sweeps()
            for content, name in self._contents(step).items()
            if name in heirs.values()
        }
        for step in self._sweeps():
            held = sum(
                size for content, size in sizes.items() if content not in self._contents(step)
            )
            rows = min(self._fitting_rows(step), self.rows(step))
            if (rows - extent(step.size, self._sizes)) * self.row_bytes(step) < held:
                return {}
        return heirs

    def in_turns(self, start: int) -> list[Stage]:
        """The stage there, and the sweeps after it that could take over its tiles chunk by chunk."""
        steps = [self.stages.steps[start]]
        for step in () if self.heirs else self.stages.steps[start + 1 :]:
            if not (step.can_follow and self.heirs_among([steps[-1], step])):
                break
            steps.append(step)
        # Turns cut their chunks by samples, and so unlike a sweep that is alone.
        is_unlike = self.stages.chunks_alike and len(steps) < len(self._sweeps())
        return steps[:1] if is_unlike else steps

    def rows_in_turns(self, steps: Sequence[Stage]) -> int:
        """Their chunks exist together. The last one has the least room, as its results do too."""
        together = sum(map(self.row_bytes, steps)) - sum(map(self._bytes, self.heirs_among(steps)))
        return self.rows(steps[-1]) * self.row_bytes(steps[-1]) // together

    @property
    def fewest_rows(self) -> float:
        rows = (self._fitting_rows(step) * self._fan(step) for step in self._sweeps())
        return min(rows, default=math.inf)

    @property
    def is_cramped(self) -> bool:
        return self.fewest_rows < _FEWEST_GOOD_ROWS

    def rows(self, step: Stage) -> int:
        """How many rows a chunk may have. The default budget grows rather than refuses."""
        if self.stages.chunks_alike:
            step = min(self._sweeps(), key=self._fitting_rows)
        if not self.is_asked:
            rows, fewest = self._fitting_rows(step), -(-_FEWEST_GOOD_ROWS // self._fan(step))
            return max(rows if rows >= fewest else self.spare // self.row_bytes(step), fewest)
        self.refuse(*self.needs)
        return -(-self._fitting_rows(step) // self._copies)

    @property
    def needs(self) -> list[int]:
        """The budgets for chunks of one row and for quick ones, or zeros if this one is enough."""
        if self.fewest_rows >= 1:
            return [0, 0]
        widest = max(map(self.row_bytes, self._sweeps()))
        rows = 1, _FEWEST_GOOD_ROWS * self._copies
        return [self.fixed + math.ceil(n * widest * 8 / 7) + 8 for n in rows]

    def refuse(self, least: int, quick: int) -> None:
        if not least:
            return
        largest, cause = max(sorted(self.whole), key=self._bytes, default=None), ""
        if largest and 4 * self._bytes(largest) > least:
            cause = f" It must hold a whole {self.stages.dtypes[largest]}{[*self.shapes[largest]]}."
        raise InputError(
            f"'memory_budget' is {self.total:,} bytes, which is too little for this call.{cause} "
            f"Chunks are quick from about {quick:,}, and even one row at a time needs {least:,}"
        )
