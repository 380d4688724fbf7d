"""Makes up inputs that a spec accepts, for benchmarks and plots."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossc.errors import InputError, suggest
from lossc.runtime.formula import extent, names_in
from lossc.runtime.function import Loss
from lossc.runtime.signature import Dim, Parameter, Signature

Arrays = dict[str, np.ndarray[Any, Any]]
_MOST_TRIES = 200


def size_names(signature: Signature) -> list[str]:
    dims = [dim for parameter in signature.tensors for dim in parameter.dims or ()]
    return list(
        dict.fromkeys(
            n for d in dims for n in sorted(names_in(d.size)) if n not in signature.by_name
        )
    )


def shapes(
    signature: Signature, sizes: Mapping[str, int], options: Mapping[str, Any]
) -> dict[str, tuple[int, ...]]:
    """Of the required inputs, with each group as one dimension."""
    needed = size_names(signature)
    usage = (
        f"give each of {', '.join(needed)}, as in --shape {' '.join(f'{n}=1024' for n in needed)}"
    )
    for name in sizes.keys() - needed:
        raise InputError(f"{signature.name} has no size '{name}'; {suggest(name, needed, usage)}")
    for name in (name for name in needed if name not in sizes):
        raise InputError(f"the size {name} is missing; {usage}")
    values = {**signature.option_defaults, **options, **sizes}
    for name in (name for name, value in values.items() if value is None):
        raise InputError(f"the option '{name}' has no default: give it with --set {name}=...")
    required = [p for p in signature.tensors if p.default is None and p.name not in options]
    return {
        p.name: tuple(extent(d.size, values) for d in _placed(p, signature.axis, values))
        for p in required
    }


def _placed(parameter: Parameter, axis: Parameter | None, values: Mapping[str, Any]) -> list[Dim]:
    dims = list(parameter.dims or ())
    if axis and axis.dims and axis.dims[0] in dims and any(dim.is_group for dim in dims):
        place = int(values[axis.name]) % len(dims)
        dims.insert(place, dims.pop(dims.index(axis.dims[0])))
    return dims


def _styles(parameter: Parameter, sizes: Mapping[str, int]) -> list[str]:
    """Labels are tried over each size, the largest first."""
    if parameter.kind in ("int", "bool"):
        return (
            [*sorted(sizes, key=lambda name: -sizes[name]), "$flags"]
            if parameter.kind == "int"
            else ["$flags"]
        )
    return ["$normal", "$unit", "$signs", "$binary"]


def _draw(
    style: str, shape: tuple[int, ...], sizes: Mapping[str, int], dtype: str, seed: int
) -> Any:
    random = np.random.default_rng(seed)
    if style == "$normal":
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    if style == "$binary":
        return np.asarray(random.integers(2, size=shape), dtype)
    if style in ("$unit", "$signs"):
        unit = 0.05 + 0.9 * random.random(shape, np.float32)
        return np.asarray(unit if style == "$unit" else np.sign(unit - 0.5), dtype)
    return np.asarray(random.integers(max(sizes.get(style, 2), 1), size=shape))


def sample(loss: Loss, sizes: Mapping[str, int], options: Mapping[str, Any], dtype: str) -> Arrays:
    """The first kind of random inputs that passes the spec's checks and gives a finite value."""
    wanted = shapes(loss.signature, sizes, options)
    kinds = itertools.product(*(_styles(loss.signature.by_name[name], sizes) for name in wanted))
    cause = "the value is not finite"
    for styles in itertools.islice(kinds, _MOST_TRIES):
        arrays = {
            name: _draw(style, shape, sizes, dtype, seed)
            for seed, (style, (name, shape)) in enumerate(zip(styles, wanted.items(), strict=True))
        }
        try:
            if np.isfinite(loss(**arrays, **options)).all():
                return arrays
        except InputError as error:
            cause = str(error)
    raise InputError(f"no random inputs suit {loss.signature.name}: {cause}")
