"""Plans the launches of a CUDA variant: team sizes, tasks, shared memory and temporaries."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lossc.runtime.formula import extent
from lossc.runtime.plan import LARGEST_TEAM, RUNS_A_MERGE, TALLY_BYTES, KernelShape, Plan

_MOST_SWEEPS = 32
_WARP = 32
_TEAM_ACROSS_ROWS = 256
_TEAM_ALONG_A_ROW = 1024
_SMALLEST_BLOCK = 128
_STEPS_A_THREAD = 4
_STEPS_ALONG_A_ROW = 16
_STEPS_A_SETUP = 8
_TASKS_A_PROCESSOR = 48
_TASK_ELEMENTS = 2**14  # memory is fastest if the tasks under way lie close together
_FEWEST_RESIDENT = 512  # threads on a multiprocessor
_WAVES = 3  # with several rows each, a team loads one while it finishes the last
_MOST_IDLE = 1.05
_SLICES_A_PROCESSOR = 3  # so that some load while others compute
_SHORT_WAVES = 12  # teams that share a multiprocessor end more evenly with short tasks
_BLOCK_BYTES = 1920  # of shared memory, that each block takes besides its rows
_MOST_TASKS = 2**15  # each has a slot that one block must merge
_SQUARES_A_PROCESSOR, _SQUARE_STEPS = 4, 128
_MOST_CARRIES = 2**10  # these are merged by one warp
_SLOT_BYTES = 2**25
_FOLDS_A_SLOT = 4  # with fewer, setting and merging a large table's slots is most of the work
_ROW_BYTES, _MOST_ROW_BYTES = 2**27, 2**29  # of a row buffer; more only to fill the multiprocessors
SORTED_CELL_BYTES, _SORTING_TEAM = 24, 256
_TALLIED_ROW, _KEYS_A_BLOCK, _DIGITS = 2**14, 2**13, 256
_ALIGNMENT = 256
_TINY_WORK = 2**13  # up to this many steps in each kernel, one block runs a whole call


@dataclass(frozen=True)
class Step:
    function: str
    blocks: int
    team: int
    teams: int  # in a block
    shared_bytes: int = 0
    sweep: int = 1
    slices: int = 1  # blocks in a cluster


def _power_of_two(at_least: float, most: int) -> int:
    return min(1 << max(math.ceil(at_least) - 1, 0).bit_length(), most)


def _block(team: int, is_alone: bool = False) -> tuple[int, int]:
    """The size of a team that should have this many threads, and how many share a block."""
    return (max(team, _WARP), 1) if is_alone or team > _WARP else (team, _SMALLEST_BLOCK // team)


def _waves(rows: int, resident: int) -> int:
    """The nearest to the usual number that leaves few teams idle in the last wave."""

    def rows_in_turn(waves: int) -> int:
        each = max(-(-rows // (waves * resident)), 1)
        return -(-rows // (each * resident)) * each

    choices = sorted(range(1, 2 * _WAVES + 1), key=lambda waves: abs(waves - _WAVES))
    return next(waves for waves in choices if rows_in_turn(waves) <= _MOST_IDLE * rows_in_turn(1))


class Launches:
    """`offsets` and `slots` are by temporary. `tail` is the end of the parameter block."""

    def __init__(
        self,
        plan: Plan,
        values: Mapping[str, Any],
        shared_bytes: int,
        processors: int,
        has_clusters: bool = False,
    ) -> None:
        self.plan, self.values = plan, values
        self.shared_bytes, self.processors = shared_bytes, processors
        self.has_clusters = has_clusters
        self.cells = [math.prod(extent(d, values) for d in t.dims) for t in plan.temporaries]
        self.cell_bytes = [temporary.cell_bytes for temporary in plan.temporaries]
        self.slots = [1] * len(self.cells)
        self.steps: list[Step] = []
        self.tail: list[int] = []
        self.is_tiny = plan.has_whole and max(map(self._work, plan.kernels), default=0) < _TINY_WORK
        for number, shape in enumerate(plan.kernels):
            if self.is_tiny:
                shape = replace(shape, vector=1, staged_bytes=0, kept_bytes=0, folds_columns=False)
            self._kernel(shape, [i for i, t in enumerate(plan.temporaries) if t.kernel == number])
        self.offsets, self.workspace_bytes, largest = [], 0, 0
        for i, temporary in enumerate(plan.temporaries):
            self.offsets.append(self.workspace_bytes)
            cells = self.cells[i] * self.slots[i]
            self.workspace_bytes += -(-cells * self.cell_bytes[i] // _ALIGNMENT) * _ALIGNMENT
            largest = max(largest, cells * (temporary.role == "partial"))
        if self.is_tiny:
            teams = max((step.blocks * step.teams for step in self.steps), default=1)
            self.steps = [Step("whole", 1, _WARP, min(teams, LARGEST_TEAM // _WARP))]
        elif largest:
            self.steps.insert(0, Step("prepare", min(-(-largest // 256), 1024), 256, 1))

    def _work(self, shape: KernelShape) -> int:
        row = max((extent(size, self.values) for size in shape.inner), default=1)
        return math.prod(extent(size, self.values) for size in shape.outer) * max(row, 1)

    def _team(self, shape: KernelShape, sizes: list[int], work: int, row: int) -> int:
        """For the nest that has the most `work`, whose lanes run along a `row`."""
        most = _WARP if shape.needs_one_warp else 1 << (shape.largest_team.bit_length() - 1)
        if self.is_tiny:
            return _WARP
        if shape.square:
            return most
        if shape.is_across_rows:
            vectors = sizes[-1] / shape.vector
            if self._has_rows_to_spare(shape, sizes):
                vectors /= _STEPS_A_SETUP
            return _power_of_two(vectors, min(most, _TEAM_ACROSS_ROWS))
        vectors, threads = row / shape.vector, self.processors * LARGEST_TEAM
        if shape.has_scan or math.prod(sizes) * vectors < threads * _STEPS_ALONG_A_ROW:
            # The loops around the lanes give a thread steps too, where the device has threads to spare.
            filling = min(threads / max(math.prod(sizes), 1), work / shape.vector / _STEPS_A_THREAD)
            return _power_of_two(max(vectors / _STEPS_A_THREAD, min(filling, vectors)), most)
        # Each thread pays for a row's folds and scalars, so it should have many steps to show for it.
        wanted = max(vectors / _STEPS_ALONG_A_ROW, min(2 * vectors / _STEPS_ALONG_A_ROW, _WARP))
        # But rows that fill the shared memory must leave enough threads to hide its delays.
        wanted = max(wanted, _FEWEST_RESIDENT * row * shape.staged_bytes / self.shared_bytes)
        # And so must the most tasks that there may be.
        wanted = max(wanted, min(_FEWEST_RESIDENT * self.processors / _MOST_TASKS, vectors))
        return _power_of_two(wanted, min(most, _TEAM_ALONG_A_ROW))

    def _has_rows_to_spare(self, shape: KernelShape, sizes: list[int]) -> bool:
        """True for a map whose threads would otherwise set up each row for a vector or two."""
        is_map = shape.is_across_rows and not (shape.inner or shape.folds_columns)
        is_wide = is_map and sizes[-1] / shape.vector >= _WARP * _STEPS_A_SETUP
        return is_wide and math.prod(sizes[:-1]) >= self.processors * _TASKS_A_PROCESSOR

    def _tasks(
        self, shape: KernelShape, sizes: list[int], team: int, shared_bytes: int, slices: int
    ) -> int:
        """A few whole waves of the teams that the device holds at once."""
        if self.is_tiny:
            return LARGEST_TEAM // _WARP
        if shape.folds_columns:
            return min(self.processors * LARGEST_TEAM // team * _WAVES, _MOST_TASKS)
        if shape.is_across_rows:
            tasks = self.processors * _TASKS_A_PROCESSOR
            if self._has_rows_to_spare(shape, sizes) or team < _WARP:
                rows = max(math.prod(sizes[:-1]), 1)
                return min(tasks * _TEAM_ACROSS_ROWS // team, rows, _MOST_TASKS)
            return tasks
        if not shape.staged_bytes or team == _WARP:
            return _MOST_TASKS
        teams = _block(team)[1]
        blocks = shape.largest_team // (team * teams)
        fitting = min((self.shared_bytes + _BLOCK_BYTES) // (shared_bytes + _BLOCK_BYTES), blocks)
        resident = max(self.processors * fitting * teams // slices, 1)
        if team < _WARP:
            return _MOST_TASKS // resident * resident or _MOST_TASKS
        if fitting > 1:
            return min(resident * _SHORT_WAVES, _MOST_TASKS)
        return resident * (_waves(sizes[0], resident) if len(sizes) == 1 else _WAVES)

    def _slices(self, shape: KernelShape, row: int) -> int:
        share = row * shape.staged_bytes / self.shared_bytes
        if self.is_tiny or not self.has_clusters or shape.most_slices == 1 or share <= 0.5:
            return 1
        wanted = share * _SLICES_A_PROCESSOR
        return _power_of_two(wanted, shape.most_slices) if wanted <= shape.most_slices else 2

    def _staged(self, shape: KernelShape, row: int, teams: int) -> int:
        """How many elements of a row stay on the chip: whole grains, which keep vectors aligned."""
        element_bytes = shape.staged_bytes + shape.kept_bytes
        fitting = self.shared_bytes // (teams * element_bytes) if element_bytes else 0
        grain = 64 if shape.has_long_lanes else 16  # copies are faster on multiples of 128 bytes
        staged = min(row + shape.vector + grain - 1, fitting) // grain * grain
        return 0 if shape.kept_bytes and staged < row else staged

    def _kernel(self, shape: KernelShape, own: list[int]) -> None:
        sizes = [extent(size, self.values) for size in shape.outer]
        works = [extent(size, self.values) for size in shape.inner]
        rows = [extent(size, self.values) for size in shape.lanes] or works
        work, row = max(zip(works, rows, strict=True), default=(0, 0))
        slices = self._slices(shape, row)
        wanted = self._team(shape, [slices, *sizes], work // slices, row // slices)
        row = max(rows, default=0)
        if slices > 1:  # as `lc_across_slices` and `lc_slice_start` have it
            wanted, row = max(wanted, 2 * _WARP), -(-row // slices) + 15
        team, teams = _block(wanted, shape.has_long_lanes)
        staged = self._staged(shape, row, teams)
        if staged and shape.kept_bytes:
            for i in own:
                self.cells[i] *= self.plan.temporaries[i].role != "row"
        shared = teams * (
            staged * (shape.staged_bytes + shape.kept_bytes) + team * shape.thread_bytes
        )
        tasks = self._tasks(shape, sizes, team, shared, slices)
        if shape.is_across_rows and all(self.cells[i] == 1 for i in own):
            tasks = max(tasks, min(math.prod(sizes) * max(work, 1) // _TASK_ELEMENTS, _MOST_TASKS))
        cuts = (
            self._squares(shape, sizes)
            if shape.square
            else self._cut(shape, own, sizes, team, tasks)
        )
        tasks = math.prod(parts for parts, _ in cuts)
        self.tail += [tasks, staged, *(number for cut in cuts for number in cut)]
        merged = []
        for i in own:
            temporary = self.plan.temporaries[i]
            self.slots[i] = math.prod(cuts[place][0] for place in temporary.shared)
            if temporary.role == "row":
                self.slots[i] = tasks * (team if shape.is_across_rows else 1)
            elif temporary.is_scattered:  # tasks share slots, through atomics
                self.slots[i] = min(
                    self.slots[i], max(_SLOT_BYTES // (32 * self.cells[i] + 1), 1), 1024
                )
            if temporary.role == "carry" or (temporary.role == "partial" and self.slots[i] > 1):
                merged.append(i)
        sweeps = (0, 1) if any(self.plan.temporaries[i].role == "carry" for i in own) else (1,)
        blocks = -(-tasks // teams) * slices
        for sweep in sweeps:
            self.steps.append(Step(shape.name, blocks, team, teams, shared, sweep, slices))
            if merged and sweep == sweeps[0]:
                self.steps.append(self._merge(shape, merged))
        for i in own:
            if self.plan.temporaries[i].is_sorted and self.cells[i]:
                self._sort(i)
            if self.plan.temporaries[i].cut_row and self.cells[i]:
                self._find_cuts(i)

    def _find_cuts(self, number: int) -> None:
        temporary, rows, name = self.plan.temporaries[number], self.cells[number], f"cut{number}"
        length = math.prod(extent(d, self.values) for d in temporary.cut_row)
        if length < _TALLIED_ROW or not temporary.key_bytes:
            team, teams = _block(_power_of_two(length / _STEPS_ALONG_A_ROW, LARGEST_TEAM))
            self.steps.append(Step(name, -(-rows // teams), team, teams))
            return
        self.cell_bytes[number] += TALLY_BYTES
        parts = max(min(length // _KEYS_A_BLOCK, self.processors * _TASKS_A_PROCESSOR // rows), 1)
        of_ties = range((length.bit_length() + 7) // 8)
        self.steps.append(Step(f"{name}_clear", rows, _DIGITS, 1))
        for byte in reversed([*of_ties, *range(8, 8 + temporary.key_bytes)]):
            self.steps.append(Step(f"{name}_count", rows * parts, _DIGITS, 1, sweep=byte))
            self.steps.append(Step(f"{name}_settle", rows, _DIGITS, 1, sweep=byte))

    def _sort(self, number: int) -> None:
        length = extent(self.plan.temporaries[number].dims[-1], self.values)
        self.cell_bytes[number] = SORTED_CELL_BYTES
        merges = next(n for n in range(1, _MOST_SWEEPS, 2) if RUNS_A_MERGE**n >= length)
        grid = -(-self.cells[number] // _SORTING_TEAM), _SORTING_TEAM, 1
        self.steps += [Step(f"sort{number}_merge", *grid, sweep=n) for n in range(merges)]
        self.steps.append(Step(f"sort{number}_rank", *grid))

    def _merge(self, shape: KernelShape, merged: list[int]) -> Step:
        slots = self.slots[max(merged, key=lambda i: self.cells[i] * self.slots[i])]
        team, teams = _block(_power_of_two(slots / 8, LARGEST_TEAM))
        blocks = -(-max(self.cells[i] for i in merged) // teams)
        return Step(f"{shape.name}_merge", min(max(blocks, 1), 4096), team, teams)

    def _squares(self, shape: KernelShape, sizes: list[int]) -> list[tuple[int, int]]:
        """Where there are few, tasks also share out the steps of their sums."""
        steps = [1, shape.square, shape.square]
        squares = math.prod(-(-size // step) for size, step in zip(sizes, steps, strict=False))
        shares = max(self.processors * _SQUARES_A_PROCESSOR // max(squares, 1), 1)
        steps += [
            max(-(-size // (shares * _SQUARE_STEPS)), 1) * _SQUARE_STEPS for size in sizes[3:]
        ]
        return [(max(-(-size // step), 1), step) for size, step in zip(sizes, steps, strict=True)]

    def _cut(
        self, shape: KernelShape, own: list[int], sizes: list[int], team: int, wanted: int
    ) -> list[tuple[int, int]]:
        """(parts, step) for each outer loop."""
        room: dict[int, int] = {}  # how many more slots each temporary may have
        for i in own:
            temporary = self.plan.temporaries[i]
            size = max(self.cells[i] * temporary.cell_bytes, 1)
            if temporary.role == "row":
                size *= team if shape.is_across_rows else 1
                filling = min(self.processors, _MOST_ROW_BYTES // size)
                wanted = min(wanted, max(_ROW_BYTES // size, filling))
            elif not temporary.is_scattered:
                room[i] = _MOST_CARRIES if temporary.role == "carry" else _SLOT_BYTES // size
        cuts, places = {}, list(enumerate(sizes))
        # Columns are cut first, since their parts need no slots of their own.
        for place, size in reversed(places) if shape.folds_columns else places:
            sharing = [i for i in room if place in self.plan.temporaries[i].shared]
            parts = max(min([wanted, *(room[i] for i in sharing)]), 1)
            is_lanes = shape.is_across_rows and place == len(sizes) - 1
            steps = 1 if self.is_tiny or shape.inner or shape.folds_columns else _STEPS_A_THREAD
            grain = team * shape.vector * steps if is_lanes else 1
            if shape.folds_columns and place == len(sizes) - 2:
                grain = _FOLDS_A_SLOT
            step = max(-(-size // (parts * grain)), 1) * grain
            parts = max(-(-size // step), 1)
            cuts[place] = parts, step
            wanted //= parts
            for i in sharing:
                room[i] //= parts
        return [cuts[place] for place, _ in places]
