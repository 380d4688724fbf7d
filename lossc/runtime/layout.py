"""Chooses the layout that suits the sizes and strides of a call's largest input."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lossc.runtime.arrays import View
from lossc.runtime.formula import extent, names_in
from lossc.runtime.plan import LARGEST_TEAM
from lossc.runtime.signature import Dim, Signature
from lossc.runtime.strides import SHORT_ROW, Placed, find_pieces
from lossc.runtime.variant import Layout


@dataclass(frozen=True)
class _Thresholds:
    row: int  # the shortest row that is worth lanes of its own
    plain_row: int  # the same, where lanes across the rows would gain less
    near_row: int  # the same, where the other choice is to gather lanes from afar
    few_rows: int  # fewer cannot keep the device busy, if they are also long
    long_row: int
    huge_row: int  # too long for one task, however many there are
    strided_row: int  # too long to walk across memory once for each pass
    short_row: int  # the longest that is compiled for its very length, in a large call
    few_lanes: int  # fewer leave the device idle while each walks a row of its own


_CPU = _Thresholds(
    row=112,
    plain_row=48,
    near_row=32,
    few_rows=16,
    long_row=2**16,
    huge_row=2**20 + 1,
    strided_row=2**10 + 1,
    short_row=0,
    few_lanes=0,
)
_GPU = _Thresholds(
    row=33,
    plain_row=33,
    near_row=33,
    few_rows=64,
    long_row=2**19,
    huge_row=2**24,
    strided_row=2**12 + 1,
    short_row=SHORT_ROW,
    few_lanes=2**14,
)
_LARGE_CALL, _HUGE_CALL = 2**16, 2**20
SHORTEST_RUN, _LONG_WALK, _LONG_LANES = 8, 256, 1000
_HALF_A_TILE, _WIDEST_TILE = 16, 64
_RAGGED_ROW, _SCANNED_ROW, _MANY_ROWS = 160, 256, 512
PICKED_ROW = 32
_WIDE_ROW = 2**14  # a GPU has room for too few tasks' copies of so many column sums
_VECTOR = 4  # elements that a GPU's thread takes at a time
_WORTH_SORTING = range(256, 2**31)  # a sort counts in 31 bits
_WORTH_SPANNING = 32  # fewer readers pass over all elements faster than their spans are found
# On the CPU, whose lanes run across shorter rows, and on a GPU, whose sort takes many launches.
_WORTH_COMPACTING = _CPU.row, 1024
_WORTH_CUTTING_ON_CPU, _WORTH_CUTTING_ON_GPU = 48, 128
_PAIRS_WORTH_LAUNCHES = 2**25  # a GPU compares fewer in the time that a sort takes to launch
_BLOCK = 2**10  # the most elements for which several short dimensions make one row


@dataclass(frozen=True)
class _Axis:
    """One declared dimension."""

    number: int
    size: int
    run: int  # how many of its elements are evenly spaced
    step: float  # the bytes between those; infinite if it does not move
    is_group: bool
    is_folded: bool
    is_sequential: bool
    is_merged: bool


def folded_dims(signature: Signature, dims: Sequence[Dim], wrt: Iterable[str]) -> set[str]:
    """The spec's own, and those of `dims` that a gradient sums over, as a bias's does the rows."""
    texts, folded = {dim.text for dim in dims}, set(signature.folded_dims)
    for name in () if signature.has_products else signature.by_name.keys() & wrt:
        if own := texts.intersection(dim.text for dim in signature.by_name[name].dims or ()):
            folded |= texts - own
    return folded


def _lengths(dims: Iterable[Dim], values: Mapping[str, Any]) -> list[tuple[str, int]]:
    return [(d.text, extent(d.size, values)) for d in dims if names_in(d.size) <= values.keys()]


def sorted_dims(signature: Signature, values: Mapping[str, Any], lead: View) -> tuple[str, ...]:
    fewest_pairs = 0 if lead.device is None else _PAIRS_WORTH_LAUNCHES
    shortest = dict.fromkeys((dim.text for dim in signature.sortable), _WORTH_SORTING.start)
    for span in (span for span in signature.spans if names_in(span.readers) <= values.keys()):
        length, readers = _WORTH_SORTING.start, _WORTH_SPANNING
        if span.is_masked:
            length = readers = _WORTH_COMPACTING[lead.device is not None]
        if extent(span.readers, values) >= readers:
            shortest[span.dim.text] = min(length, shortest.get(span.dim.text, length))
    return tuple(
        name
        for name, length in _lengths(signature.sorted_if_long, values)
        if shortest.get(name, math.inf) <= length < _WORTH_SORTING.stop
        if length * max(math.prod(lead.shape), length) >= fewest_pairs
    )


def counted_dims(signature: Signature, values: Mapping[str, Any], lead: View) -> tuple[str, ...]:
    fewest = _WORTH_CUTTING_ON_CPU if lead.device is None else _WORTH_CUTTING_ON_GPU
    return tuple(name for name, length in _lengths(signature.ranked, values) if length < fewest)


def reaches(signature: Signature, values: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    found = set()
    for slide in signature.slides:
        match _lengths([slide.mover, slide.offset], values):
            case [(mover, count), (offset, width)] if slide.step * count != width:
                found.add((mover, offset) if slide.step * count > width else (offset, mover))
    return tuple(sorted(found))


def choose_layout(
    signature: Signature,
    name: str,
    lead: Placed,
    merged: dict[str, int],
    wrt: Iterable[str],
    sorts: Collection[str],
) -> Layout:
    """It is also right if the results' strides then keep the `merged` dimensions apart."""
    if not lead.dims:
        return Layout()
    limits = _CPU if lead.view.device is None else _GPU
    folded = folded_dims(signature, lead.dims, wrt)
    axes = [_measure(signature, lead, number, merged, folded) for number in range(len(lead.dims))]
    if limits is _CPU and not signature.ordered_groups:  # those are also read at other places
        axes = _with_spanned_runs(axes)
    lanes, inner = _choose_lanes(limits, axes), list[_Axis]()
    fastest, *slower = sorted(axes, key=lambda axis: axis.step)
    slower = [axis for axis in slower if axis.step < math.inf]
    if slower and not fastest.is_group:
        is_map = not any(axis.is_folded for axis in axes)
        # A loss for each two of a row's elements has much work to show for transposing them.
        has_pairs = signature.is_loss and signature.value.dims.count(lead.dims[fastest.number]) > 1
        plain_row = limits.row if has_pairs else limits.plain_row
        # Another input's own dimension may be long, so it gets no panel.
        is_all_here = all(d in lead.dims for p in signature.tensors for d in p.dims or ())
        spanned = (row for span in signature.spans if span.dim.text in sorts for row in span.rows)
        is_picked = lead.dims[fastest.number].text in (*signature.picked_rows, *spanned)
        if limits is _CPU and is_picked and fastest.size >= PICKED_ROW:
            lanes = fastest  # across such rows, each lane would be fetched alone
        elif (
            lead.dims[fastest.number] in signature.ranked and fastest.size >= _WORTH_CUTTING_ON_CPU
        ):
            lanes = fastest  # as in the table of its keys
        elif is_map and fastest.size < plain_row and slower[0].run >= limits.row:
            lanes, inner = slower[0], [fastest]
        elif limits is _CPU and _is_paired(signature, lead, fastest, slower[0]):
            lanes = slower[0]
        elif limits is _CPU and fastest.size < limits.row:
            enough = limits.row if is_all_here else limits.near_row
            lanes = _lanes_across_panels(fastest, slower, lanes, enough)
        elif limits is _CPU and is_all_here and _is_better_in_panels(fastest, slower):
            # Panels have no vectors of integers, and skip no row that a label or a flag leaves out.
            kinds = {p.kind for p in signature.tensors if (p.kind, p.dims) != ("bool", lead.dims)}
            lanes = slower[0] if kinds == {"float"} else lanes
    elements = math.prod(axis.size for axis in axes)

    def starves_lanes(axis: _Axis) -> bool:
        return axis.size >= _LONG_WALK and _LARGE_CALL <= elements < limits.few_lanes * axis.size

    def down_the_lanes(folds: Collection[tuple[str, str]]) -> list[_Axis]:
        across = lead.dims[lanes.number].text
        return [a for a in axes if (lead.dims[a.number].text, across) in folds and a is not lanes]

    # Tasks can share a scan only if it runs along the lanes.
    lanes = next(filter(starves_lanes, down_the_lanes(signature.scans)), lanes)
    near = [a for a in axes if a.step < lanes.step < math.inf] if limits is _CPU else []
    inner = inner or _short_row(axes, near, lanes)

    for_gradients = [a for a in axes if lead.dims[a.number].text not in signature.folded_dims]
    crossed: set[_Axis] = set()
    if limits is _GPU:
        crossed = _crossed(lanes, for_gradients, down_the_lanes(signature.marginals))

    def is_too_long(axis: _Axis) -> bool:
        if axis in crossed:
            return True
        if near and axis not in near and not axis.is_sequential:
            return axis.size >= limits.near_row  # each near column would read all memory again
        if axis in for_gradients and limits is _CPU and lanes.step < axis.step:
            return True  # the sum can join the one pass that everything else takes
        if axis is not lanes:
            return axis.size >= limits.strided_row or (starves_lanes(axis) and not lanes.is_folded)
        is_lonely = near or elements < limits.few_rows * axis.size
        return axis.size >= (limits.long_row if is_lonely else limits.huge_row)

    by_name = {dim.text: axis for dim, axis in zip(lead.dims, axes, strict=True)}
    nests = [[by_name[name] for name in nest if name in by_name] for nest in signature.nests]
    binned = [by_name.get(name) for name in signature.scattered_dims if limits is _CPU]
    split = {a for a in axes if (a.is_folded or a in binned) and is_too_long(a)}
    split |= _cuts_through_nests(limits, [n for n in nests if split.isdisjoint(n)], lanes, elements)

    def is_fixed(axis: _Axis) -> bool:
        is_steady = axis.is_folded or axis in inner or isinstance(lead.dims[axis.number].size, int)
        is_plain = not (axis.is_group or axis.is_merged or axis is lanes)
        return is_steady and is_plain and axis.size <= limits.short_row

    can_fix = elements >= _LARGE_CALL and not signature.has_products
    return Layout(
        (name, lanes.number),
        tuple(axis.number for axis in axes if axis in split),
        tuple((axis.number, axis.size) for axis in axes if can_fix and is_fixed(axis)),
        tuple(axis.number for axis in inner),
        tuple(a.number for a in axes if a.size < SHORTEST_RUN and elements > _HUGE_CALL * a.size),
        has_long_lanes=can_fix and limits is _GPU and lanes.size >= _LONG_LANES,
    )


