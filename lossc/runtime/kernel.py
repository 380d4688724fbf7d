"""A built variant, and where such things come from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from lossc.runtime.arrays import Library
from lossc.runtime.plan import Plan
from lossc.runtime.signature import Spec
from lossc.runtime.variant import Variant

# Takes the arguments' addresses, their library and one of them. Gives the faults' witnesses, if any.
Launch = Callable[[list[int], Library, Any], list[int] | None]


class Kernel(ABC):
    def __init__(self, variant: Variant, plan: Plan) -> None:
        self.variant, self.plan = variant, plan

    @abstractmethod
    def bind(self, words: bytes, values: Mapping[str, Any], device: int | None) -> Launch: ...


class Provider(Protocol):
    spec: Spec

    def kernel(self, variant: Variant, device: int | None) -> Kernel:
        """A kernel for this variant, or for a more general one."""
