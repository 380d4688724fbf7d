"""Times a spec's losses against PyTorch functions of the same names, and checks both in float64."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks import report
from lossc.runtime.function import Losses
from lossc.tools import timing


def row(
    losses: Losses, eager: Callable[..., Tensor], shape: str, learned: int, *inputs: Tensor
) -> list[str]:
    """The first `learned` inputs get gradients."""
    own = getattr(losses, eager.__name__)
    wrt = tuple(parameter.name for parameter in own.signature.tensors[:learned])

    def with_pytorch(*arrays: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        leaves = [array.detach().requires_grad_() for array in arrays[:learned]]
        value = eager(*leaves, *arrays[learned:])
        return value.detach(), torch.autograd.grad(value, leaves)

    runs = {
        "lossc": lambda: own.value_and_grad(*inputs, wrt=wrt),
        "eager": lambda: with_pytorch(*inputs),
    }
    _, exact = with_pytorch(*(x.double() if x.is_floating_point() else x for x in inputs))
    errors = [
        max(float((g - e).norm() / e.norm()) for g, e in zip(run()[1], exact, strict=True))
        for run in runs.values()
    ]
    ours, theirs = (
        timing.gpu_seconds(runs, budget=0.2) if inputs[0].is_cuda else timing.seconds(runs, 2, 8)
    ).values()
    times = map(report.milliseconds, (ours, theirs))
    return [
        f"`{eager.__name__}`",
        shape,
        *times,
        f"{theirs / ours:.2f}",
        "{:.0e} / {:.0e}".format(*errors),
    ]


def publish(name: str, sizes: str, rows: list[list[str]]) -> None:
    header = ["Loss", sizes, "lossc, ms", "Eager, ms", "Lead", "Errors: lossc / eager"]
    print(text := report.table(header, rows))
    report.publish(name, text)
