"""Runs a staged call: kernels, with the library's matrix products and collectives between them."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from lossc.errors import InputError
from lossc.runtime.arrays import NUMPY, Library, View, dense_view, memory_order
from lossc.runtime.binding import Binding
from lossc.runtime.budget import COPIES, Budget, flat_shape
from lossc.runtime.chunks import cut_samples
from lossc.runtime.cpu import SHARES_CORES
from lossc.runtime.cuda import is_checking
from lossc.runtime.faults import first_fault
from lossc.runtime.kernel import Bound, Built, Kernel
from lossc.runtime.operands import Operands
from lossc.runtime.pairings import DevicePairings, Pairings
from lossc.runtime.recycle import release_memory
from lossc.runtime.shares import whole_sizes
from lossc.runtime.stages import CHUNK, ROWS
from lossc.runtime.strides import Placed
from lossc.runtime.sweep import Shapes, Sweep

_BOUND_KEPT = 64


class Pipeline:
    def __init__(self, binding: Binding, built: Built) -> None:
        self.binding, self.built = binding, built
        self._bound: dict[tuple[object, ...], Bound] = {}
        self._budget: tuple[dict[str, Any], Budget] | None = None

    def budget(self, values: dict[str, Any]) -> Budget:
        """Only the other processes' shares can change from call to call."""
        if (last := self._budget) is None or last[0] != values:
            last = self._budget = values, Budget(self.binding, self.built, values)
        return last[1]

    def bind(self, kernel: Kernel, views: dict[str, View], values: dict[str, Any]) -> Bound:
        key = kernel, *views.values(), *values.values()
        if (bound := self._bound.get(key)) is None:
            placed = {
                n: Placed(v, (), [(axis,) for axis in range(len(v.shape))])
                for n, v in views.items()
            }
            if len(self._bound) >= _BOUND_KEPT:
                self._bound.clear()
            bound = self._bound[key] = Bound(kernel, values, placed, {}, self.binding.device)
        return bound

    def execute(
        self,
        library: Library,
        operands: dict[str, Any],
        results: dict[str, View],
        out: dict[str, Any],
        rounds: bool,
    ) -> dict[str, Any]:
        run = _Run(self, library, operands)
        number = 0
        while number < len(run.stages.steps):
            number += run.advance(number)
            release_memory()  # a chunk's buffers must not outlive the budget's call
        return {name: run.result(name, view, name in out, rounds) for name, view in results.items()}


