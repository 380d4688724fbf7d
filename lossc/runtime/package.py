"""Opens a compiled package. Its manifest is a stored format: change it only with a migration."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lossc.errors import BuildError
from lossc.runtime import cache, toolchain
from lossc.runtime.artifact import Artifact, best_machine
from lossc.runtime.function import Loss
from lossc.runtime.kernel import Built, Provider
from lossc.runtime.records import UnknownFieldError, restore
from lossc.runtime.sections import in_sections
from lossc.runtime.signature import Signature, Spec
from lossc.runtime.variant import Request, Variant

FORMAT = 1
MANIFEST = "lossc.json"


@dataclass(frozen=True)
class Entry:
    function: str
    artifact: Artifact
    binaries: tuple[str, ...]  # each is named after its content


@dataclass(frozen=True)
class Manifest:
    format: int
    files: tuple[str, ...]  # all that `lossc compile` wrote, and may replace
    platform: str
    spec: Spec
    entries: tuple[Entry, ...]


def this_platform() -> str:
    return f"{os.uname().sysname} {os.uname().machine}"


def open_package(folder: Path, on_demand: Callable[[Spec, Signature], Provider]) -> dict[str, Loss]:
    try:
        stored = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if stored["format"] != FORMAT:
            raise BuildError(
                f"the package {folder} has the format {stored['format']}, but this lossc reads "
                f"format {FORMAT}: upgrade lossc"
            )
        manifest = restore(Manifest, stored)
    except UnknownFieldError as error:
        raise BuildError(
            f"the package {folder} has the field {error}, which this lossc does not know: "
            "upgrade lossc, or compile it again"
        ) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BuildError(f"the package {folder} is damaged ({error}): compile it again") from None
    return {
        signature.name: Loss(
            signature, Prebuilt(folder, manifest, signature, on_demand(manifest.spec, signature))
        )
        for signature in manifest.spec.signatures
    }


class Prebuilt:
    """Serves a package's kernels, and compiles what it lacks."""

    is_a_package = True

    def __init__(
        self, folder: Path, manifest: Manifest, signature: Signature, on_demand: Provider
    ) -> None:
        self.folder, self.manifest, self.spec = folder, manifest, manifest.spec
        self.signature, self.on_demand = signature, on_demand
        self._opened: dict[int, Built] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Prebuilt, (self.folder, self.manifest, self.signature, self.on_demand)

    def built(self, variant: Variant, device: int | None) -> Built:
        entries = [e for e in self.manifest.entries if e.function == self.signature.name]
        numbers = {p.name for p in self.signature.tensors if p.kind == "number"}
        covering = [e for e in entries if _covers(e.artifact.variant, variant, numbers)]
        runnable = [e for e in covering if self._runs_here(e.artifact.machine, device)]
        cause = ""
        if runnable:
            entry = min(runnable, key=lambda e: self._distance(e.artifact.variant, variant))
            paths = [self.folder / name for name in entry.binaries]
            if id(entry) not in self._opened and all(map(cache.is_intact, paths)):
                self._opened[id(entry)] = entry.artifact.open(paths)
            if id(entry) in self._opened:
                return self._opened[id(entry)]
            cause = f"a kernel of the package {self.folder} is damaged, so "
        elif covering:
            cause = (
                f"the package was built for {covering[0].artifact.machine} on {self.manifest.platform}, "
                f"and this is {best_machine(device)} on {this_platform()}, so "
            )
        try:
            return self.on_demand.built(variant, device)
        except BuildError as error:
            # A 16-bit input beside a float32 one can still take a float32 kernel, as a copy.
            wide = tuple(
                (n, variant.real if t.endswith("float16") else t) for n, t in variant.dtypes
            )
            if wide != variant.dtypes:
                return self.built(replace(variant, dtypes=wide), device)
            raise BuildError(f"{cause}{error}") from None

    def _runs_here(self, machine: str, device: int | None) -> bool:
        if device is None:
            return (
                self.manifest.platform == this_platform()
                and machine in toolchain.instruction_sets()
            )
        own = best_machine(device)  # a cubin runs on later minor versions of its architecture
        return machine == own or (machine[:-1] == own[:-1] and machine < own)

    def _distance(self, built: Variant, wanted: Variant) -> tuple[int, ...]:
        ours, theirs = self._named(built), self._named(wanted)
        return (
            not built.unpacks,
            -len(built.layout.entries),
            not any(p.rivals for p in self.signature.sized_products if p.name in built.products),
            -len(built.products),
            -len(built.layout.reaches),
            built.layout.spares_ranks,
            -len(built.layout.sorted_dims + built.layout.counted_dims),
            built.layout.has_sparse_cells != wanted.layout.has_sparse_cells,
            ours[0] != theirs[0],
            -len(built.layout.picking_dims),
            len(ours[1] ^ theirs[1]),
            len(ours[2] ^ theirs[2]),
            -len(built.layout.patched + built.layout.slotted + built.layout.binned),
            len(built.request.results),
            len(set(built.dtypes) - set(wanted.dtypes)),
            -len(built.baked),
            built.layout.has_long_lanes != wanted.layout.has_long_lanes,
        )

    def _named(self, variant: Variant) -> tuple[str, set[str], set[str]]:
        """A layout by its dimensions' names, whichever input it was chosen for."""
        layout, (signature, _) = variant.layout, in_sections(self.signature, variant)
        if layout.lanes is None:
            return "", set(), set()
        dims = signature.by_name[layout.lanes[0]].dims or ()
        split, inner = ({dims[i].text for i in some} for some in (layout.split, layout.inner))
        return dims[layout.lanes[1]].text, split, inner


