"""Losses as custom objectives for XGBoost and LightGBM."""

from __future__ import annotations

from typing import Any

import numpy as np

from lossc.errors import InputError
from lossc.runtime.function import Loss


class Objective:
    """A loss of (raw scores, labels), as either library's native or scikit-learn interface calls it.

    Sample weights multiply each row's gradient and Hessian. Other arguments go to the loss.
    """

    def __init__(self, loss: Loss, /, **arguments: Any) -> None:
        if not isinstance(loss, Loss):
            raise InputError(f"an objective takes a lossc loss, not {loss!r}")
        if (
            len(loss.signature.tensors) < 2
            or loss.signature.parameters[:2] != loss.signature.tensors[:2]
        ):
            raise InputError(
                f"an objective takes scores and then labels, but this is {loss.signature}"
            )
        self.loss, self.arguments = loss, arguments
        self.__name__ = loss.__name__

    # LightGBM passes weights to a callable of three parameters, XGBoost to one of this name.
    def __call__(self, first: Any, second: Any, sample_weight: Any = None) -> Any:
        if hasattr(second, "get_label"):
            scores, labels, sample_weight = first, second.get_label(), second.get_weight()
        else:
            labels, scores = first, second
        scores, labels = np.asarray(scores), np.asarray(labels)
        inputs = self.loss.signature.tensors
        has_classes = len(inputs[0].dims or ()) > len(inputs[1].dims or ())
        if labels.size == scores.size and not has_classes:  # XGBoost flattens several targets
            labels = labels.reshape(scores.shape)
        if inputs[1].kind in ("int", "bool") and labels.dtype.kind == "f":  # both store floats
            if not (np.isfinite(labels) & (labels == np.rint(labels))).all():
                raise InputError(f"'{inputs[1].name}' must hold whole numbers")
            labels = labels.astype(np.int64)
        reduction: dict[str, Any] = {"reduction": "none"} if self.loss.signature.is_loss else {}
        found = self.loss.grad_and_hessian(scores, labels, **(self.arguments | reduction))
        if sample_weight is None or not len(sample_weight):
            return found
        if scores.shape[:1] != (len(sample_weight),):
            raise InputError(
                f"there are {len(sample_weight)} sample weights, but the scores have the shape {scores.shape}"
            )
        rows = np.reshape(sample_weight, (-1, *[1] * (scores.ndim - 1)))
        # A weight of 0 removes its row, whatever that holds.
        return tuple(np.multiply(x, rows, out=np.zeros_like(x), where=rows != 0) for x in found)


def objective(loss: Loss, /, **arguments: Any) -> Objective:
    """Turns a loss into a custom objective: `xgboost.train(..., obj=objective(loss))`."""
    return Objective(loss, **arguments)
