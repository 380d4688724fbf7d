"""Builds kernels on demand. With a warm cache it never imports the compiler."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from lossc.errors import SpecError
from lossc.runtime import cache, toolchain
from lossc.runtime import driver as cuda
from lossc.runtime.cpu import CpuKernel
from lossc.runtime.cuda import CudaKernel
from lossc.runtime.function import Loss, Losses
from lossc.runtime.kernel import Kernel
from lossc.runtime.plan import Plan
from lossc.runtime.records import restore
from lossc.runtime.signature import Signature, Spec
from lossc.runtime.sources import locate, read_import, read_spec
from lossc.runtime.variant import Variant


def build(spec: Spec, signature: Signature, variant: Variant, machine: str) -> tuple[bytes, Plan]:
    """The binary for an instruction set or a CUDA architecture."""
    from lossc import compiler

    source, plan = compiler.generate(spec, signature, variant)
    if variant.target == "c":
        return toolchain.compile_c(source, toolchain.c_command(machine)), plan
    return toolchain.compile_cuda(source, machine), plan


def open_kernel(variant: Variant, plan: Plan, binary: Path) -> Kernel:
    if variant.target == "c":
        return CpuKernel(variant, plan, binary)
    return CudaKernel(variant, plan, binary.read_bytes())


class Jit:
    def __init__(self, spec: Spec, signature: Signature) -> None:
        self.spec, self.signature = spec, signature
        self._kernels: dict[tuple[Variant, str], Kernel] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Jit, (self.spec, self.signature)

    def kernel(self, variant: Variant, device: int | None) -> Kernel:
        is_cpu = device is None
        machine = (
            toolchain.instruction_sets()[0]
            if device is None
            else cuda.driver().architecture(device)
        )
        if (variant, machine) not in self._kernels:
            command = toolchain.c_command(machine) if is_cpu else toolchain.nvcc_command(machine)
            texts = self.spec.text, self.spec.imports
            key = cache.key(texts, self.signature.name, variant, toolchain.identity(command))

            def build_record() -> tuple[bytes, Any]:
                binary, plan = build(self.spec, self.signature, variant, machine)
                return binary, dataclasses.asdict(plan)

            with cache.built(key, build_record) as (path, record):
                self._kernels[variant, machine] = open_kernel(variant, restore(Plan, record), path)
        return self._kernels[variant, machine]


def checked_spec(text: str, file: str) -> Spec:
    key = cache.key(text, file, os.path.abspath(file))
    if record := cache.read(key):
        spec = restore(Spec, record)
        try:
            if all(read_import(file, name) == old for name, old in spec.imports.items()):
                return spec
        except (OSError, SpecError):
            pass  # checking again words the error
    from lossc import compiler

    spec = compiler.check(text, file)
    cache.write(key, dataclasses.asdict(spec))
    return spec


def load_spec(path: str | os.PathLike[str]) -> Spec:
    file = locate(path)
    return checked_spec(read_spec(file), str(file))


def functions(spec: Spec) -> Losses:
    return Losses({s.name: Loss(s, Jit(spec, s)) for s in spec.signatures})


def load(path: str | os.PathLike[str]) -> Losses:
    """The losses and ops of a `.loss` file, as attributes. A library name works as well."""
    return functions(load_spec(path))


def compile(text: str, filename: str = "<spec>") -> Losses:
    """The losses and ops of a spec's text, as attributes. Imports start at `filename`'s folder."""
    return functions(checked_spec(text, filename))