def _crossed(lanes: _Axis, for_gradients: list[_Axis], marginals: list[_Axis]) -> set[_Axis]:
    """A GPU's team has no room for the column sums of wide rows, so each fold gets a kernel."""
    summed = [axis for axis in for_gradients if axis.is_folded]
    if lanes.size >= _LONG_LANES and any(axis.size >= _GPU.few_rows for axis in summed):
        return {lanes, *for_gradients}
    if lanes.size >= _WIDE_ROW and lanes.is_folded and (summed or marginals):
        return {lanes, *(axis for axis in marginals if axis.size >= _LONG_WALK)}
    return set()


def _cuts_through_nests(
    limits: _Thresholds, nests: list[list[_Axis]], lanes: _Axis, elements: int
) -> set[_Axis]:
    """For each long fold over several dimensions in few rows, one that no other kind of fold has."""

    def is_lonely(nest: list[_Axis]) -> bool:
        terms, length = (math.prod(axis.size for axis in some) for some in (nest, set(nest)))
        rows, team = elements // max(length, 1), lanes.size / _VECTOR if lanes in nest else 1
        is_walk = terms >= _LONG_WALK * team and terms * rows >= _HUGE_CALL
        # Teams need as many threads in all as they have along one long dimension.
        has_teams = limits is _GPU and lanes in nest
        enough = limits.few_rows * LARGEST_TEAM if has_teams else limits.few_lanes
        is_starved = is_walk and rows * min(team, LARGEST_TEAM) < enough
        is_long = length >= limits.long_row and rows < limits.few_rows
        return sum(axis.size > 1 for axis in nest) > 1 and (is_starved or is_long)

    spared = {axis for nest in nests if not is_lonely(nest) for axis in nest}
    choices = ([axis for axis in nest if axis not in spared] for nest in nests)
    return {min(some, key=lambda axis: axis.number) for some in choices if some}


