"""A CUDA device on the host: the emitted source, the launch planning and the driver calls are real."""

import ctypes
import functools
import mmap
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from lossc.runtime import arrays, driver, toolchain
from lossc.runtime.arrays import View
from lossc.runtime.device_arrays import DeviceLibrary

HERE = Path(__file__).parent
STREAM = 7
_ASYNCHRONOUS = {
    "*(uint4 *)stage = *(const uint4 *)from;": "machine->start_copy(stage, from);",
    "void lc_await_stage() {": "void lc_await_stage() { machine->await_copies();",
}
_COMPILER = ["c++", "-std=c++17", "-w", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-exceptions"]
_QUICK_LINK = ["-fuse-ld=gold", "-nodefaultlibs", "-lm"] if shutil.which("ld.gold") else []
_protect = ctypes.CDLL(None).mprotect


@functools.cache
def _precompiled():
    """A folder with device.h, whose <math.h> takes longer to parse than a kernel to build."""
    folder = tempfile.TemporaryDirectory()
    header = shutil.copy(HERE / "device.h", folder.name)
    subprocess.run([*_COMPILER, "-xc++-header", header, "-o", f"{header}.gch"], check=True)
    return folder


def _compile(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "built.so")
        command = [*_COMPILER, "-shared", *flags, "-xc++", "-", "-o", built]
        subprocess.run(command, input=source, text=True, check=True)
        return built.read_bytes()


@functools.cache
def compile_for_host(source, architecture):
    struct_name = "launch" if "struct launch" in source else "block"  # older kernels take no flag
    for plain, delayed in _ASYNCHRONOUS.items():
        source = source.replace(plain, delayed)
    entries = "".join(
        f'extern "C" void run_{name}(const {struct_name} *p, int sweep) {{ {name}(*p, sweep); }}\n'
        for name in re.findall(r"^LC_KERNEL\((\w+)", source, re.M)
    )
    size = f'extern "C" {{ size_t parameter_bytes = sizeof({struct_name}) + sizeof(int); }}'
    header = Path(_precompiled().name, "device.h")
    library = _compile(source + entries + size, "-include", header, *_QUICK_LINK)
    return struct.pack("Q", len(library)) + library


def build_driver(folder):
    path = Path(folder, "libcuda.so.1")
    path.write_bytes(
        _compile(
            (HERE / "driver.cpp").read_text(), "-O2", "-U_FORTIFY_SOURCE", f"-I{HERE}", "-lstdc++"
        )
    )
    return driver.Driver(str(path)), ctypes.CDLL(str(path))


def install(monkeypatch, emulated_driver):
    _precompiled()  # before threads could each make one
    monkeypatch.setattr(driver, "driver", lambda: emulated_driver)
    monkeypatch.setattr(driver, "_FEWEST_FOR_CLUSTERS", 1)
    monkeypatch.setattr(toolchain, "compile_cuda", compile_for_host)
    monkeypatch.setitem(arrays.ADAPTERS, "emulation", "emulation")


def allocate(dtype, shape, strides):
    """Filled with NaN, and just before a page that cannot be touched."""
    item = np.dtype(dtype).itemsize
    reaches = (
        [(size - 1) * step for size, step in zip(shape, strides, strict=True)] if all(shape) else []
    )
    below, above = -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + item
    size = -(-(below + above) // 16) * 16
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
    memory[:usable] = 0xFF
    _protect(ctypes.c_void_p(memory.ctypes.data + usable), mmap.PAGESIZE, 0)
    return np.ndarray(shape, dtype, memory, usable - size + below, strides)


class Array(np.ndarray):
    """In the emulated device's memory. NumPy stands in for that device's array library."""

    @classmethod
    def of(cls, array):
        copy = allocate(array.dtype, array.shape, array.strides)
        copy[...] = array
        return copy.view(cls)

    def get(self):
        return self.view(np.ndarray)


class Emulated(DeviceLibrary):
    name = "emulated CUDA"

    def adopt(self, array, like):
        return Array.of(array)

    def view(self, array):
        return View(array.dtype.name, array.shape, array.strides, 0)

    def empty(self, view, like):
        return allocate(view.dtype, view.shape, view.strides).view(Array)

    def stream(self, like):
        return STREAM


LIBRARIES = {"emulation": Emulated()}
