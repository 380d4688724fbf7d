"""Memory for large CPU results and temporaries, taken from earlier ones that were dropped.

Having the system zero fresh pages takes a third as long as a kernel, at every step of a training
loop. A dropped block stays mapped, but the system may take its pages back whenever it wants them.
"""

from __future__ import annotations

import contextlib
import mmap
from collections import deque
from typing import Any

import numpy as np

SMALLEST_BYTES = 2**21  # below this, malloc recycles well enough
_HUGE_PAGE = 2**21
_dropped: deque[mmap.mmap] = deque(maxlen=8)


def _advise(memory: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # advice that this system does not take
        memory.madvise(getattr(mmap, advice))


class _Lease:
    """The base of an array. It ends with the last view of that array."""

    def __init__(self, memory: mmap.mmap, size: int) -> None:
        self.memory, start = memory, np.frombuffer(memory, np.uint8).ctypes.data
        data = start + -start % _HUGE_PAGE, False
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}

    def __del__(self, dropped: deque[mmap.mmap] = _dropped, advise: Any = _advise) -> None:
        advise(self.memory, "MADV_FREE")
        dropped.append(self.memory)


def allocate(size: int) -> np.ndarray[Any, Any]:
    """Uninitialised bytes. If no dropped block fits, all are let go before more is mapped."""
    length = (-(-size // _HUGE_PAGE) + 1) * _HUGE_PAGE
    for memory in list(_dropped):
        if len(memory) == length:
            with contextlib.suppress(ValueError, IndexError):  # another thread was quicker
                _dropped.remove(memory)
                return np.asarray(_Lease(memory, size))
    release_memory()
    try:
        memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    _advise(memory, "MADV_HUGEPAGE")
    return np.asarray(_Lease(memory, size))


def release_memory() -> None:
    """Unmaps the blocks that lossc keeps from dropped results."""
    _dropped.clear()
