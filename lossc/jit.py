"""Builds kernels on demand. With a warm cache it never imports the compiler."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from lossc.errors import SpecError
from lossc.runtime import cache, toolchain
from lossc.runtime.artifact import Artifact, best_machine
from lossc.runtime.function import Loss, Losses
from lossc.runtime.kernel import Built
from lossc.runtime.records import restore
from lossc.runtime.signature import Signature, Spec
from lossc.runtime.sources import locate, read_import, read_spec
from lossc.runtime.variant import Variant


def compile_source(source: str, variant: Variant, machine: str) -> bytes:
    if variant.target == "c":
        return toolchain.compile_c(source, toolchain.c_command(machine))
    return toolchain.compile_cuda(source, machine)


class Jit:
    is_a_package = False

    def __init__(self, spec: Spec, signature: Signature) -> None:
        self.spec, self.signature = spec, signature
        self._built: dict[tuple[Variant, str], Built] = {}
        # Where loops have to serve a variant's products, the next variant has the same source.
        self._last: tuple[Any, list[bytes]] = None, []

    def __reduce__(self) -> tuple[Any, ...]:
        return Jit, (self.spec, self.signature)

    def built(self, variant: Variant, device: int | None) -> Built:
        machine = best_machine(device)
        if (variant, machine) not in self._built:
            command = (toolchain.c_command if device is None else toolchain.nvcc_command)(machine)
            texts = self.spec.text, self.spec.imports
            key = cache.key(texts, self.signature.name, variant, toolchain.identity(command))
            with cache.built(key, lambda: self._build(variant, machine)) as (paths, record):
                self._built[variant, machine] = restore(Artifact, record).open(paths)
        return self._built[variant, machine]

    def _build(self, variant: Variant, machine: str) -> tuple[list[bytes], Any]:
        from concurrent.futures import ThreadPoolExecutor

        from lossc import compiler

        generated, stages = compiler.generate(self.spec, self.signature, variant)
        sources, plans = zip(*generated, strict=True)
        if (last := self._last)[0] == (sources, machine):
            binaries = last[1]
        elif len(sources) == 1:
            binaries = [compile_source(sources[0], variant, machine)]
        else:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                binaries = list(
                    pool.map(lambda text: compile_source(text, variant, machine), sources)
                )
        self._last = (sources, machine), binaries
        return binaries, dataclasses.asdict(Artifact(variant, machine, plans, stages))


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


def load_package(init_file: str) -> dict[str, Loss]:
    """What a compiled package's `__init__.py` calls. Stored packages depend on this name."""
    from lossc.runtime.package import open_package

    return open_package(Path(init_file).absolute().parent, Jit)


def load(path: str | os.PathLike[str]) -> Losses:
    """The losses and ops of a `.loss` file, as attributes. A library name works as well."""
    return functions(load_spec(path))


def compile(text: str, filename: str = "<spec>") -> Losses:
    """The losses and ops of a spec's text, as attributes. Imports start at `filename`'s folder."""
    return functions(checked_spec(text, filename))
