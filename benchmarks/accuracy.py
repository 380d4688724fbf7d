"""Measures the math functions in ulps: python -m benchmarks.accuracy [--device cuda]"""

from __future__ import annotations

import argparse
import functools
import math
import operator
from collections.abc import Callable

import mpmath
import numpy as np

import lossc
from benchmarks import report
from lossc.ir.primitives import PRIMITIVES
from lossc.tools.reference import Reference

# Each function's spelling in a spec, and its exact value.
FUNCTIONS = {
    **{
        name: (f"{name}(x[n])", getattr(mpmath, name))
        for name in "exp expm1 log log1p sqrt sin cos tan asin acos atan sinh cosh tanh erf".split()  # noqa: SIM905
    },
    **{name: (f"{name}(x[n])", getattr(mpmath, name)) for name in ("asinh", "acosh", "atanh")},
    "erfc": ("erfc(x[n])", lambda x: mpmath.erfc(min(max(x, -40), 40))),
    "rsqrt": ("rsqrt(x[n])", lambda x: 1 / mpmath.sqrt(x)),
    "sigmoid": ("sigmoid(x[n])", lambda x: 1 / (1 + mpmath.exp(-x))),
    "softplus": ("softplus(x[n])", lambda x: mpmath.log1p(mpmath.exp(x))),
    "log_sigmoid": ("log_sigmoid(x[n])", lambda x: -mpmath.log1p(mpmath.exp(-x))),
    "logaddexp(x, 1)": ("logaddexp(x[n], 1)", lambda x: mpmath.log(mpmath.exp(x) + mpmath.e)),
    "atan2(x, -3)": ("atan2(x[n], -3)", lambda x: mpmath.atan2(x, -3)),
    "x ** 2.75": ("x[n] ** 2.75", lambda x: x**2.75),
    "lgamma": ("lgamma(x[n])", lambda x: mpmath.loggamma(x).real),
    "digamma": ("digamma(x[n])", mpmath.digamma),
}
SPECIAL = [0.0, -0.0, 1, -1, 2, -2, math.inf, -math.inf, math.nan]
assert {name for name, p in PRIMITIVES.items() if p.is_public and p.is_costly} <= {
    name.partition("(")[0] for name in FUNCTIONS
}


@functools.cache
def kernel() -> lossc.Loss:
    lines = [
        f"    y{i}[n] = {text}\n    output y{i}\n" for i, (text, _) in enumerate(FUNCTIONS.values())
    ]
    return lossc.compile(f"op f(x: float[N]):\n{''.join(lines)}    return x[n]\n").f


def points(dtype: str, count: int) -> np.ndarray:
    """Half spread evenly over all bit patterns, half where losses live, and the edges."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.frombuffer(random.bytes(count // 2 * info.bits // 8), dtype)
    reach = 1.2 * math.log(float(info.max))
    usual = [random.uniform(-bound, bound, count // 6) for bound in (1.5, 12, reach)]
    edges = [sign * x for sign in (1, -1) for x in (info.max, info.tiny, info.smallest_subnormal)]
    return np.concatenate([anywhere[np.isfinite(anywhere)], *usual, edges, SPECIAL], dtype=dtype)


def _exact(function, x: float, near: float) -> tuple[float, float]:
    """As the sum of two floats. `near` is the float64 library's value, which is right where the
    function is not finite, not real, or saturated."""
    if not (math.isfinite(x) and math.isfinite(near)) or 0 in (x, near):
        return near, 0.0
    with mpmath.workprec(160):
        value = mpmath.mpf(function(mpmath.mpf(x)))
        return float(value), float(value - float(value))


def worst_ulps(dtype: str, count: int, run: Callable = operator.call) -> dict[str, float]:
    """Infinite if a NaN or an infinity is not where it should be."""
    x, outputs = points(dtype, count), tuple(kernel().signature.outputs)
    found = run(kernel(), x, outputs=outputs)[1]
    wide = Reference.of(kernel())(x.astype("float64"), outputs=outputs)[1]
    worst = {}
    for output, (name, (_, function)) in zip(outputs, FUNCTIONS.items(), strict=True):
        high, low = wide[output], 0.0
        if dtype == "float64":
            high, low = np.array(
                [_exact(function, *pair) for pair in zip(x.tolist(), high.tolist(), strict=True)]
            ).T
        with np.errstate(all="ignore"):
            rounded = high.astype(dtype)
            # Digamma's sums cancel at its zeros, so its unit is never below that of 1.
            size = np.maximum(np.abs(rounded), 1 if name == "digamma" else 0)
            errors = np.abs(found[output] - high - low) / np.spacing(np.nextafter(size, 0))
        is_same = (found[output] == rounded) | (np.isnan(found[output]) & np.isnan(rounded))
        errors = np.where(np.isfinite(rounded), errors, np.where(is_same, 0, np.inf))
        worst[name] = float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
    return worst


def on_the_gpu(f: lossc.Loss, x: np.ndarray, outputs: tuple[str, ...]) -> tuple:
    import torch

    value, found = f(torch.from_numpy(x).cuda(), outputs=outputs)
    return value, {name: each.numpy(force=True) for name, each in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    is_cuda = parser.parse_args().device == "cuda"
    run = on_the_gpu if is_cuda else operator.call
    single, double = worst_ulps("float32", 2_000_000, run), worst_ulps("float64", 6_000, run)
    rows = ([f"`{name}`", f"{single[name]:.2f}", f"{double[name]:.2f}"] for name in FUNCTIONS)
    table = report.table(["Function", "float32", "float64"], rows)
    print(text := f"{report.machine(is_cuda)}:\n\n{table}")
    report.publish("cuda ulps" if is_cuda else "ulps", text, "numerics.md")
