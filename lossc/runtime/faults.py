"""Words the faults that a kernel found in the data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lossc.errors import InputError
from lossc.runtime.arrays import Library
from lossc.runtime.binding import Binding
from lossc.runtime.formula import extent
from lossc.runtime.plan import NO_FAULT, Plan
from lossc.runtime.sections import in_its_input
from lossc.runtime.strides import Pieces
from lossc.runtime.variant import SHARD_OFFSET

_USUAL_PADDING = -100


def first_fault(
    plan: Plan,
    witnesses: list[int] | None,
    binding: Binding,
    values: Mapping[str, Any],
    pieces: Mapping[str, Pieces],
    library: Library,
    arrays: Mapping[str, Any],
) -> InputError | None:
    for report, witness in zip(plan.faults, witnesses or (), strict=False):
        if witness == NO_FAULT:
            continue
        message = report.message
        if report.size is not None:
            size = extent(report.size, values)
            message += (
                f"; the valid range is [0, {size}), 0 to {size - 1}" if size else ", which is empty"
            )
        if report.culprit is None:
            return InputError(message + ("" if report.size is None else f", and it is {witness}"))
        position = _position(binding, values, pieces, report.culprit, witness)
        if position is None:  # its owner has the same witness, and says so
            continue
        name, position = in_its_input(binding.signature, report.culprit, position, values)
        value = library.element(arrays[name], position)
        where = f"[{', '.join(map(str, position))}]" if position else ""
        if value == _USUAL_PADDING and report.size is not None:
            message += ". Leave padding out with 'where' or 'if': a zero factor excuses no read"
        return InputError(f"{name}{where} is {value}: {message}")
    return None


def _position(
    binding: Binding, values: Mapping[str, Any], pieces: Mapping[str, Pieces], name: str, flat: int
) -> tuple[int, ...] | None:
    """Where the kernel's flat position is in the caller's array; None if in another's share."""
    array = binding.placed[name]
    position = [0] * len(array.view.shape)
    for dim, axes in reversed(list(zip(array.dims, array.axes, strict=True))):
        flat, place = divmod(flat, max(extent(dim.size, values), 1))
        if binding.shard and dim.text == binding.shard.dim:
            place -= values[SHARD_OFFSET]
            if not 0 <= place < binding.values[dim.text]:
                return None
        order = pieces[dim.text].order if dim.text in pieces else range(len(axes))
        for axis in reversed([axes[number] for number in order]):
            place, position[axis] = divmod(place, max(array.view.shape[axis], 1))
    if name not in binding.signature.by_name:  # a section, which never broadcasts
        return tuple(position)
    own = binding.views[name].shape if name in binding.views else ()
    return tuple(
        i % max(n, 1) for i, n in zip(position[len(position) - len(own) :], own, strict=True)
    )
