"""A loss as an `nn.Module`."""

from __future__ import annotations

from typing import Any

import torch

from lossc.runtime.arguments import match
from lossc.runtime.function import Loss
from lossc.runtime.signature import CALL_ARGUMENTS


class LossModule(torch.nn.Module):
    """Holds a loss with some of its arguments. Tensors become buffers, and parameters are learned.

    criterion = LossModule(losses.cross_entropy, weight=class_weights, label_smoothing=0.1)
    """

    def __init__(self, loss: Loss, /, **arguments: Any) -> None:
        super().__init__()
        match(loss.signature, (), {n: x for n, x in arguments.items() if n not in CALL_ARGUMENTS})
        self._loss = loss
        self._options = {n: x for n, x in arguments.items() if not isinstance(x, torch.Tensor)}
        self._held = [name for name in arguments if name not in self._options]
        for name in self._held:
            if isinstance(arguments[name], torch.nn.Parameter):
                self.register_parameter(name, arguments[name])
            else:
                self.register_buffer(name, arguments[name])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        held = {name: getattr(self, name) for name in self._held}
        return self._loss(*args, **{**self._options, **held, **kwargs})

    def extra_repr(self) -> str:
        return ", ".join([self._loss.__name__, *(f"{n}={x!r}" for n, x in self._options.items())])