class _Run:
    def __init__(self, pipeline: Pipeline, library: Library, operands: dict[str, Any]) -> None:
        assert pipeline.built.stages
        self.pipeline, self.binding, self.stages = pipeline, pipeline.binding, pipeline.built.stages
        self.library, self.algebra, self.operands = library, library.algebra(), operands
        self.like = operands[self.binding.lead]
        self.values = self.binding.values | whole_sizes(self.binding, self.like)
        self.values[SHARES_CORES] = library is NUMPY and self.stages.has_matmul
        self.values[COPIES] = self.algebra.copies
        self.budget = pipeline.budget(self.values)
        if self.binding.shard and self.budget.is_asked:  # it may suit only the smaller shares
            self.budget.refuse(*max(self.binding.shard.exchange(self.budget.needs, self.like)))
        self.arrays: dict[str, Any] = {}
        self.kept: dict[str, Any] = {}  # tiles that an earlier sweep left for a later one
        self.taken = set(operands)  # the caller has these, so no further result may view one
        for name, array in operands.items():
            placed = self.binding.placed[name]
            full = self.algebra.xp.broadcast_to(array, placed.view.shape)
            order = tuple(axis for axes in placed.axes for axis in axes)
            self.arrays[name] = self.algebra.permute(full, order).reshape(flat_shape(placed))

    def get(self, name: str) -> Any:
        if name not in self.arrays:
            source, order = self.stages.aliases[name]
            return self.algebra.permute(self.get(source), order)
        return self.arrays[name]

    def result(self, name: str, view: View, is_copied: bool, rounds: bool) -> Any:
        order = [axis for axes in self.binding.placed[name].axes for axis in axes]
        array = self.get(name).reshape(tuple(view.shape[axis] for axis in order))
        array = self.algebra.permute(array, tuple(map(order.index, range(len(order)))))
        found, source = self.library.view(array), self._source(name)
        if is_copied:
            packed = dense_view(view.dtype, view.shape, memory_order(view), view.device)
            return self.library.repack(array, packed) if source in self.operands else array
        if not rounds and found.dtype == self.pipeline.built.variant.real:
            view = dense_view(found.dtype, view.shape, memory_order(view), view.device)
        is_final = found.dtype == view.dtype and memory_order(found) == memory_order(view)
        if not is_final or source in self.taken:
            return self.library.repack(array, view)
        self.taken.add(source)
        return self.algebra.standalone(array)

    def _source(self, name: str) -> str:
        aliases = self.stages.aliases
        return self._source(aliases[name][0]) if name in aliases else name

    def _sweep(self, number: int, partner: Sweep | None = None) -> Sweep:
        step = self.stages.steps[number]
        kind = Pairings if self.binding.device is None else DevicePairings
        pairings = kind(self.library, self.budget.real, self.stages.pair_forms, self._pair)
        launch = functools.partial(self._launch, self.pipeline.built.kernels[number])
        sharing = partner.operands if partner else None
        operands = Operands(step, self.budget, self.algebra, self.get, self.like, sharing)
        return Sweep(operands, pairings, launch)

    def advance(self, start: int) -> int:
        """Runs the stage there, with any that take turns with it. Gives how many it ran."""
        if count := self._in_turns(start):
            return count
        self._alone(start)
        return 1

    def _in_turns(self, start: int) -> int:
        """Runs sweeps on the same tiles, or none unless whole samples fit in a chunk."""
        if len(steps := self.budget.in_turns(start)) < 2:
            return 0
        first, heirs = self._sweep(start), self.budget.heirs_among(steps)
        if not (chunks := cut_samples(first.sample_sizes(), self.budget.rows_in_turns(steps))):
            return 0
        sweeps = [first, *(self._sweep(start + i, first) for i in range(1, len(steps)))]
        for sweep in sweeps:
            sweep.open(chunks, heirs.values())
        for span, sweep in itertools.product(chunks, sweeps):
            sweep.run(span, self.kept, heirs)
            if sweep is not sweeps[-1] or span is chunks[-1]:
                self.arrays |= sweep.results()
        return len(sweeps)

    def _alone(self, number: int) -> None:
        step, kernel = self.stages.steps[number], self.pipeline.built.kernels[number]
        if step.size is None:
            homes = self.budget.homes.items()
            out = {name: self.get(home) for name, home in homes if name in kernel.plan.results}
            self.arrays |= self._launch(kernel, {}, out, self.budget.shapes)
        else:
            sweep = self._sweep(number)
            if not self.budget.heirs:  # sweeps that hand tiles on need one order
                sweep.put_gradients_first()
            sweep.keep_the_chosen(self.kept)
            chunks = sweep.chunks()
            sweep.open(chunks, self.kept)
            for span in chunks:
                sweep.run(span, self.kept, self.budget.heirs)
            self.arrays |= sweep.results()
        for name, part, op in step.merged:
            assert self.binding.shard
            self.arrays[name] = self.binding.shard.merge(self.get(part), op)

    def _pair(
        self, number: int, inputs: dict[str, Any], out: dict[str, Any], sizes: dict[str, int]
    ) -> None:
        kernel = self.pipeline.built.kernels[len(self.stages.steps) + number]
        views = {name: self.library.view(array) for name, array in (inputs | out).items()}
        bound = self.pipeline.bind(kernel, views, self.values | sizes)
        self.library.execute(bound, inputs, out, self.like)

    def _launch(
        self,
        kernel: Kernel,
        chunk: dict[str, Any],
        out: dict[str, Any],
        shapes: Shapes,
    ) -> dict[str, Any]:
        plan, library, device = kernel.plan, self.library, self.binding.device
        inputs = {
            n: chunk[n] if n in chunk else self.get(n)
            for n in plan.arguments
            if n not in plan.results
        }
        views = {name: library.view(array) for name, array in (inputs | out).items()}
        for name, dtype in plan.results.items():
            if name not in out:
                views[name] = dense_view(dtype, shapes[name], range(len(shapes[name])), device)
        values = self.values | {CHUNK: len(chunk[ROWS]) if chunk else 0}
        bound = self.pipeline.bind(kernel, views, values)
        results, witnesses = library.execute(bound, inputs, out, self.like)
        fault = first_fault(plan, witnesses, self.binding, values, {}, library, self.operands)
        # A process that raised alone would leave the others waiting in a collective.
        if (shard := self.binding.shard) and plan.faults and (device is None or is_checking()):
            failed = [
                rank
                for rank, (flag,) in enumerate(shard.exchange([bool(fault)], self.like))
                if flag
            ]
            if failed and not fault:
                fault = InputError(
                    f"process {failed[0]} of the group found bad data, and says where"
                )
        if fault:
            raise fault
        return {name: results[name] for name in plan.results}
