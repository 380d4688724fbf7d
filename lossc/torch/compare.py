"""Checks a lossc loss against the PyTorch code that it is meant to replace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lossc.errors import InputError
from lossc.runtime.function import Loss


@dataclass(frozen=True)
class Difference:
    """Where two tensors are furthest apart. Equal infinities agree, and so do two NaNs."""

    absolute: float
    relative: float  # to the largest finite element of the reference
    position: tuple[int, ...]
    ours: float
    theirs: float

    def __str__(self) -> str:
        where = f" at {list(self.position)}" if self.position else ""
        both = f"lossc {self.ours:.9g}, yours {self.theirs:.9g}"
        return f"{self.absolute:.2e} ({self.relative:.2e} relative){where}: {both}"


@dataclass(frozen=True)
class Comparison:
    value: Difference
    gradients: dict[str, Difference]

    def agrees(self, rtol: float = 1e-5) -> bool:
        return all(d.relative <= rtol for d in (self.value, *self.gradients.values()))

    def __str__(self) -> str:
        lines = [f"grad {name}: {difference}" for name, difference in self.gradients.items()]
        return "\n".join([f"value: {self.value}", *lines])


def compare(
    loss: Loss, function: Callable[..., torch.Tensor], /, *inputs: Any, **options: Any
) -> Comparison:
    """The largest differences between `loss(*inputs, **options)` and `function(*inputs)`.

    Gradients are compared under one random upstream gradient, for the inputs that require grad, or
    if none does for every float tensor that `function` can differentiate.
    """
    inputs = tuple(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in inputs)
    floats = {
        place: parameter.name
        for place, (parameter, x) in enumerate(zip(loss.signature.parameters, inputs, strict=False))
        if torch.is_tensor(x) and x.is_floating_point()
    }
    chosen = [place for place in floats if inputs[place].requires_grad]
    chosen = chosen or [place for place in floats if _can_differentiate(function, inputs, place)]
    ours, our_gradients = _run(lambda *args: loss(*args, **options), inputs, chosen)
    theirs, their_gradients = _run(function, inputs, chosen)
    if ours.shape != theirs.shape:
        raise InputError(
            f"the loss gives the shape {tuple(ours.shape)}, but 'function' gives "
            f"{tuple(theirs.shape)}: pass the same reduction= to both"
        )
    pairs = zip(chosen, our_gradients, their_gradients, strict=True)
    return Comparison(
        _difference(ours, theirs), {floats[i]: _difference(a, b) for i, a, b in pairs}
    )


def _run(
    function: Callable[..., torch.Tensor], inputs: tuple[Any, ...], chosen: list[int]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    copies = [x.detach().clone() if torch.is_tensor(x) else x for x in inputs]
    leaves = [copies[place].requires_grad_() for place in chosen]
    with torch.enable_grad():
        value = function(*copies)
    if not value.requires_grad:
        return value, [torch.zeros_like(leaf) for leaf in leaves]
    # Eighths, which every float type holds exactly.
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(4, 13, value.shape, generator=generator, device="cpu") / 8
    upstream = weights.to(value) if value.ndim else None
    return value, list(torch.autograd.grad(value, leaves, upstream, materialize_grads=True))


def _can_differentiate(
    function: Callable[..., torch.Tensor], inputs: tuple[Any, ...], place: int
) -> bool:
    try:
        _run(function, inputs, [place])
    except RuntimeError:  # PyTorch has no gradient for class weights, for one
        return False
    return True


def _difference(ours: torch.Tensor, theirs: torch.Tensor) -> Difference:
    a, b = (x.detach().double().cpu().numpy() for x in (ours, theirs))
    if not a.size:
        return Difference(0.0, 0.0, (), 0.0, 0.0)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, gaps)
    at = tuple(map(int, np.unravel_index(gaps.argmax(), a.shape)))
    gap, scale = float(gaps[at]), float(np.abs(b[np.isfinite(b)]).max(initial=0))
    relative = gap / scale if scale else np.inf if gap else 0.0
    return Difference(gap, relative, at, float(a[at]), float(b[at]))
