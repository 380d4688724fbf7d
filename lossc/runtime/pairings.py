"""Runs a pairing's kernels, with the far operand in blocks that stay in the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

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
_BLOCK = 1024


class Pairings:
    """Its arrays are matrices, or batches of them. An operand's slots lie side by side."""

    def __init__(
        self, library: Library, real: str, forms: Sequence[PairForm], execute: Execute
    ) -> None:
        self.library, self.real, self.forms, self.execute = library, real, forms, execute

    def tile(self, kernel: int, near: Any, far: Any, into: Any) -> Any:
        form, (near, far, tile) = self._form(kernel), _as_batches(near, far, into)
        own = _slots(NEAR, near, form.near_slots)
        for block in _blocks(far):
            rows = self.library.convert(far[:, block], self.real)
            for halves in _halves(rows.shape[1], form.halves):
                inputs, out = dict(own), {}
                for half, some in enumerate(halves):
                    inputs |= _slots(FAR, rows[:, some], form.far_slots, half)
                    out[part_name(PAIRED, 0, half)] = tile[..., block][..., some]
                self._run(kernel, inputs, out)
        return into

    def pull(self, kernel: int, upstream: Any, near: Any, far: Any, total: Any) -> Any:
        """Adds to `total`."""
        for share in shares(self.library, Share(*_as_batches(upstream, near, far, total))):
            self._pull(kernel, *share)
        return total

    def _pull(self, kernel: int, upstream: Any, near: Any, far: Any, sums: Any) -> None:
        form, launches = self._form(kernel), []
        for halves in _halves(near.shape[-1] // form.near_slots, form.halves):
            own, out = Arrays(), Arrays()
            for half, terms in enumerate(halves):
                own |= _slots(NEAR, near, form.near_slots, half, terms)
                own |= _slots(SO_FAR, sums, form.near_slots, half, terms)
                out |= _slots(PAIRED, sums, form.near_slots, half, terms)
            launches.append((halves, own, out))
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


def _as_batches(*arrays: Any) -> list[Any]:
    return [array[None] if array.ndim == 2 else array for array in arrays]


def _blocks(far: Any) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, far.shape[1], _BLOCK)]


def _halves(size: int, count: int) -> Iterator[list[slice]]:
    """Equal parts for each launch. All parts of a second one are the odd place that is left."""
    if length := size // count:
        yield [slice(part * length, (part + 1) * length) for part in range(count)]
    if size % count:
        yield [slice(size - 1, size)] * count


def _slots(name: str, array: Any, count: int, half: int = 0, terms: slice | None = None) -> Arrays:
    width = array.shape[-1] // count
    first, end, _ = (terms or slice(width)).indices(width)
    return {
        part_name(name, slot, half): array[..., slot * width + first : slot * width + end]
        for slot in range(count)
    }
