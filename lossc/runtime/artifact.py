"""A built variant as it is stored, in the cache and in compiled packages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lossc.runtime import toolchain
from lossc.runtime.cpu import CpuKernel
from lossc.runtime.kernel import Built
from lossc.runtime.plan import Plan
from lossc.runtime.stages import Stages
from lossc.runtime.variant import Variant


@dataclass(frozen=True)
class Artifact:
    variant: Variant
    machine: str  # an instruction set, or a CUDA architecture
    plans: tuple[Plan, ...]  # one for each binary
    stages: Stages | None

    def open(self, binaries: Sequence[Path]) -> Built:
        pairs = zip(self.plans, binaries, strict=True)
        if self.variant.target == "c":
            return Built(self.variant, tuple(CpuKernel(*pair) for pair in pairs), self.stages)
        from lossc.runtime.cuda import CudaKernel

        return Built(self.variant, tuple(CudaKernel(*pair) for pair in pairs), self.stages)


def best_machine(device: int | None) -> str:
    if device is None:
        return toolchain.instruction_sets()[0]
    from lossc.runtime import driver

    return driver.driver().architecture(device)
