"""Metrics that stream over batches."""

from __future__ import annotations

import functools
import numbers
from collections import deque
from typing import Any

import numpy as np

from lossc.errors import InputError
from lossc.jit import load
from lossc.runtime.arrays import library_of
from lossc.runtime.cuda import checking
from lossc.runtime.function import Losses
from lossc.runtime.sources import library_path

_CURVES = {"ROC": "auc", "PR": "pr_auc"}


@functools.cache
def _ops(curve: str) -> Losses:
    return load(library_path(_CURVES[curve]))


class Auc:
    """The area under the ROC or precision-recall curve of all batches, or of the last `window`.

    It keeps the histogram of the op `auc`, so the result is that op's on the batches joined.
    The counts live on the host: `update` waits for a device.
    """

    def __init__(
        self, num_thresholds: int = 4095, curve: str = "ROC", window: int | None = None
    ) -> None:
        if not isinstance(curve, str) or curve not in _CURVES:
            raise InputError(f"'curve' must be 'ROC' or 'PR', not {curve!r}")
        if window is not None and not (isinstance(window, numbers.Integral) and window >= 1):
            raise InputError(f"'window' must be a positive number of batches, not {window!r}")
        self.num_thresholds, self.curve, self.window = num_thresholds, curve, window
        self.reset()

    def reset(self) -> None:
        nothing = np.zeros(0, np.float32), np.zeros(0, np.int64)
        self._counts = _ops("ROC").histogram(*nothing, self.num_thresholds)
        self._batches: deque[Any] = deque()

    def update(self, score: Any, label: Any) -> None:
        """Adds a batch. A bad one raises, and leaves the state as it was."""
        with checking():
            counts = _ops("ROC").histogram(score, label, self.num_thresholds)
        self._add(library_of(counts).to_numpy(counts))

    def merge(self, other: Auc) -> None:
        """Adds another's batches, as if they came after this one's. The other stays as it is."""
        for name in ("num_thresholds", "window"):
            if (theirs := getattr(other, name, "missing")) != getattr(self, name):
                raise InputError(
                    f"cannot merge: '{name}' is {getattr(self, name)} here, {theirs} there"
                )
        for counts in list(other._batches) if self.window else [other._counts]:
            self._add(counts)

    def compute(self) -> float:
        # The float type of the inputs decides the arithmetic's, and counts have none.
        return float(_ops(self.curve).area(self._counts.astype(np.float64)))

    def _add(self, counts: Any) -> None:
        self._counts = self._counts + counts
        if self.window:
            self._batches.append(counts)
            if len(self._batches) > self.window:
                self._counts = self._counts - self._batches.popleft()
