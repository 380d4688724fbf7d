"""Calls a bound kernel through XLA's foreign function interface."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lossc.jax.meshes import varying, varying_axes
from lossc.runtime import cache, toolchain
from lossc.runtime.cpu import THREADS, CpuKernel, open_library
from lossc.runtime.cuda import BoundCuda
from lossc.runtime.driver import CURRENT_CONTEXT
from lossc.runtime.kernel import Bound
from lossc.runtime.signature import resource_directory

_DECLARATIONS = """typedef struct lossc_call {
  char name[32];
  const struct lossc_call *earlier;
  int (*run)(const char *words, const uintptr_t *arrays, int64_t *faults, int threads);
  const char *words;
  const char *const *messages; /* for each fault; without them the caller reads the faults itself */
  const int64_t (*pointers)[2]; /* of each section, its array and its offset there */
  int threads, has_stream, sections;
  int (*launch)(const uintptr_t *arrays, uintptr_t stream);
} lossc_call;"""
# XLA's programs name these by their content, so that its disk cache serves the next process too.
_descriptors: dict[str, list[Any]] = {}


@functools.cache
def _handler() -> tuple[Any, Any]:
    import cffi

    ffi: Any = cffi.FFI()
    ffi.cdef(_DECLARATIONS + "void *lossc_handler(void *); void lossc_add(lossc_call *);")
    template = (resource_directory("templates") / "xla_handler.c.j2").read_text(encoding="utf-8")
    source = template.replace("{{ declarations }}", _DECLARATIONS)
    command = [*toolchain.c_command("baseline"), f"-I{jax.ffi.include_dir()}"]
    key = cache.key(source, jax.__version__, toolchain.identity(command))
    with cache.built(key, lambda: ([toolchain.compile_c(source, command)], None)) as (paths, _):
        return ffi, open_library(ffi, paths[0])


@functools.cache
def _target(platform: str) -> str:
    import ctypes

    ffi, library = _handler()
    address = int(ffi.cast("uintptr_t", library.lossc_handler))
    name = f"lossc_{platform}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address)), platform)
    return name


def platform_of(device: int | None) -> str:
    return "cpu" if device is None else "CUDA"


def _describe(call: Bound, raises: bool) -> str:
    content = call.kernel.digest, call.plan.faults, call.words, call.pointers, raises, THREADS.count
    key = cache.digest(ascii(content).encode())
    ffi, library = _handler()
    if key not in _descriptors:
        descriptor = ffi.new("lossc_call *", [key.encode()])
        kept = [descriptor, call.kernel]
        if isinstance(call.kernel, CpuKernel):
            kept.append(ffi.new("char[]", call.words))
            descriptor.words, descriptor.threads = kept[-1], THREADS.count
            kept.append(ffi.new("int64_t[][2]", call.pointers))
            descriptor.pointers, descriptor.sections = kept[-1], len(call.pointers)
            descriptor.run = ffi.cast(ffi.typeof(descriptor.run), call.kernel.entry)
            if raises:
                texts = (
                    f"lossc: bad '{call.plan.argument(f.culprit or 'data')}': {f.message}"
                    for f in call.plan.faults
                )
                messages = [ffi.new("char[]", text.encode()) for text in texts]
                kept += [messages, ffi.new("const char *[]", messages)]
                descriptor.messages = kept[-1]
        else:
            bound, count = call.launch, len(call.plan.arguments)
            assert isinstance(bound, BoundCuda)

            def launch(arrays: Any, stream: int) -> int:
                bound.enqueue(list(arrays[0:count]), arrays[count], stream, CURRENT_CONTEXT)
                return 0

            kept.append(ffi.callback(ffi.typeof(descriptor.launch), launch, error=1))
            descriptor.launch, descriptor.has_stream = kept[-1], platform_of(call.device) != "cpu"
        library.lossc_add(descriptor)
        _descriptors.setdefault(key, []).append(kept)
    return key


def invoke(
    call: Bound, operands: dict[str, Any], in_place: dict[str, Any], raises: bool
) -> tuple[dict[str, Any], Any]:
    """The results by name, and the bytes of the faults (CPU) or of the working memory (CUDA).

    A result may take the memory of the operand that `in_place` gives it. XLA copies one that it still needs.
    """
    is_cuda = isinstance(call.launch, BoundCuda)
    extra = (
        call.launch.workspace.shape
        if isinstance(call.launch, BoundCuda)
        else (8 * len(call.plan.faults),)
    )
    shapes = [jax.ShapeDtypeStruct(view.shape, view.dtype) for view in call.results.values()]
    name = _describe(call, raises and not is_cuda)
    names = [each for each in call.plan.arguments if each not in call.results]
    inputs = [operands[each] for each in names]
    aliases = {
        names.index(source): [*call.results].index(result)
        for result, source in call.plan.overwrites
        if result in in_place and in_place[result] is operands[source]
    }
    axes = varying_axes(inputs)
    # JAX would otherwise narrow an int64 result's buffer, behind the kernel's back.
    is_wide = jax.config.jax_enable_x64 or any(v.dtype == "int64" for v in call.results.values())
    with jax.enable_x64(is_wide):
        *results, rest = jax.ffi.ffi_call(
            _target(platform_of(call.device)),
            [*shapes, jax.ShapeDtypeStruct(extra, np.uint8)],
            vmap_method="sequential",
            input_output_aliases=aliases,
        )(*varying(inputs, axes), call=name)
    return dict(zip(call.results, varying(results, axes), strict=True)), rest


def after(array: Any, earlier: Sequence[Any], device: int | None) -> Any:
    """The same array, which XLA cannot have before those. It sees through its own barriers."""
    axes = varying_axes([array, *earlier])
    same = jax.ffi.ffi_call(
        _target(platform_of(device)),
        jax.ShapeDtypeStruct(array.shape, array.dtype),
        vmap_method="sequential",
        input_output_aliases={0: 0},
    )(*varying([array, *earlier], axes), call="")
    return varying([same], axes)[0]
