"""Finds the sections of packed inputs in a call's arrays.

An input is *packed* if the spec reads it only in slices and reshapes, as it reads `x[N, 2 * D]` for
a mean and a variance. A kernel takes each such *section*, and its gradient, as an array of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from lossc.runtime.arrays import View
from lossc.runtime.grids import flattened
from lossc.runtime.plan import Plan
from lossc.runtime.runs import filled_sizes, in_numbers
from lossc.runtime.signature import Section, Signature
from lossc.runtime.strides import Placed
from lossc.runtime.variant import Pullback, Request, Variant, subject


def _of_input(signature: Signature, name: str) -> list[Section]:
    return [section for section in signature.sections if section.of == name]


def fill_their_inputs(
    unpacked: Signature, placed: Mapping[str, Placed], values: Mapping[str, Any]
) -> bool:
    """Only then is every read in range, and every element of a gradient written once."""
    for name in {section.of for section in unpacked.sections}:
        array, sizes = placed[name], filled_sizes(_of_input(unpacked, name), values)
        if not sizes or any(array.view.shape[array.axes[d][0]] != n for d, n in sizes.items()):
            return False
    return True


def section_names(unpacked: Signature, names: Iterable[str]) -> dict[str, str]:
    """The arrays that stand for these, each with the one that it lies in."""
    return {
        name.removesuffix(subject(name)) + own: name
        for name in names
        for own in [each.name for each in _of_input(unpacked, subject(name))] or [subject(name)]
    }


def place_sections(
    unpacked: Signature, placed: Mapping[str, Placed], values: Mapping[str, Any]
) -> dict[str, Placed]:
    if unpacked.grid:
        return {name: flattened(unpacked.grid, array) for name, array in placed.items()}
    sections, found = {section.name: section for section in unpacked.sections}, {}
    for name, whole in section_names(unpacked, placed).items():
        section = sections.get(subject(name))
        found[name] = _place(unpacked, section, placed[whole], values) if section else placed[whole]
    return found


def _place(
    unpacked: Signature, section: Section, whole: Placed, values: Mapping[str, Any]
) -> Placed:
    offset, view = 0, whole.view
    dims: list[list[tuple[int, int]]] = []  # the size and stride of each one's axes
    for run, axes in zip(section.runs, whole.axes, strict=True):
        if run is None:
            dims.append([(view.shape[axis], view.strides[axis]) for axis in axes])
            continue
        (start, parts), stride = in_numbers(run, values), view.strides[axes[0]]
        dims += [[(size, step * stride * (size > 1))] for size, step in parts]
        offset += start * stride
    flat, numbers = [axis for dim in dims for axis in dim], itertools.count()
    return Placed(
        View(view.dtype, tuple(n for n, _ in flat), tuple(step for _, step in flat), view.device),
        unpacked.by_name[section.name].dims or (),
        [tuple(next(numbers) for _ in dim) for dim in dims],
        offset,
    )


def in_its_input(
    signature: Signature, name: str, position: tuple[int, ...], values: Mapping[str, Any]
) -> tuple[str, tuple[int, ...]]:
    """An element of an input or of a section, as the caller knows it."""
    unpacked = signature.unpacked
    section = next((s for s in unpacked.sections if s.name == name), None) if unpacked else None
    if not (section and unpacked):
        return name, position
    spare, places = len(position) - len(unpacked.by_name[name].dims or ()), iter(position)
    found: list[int] = []
    for dim, run in zip(signature.by_name[section.of].dims or (), section.runs, strict=True):
        if run:
            start, parts = in_numbers(run, values)
            found.append(start + sum(step * next(places) for _, step in parts))
        else:
            found += itertools.islice(places, 1 + spare * dim.is_group)
    return section.of, tuple(found)


def in_sections(signature: Signature, variant: Variant) -> tuple[Signature, Variant]:
    """What the compiler makes of a variant that `unpacks`: an ordinary one, of another signature."""
    if not (variant.unpacks and (unpacked := signature.unpacked)):
        return signature, variant

    def names(wholes: Iterable[str]) -> tuple[str, ...]:
        return tuple(section_names(unpacked, wholes))

    request, dtypes = variant.request, dict(variant.dtypes)
    pullbacks = tuple(Pullback(names(each.of), names(each.wrt)) for each in request.pullbacks)
    return unpacked, replace(
        variant,
        request=Request(request.reduction, names(request.results), pullbacks),
        dtypes=tuple((n, dtypes[whole]) for n, whole in section_names(unpacked, dtypes).items()),
        unpacks=False,
    )


def in_whole_arrays(unpacked: Signature, variant: Variant, plan: Plan) -> Plan:
    """The plan of `in_sections`, for a caller who has the packed arrays."""
    wholes = section_names(unpacked, [*dict(variant.dtypes), *variant.request.results])
    arguments = tuple(dict.fromkeys(wholes[name] for name in plan.arguments))
    return replace(
        plan,
        arguments=arguments,
        pointers=tuple((name, arguments.index(wholes[name])) for name in plan.arguments),
        results={wholes[name]: dtype for name, dtype in plan.results.items()},
        overwrites=tuple(pair for pair in plan.overwrites if all(wholes[n] == n for n in pair)),
    )
