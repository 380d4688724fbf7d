"""Writes a compiled package: whole or not at all, and never over a file that it did not write."""

from __future__ import annotations

import dataclasses
import itertools
import json
import keyword
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from lossc import compiler
from lossc.codegen import c_api
from lossc.codegen.templates import render
from lossc.errors import BuildError
from lossc.jit import compile_source
from lossc.runtime import cache
from lossc.runtime.artifact import Artifact
from lossc.runtime.package import FORMAT, MANIFEST, Entry, Manifest, this_platform
from lossc.runtime.plan import Plan
from lossc.runtime.signature import Signature, Spec
from lossc.runtime.stages import Stages
from lossc.runtime.variant import Variant
from lossc.tools import variants
from lossc.tools.variants import Wish


@dataclass(frozen=True)
class Order:
    target: str
    machines: Sequence[str]
    dtypes: Sequence[str]
    wrt: Sequence[tuple[str, ...]] = ()  # besides the default
    outputs: Sequence[tuple[str, ...]] = ()


def package_name(spec: Spec) -> str:
    stem = Path(spec.file).stem
    if not stem.isidentifier() or keyword.iskeyword(stem) or stem == "lossc":
        raise BuildError(f"a package cannot be imported as '{stem}': rename {spec.file}")
    return stem


def write_package(spec: Spec, order: Order, directory: Path) -> Path:
    folder = directory / package_name(spec)
    ours = _written_before(folder)
    files = _files(replace(spec, file=Path(spec.file).name), order, folder.name)
    for name in files.keys() - ours:
        if os.path.lexists(folder / name):
            raise BuildError(
                f"{folder / name} was not written by lossc: move it, or use another -o"
            )
    directory.mkdir(parents=True, exist_ok=True)
    real = folder.resolve()
    with tempfile.TemporaryDirectory(dir=real.parent, prefix=f".{folder.name}-") as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        if real.exists():  # the user's own files move along
            shutil.copytree(real, new, symlinks=True)
            shutil.rmtree(new / "__pycache__", ignore_errors=True)
            for path in list(new.rglob("*")):
                if path.relative_to(new).as_posix() in ours:
                    path.unlink()
        for name, content in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(content)
        try:
            if real.exists():
                real.rename(old)
            new.rename(real)
        finally:
            if old.exists() and not real.exists():
                old.rename(real)
    return folder


def _written_before(folder: Path) -> set[str]:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return set()
    try:
        return set(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        raise BuildError(
            f"{folder} exists and is no package of lossc's: move it, or use another -o"
        ) from None


def has_inputs(signature: Signature, wrt: Sequence[str]) -> bool:
    return {p.name for p in signature.tensors if p.kind in ("float", "number")} >= set(wrt)


def _wishes(signature: Signature, order: Order) -> Iterator[Wish]:
    numbers = [p.name for p in signature.tensors if p.kind == "number"]
    wrts = [(), None, *(wrt for wrt in order.wrt if has_inputs(signature, wrt))]
    outputs = [(), *(names for names in order.outputs if signature.outputs.keys() >= set(names))]
    for dtype, wrt, names, are_whole in itertools.product(
        order.dtypes, wrts, outputs, itertools.product([False, True], repeat=len(numbers))
    ):
        integers = frozenset(itertools.compress(numbers, are_whole))
        if integers.isdisjoint(wrt or ()):
            yield Wish(order.target, dtype, wrt, names, integers)


def _generated(
    spec: Spec, order: Order
) -> Iterator[tuple[str, Variant, list[tuple[str, Plan]], Stages | None]]:
    for signature in spec.signatures:
        wishes = _wishes(signature, order)
        wanted = (each for wish in wishes for each in variants.for_a_package(signature, wish))
        for variant in dict.fromkeys(wanted):
            generated, stages = compiler.generate(spec, signature, variant)
            yield signature.name, variant, generated, stages
            if stages and stages.has_second_try and not variant.products:
                loops = replace(variant, chunks="")
                yield signature.name, loops, *compiler.generate(spec, signature, loops)


def _files(spec: Spec, order: Order, stem: str) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    entries, jobs, pending = [], {}, []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            for name, variant, generated, stages in _generated(spec, order):
                for machine, (source, _) in itertools.product(order.machines, generated):
                    if (source, machine) not in jobs:
                        jobs[source, machine] = pool.submit(
                            compile_source, source, variant, machine
                        )
                pending.append((name, variant, generated, stages))
            for (name, variant, generated, stages), machine in itertools.product(
                pending, order.machines
            ):
                binaries = [jobs[source, machine].result() for source, _ in generated]
                names = tuple(f"kernels/{cache.digest(binary)}.bin" for binary in binaries)
                entries.append(
                    Entry(
                        name,
                        Artifact(variant, machine, tuple(plan for _, plan in generated), stages),
                        names,
                    )
                )
                files.update(zip(names, binaries, strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
    texts = (
        _c_sources(spec, order, stem) if order.target == "c" else _cuda_sources(spec, order, stem)
    )
    texts["__init__.py"] = render("package/init.py.j2", names=[s.name for s in spec.signatures])
    texts["__init__.pyi"] = render(
        "package/init.pyi.j2", signatures=spec.signatures, docstring=lambda s: repr(s.doc)
    )
    texts["py.typed"] = ""
    manifest = Manifest(FORMAT, (*files, *texts, MANIFEST), this_platform(), spec, tuple(entries))
    texts[MANIFEST] = json.dumps(dataclasses.asdict(manifest))
    return files | {name: text.encode() for name, text in texts.items()}


def _c_sources(spec: Spec, order: Order, stem: str) -> dict[str, str]:
    functions = []
    for signature, dtype in itertools.product(spec.signatures, order.dtypes):
        general = (
            replace(variant, chunks="")  # plain C has no matrix product to call
            for wrt in ((), None)
            for variant in variants.general(
                signature, Wish("c", dtype, wrt), variants.layouts(signature)[0]
            )
        )
        schedules = {v: compiler.lower(spec, signature, v)[0][0] for v in general}
        functions.append(c_api.Function(signature, dtype, schedules))
    header, source = c_api.generate(stem, functions)
    return {f"{stem}.h": header, f"{stem}.c": source}


def _cuda_sources(spec: Spec, order: Order, stem: str) -> dict[str, str]:
    """The usual call's kernels, to read. Each file compiles alone, and the first is `stem`.cu."""
    texts: dict[str, str] = {}
    for signature, dtype in itertools.product(spec.signatures, order.dtypes):
        generated, _ = compiler.generate(
            spec, signature, variants.variant(signature, Wish("cuda", dtype))
        )
        for number, (source, _) in enumerate(generated):
            texts[f"{signature.name}_{dtype}_{number}.cu" if texts else f"{stem}.cu"] = source
    return texts
