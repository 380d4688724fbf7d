"""A built variant as it is stored, in the cache and in compiled packages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lossc.runtime import driver as cuda
from lossc.runtime import toolchain
from lossc.runtime.cpu import CpuKernel
from lossc.runtime.cuda import CudaKernel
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
        kernels = (
            CpuKernel(plan, path)
            if self.variant.target == "c"
            else CudaKernel(plan, path.read_bytes())
            for plan, path in zip(self.plans, binaries, strict=True)
        )
        return Built(self.variant, tuple(kernels), self.stages)


def best_machine(device: int | None) -> str:
    return toolchain.instruction_sets()[0] if device is None else cuda.driver().architecture(device)
