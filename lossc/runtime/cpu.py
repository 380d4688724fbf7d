"""Loads and calls kernels on the CPU."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lossc.errors import BuildError, InputError
from lossc.runtime.arrays import Library
from lossc.runtime.kernel import Kernel, Launch
from lossc.runtime.plan import C_ENTRY, Plan

_MOST_THREADS = 256  # a kernel has no more tasks than this
_OUT_OF_MEMORY = 2


class _Threads:
    def __init__(self) -> None:
        asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.count = min(
            int(asked) if asked.isdecimal() and int(asked) else cores or 1, _MOST_THREADS
        )
        self.limit = _MOST_THREADS

    def after_fork(self) -> None:
        """OpenMP's threads do not survive a fork, and the child would wait for them for ever."""
        self.count = self.limit = 1


THREADS = _Threads()
os.register_at_fork(after_in_child=THREADS.after_fork)


def set_num_threads(count: int) -> None:
    """Sets how many threads CPU kernels use. A forked child always uses one."""
    if not hasattr(count, "__index__") or count < 1:
        raise InputError(f"'count' must be a positive integer, not {count!r}")
    THREADS.count = min(operator.index(count), THREADS.limit)


def get_num_threads() -> int:
    """How many threads CPU kernels use."""
    return THREADS.count


@functools.cache
def ffi() -> Any:
    import cffi

    interface = cffi.FFI()
    interface.cdef(f"int {C_ENTRY}(const char *, const uintptr_t *, int64_t *, int);")
    return interface


def open_library(interface: Any, path: Path) -> Any:
    try:
        # Never unloaded: that could take OpenMP away from under its own threads.
        return interface.dlopen(str(path.absolute()), os.RTLD_NOW | os.RTLD_NODELETE)
    except OSError as error:
        raise BuildError(f"cannot load a built kernel: {error}") from None


class CpuKernel(Kernel):
    def __init__(self, plan: Plan, path: Path) -> None:
        super().__init__(plan)
        self._library = open_library(ffi(), path)
        self.entry = getattr(self._library, C_ENTRY)

    def bind(self, words: bytes, values: Mapping[str, Any], device: int | None) -> Launch:
        entry, new = self.entry, ffi().new
        faults_type = ffi().typeof(f"int64_t[{len(self.plan.faults)}]")

        def launch(addresses: list[int], library: Library, like: Any) -> list[int] | None:
            faults = new(faults_type)
            status = entry(words, addresses, faults, THREADS.count)
            if status == _OUT_OF_MEMORY:
                raise MemoryError("there is not enough memory for the kernel's temporaries")
            return list(faults) if status else None

        return launch
