"""Runs a pairing's kernels, with the far operand in blocks that stay in the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lossc.runtime.arrays import Library, dense_view
from lossc.runtime.stages import FAR, NEAR, PAIR_SIZES, PAIRED, SO_FAR, UPSTREAM

# Takes a kernel's number, its inputs, the arrays to write into, and its sizes.
Execute = Callable[[int, dict[str, Any], dict[str, Any], dict[str, int]], object]
_BLOCK = 512


class Pairings:
    """Its arrays are matrices, or batches of them."""

    def __init__(self, library: Library, real: str, execute: Execute) -> None:
        self.library, self.real, self.execute = library, real, execute

    def tile(self, kernel: int, near: Any, far: Any, into: Any) -> Any:
        for block in _blocks(far):
            rows = self.library.convert(far[..., block, :], self.real)
            self._run(kernel, {NEAR: near, FAR: rows}, into[..., block])
        return into

    def pull(self, kernel: int, upstream: Any, near: Any, far: Any, total: Any) -> Any:
        """Adds to `total`."""
        for block in _blocks(far):
            rows = far[..., block, :]
            by_columns = [*range(rows.ndim - 2), rows.ndim - 1, rows.ndim - 2]
            rows = self.library.repack(rows, dense_view(self.real, rows.shape, by_columns, None))
            inputs = {UPSTREAM: upstream[..., block], NEAR: near, FAR: rows, SO_FAR: total}
            self._run(kernel, inputs, total)
        return total

    def _run(self, kernel: int, inputs: dict[str, Any], into: Any) -> None:
        if into.ndim == 2:
            inputs, into = {name: array[None] for name, array in inputs.items()}, into[None]
        sizes = *inputs[NEAR].shape[:2], *inputs[FAR].shape[1:]
        self.execute(kernel, inputs, {PAIRED: into}, dict(zip(PAIR_SIZES, sizes, strict=True)))


def _blocks(far: Any) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, far.shape[-2], _BLOCK)]
