"""Loads and launches kernels on a CUDA device, without waiting for it."""

from __future__ import annotations

import contextlib
import contextvars
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lossc.runtime import driver as cuda
from lossc.runtime.arrays import Library, View
from lossc.runtime.kernel import Kernel, Launch, Pointers, pointed
from lossc.runtime.plan import Plan
from lossc.runtime.teams import Launches

_CHECKING = contextvars.ContextVar("checking", default=False)
_WORD = struct.Struct("Q")


class CudaKernel(Kernel):
    def __init__(self, plan: Plan, path: Path) -> None:
        super().__init__(plan, path)
        self.cubin = path.read_bytes()
        self._modules: dict[int, int] = {}
        self._functions: dict[tuple[int, str], int] = {}

    def function(self, context: int, name: str, device: int) -> int:
        if (context, name) not in self._functions:
            driver = cuda.driver()
            if context not in self._modules:
                self._modules[context] = driver.get("cuModuleLoadData", self.cubin)
            self._functions[context, name] = driver.function(self._modules[context], name, device)
        return self._functions[context, name]

    def bind(
        self, words: bytes, values: Mapping[str, Any], device: int | None, pointers: Pointers
    ) -> Launch:
        assert device is not None
        return BoundCuda(self, words, values, device, pointers)


class BoundCuda:
    def __init__(
        self,
        kernel: CudaKernel,
        words: bytes,
        values: Mapping[str, Any],
        device: int,
        pointers: Pointers,
    ) -> None:
        self.kernel, self.words, self.device, self.pointers = kernel, words, device, pointers
        self.driver = driver = cuda.driver()
        limits = driver.shared_bytes(device), driver.processors(device), driver.has_clusters(device)
        self.launches = Launches(kernel.plan, values, *limits)
        self.workspace = View("uint8", (self.launches.workspace_bytes,), (1,), device)
        self._allocate: Callable[[Any], Any] | None = None
        count = len(pointers or kernel.plan.arguments) + 2 * len(self.launches.slots)
        self._addresses = struct.Struct(f"{count}Q")
        self._tail = struct.pack(f"{len(self.launches.tail)}Q", *self.launches.tail)
        self._launchers: dict[int, list[cuda.Launcher]] = {}  # for each context

    def __call__(
        self, addresses: list[int], library: Library, like: Any, is_wanted: int = 0
    ) -> list[int] | None:
        # The library's allocator reuses this only for work that follows on the same stream.
        self._allocate = self._allocate or library.allocator(self.workspace)
        workspace, stream = self._allocate(like), library.stream(like)
        self.enqueue(addresses, library.address(workspace), stream, self.device, is_wanted)
        if self.kernel.plan.faults and not is_wanted and is_checking():
            with self.driver.context(self.device):
                self.driver.call("cuStreamSynchronize", stream)
            return self.witnesses(library.address(workspace))
        return None

    def enqueue(
        self, addresses: list[int], workspace: int, stream: int, device: int, is_wanted: int = 0
    ) -> None:
        """With `is_wanted`, the address of a flag, the device does the work only if that is set."""
        driver, numbers = self.driver, list(pointed(addresses, self.pointers))
        for offset, slots in zip(self.launches.offsets, self.launches.slots, strict=True):
            numbers += workspace + offset, slots
        fields = self.words, self._addresses.pack(*numbers), self._tail, _WORD.pack(is_wanted)
        block = driver.ffi.from_buffer(b"".join(fields))
        with driver.context(device) as context:
            for launch in self._launchers.get(context) or self._load(context, device):
                launch(stream, block)

    def _load(self, context: int, device: int) -> list[cuda.Launcher]:
        launchers = [
            self.driver.launcher(self.kernel.function(context, step.function, device), step)
            for step in self.launches.steps
        ]
        return self._launchers.setdefault(context, launchers)

    def witnesses(self, workspace: int) -> list[int]:
        found, cell = [], self.driver.ffi.new("int64_t *")
        with self.driver.context(self.device):
            for fault in self.kernel.plan.faults:
                source = workspace + self.launches.offsets[fault.temporary]
                self.driver.call("cuMemcpyDtoH_v2", cell, source, 8)
                found.append(int(cell[0]))
        return found


def is_checking() -> bool:
    """True if calls on a device are to wait for it, and raise on bad data."""
    return _CHECKING.get() or os.environ.get("LOSSC_CHECK", "0") not in ("", "0")


@contextlib.contextmanager
def checking() -> Iterator[None]:
    token = _CHECKING.set(True)
    try:
        yield
    finally:
        _CHECKING.reset(token)