def _measure(
    signature: Signature, lead: Placed, number: int, merged: dict[str, int], folded: set[str]
) -> _Axis:
    dim, shape = lead.dims[number], tuple(lead.view.shape[axis] for axis in lead.axes[number])
    if dim.text in merged:
        shape = (merged[dim.text],)
    runs: tuple[tuple[int, int], ...] = ((math.prod(shape), 0),)
    if dim.is_group:
        runs = find_pieces(dim.text, shape, [lead], dim.text in signature.ordered_groups).runs
    run, axis = runs[0] if runs else (1, 0)
    return _Axis(
        number,
        math.prod(shape),
        run,
        (run != 1 and abs(lead.strides_of(number)[axis])) or math.inf,
        dim.is_group,
        dim.text in (folded if math.prod(shape) >= SHORTEST_RUN else signature.folded_dims),
        dim.text in signature.sequential_dims,
        dim.text in merged,
    )


def _with_spanned_runs(axes: list[_Axis]) -> list[_Axis]:
    """A block of narrow rows spans a group's short runs, so they count as one."""
    elements = math.prod(axis.size for axis in axes)
    return [
        replace(a, run=a.size) if elements < _CPU.row * a.size and not a.is_sequential else a
        for a in axes
    ]


def _choose_lanes(limits: _Thresholds, axes: list[_Axis]) -> _Axis:
    by_step = sorted(axes, key=lambda axis: axis.step)
    long_enough = [a for a in by_step if a.run >= (limits.row if a.is_folded else SHORTEST_RUN)]
    # With no dimension long enough speed is no concern, so every such call shares one kernel.
    lanes = long_enough[0] if long_enough else axes[-1]
    if not long_enough or lanes is by_step[0] or lanes.step == math.inf:
        return lanes
    fastest, second = by_step[:2]
    if second.is_folded and fastest.run >= limits.plain_row:  # they may be one nest of folds
        return fastest
    nearer = max(fastest, second, key=lambda axis: axis.run)
    return nearer if nearer.run >= limits.near_row else lanes


