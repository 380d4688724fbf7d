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
        self._options: dict[str, Any] = {}
        self._held: list[str] = []
        for name, value in arguments.items():
            self._hold(name, value)

    def _hold(self, name: str, value: Any) -> None:
        if name in self._held:
            delattr(self, name)
        self._held = [each for each in self._held if each != name]
        self._options = {each: x for each, x in self._options.items() if each != name}
        if isinstance(value, torch.Tensor):
            is_learned = isinstance(value, torch.nn.Parameter)
            register: Any = self.register_parameter if is_learned else self.register_buffer
            register(name, value)
            self._held.append(name)
        else:
            self._options[name] = value

    def _is_argument(self, name: str) -> bool:
        is_free = "_held" in vars(self) and name not in vars(self) and name not in self._modules
        return is_free and (name in self._loss.signature.by_name or name in CALL_ARGUMENTS)

    def __setattr__(self, name: str, value: Any) -> None:
        is_replaced = self._is_argument(name) and name in self._held and torch.is_tensor(value)
        if is_replaced or isinstance(value, torch.nn.Module) or not self._is_argument(name):
            super().__setattr__(name, value)
        else:
            self._hold(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_options", ()):
            return self._options[name]
        return (
            "mean"
            if name == "reduction" and self._loss.signature.is_loss
            else super().__getattr__(name)
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        held = {name: getattr(self, name) for name in self._held}
        options = {name: x for name, x in self._options.items() if x is not None}
        return self._loss(*args, **{**options, **held, **kwargs})

    def extra_repr(self) -> str:
        return ", ".join([self._loss.__name__, *(f"{n}={x!r}" for n, x in self._options.items())])
