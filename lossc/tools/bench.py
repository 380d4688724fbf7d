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
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}


def bench(
    loss: Loss,
    sizes: Mapping[str, int],
    options: Mapping[str, Any],
    dtype: str,
    peer: Callable[..., Any] | None,
    device: str = "cpu",
) -> Iterator[str]:
    """The report, a line at a time."""
    is_cuda = device == "cuda"
    if is_cuda and not (importlib.util.find_spec("torch") and _torch().cuda.is_available()):
        raise InputError("--device cuda needs a GPU, and PyTorch built for CUDA")
    if dtype == "bfloat16" and not is_cuda:
        raise InputError("--dtype bfloat16 needs --device cuda")

    def draw(sizes: Mapping[str, int]) -> Arrays:
        host = sample(loss, sizes, options, dtype.replace("bfloat16", "float32"))
        return {name: _to_device(x, dtype) for name, x in host.items()} if is_cuda else host

    arrays = draw(sizes)
    dtypes = {name: str(array.dtype).removeprefix("torch.") for name, array in arrays.items()}
    wrt = next((name for name in arrays if "float" in dtypes[name]), None)
    has_gradient = wrt and loss.signature.result_kind(VALUE, dtypes) == "float"
    method = "value_and_grad" if has_gradient else "__call__"
    yield f"{loss.__name__}, {', '.join(f'{name}={size}' for name, size in sizes.items())}, {dtype}"
    try:
        small = draw({name: min(size, _CHECKED_SIZE) for name, size in sizes.items()})
    except InputError:  # the spec requires larger sizes
        small = arrays
    yield _check(loss, method, small, options, dtype)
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
    bandwidth = timing.gpu_bandwidth() if is_cuda else timing.cpu_bandwidth()
    floor = moved / bandwidth
    yield f"{'memory floor':20} {floor * 1e3:9.3f} ms ({moved / 2**20:.1f} MiB at {bandwidth / 1e9:.1f} GB/s)"
    if loss.signature.has_products:
        yield "its matrix products are bound by arithmetic, and so lie far above that floor"
    for name, seconds in (timing.gpu_seconds(runs) if is_cuda else timing.seconds(runs)).items():
        peak = (timing.gpu_peak_bytes if is_cuda else timing.cpu_peak_bytes)(runs[name])
        memory = "" if peak is None else f", peak memory {peak / 2**20:.1f} MiB"
        yield f"{name:20} {seconds * 1e3:9.3f} ms ({seconds / floor:.2f} x floor{memory})"


def _torch() -> Any:
    return importlib.import_module("torch")


def _to_device(array: np.ndarray[Any, Any], dtype: str) -> Any:
    tensor = _torch().from_numpy(array).cuda()
    return tensor.to(getattr(_torch(), dtype)) if tensor.is_floating_point() else tensor


def _to_host(x: Any) -> Any:
    if not hasattr(x, "cpu"):
        return x
    return (x.float() if x.dtype == _torch().bfloat16 else x).cpu().numpy()


def _check(loss: Loss, method: str, arrays: Arrays, options: Mapping[str, Any], dtype: str) -> str:
    found = getattr(loss, method)(**arrays, **options)
    hosted = {name: _to_host(x) for name, x in arrays.items()}
    wanted = getattr(Reference.of(loss), method)(**hosted, **options)
    pairs = zip(found, wanted, strict=True) if method == "value_and_grad" else [(found, wanted)]
    error = max(
        np.abs(_to_host(a) - b).max(initial=0) / (np.abs(b).max(initial=0) or 1) for a, b in pairs
    )
    if not error <= _TOLERANCES.get(dtype, 1e-3):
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

    tensors = {
        name: torch.as_tensor(x).detach().requires_grad_(name == wrt) for name, x in arrays.items()
    }

    def backward(function: Callable[[], Any]) -> timing.Run:
        return lambda: torch.autograd.grad(
            value := function(), tensors[wrt], torch.ones_like(value)
        )

    runs = {"lossc, autograd": backward(lambda: loss(**tensors, **options))}
    if peer:
        try:
            peer(*tensors.values())
        except Exception as error:
            raise InputError(f"--peer failed on ({', '.join(tensors)}): {error!r}") from None
        compiled = torch.compile(peer)
        runs["PyTorch eager"] = backward(lambda: peer(*tensors.values()))
        runs["torch.compile"] = backward(lambda: compiled(*tensors.values()))
    return runs
