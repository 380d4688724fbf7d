"""The array operations between a staged call's kernels, done by the arrays' own library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lossc.runtime.arrays import ITEM_BYTES, dense_view

if TYPE_CHECKING:
    from lossc.runtime.arrays import Library

FOLDS = {"sum": "add", "max": "maximum", "min": "minimum", "peak": "fmax"}


class Algebra:
    """For libraries that work like NumPy. Callers use what a method gives, so it may be a copy."""

    can_skip_rows = True  # False where finding them would wait for a device
    wide = "float64"  # the type in which chunks' parts of a sum are added

    def __init__(self, library: Library, xp: Any) -> None:
        self.library, self.xp = library, xp

    def empty(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        device = self.library.view(like).device
        return self.library.empty(dense_view(dtype, shape, range(len(shape)), device), like)

    def assign(self, array: Any, where: Any, value: Any) -> Any:
        array[where] = value
        return array

    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.transpose(axes)

    def arange(self, count: int, like: Any) -> Any:
        return self.library.adopt(np.arange(count, dtype=np.int32), like)

    def nonzero(self, mask: Any) -> Any:
        return self.library.convert(self.xp.where(mask)[0], "int32")

    def fold(self, op: str, total: Any, part: Any) -> Any:
        return getattr(self.xp, FOLDS[op])(total, part, out=total)

    def multiply(self, a: Any, b: Any, into: Any, adds: bool, scratch: int) -> Any:
        """`into` = a @ b, or += with `adds`, in blocks that need at most `scratch` bytes besides."""
        dtype = self.library.dtype(into)
        if self.is_native(a, b, into, adds):
            return self.native(a, b, into, adds)
        (m, k), n = a.shape, b.shape[1]
        copied = [x.shape[0] * x.shape[1] for x in (a, b) if self.library.dtype(x) != dtype]
        if (sum(copied) + m * n * adds) * ITEM_BYTES[dtype] <= scratch or max(m, k, n) <= 16:
            a, b = self.library.convert(a, dtype), self.library.convert(b, dtype)
            if self.is_native(a, b, into, adds):
                return self.native(a, b, into, adds)
            into += a @ b
        elif m >= max(k, n):
            for rows in (slice(m // 2), slice(m // 2, m)):
                self.multiply(a[rows], b, into[rows], adds, scratch)
        elif n >= k:
            for columns in (slice(n // 2), slice(n // 2, n)):
                self.multiply(a, b[:, columns], into[:, columns], adds, scratch)
        else:
            self.multiply(a[:, : k // 2], b[: k // 2], into, adds, scratch)
            self.multiply(a[:, k // 2 :], b[k // 2 :], into, True, scratch)
        return into

    def is_native(self, a: Any, b: Any, into: Any, adds: bool) -> bool:
        return bool(a.dtype == b.dtype == into.dtype) and not adds

    def native(self, a: Any, b: Any, into: Any, adds: bool) -> Any:
        with np.errstate(all="ignore"):
            return self.xp.matmul(a, b, out=into)
