"""The library: each file under `specs/` is an attribute here, compiled on first use."""

from __future__ import annotations

from lossc import errors as _errors
from lossc.runtime import function as _function
from lossc.runtime import sources as _sources

__all__ = list(_sources.library_names())


def __getattr__(name: str) -> _function.Loss:
    if name not in __all__:
        hint = _errors.suggest(name, __all__, "`lossc list` shows them all")
        raise AttributeError(f"the library has no '{name}'; {hint}")
    from lossc import jit

    loss: _function.Loss = getattr(jit.load(_sources.library_path(name)), name)
    globals()[name] = loss
    return loss


def __dir__() -> list[str]:
    return __all__
