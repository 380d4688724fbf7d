"""Takes the dimensions of a *grid*, such as a heatmap's height and width, as one long row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping

from lossc.runtime.arrays import View, memory_order
from lossc.runtime.signature import Grid, find_within
from lossc.runtime.strides import SHORT_ROW, Placed

# Coordinates are read from tables of the grid's size, which many rows must share in the cache.
# The largest area and the fewest rows, with a fold over the grid and with none, which gains less.
_FOLDED, _MAPPED = (2**18, 8), (2**16, 32)


def _axes(grid: Grid, array: Placed) -> list[int]:
    span = find_within(grid.dims, array.dims)
    return [axis for axes in array.axes[span] for axis in axes] if span else []


def _is_one_run(grid: Grid, array: Placed) -> bool:
    """A gradient is laid out in its input's order, and so is one run as well."""
    axes, (_, shape, strides, _) = _axes(grid, array), array.view
    follows = all(strides[a] == strides[b] * shape[b] for a, b in itertools.pairwise(axes))
    return follows and find_within(axes, memory_order(array.view)) is not None


def is_worth_flattening(
    grid: Grid, placed: Mapping[str, Placed], lead: str, wrt: Collection[str]
) -> bool:
    axes, shape = _axes(grid, placed[lead]), placed[lead].view.shape
    area = math.prod(shape[axis] for axis in axes)
    largest, fewest_rows = _FOLDED if grid.is_folded else _MAPPED
    return (
        SHORT_ROW < area <= largest
        and math.prod(shape) >= fewest_rows * area
        and all(_is_one_run(grid, array) for array in placed.values() if _axes(grid, array))
        and not any(name in grid.sides for name in wrt)  # their gradients would be scattered
    )


def flattened(grid: Grid, array: Placed) -> Placed:
    if not (span := find_within(grid.dims, array.dims)):
        return array
    *outer, inner = _axes(grid, array)
    view, shape = array.view, list(array.view.shape)
    for axis in outer:
        shape[inner], shape[axis] = shape[inner] * shape[axis], 1
    return Placed(
        View(view.dtype, tuple(shape), view.strides, view.device),
        (*array.dims[: span.start], grid.whole, *array.dims[span.stop :]),
        [*array.axes[: span.start], (inner,), *array.axes[span.stop :]],
    )
