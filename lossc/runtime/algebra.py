"""The array operations between a staged call's kernels, done by the arrays' own library."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lossc.runtime.arrays import ITEM_BYTES, dense_view

if TYPE_CHECKING:
    from lossc.runtime.arrays import Library

FOLDS = {"sum": "add", "max": "maximum", "min": "minimum", "peak": "fmax"}
_TERMS_A_BLOCK = 2**12


def _halves(count: int) -> tuple[slice, slice]:
    return slice(count // 2), slice(count // 2, count)


class Block(NamedTuple):
    start: Any  # JAX traces it
    size: int


class Algebra:
    """For libraries that work like NumPy. Callers use what a method gives, so it may be a copy."""

    can_skip_rows = True  # False where finding them would wait for a device
    copies = 1  # of a tile that exist at once
    wide = "float64"  # the type in which chunks' parts of a sum are added

    def __init__(self, library: Library, xp: Any) -> None:
        self.library, self.xp = library, xp

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        device = self.library.view(like).device
        return self.library.empty(dense_view(dtype, shape, range(len(shape)), device), like)

    def assign(self, array: Any, where: Any, value: Any) -> Any:
        array[where] = value
        return array

    def end_chunk(self, results: Iterable[Any]) -> None:
        """For a library that orders operations by itself, and would start all chunks at once."""

    def after_last_chunk(self, array: Any) -> Any:
        return array

    def standalone(self, array: Any) -> Any:
        """A result, which its library must not take for a view."""
        return array

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.transpose(axes)

    def arange(self, count: int, like: Any) -> Any:
        return self.library.adopt(np.arange(count, dtype=np.int32), like)

    def nonzero(self, mask: Any) -> Any:
        return self.library.convert(self.xp.where(mask)[0], "int32")

    def fold(self, op: str, total: Any, part: Any) -> Any:
        return getattr(self.xp, FOLDS[op])(total, part, out=total)

    def sums_under_one_peak(self, parts: list[tuple[Any, Any, Any]]) -> tuple[Any, Any]:
        """Joins two parts of a logsumexp: (peak, the sum below it, the terms that reach it)."""
        xp, all_others, all_ties = self.xp, 0, 0
        highest = xp.fmax(parts[0][0], parts[1][0])
        for peak, others, ties in parts:
            with np.errstate(all="ignore"):
                lowered = (others + ties) * xp.exp(peak - highest)
            all_others = all_others + xp.where(peak == highest, others, lowered)
            all_ties = all_ties + xp.where(peak == highest, ties, 0)
        return all_others, all_ties

    def over_blocks(
        self, total: Any, count: int, size: int, add: Callable[[Any, Block], Any]
    ) -> Any:
        for start in range(0, count, size):
            total = add(total, Block(start, size))
        return total

    def take(self, array: Any, block: Block, axis: int) -> Any:
        """The axis counts from the end."""
        cut = slice(block.start, block.start + block.size)
        return array[(..., cut, *[slice(None)] * (-1 - axis))]

    def multiply(self, a: Any, b: Any, into: Any, adds: bool, scratch: int) -> Any:
        """`into` = a @ b, or += with `adds`, in blocks that need at most `scratch` bytes besides."""
        dtype = self.library.dtype(into)
        if self.is_native(a, b, into, adds):
            return self.native(a, b, into, adds)
        (m, k), n, batch = a.shape[-2:], b.shape[-1], math.prod(a.shape[:-2])
        copied = [math.prod(x.shape) for x in (a, b) if self.library.dtype(x) != dtype]
        size = (sum(copied) + math.prod(into.shape) * adds) * ITEM_BYTES[dtype]
        if size <= scratch or (batch == 1 and max(m, k, n) <= 16):
            a, b = self.library.convert(a, dtype), self.library.convert(b, dtype)
            if self.is_native(a, b, into, adds):
                return self.native(a, b, into, adds)
            into += a @ b
        elif batch > 1:
            for half in _halves(batch):
                self.multiply(a[half], b[half], into[half], adds, scratch)
        elif m >= max(k, n):
            for rows in _halves(m):
                self.multiply(a[..., rows, :], b, into[..., rows, :], adds, scratch)
        elif n >= k:
            for columns in _halves(n):
                self.multiply(a, b[..., columns], into[..., columns], adds, scratch)
        else:
            for terms, is_added in zip(_halves(k), (adds, True), strict=True):
                self.multiply(a[..., terms], b[..., terms, :], into, is_added, scratch)
        return into

    def multiply_in_blocks(self, a: Any, b: Any, into: Any, scratch: int) -> Any:
        """`into` = a @ b, with float64 subtotals: like terms lose digits in one long float32 sum."""
        is_long = a.shape[-1] > 2 * _TERMS_A_BLOCK and self.library.dtype(into) == "float32"
        if not is_long or self.library.view(into).device is not None:
            return self.multiply(a, b, into, False, scratch)
        shape = tuple(into.shape)
        if 2 * math.prod(shape) * ITEM_BYTES["float64"] > scratch and max(shape) > 16:
            axis = shape.index(max(shape))
            for half in _halves(shape[axis]):
                cut = (*[slice(None)] * axis, half)
                left = a if axis == len(shape) - 1 else a[cut]
                right = b if axis == len(shape) - 2 else b[cut]
                self.multiply_in_blocks(left, right, into[cut], scratch)
            return into
        total = self.assign(self.empty(shape, "float64", into), ..., 0)
        with np.errstate(all="ignore"):
            for start in range(0, a.shape[-1], _TERMS_A_BLOCK):
                block = slice(start, start + _TERMS_A_BLOCK)
                total += self.multiply(a[..., block], b[..., block, :], into, False, scratch // 2)
            return self.assign(into, ..., total)

    def is_native(self, a: Any, b: Any, into: Any, adds: bool) -> bool:
        return bool(a.dtype == b.dtype == into.dtype) and not adds

    def native(self, a: Any, b: Any, into: Any, adds: bool) -> Any:
        if self.xp is np and a.shape == b.swapaxes(-1, -2).shape and np.may_share_memory(a, b):
            a = a.copy()  # NumPy's shortcut for a @ a.T takes three times as long
        with np.errstate(all="ignore"):
            return self.xp.matmul(a, b, out=into)
