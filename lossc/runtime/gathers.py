"""Says what a call reads so sparsely that it, or its gradient, needs no table of its size."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from lossc.runtime.formula import extent, names_in
from lossc.runtime.layout import PICKED_ROW
from lossc.runtime.signature import Gather, Signature
from lossc.runtime.strides import Placed
from lossc.runtime.variant import Layout

_LARGE_INPUT = 2**16
_MANY_PICKS = 128
_FEWEST_CELLS, _SHORTEST_CLEARED_ROW = 16, 48
SHORTEST_SLOT = 16  # a shorter row does not repay looking it up
_COMPARISONS_A_CELL = 3  # a patch compares each two picks, and these take as long as a table's cell
_BINS_A_PATCH = 256  # a patch misses the cache, and takes as long as so many bins within it
# So many of a whole table cost as much as one that is gathered alone.
_CELLS_AN_ENTRY, _CELLS_A_STRIDED_ENTRY = 32, 256


def _nearest_dim(array: Placed) -> str:
    """The one along which neighbours lie closest in memory."""
    view = array.view
    steps = (
        (abs(view.strides[axis]), dim.text)
        for dim, axes in zip(array.dims, array.axes, strict=True)
        for axis in axes
        if view.shape[axis] > 1 and view.strides[axis]
    )
    return min(steps, default=(0, ""))[1]


def few_entries(
    signature: Signature, values: Mapping[str, Any], are_dense: bool
) -> tuple[str, ...]:
    cost = _CELLS_AN_ENTRY if are_dense else _CELLS_A_STRIDED_ENTRY
    return tuple(
        each.name
        for each in signature.entries
        if names_in(["mul", each.picks, each.cells]) <= values.keys()
        if cost * extent(each.picks, values) <= extent(each.cells, values)
    )


def with_sparse_reads(
    layout: Layout,
    signature: Signature,
    wrt: Collection[str],
    values: Mapping[str, Any],
    placed: Mapping[str, Placed],
) -> Layout:
    are_dense = all(
        _nearest_dim(placed[g.name]) in {*signature.picked_rows, *names_in(g.row)}
        for g in signature.gathers
        if g.row != 1 and g.name in placed
    )
    entries = few_entries(signature, values, are_dense)
    may_patch = entries or not signature.has_products
    slotted, patched, binned = [], [], []
    for name in dict.fromkeys(wrt):
        reads = [(g.picks, g.cells, g.row, g.batch) for g in signature.gathers if g.name == name]
        if not reads or not all(names_in(["mul", *read]) <= values.keys() for read in reads):
            continue
        picks, cells, row, batch = zip(
            *([extent(f, values) for f in r] for r in reads), strict=True
        )
        if cells[0] * row[0] * batch[0] < _LARGE_INPUT:
            continue
        if min(row) >= SHORTEST_SLOT and 2 * max(picks) <= min(cells):
            slotted.append(name)
        elif may_patch and sum(picks) ** 2 <= _COMPARISONS_A_CELL * min(cells):
            patched.append(name)
        else:
            continue
        is_along_rows = max(row) == 1 or all(r[1] == _nearest_dim(placed[name]) for r in reads)
        is_slower = name in slotted or _BINS_A_PATCH * sum(picks) > min(cells)
        if is_along_rows and is_slower and placed[name].view.device is None:
            binned.append(name)
    own = (each for each in signature.own_picks if each.name in wrt and not signature.has_products)
    patched += [each.name for each in own if _is_worth_clearing(each, values, placed[each.name])]
    layout = replace(layout, slotted=tuple(slotted), patched=tuple(patched), entries=entries)
    return replace(layout, binned=tuple(binned))


def _is_worth_clearing(pick: Gather, values: Mapping[str, Any], array: Placed) -> bool:
    """A GPU compares each cell with the label as it stores it, and so does the CPU in short rows."""
    cells, row, batch = (extent(each, values) for each in (pick.cells, pick.row, pick.batch))
    is_sparse = cells >= _FEWEST_CELLS and cells * row >= _SHORTEST_CLEARED_ROW
    return array.view.device is None and is_sparse and cells * row * batch >= _LARGE_INPUT


def picked_elements(
    signature: Signature, name: str, array: Placed, values: Mapping[str, Any]
) -> int:
    """How many a call reads of this input in long, contiguous rows."""
    is_dense = not signature.has_products and _nearest_dim(array) in signature.picked_rows
    own = (g for g in signature.gathers if g.name == name and is_dense)
    sizes = (["mul", g.picks, g.batch, g.row] for g in own)
    known = (each for each in sizes if names_in(each) <= values.keys())
    counts = ([extent(part, values) for part in each[1:]] for each in known)
    return max((math.prod(each) for each in counts if each[-1] >= PICKED_ROW), default=0)


def has_sparse_cells(signature: Signature, values: Mapping[str, Any]) -> bool:
    return any(
        extent(each.cells, values) > extent(each.terms, values)
        for each in signature.histograms
        if names_in(["mul", each.terms, each.cells]) <= values.keys()
        if each.terms is not None and each.cells is not None
    )


def with_picking_lanes(
    layout: Layout, signature: Signature, values: Mapping[str, Any] | None = None
) -> Layout:
    """For many labels that pick points of a few coordinates, as a mesh's edges do.

    Without `values`, the labels are taken to be many.
    """
    name, axis = layout.lanes or ("", 0)
    dims = (signature.by_name[name].dims or ()) if name else ()
    if axis >= len(dims) - 1:
        return layout
    if values and math.prod(extent(dim.size, values) for dim in dims[axis + 1 :]) >= SHORTEST_SLOT:
        return layout
    picks = (g.picks for g in signature.gathers if (g.name, g.cells) == (name, dims[axis].size))
    named = {each for each in picks if isinstance(each, str)}
    many = (each for each in named if values is None or values.get(each, 0) >= _MANY_PICKS)
    return replace(layout, picking_dims=tuple(sorted(many)))
