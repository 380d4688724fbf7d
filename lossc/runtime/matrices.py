"""How a staged call's arrays lie in memory once they are taken as matrices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from lossc.runtime.arrays import ITEM_BYTES, View, memory_order
from lossc.runtime.binding import Binding
from lossc.runtime.stages import Pull, Stages, Tile
from lossc.runtime.strides import Placed

T = TypeVar("T")


def matrix_parts(dims: Sequence[T], use: Tile | Pull) -> list[Sequence[T]]:
    """The dimensions that make up the batch, if there is one, the rows and the columns."""
    parts = [dims[: use.batch], dims[use.batch : -use.inner], dims[-use.inner :]]
    return parts if use.batch else parts[1:]


def uneven_operands(binding: Binding, stages: Stages) -> dict[tuple[Tile | Pull, str], View]:
    """The inputs that only a copy makes a matrix of, by their use."""
    found = {}
    for use, name, _ in (operand for step in stages.steps for operand in step.operands()):
        source, order = _traced(stages, name)
        if source in binding.views:
            array = binding.placed[source]
            parts = matrix_parts([array.axes[dim] for dim in order], use)
            if _is_flat(array.view, array.axes) and not _is_flat(
                array.view, (sum(p, ()) for p in parts)
            ):
                found[use, name] = array.view
    return found


def copied_bytes(binding: Binding, stages: Stages) -> int:
    """Of the inputs that are flattened whole, and of gradients that must be rearranged."""
    inputs, uneven = (
        (binding.placed[name] for name in binding.views),
        uneven_operands(binding, stages),
    )
    whole = {
        name: uneven[use, name]
        for step in stages.steps
        for use, name, is_swept in step.operands()
        if (use, name) in uneven and (use.batch or not is_swept)
    }
    copies = [*whole.values(), *(x.view for x in inputs if not _is_flat(x.view, x.axes))]
    for pull, result, order in _gradients(binding, stages):
        if not any(_lies_as(result, order, pull, flips) for flips in (False, True)):
            copies.append(result.view)
    return sum(math.prod(view.shape) * ITEM_BYTES[view.dtype] for view in copies)


def transposed_gradients(binding: Binding, stages: Stages) -> set[str]:
    """Those that the caller gets a column at a time, and that should be computed so."""
    return {
        pull.name
        for pull, result, order in _gradients(binding, stages)
        if not _lies_as(result, order, pull, False) and _lies_as(result, order, pull, True)
    }


def lies_in_order(binding: Binding, gradient: str) -> bool:
    """True if the caller gets it with its declared dimensions in row-major order."""
    array = binding.placed.get(gradient.partition(":")[2])
    return array is not None and _is_ordered(array.view, itertools.chain(*array.axes))


def _gradients(binding: Binding, stages: Stages) -> Iterator[tuple[Pull, Placed, list[int]]]:
    """The gradients that a product writes, each with its dimensions in the product's order."""
    pulls = {pull.name: pull for step in stages.steps for pull in step.pulls}
    for name in binding.request.results:
        source, order = _traced(stages, name)
        is_pulled = name.startswith("$grad") and source in pulls
        if is_pulled and stages.dtypes[source] == stages.dtypes[name]:
            gradient_of = binding.placed[name.partition(":")[2]]
            yield pulls[source], gradient_of, sorted(range(len(order)), key=order.__getitem__)


def _traced(stages: Stages, name: str) -> tuple[str, list[int]]:
    """The array that this is a view of, and the dimension there of each of its own."""
    order = list(range(len(stages.dims.get(name, ()))))
    while name in stages.aliases:
        name, step = stages.aliases[name]
        order = [step[dim] for dim in order]
    return name, order


def _lies_as(array: Placed, order: list[int], use: Pull, is_transposed: bool) -> bool:
    *batch, rows, columns = matrix_parts([array.axes[dim] for dim in order], use)
    parts = [*batch, columns, rows] if is_transposed else [*batch, rows, columns]
    return _is_ordered(array.view, (axis for part in parts for dim in part for axis in dim))


def _is_ordered(view: View, axes: Iterable[int]) -> bool:
    return _moving(view, axes) == _moving(view, memory_order(view))


def _moving(view: View, axes: Iterable[int]) -> list[int]:
    return [axis for axis in axes if view.shape[axis] > 1]


def _is_flat(view: View, runs: Iterable[Iterable[int]]) -> bool:
    return all(
        view.strides[outer] == view.strides[inner] * view.shape[inner]
        for run in runs
        for outer, inner in itertools.pairwise(_moving(view, run))
    )
