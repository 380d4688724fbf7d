"""`lossc plot`: a loss and its gradient against the first element of one input."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lossc.errors import InputError, LosscError
from lossc.runtime.function import Loss
from lossc.tools.samples import shapes, size_names

_POINTS = 241


def curves(
    loss: Loss,
    name: str,
    span: tuple[float, float],
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
) -> tuple[Any, Any, Any]:
    """(positions, values, gradients). A position that the spec refuses is NaN.

    What is not `fixed` is 0 in the plotted input and in labels, and 1 in other floats.
    """
    signature = loss.signature
    sizes = {
        size: 2 if size in signature.folded_dims else 1 for size in size_names(signature)
    } | dict(sizes)
    arguments = {
        n: x
        for n, x in fixed.items()
        if n not in signature.by_name or not signature.by_name[n].is_tensor
    }
    for input_name, shape in shapes(signature, sizes, arguments).items():
        is_float = signature.by_name[input_name].kind in ("float", "number")
        filler = fixed.get(input_name, int(is_float and input_name != name))
        arguments[input_name] = (
            np.full(shape, filler, np.float64 if is_float else None)
            if np.isscalar(filler)
            else filler
        )
    arguments = {**fixed, **arguments}
    if (
        name not in arguments
        or name not in signature.by_name
        or not signature.by_name[name].is_tensor
    ):
        raise InputError(
            f"'{name}' is no input of this call; the inputs are {', '.join(p.name for p in signature.tensors)}"
        )
    moving = arguments[name] = np.array(arguments[name], np.float64)
    positions, points = np.linspace(*span, _POINTS), np.full((2, _POINTS), np.nan)
    refusals = []
    for i, moving.flat[0] in enumerate(positions):
        try:
            value, gradient = loss.value_and_grad(**arguments, wrt=name)
            points[:, i] = np.sum(value), np.ravel(gradient)[0]
        except InputError as error:
            refusals.append(error)
    if len(refusals) == _POINTS:
        raise refusals[0]
    return positions, points[0], points[1]


def plot(
    loss: Loss,
    name: str | None,
    span: tuple[float, float],
    sizes: Mapping[str, int],
    fixed: Mapping[str, Any],
    path: Path,
) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise LosscError("plotting needs matplotlib: install lossc's extra [plot]") from None
    tensors = loss.signature.tensors
    name = name or next((p for p in tensors if p.kind in ("float", "number")), tensors[0]).name
    positions, *found = curves(loss, name, span, sizes, fixed)
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, curve, title in zip(figure.subplots(1, 2), found, ("value", "gradient"), strict=True):
        axes.axhline(0, color="0.7", linewidth=0.8)
        axes.plot(positions, curve)
        axes.set(xlabel=f"{name}, first element", title=title)
    figure.suptitle(", ".join([loss.__name__, *(f"{n}={x}" for n, x in fixed.items())]))
    try:
        figure.savefig(path)
    except ValueError as error:  # an unknown file type
        raise LosscError(str(error)) from None