def _covers(built: Variant, wanted: Variant, numbers: set[str]) -> bool:
    ours, theirs, dtypes = built.request, wanted.request, dict(built.dtypes)

    def derivatives(request: Request) -> list[tuple[tuple[str, ...], set[str]]]:
        return [(pullback.of, set(pullback.wrt)) for pullback in request.pullbacks]

    def takes(name: str, dtype: str) -> bool:
        """True for its own type, and for what converts to that without loss or a change of meaning."""
        own = dtypes.get(name, "")
        if own == "int64":
            return "float" not in dtype and dtype != "uint64"
        is_widened = own == built.real and (
            dtype == "float32" or "float" not in dtype or name[0] == "$"
        )
        return own in (dtype, "bool") or (is_widened and ("float" in dtype or name not in numbers))

    return (
        (built.target, built.real, built.chunks, built.shard)
        == (wanted.target, wanted.real, wanted.chunks, wanted.shard)
        and set(built.products) <= set(wanted.products)
        and built.unpacks <= wanted.unpacks
        and built.checks_first >= wanted.checks_first
        and built.layout.spares_ranks >= wanted.layout.spares_ranks
        and built.layout.has_long_lanes <= wanted.layout.has_long_lanes
        and set(built.layout.patched) <= set(wanted.layout.patched)
        and set(built.layout.slotted) <= set(() if wanted.reads_early else wanted.layout.slotted)
        and set(built.layout.binned) <= set(wanted.layout.binned)
        and set(built.layout.entries) <= set(wanted.layout.entries)
        and set(built.layout.sorted_dims) <= set(wanted.layout.sorted_dims)
        and set(built.layout.counted_dims) <= set(wanted.layout.counted_dims)
        and set(built.layout.picking_dims) <= set(wanted.layout.picking_dims)
        and set(built.layout.reaches) <= set(wanted.layout.reaches)
        and derivatives(ours) == derivatives(theirs)
        and set(theirs.results) <= set(ours.results)
        and (
            ours.reduction == theirs.reduction
            or (ours.reduction == "any" != theirs.reduction != "none")
        )
        and set(built.baked) <= set(wanted.baked)
        and all(takes(*pair) for pair in wanted.dtypes)
    )
