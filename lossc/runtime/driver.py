"""The few calls of the CUDA driver that lossc needs.

PyCUDA cannot launch on another library's stream, so loading and launching go to libcuda directly.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lossc.errors import BuildError
from lossc.runtime.teams import Step

Launcher = Callable[[int, Any], None]
CURRENT_CONTEXT = -1  # in place of a device's number

_DECLARATIONS = """
typedef uintptr_t handle;
int cuInit(unsigned);
int cuGetErrorString(int, const char **);
int cuDeviceGet(int *, int);
int cuDeviceGetAttribute(int *, int, int);
int cuDevicePrimaryCtxRetain(handle *, int);
int cuCtxGetCurrent(handle *);
int cuCtxGetId(handle, unsigned long long *);
int cuCtxGetDevice(int *);
int cuCtxPushCurrent_v2(handle);
int cuCtxPopCurrent_v2(handle *);
int cuModuleLoadData(handle *, const char *);
int cuModuleGetFunction(handle *, handle, const char *);
int cuFuncSetAttribute(handle, int, int);
int cuLaunchKernel(handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   handle, void **, void **);
typedef struct { int64_t id; unsigned x, y, z, unused[13]; } attribute;
typedef struct {
  unsigned blocks[3], threads[3], shared_bytes;
  handle stream;
  attribute *attributes;
  unsigned attribute_count;
} configuration;
int cuLaunchKernelEx(configuration *, handle, void **, void **);
int cuStreamSynchronize(handle);
int cuMemcpyDtoH_v2(void *, uint64_t, size_t);
"""
# Of CUdevice_attribute
_PROCESSORS, _MAJOR, _MINOR, _MOST_SHARED_BYTES, _HAS_CLUSTERS = 16, 75, 76, 97, 120
_CLUSTER_SHAPE = 4  # CUlaunchAttributeID
_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_FEWEST_FOR_CLUSTERS = 64  # multiprocessors; a small card or partition may hold no whole cluster
_STATIC_SHARED_BYTES = 2048  # more than any kernel declares


class Driver:
    def __init__(self, library: str) -> None:
        import cffi

        self.ffi: Any = cffi.FFI()
        self.ffi.cdef(_DECLARATIONS)
        try:
            self.library: Any = self.ffi.dlopen(library)
        except OSError as error:
            raise BuildError(f"cannot load the CUDA driver: {error}") from None
        self._primary_contexts: dict[int, int] = {}
        self.call("cuInit", 0)

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self.library, name)(*args):
            text = self.ffi.new("const char **")
            self.library.cuGetErrorString(status, text)
            cause = self.ffi.string(text[0]).decode() if text[0] else f"error {status}"
            raise BuildError(f"the CUDA driver's {name} failed: {cause}")

    def get(self, name: str, *args: Any, ctype: str = "handle *") -> int:
        result = self.ffi.new(ctype)
        self.call(name, result, *args)
        return int(result[0])

    def _device(self, device: int) -> int:
        if device == CURRENT_CONTEXT:
            return self.get("cuCtxGetDevice", ctype="int *")
        return self.get("cuDeviceGet", device, ctype="int *")

    def _attribute(self, attribute: int, device: int) -> int:
        return self.get("cuDeviceGetAttribute", attribute, self._device(device), ctype="int *")

    def architecture(self, device: int) -> str:
        return f"sm_{self._attribute(_MAJOR, device)}{self._attribute(_MINOR, device)}"

    def processors(self, device: int) -> int:
        return self._attribute(_PROCESSORS, device)

    def has_clusters(self, device: int) -> bool:
        is_large = self.processors(device) >= _FEWEST_FOR_CLUSTERS
        return is_large and bool(self._attribute(_HAS_CLUSTERS, device))

    def shared_bytes(self, device: int) -> int:
        """The dynamic shared memory that a block may have."""
        return self._attribute(_MOST_SHARED_BYTES, device) - _STATIC_SHARED_BYTES

    def context_id(self) -> int:
        """Of the current one. Unlike its handle, no later context gets the same."""
        found = self.ffi.new("unsigned long long *")
        self.call("cuCtxGetId", self.get("cuCtxGetCurrent"), found)
        return int(found[0])

    def context(self, device: int) -> contextlib.AbstractContextManager[int]:
        """Makes the device's primary context current, as a thread may have none, and gives a key for it."""
        if device == CURRENT_CONTEXT:
            return contextlib.nullcontext(self.context_id())
        current = self.get("cuCtxGetCurrent")
        if device not in self._primary_contexts:
            self._primary_contexts[device] = self.get(
                "cuDevicePrimaryCtxRetain", self._device(device)
            )
        wanted = self._primary_contexts[device]
        return contextlib.nullcontext(current) if wanted == current else self._pushed(wanted)

    @contextlib.contextmanager
    def _pushed(self, wanted: int) -> Iterator[int]:
        self.call("cuCtxPushCurrent_v2", wanted)
        try:
            yield wanted
        finally:
            self.get("cuCtxPopCurrent_v2")

    def function(self, module: int, name: str, device: int) -> int:
        function = self.get("cuModuleGetFunction", module, name.encode())
        self.call(
            "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, self.shared_bytes(device)
        )
        return function

    def launcher(self, function: int, step: Step) -> Launcher:
        """Takes a stream and the parameter block."""
        ffi, call = self.ffi, self.call
        blocks, threads = (step.blocks, 1, 1), (step.team, step.teams, 1)
        shape, sweep = (*blocks, *threads, step.shared_bytes), ffi.new("int *", step.sweep)
        cluster = ffi.new("attribute *", [_CLUSTER_SHAPE, step.slices, 1, 1])

        def plainly(stream: int, block: Any) -> None:
            call("cuLaunchKernel", function, *shape, stream, [block, sweep], ffi.NULL)

        def in_clusters(stream: int, block: Any) -> None:
            fields = [blocks, threads, step.shared_bytes, stream, cluster, 1]
            call("cuLaunchKernelEx", [fields], function, [block, sweep], ffi.NULL)

        return in_clusters if step.slices > 1 else plainly


@functools.cache
def driver() -> Driver:
    return Driver("libcuda.so.1")
