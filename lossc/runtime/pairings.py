"""Runs a pairing's kernels, with the far operand in blocks that stay in the cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lossc.runtime.arrays import Library, dense_view
from lossc.runtime.partners import Share, shares
from lossc.runtime.stages import (
    FAR,
    NEAR,
    PAIR_SIZES,
    PAIRED,
    SO_FAR,
    UPSTREAM,
    PairForm,
    part_name,
)

Arrays = dict[str, Any]
# Takes a kernel's number, its inputs, the arrays to write into, and its sizes.
Execute = Callable[[int, Arrays, Arrays, dict[str, int]], object]
_BLOCK = _STRETCH = 1024
_DEVICE_CELLS = 2**22


class Pairings:
    """Its arrays are matrices, or batches of them. An operand's slots lie side by side."""

    def __init__(
        self, library: Library, real: str, forms: Sequence[PairForm], execute: Execute
    ) -> None:
        self.library, self.real, self.forms, self.execute = library, real, forms, execute

    def tile(self, kernel: int, near: Any, far: Any, into: Any) -> Any:
        near, far, tile = _as_batches(near, far, into)
        stretches = _stretches(near.shape[-1] // self._form(kernel).near_slots)
        for columns in _blocks(far):
            others = self.library.convert(far[:, columns], self.real)
            if len(stretches) == 1:
                self._tile(kernel, near, others, tile[..., columns], *stretches)
                continue
            for rows in _blocks(near):
                part = tile[:, rows, columns]
                total = np.zeros(part.shape)
                with np.errstate(all="ignore"):
                    for terms in stretches:
                        self._tile(kernel, near[:, rows], others, part, terms)
                        total += np.asarray(part)
                    np.asarray(part)[...] = total
        return into

    def _tile(self, kernel: int, near: Any, far: Any, tile: Any, terms: slice) -> None:
        form = self._form(kernel)
        own = _slots(NEAR, near, form.near_slots, 0, terms)
        for halves in _halves(slice(0, far.shape[1]), form.halves):
            inputs, out = dict(own), {}
            for half, some in enumerate(halves):
                inputs |= _slots(FAR, far[:, some], form.far_slots, half, terms)
                out[part_name(PAIRED, 0, half)] = tile[..., some]
            self._run(kernel, inputs, out)

    def pull(self, kernel: int, upstream: Any, near: Any, far: Any, total: Any) -> Any:
        """Adds to `total`."""
        for share in shares(self.library, Share(*_as_batches(upstream, near, far, total))):
            self._pull(kernel, *share)
        return total

    def _pull(self, kernel: int, upstream: Any, near: Any, far: Any, sums: Any) -> None:
        form = self._form(kernel)
        launches = [
            (halves, *_near_parts(form, near, sums, halves))
            for terms in _stretches(near.shape[-1] // form.near_slots)
            for halves in _halves(terms, form.halves)
        ]
        for block in _blocks(far):
            rows = far[:, block]
            rows = self.library.repack(rows, dense_view(self.real, rows.shape, (0, 2, 1), None))
            for halves, own, out in launches:
                inputs = own | {UPSTREAM: upstream[..., block]}
                for half, terms in enumerate(halves):
                    inputs |= _slots(FAR, rows, form.far_slots, half, terms)
                self._run(kernel, inputs, out)

    def _form(self, kernel: int) -> PairForm:
        """A package may list none."""
        return self.forms[kernel] if self.forms else PairForm()

    def _run(self, kernel: int, inputs: Arrays, out: Arrays) -> None:
        sizes = *inputs[NEAR].shape[:2], *inputs[FAR].shape[1:]
        self.execute(kernel, inputs, out, dict(zip(PAIR_SIZES, sizes, strict=True)))


class DevicePairings(Pairings):
    """A GPU's kernels make their own blocks, and read the operands as they are."""

    def tile(self, kernel: int, near: Any, far: Any, into: Any) -> Any:
        near, far, tile = _as_batches(near, far, into)
        self._tile(
            kernel, near, far, tile, slice(0, near.shape[-1] // self._form(kernel).near_slots)
        )
        return into

    def pull(self, kernel: int, upstream: Any, near: Any, far: Any, total: Any) -> Any:
        upstream, near, far, sums = _as_batches(upstream, near, far, total)
        form = self._form(kernel)
        for batch, rows, terms in _device_parts(near, form.near_slots):
            own, out = _near_parts(form, near[batch, rows], sums[batch, rows], [terms])
            inputs = own | _slots(FAR, far[batch], form.far_slots, 0, terms)
            self._run(kernel, inputs | {UPSTREAM: upstream[batch, rows]}, out)
        return total


def _device_parts(near: Any, slots: int) -> Iterator[tuple[slice, ...]]:
    """Of a gradient's batch, rows and terms, since a pull holds its sums in float64."""
    (batch, rows, width), cells = near.shape, _DEVICE_CELLS // slots
    terms = max(min(width // slots, max(cells // max(rows, 1), _STRETCH)), 1)
    steps = max(cells // terms // max(rows, 1), 1), max(cells // terms, 1), terms
    return itertools.product(*map(_cut, (batch, rows, width // slots), steps))


def _near_parts(form: PairForm, near: Any, sums: Any, halves: list[slice]) -> tuple[Arrays, Arrays]:
    """What a pull's kernel reads at the near rows, and what it writes."""
    own, out = Arrays(), Arrays()
    for half, terms in enumerate(halves):
        own |= _slots(NEAR, near, form.near_slots, half, terms)
        own |= _slots(SO_FAR, sums, form.near_slots, half, terms)
        out |= _slots(PAIRED, sums, form.near_slots, half, terms)
    return own, out


def _as_batches(*arrays: Any) -> list[Any]:
    return [array[None] if array.ndim == 2 else array for array in arrays]


def _cut(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _blocks(far: Any) -> list[slice]:
    return _cut(far.shape[1], _BLOCK)


def _stretches(terms: int) -> list[slice]:
    """Each far row reads all the near ones again, so long rows go a stretch at a time."""
    step = _STRETCH if terms > 2 * _STRETCH else max(terms, 1)
    return _cut(terms, step) or [slice(0, 0)]


def _halves(whole: slice, count: int) -> Iterator[list[slice]]:
    """Equal parts for each launch. All parts of a second one are the odd place that is left."""
    length, is_odd = divmod(whole.stop - whole.start, count)
    if length:
        starts = (whole.start + part * length for part in range(count))
        yield [slice(start, start + length) for start in starts]
    if is_odd:
        yield [slice(whole.stop - 1, whole.stop)] * count


def _slots(name: str, array: Any, count: int, half: int, terms: slice) -> Arrays:
    width, first, end = array.shape[-1] // count, terms.start, terms.stop
    return {
        part_name(name, slot, half): array[..., slot * width + first : slot * width + end]
        for slot in range(count)
    }
