"""Gives a call's arrays one placement on a mesh, since a foreign call cannot derive its results'."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax


def is_manual() -> bool:
    """True within `shard_map`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(arrays: Iterable[Any]) -> frozenset[str]:
    """Those along which any of them differs between devices."""
    types = map(jax.typeof, arrays if is_manual() else ())
    # JAX 0.8 calls them `vma`.
    axes = (t.manual_axis_type.varying if hasattr(t, "manual_axis_type") else t.vma for t in types)
    return frozenset().union(*axes)


def varying(arrays: Iterable[Any], axes: frozenset[str]) -> list[Any]:
    """JAX transposes this cast to the sum over devices that a shared input's gradient needs."""
    return [
        jax.lax.pcast(array, tuple(sorted(axes - varying_axes([array]))), to="varying")
        if axes
        else array
        for array in arrays
    ]


def placed_alike(arrays: Iterable[Any]) -> list[Any]:
    """Whole on each device of an explicit mesh, and varying alike on a manual one."""
    whole = [
        jax.reshard(array, sharding.update(spec=jax.P()))
        if any((sharding := jax.typeof(array).sharding).spec)
        else array
        for array in arrays
    ]
    return varying(whole, varying_axes(whole))
