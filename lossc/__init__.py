"""lossc compiles loss functions, written as in the paper, to fused C and CUDA kernels."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lossc import losses
from lossc.errors import BuildError, InputError, LosscError, SpecError
from lossc.runtime.cpu import get_num_threads, set_num_threads
from lossc.runtime.function import Loss
from lossc.runtime.recycle import release_memory

if TYPE_CHECKING:
    from lossc.jit import compile, load

__version__ = "0.1.0"
__all__ = [
    "BuildError",
    "InputError",
    "Loss",
    "LosscError",
    "SpecError",
    "compile",
    "get_num_threads",
    "load",
    "losses",
    "release_memory",
    "set_num_threads",
]


def __getattr__(name: str) -> Any:
    """What is slow to import, or optional, is imported on first use."""
    if name in ("compile", "load"):
        return getattr(importlib.import_module("lossc.jit"), name)
    if name in ("jit", "torch", "metrics", "boosting"):
        return importlib.import_module(f"lossc.{name}")
    raise AttributeError(f"module 'lossc' has no attribute '{name}'")
