"""`lossc bench`: a user's loss against the memory floor, and against their own PyTorch code."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from lossc.errors import InputError, LosscError
from lossc.runtime.function import Loss
from lossc.runtime.variant import VALUE
from lossc.tools import timing
from lossc.tools.reference import Reference
from lossc.tools.samples import Arrays, sample

_CHECKED_SIZE = 48  # the interpreter holds every intermediate whole


def bench(
    loss: Loss,
    sizes: Mapping[str, int],
    options: Mapping[str, Any],
    dtype: str,
    peer: Callable[..., Any] | None,
) -> Iterator[str]:
    """The report, a line at a time."""
    arrays = sample(loss, sizes, options, dtype)
    dtypes = {name: array.dtype.name for name, array in arrays.items()}
    wrt = next((name for name in arrays if "float" in dtypes[name]), None)
    has_gradient = wrt and loss.signature.result_kind(VALUE, dtypes) == "float"
    method = "value_and_grad" if has_gradient else "__call__"
    yield f"{loss.__name__}, {', '.join(f'{name}={size}' for name, size in sizes.items())}, {dtype}"
    yield _check(loss, method, sizes, options, dtype)
    runs: dict[str, timing.Run] = {"lossc": lambda: getattr(loss, method)(**arrays, **options)}
    if has_gradient:
        runs["lossc, value alone"] = lambda: loss(**arrays, **options)
    if has_gradient and wrt and (peer or importlib.util.find_spec("torch")):
        runs |= _in_torch(loss, arrays, options, wrt, peer)
        if peer:
            report = importlib.import_module("lossc.torch").compare(
                loss, peer, *arrays.values(), **options
            )
            yield f"against your function: {report}"
    results: Any = runs["lossc"]()
    moved = sum(x.nbytes for x in (*arrays.values(), *(results if has_gradient else [results])))
    bandwidth = timing.cpu_bandwidth()
    floor = moved / bandwidth
    yield f"{'memory floor':20} {floor * 1e3:9.3f} ms ({moved / 2**20:.1f} MiB at {bandwidth / 1e9:.1f} GB/s)"
    for name, seconds in timing.seconds(runs).items():
        peak = timing.cpu_peak_bytes(runs[name])
        memory = "" if peak is None else f", peak memory {peak / 2**20:.1f} MiB"
        yield f"{name:20} {seconds * 1e3:9.3f} ms ({seconds / floor:.2f} x floor{memory})"


def _check(
    loss: Loss, method: str, sizes: Mapping[str, int], options: Mapping[str, Any], dtype: str
) -> str:
    try:
        arrays = sample(
            loss, {name: min(size, _CHECKED_SIZE) for name, size in sizes.items()}, options, dtype
        )
    except InputError:  # the spec requires larger sizes
        arrays = sample(loss, sizes, options, dtype)
    results = [getattr(f, method)(**arrays, **options) for f in (loss, Reference.of(loss))]
    pairs = zip(*results, strict=True) if method == "value_and_grad" else [results]
    error = max(np.abs(a - b).max(initial=0) / (np.abs(b).max(initial=0) or 1) for a, b in pairs)
    if not error <= max(1e-3, 4 * float(np.finfo(dtype).eps)):
        raise LosscError(
            f"the kernel is {error:.1e} away from the interpreter, so it was not timed"
        )
    return f"checked: within {error:.1e} of the float64 interpreter"


def _in_torch(
    loss: Loss,
    arrays: Arrays,
    options: Mapping[str, Any],
    wrt: str,
    peer: Callable[..., Any] | None,
) -> dict[str, timing.Run]:
    import torch

    tensors = {name: torch.from_numpy(x).requires_grad_(name == wrt) for name, x in arrays.items()}

    def backward(function: Callable[[], Any]) -> timing.Run:
        return lambda: torch.autograd.grad(
            value := function(), tensors[wrt], torch.ones_like(value)
        )

    runs = {"lossc, autograd": backward(lambda: loss(**tensors, **options))}
    if peer:
        compiled = torch.compile(peer)
        runs["PyTorch eager"] = backward(lambda: peer(*tensors.values()))
        runs["torch.compile"] = backward(lambda: compiled(*tensors.values()))
    return runs
