"""NumPy references for the primitives that NumPy lacks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

INT_MAX = 2**63 - 1
INT_MIN = -(2**63)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)

erf = np.vectorize(math.erf, otypes=[float])
erfc = np.vectorize(math.erfc, otypes=[float])


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # a pole, or too large
        return math.inf


lgamma = np.vectorize(_lgamma, otypes=[float])


def polygamma(order: int, x: Any) -> Any:
    """The derivative of lgamma of order `order` + 1, for orders 0 to 2."""
    sign = (-1.0) ** (order + 1)
    z = np.where(x < 0, 1 - x, x)
    # Subtracting keeps the sign of -0.0, and with it that of the pole.
    total = sum(math.factorial(order) / (z - -step) ** (order + 1) for step in range(16))
    z = z + 16
    total += -np.log(z) if order == 0 else math.factorial(order - 1) / z**order
    total += math.factorial(order) / (2 * z ** (order + 1))
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        ratio = math.factorial(2 * k + order - 1) / math.factorial(2 * k)
        total += bernoulli * ratio / z ** (2 * k + order)
    cot = np.pi / np.tan(np.pi * (x - np.rint(x)))
    reflection = (cot, -(np.pi**2 + cot**2), 2 * cot * (np.pi**2 + cot**2))[order]
    reflected = -total - reflection
    if order != 1:
        reflected = np.where(x == np.rint(x), np.nan, reflected)
    return np.where(x < 0, reflected, sign * total)


def multiply(a: Any, b: Any) -> Any:
    product = a * b
    return np.where(np.isnan(product) & ((a == 0) | (b == 0)), np.zeros_like(product), product)


def ratio(a: Any, b: Any) -> Any:
    return np.where((a == 0) | np.isinf(b), 0.0, a / b)


def truncate(x: Any) -> Any:
    return np.where(np.abs(x) < 2.0**63, x, 0).astype(np.int64)


def ordinal(x: Any) -> Any:
    bits = np.asarray(x + 0.0).view(np.int64)
    return np.where(bits < 0, bits ^ INT_MAX, bits)


def sort_rows(keys: Any, shares_ties: bool) -> Any:
    order = np.argsort(keys, kind="stable")
    places = (keys[..., None, :] < keys[..., None]).sum(-1) if shares_ties else np.argsort(order)
    return order * 2**32 + places


def cut_rows(keys: Any, ks: Any) -> Any:
    rows = keys.reshape(*ks.shape, math.prod(keys.shape[ks.ndim :]))
    order = np.argsort(-rows, kind="stable")  # NaN goes last
    is_kth = np.arange(1, rows.shape[-1] + 1) == ks[..., None]
    return (is_kth * ~np.isnan(np.sort(-rows)) * (order + 1)).sum(-1) - 1


def sigmoid(x: Any) -> Any:
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, e) / (1 + e)


def logsumexp(x: Any, axis: tuple[int, ...]) -> Any:
    peak = np.fmax.reduce(x, axis, initial=-np.inf, keepdims=True)
    rest = np.where(x == peak, 0, np.exp(x - peak)).sum(axis)
    return peak.squeeze(axis) + np.log1p(rest + ((x == peak).sum(axis) - 1))