def _is_better_in_panels(row: _Axis, slower: list[_Axis]) -> bool:
    """True for many rows that lose much to a ragged last tile, or to a scan across the lanes."""
    is_ragged = row.size < _RAGGED_ROW and row.size % _WIDEST_TILE > 0
    is_awkward = row.size < _SCANNED_ROW if row.is_sequential else is_ragged
    are_many = slower[0].run >= _MANY_ROWS and not any(axis.is_folded for axis in slower)
    return row.is_folded and is_awkward and are_many


def _is_paired(signature: Signature, lead: Placed, row: _Axis, rows: _Axis) -> bool:
    """Each vector of a pairing is used so often that even a few are worth transposing."""
    terms = (each.sizes[2] for each in signature.sized_products if each.is_pairing)
    is_short = _CPU.plain_row <= row.size < _CPU.row and lead.dims[row.number].size in terms
    return is_short and rows.run >= _CPU.near_row and not rows.is_sequential


def _lanes_across_panels(fastest: _Axis, slower: list[_Axis], lanes: _Axis, enough: int) -> _Axis:
    """A dimension that is worth transposing the short ones inside it for, or else `lanes`."""
    second = slower[0]
    if fastest.size >= (_CPU.plain_row if fastest.is_folded else _HALF_A_TILE):
        is_tall = second.is_folded and second.run >= _CPU.strided_row
        return second if is_tall and not second.is_sequential else lanes
    block, within_reach = fastest.size, []
    for axis in slower:
        if axis.run >= enough:
            return axis
        within_reach.append(axis)
        block *= axis.size
        if block > _BLOCK or axis.is_group:
            break
    longest = max(within_reach, key=lambda axis: axis.run)
    # A cheap fold over both dimensions would lose more by being split than it gains.
    gains = lanes.step > within_reach[-1].step or (lanes is fastest and not longest.is_folded)
    return longest if gains and longest.run >= _HALF_A_TILE else lanes


def _short_row(axes: list[_Axis], near: list[_Axis], lanes: _Axis) -> list[_Axis]:
    """The near dimensions, unless the only fold is a plain one along the only one: a row anyway."""
    if any(axis.is_group for axis in near) or math.prod(axis.size for axis in near) > _BLOCK:
        return []
    emptied = [a for a in axes[lanes.number + 1 :] if near and a.is_merged and a.size == 1]
    row = [axis for axis in axes if axis in near or axis in emptied]
    has_other_folds = any(a.is_sequential if a in row else a.is_folded for a in axes)
    return row if len(row) > 1 or has_other_folds else []
