"""Reads the strides of a call: how its dimensions merge, and which schedule suits it."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from lossc.runtime.arrays import View
from lossc.runtime.signature import Dim, Signature
from lossc.runtime.variant import Layout


@dataclass(frozen=True)
class Placed:
    """An array at its full declared shape, with the axes of each declared dimension."""

    view: View
    dims: tuple[Dim, ...]
    axes: list[tuple[int, ...]]

    def strides_of(self, dim: int) -> list[int]:
        return [self.view.strides[axis] for axis in self.axes[dim]]


@dataclass(frozen=True)
class Pieces:
    """The order in which a group's dimensions are walked, and the runs that they merge into."""

    shape: tuple[int, ...]
    order: tuple[int, ...]  # outermost first
    runs: tuple[tuple[int, int], ...]  # (size, the dimension whose stride it has), innermost first


def find_pieces(
    group: str, shape: tuple[int, ...], arrays: list[Placed], keeps_order: bool
) -> Pieces:
    """The first array, which is the largest, decides the order."""
    strides = [
        array.strides_of(number)
        for array in arrays
        for number, dim in enumerate(array.dims)
        if dim.is_group and dim.text == group
    ]
    order = list(range(len(shape)))
    if strides and not keeps_order:
        order.sort(key=lambda dim: -abs(strides[0][dim]))
    runs: list[tuple[int, int]] = []
    for dim in reversed(order) if all(shape) else ():
        if shape[dim] == 1:
            continue
        if runs and all(own[dim] == own[runs[-1][1]] * runs[-1][0] for own in strides):
            runs[-1] = runs[-1][0] * shape[dim], runs[-1][1]
        else:
            runs.append((shape[dim], dim))
    return Pieces(shape, tuple(order), tuple(runs))


@dataclass(frozen=True)
class _Thresholds:
    row: int  # the shortest row that is worth lanes of its own
    plain_row: int  # the same, where lanes across the rows would gain less
    near_row: int  # the same, where the other choice is to gather lanes from afar
    columns: int  # fewer are taken as short rows, when a long dimension is folded down them
    few_rows: int  # fewer cannot keep the device busy, if they are also long
    long_row: int
    huge_row: int  # too long for one task, however many there are
    strided_row: int  # too long to walk across memory once for each pass
    short_row: int  # the longest that is compiled for its very length, in a large call
    block: int  # the most elements for which several short dimensions make one row


_CPU = _Thresholds(
    row=112,
    plain_row=48,
    near_row=32,
    columns=112,
    few_rows=16,
    long_row=2**16,
    huge_row=2**20 + 1,
    strided_row=2**10 + 1,
    short_row=0,
    block=2**10,
)
_GPU = _Thresholds(
    row=33,
    plain_row=33,
    near_row=33,
    columns=0,
    few_rows=64,
    long_row=2**19,
    huge_row=2**24,
    strided_row=2**12 + 1,
    short_row=32,
    block=0,
)
_LARGE_CALL = 2**16
SHORTEST_RUN = 8


def merge_alike(signature: Signature, arrays: Collection[Placed]) -> dict[str, int]:
    """New sizes, by which inner dimensions take in the outer ones that continue them in memory."""
    merged: dict[str, int] = {}
    for outer, inner in signature.alike:
        found = [
            (array.view, array.axes[number][0], array.axes[number + 1][0])
            for array in arrays
            for number, dim in enumerate(array.dims)
            if dim.text == outer
        ]
        if found and all(v.strides[a] == v.strides[b] * v.shape[b] for v, a, b in found):
            view, a, b = found[0]
            size = merged.get(outer, view.shape[a]) * view.shape[b]
            if size > _GPU.short_row:  # a shorter row gains more from its sizes being fixed
                merged |= {outer: 1, inner: size}
    return merged


def _choose_lanes(
    limits: _Thresholds, runs: list[int], steps: list[float], is_folded: list[bool]
) -> int:
    by_step = sorted(range(len(runs)), key=lambda i: steps[i])
    long_enough = [i for i in by_step if runs[i] >= (limits.row if is_folded[i] else SHORTEST_RUN)]
    # With no dimension long enough speed is no concern, so every such call shares one kernel.
    lanes = long_enough[0] if long_enough else len(runs) - 1
    if not long_enough or lanes == by_step[0] or steps[lanes] == math.inf:
        return lanes
    fastest, second = by_step[:2]
    if is_folded[second] and runs[fastest] >= limits.plain_row:  # they may be one nest of folds
        return fastest
    nearer = max(fastest, second, key=lambda i: runs[i])
    return nearer if runs[nearer] >= limits.near_row else lanes


def choose_layout(signature: Signature, name: str, lead: Placed, merged: dict[str, int]) -> Layout:
    """It is also right if the results' strides then keep the `merged` dimensions apart."""
    if not lead.dims:
        return Layout()
    limits = _CPU if lead.view.device is None else _GPU
    sizes, runs, steps = [], [], []
    for number, dim in enumerate(lead.dims):
        shape = tuple(lead.view.shape[axis] for axis in lead.axes[number])
        if dim.text in merged:
            shape = (merged[dim.text],)
        strides, run, axis = lead.strides_of(number), shape[:1], 0
        if dim.is_group:
            pieces = find_pieces(dim.text, shape, [lead], dim.text in signature.ordered_groups)
            run, axis = (pieces.runs[0][:1], pieces.runs[0][1]) if pieces.runs else ((), 0)
        sizes.append(math.prod(shape))
        runs.append(run[0] if run else 1)
        steps.append(abs(strides[axis]) if runs[-1] != 1 and strides[axis] else math.inf)
    is_folded = [dim.text in signature.folded_dims for dim in lead.dims]
    numbers = range(len(sizes))
    lanes = _choose_lanes(limits, runs, steps, is_folded)
    inner: tuple[int, ...] = ()
    if len(sizes) > 1:
        fastest, second, *_ = sorted(numbers, key=lambda i: steps[i])
        is_plain = steps[second] < math.inf and not lead.dims[fastest].is_group
        is_map = not any(is_folded) and runs[second] >= limits.row
        is_tall = is_folded[second] and runs[second] >= limits.strided_row
        widest = limits.plain_row if is_map else limits.columns if is_tall else 0
        if is_plain and sizes[fastest] < widest:
            lanes, inner = second, (fastest,)
    near = tuple(i for i in numbers if steps[i] < steps[lanes] < math.inf)
    is_block = len(near) > 1 and not any(lead.dims[i].is_group for i in near)
    if is_block and math.prod(sizes[i] for i in near) <= limits.block:
        inner = near

    def is_too_long(i: int) -> bool:
        if i != lanes or (near and limits.columns):
            return sizes[i] >= limits.strided_row
        is_lonely = math.prod(sizes) < limits.few_rows * sizes[i]
        return sizes[i] >= (limits.long_row if is_lonely else limits.huge_row)

    split = tuple(i for i in numbers if is_folded[i] and is_too_long(i))
    is_steady = [is_folded[i] or i in inner or isinstance(lead.dims[i].size, int) for i in numbers]
    short = [i for i in numbers if is_steady[i] and i != lanes and sizes[i] <= limits.short_row]
    is_fixed = math.prod(sizes) >= _LARGE_CALL and not signature.has_products
    plain = [i for i in short if not (lead.dims[i].is_group or lead.dims[i].text in merged)]
    fixed = tuple((i, sizes[i]) for i in plain if is_fixed)
    return Layout((name, lanes), split, fixed, inner)
