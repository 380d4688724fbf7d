"""PyTorch tensors, on the CPU and on CUDA."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lossc.errors import InputError
from lossc.runtime import recycle
from lossc.runtime.algebra import Algebra
from lossc.runtime.arrays import ITEM_BYTES, Evaluator, Library, View
from lossc.runtime.unrolled import Source, listed
from lossc.torch import autograd

if TYPE_CHECKING:
    from lossc.runtime.function import Loss
    from lossc.runtime.variant import Request

# What torch.compile's own code allocates with. It takes half the time of `torch.empty_strided`.
_empty_on_host = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# And what it compares tensors with: all that `key` holds, in a fifth of the time.
_Guards = torch._C._dynamo.guards.TensorGuards
_FEW_ROWS = 16


@functools.lru_cache(1024)
def _allocation(view: View) -> tuple[torch.dtype, tuple[int, ...], int]:
    item = ITEM_BYTES[view.dtype]
    strides = tuple(step // item for step in view.strides)
    return getattr(torch, view.dtype), strides, math.prod(view.shape) * item


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class _Algebra(Algebra):
    def permute(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.permute(axes)

    def standalone(self, array: Any) -> Any:
        return array.detach()  # autograd refuses `loss /= 4` on a view

    def assign(self, array: Any, where: Any, value: Any) -> Any:
        if where is ... and not isinstance(value, torch.Tensor):
            return array.fill_(value)  # assigning to a scalar would copy from the host, and wait
        return super().assign(array, where, value)

    def arange(self, count: int, like: Any) -> Any:
        return torch.arange(count, dtype=torch.int32, device=like.device)

    def is_native(self, a: Any, b: Any, into: Any, adds: bool) -> bool:
        widens = a.is_cuda and (a.element_size(), into.dtype) == (2, torch.float32)
        if widens and a.dtype == torch.bfloat16:
            widens = torch.cuda.get_device_capability(a.device) >= (8, 0)  # PyTorch's limit
        return bool(a.dtype == b.dtype and (a.dtype == into.dtype or widens))

    def native(self, a: Any, b: Any, into: Any, adds: bool) -> Any:
        widening = {} if a.dtype == into.dtype else {"out_dtype": into.dtype}
        is_turned = into.is_cpu and into.ndim == 2 and into.stride(-1) > 1
        # MKL takes several times as long to write a few long sums' rows in that order.
        if is_turned and len(into) < _FEW_ROWS <= a.shape[-1] // _FEW_ROWS:
            return into.add_(a @ b) if adds else into.copy_(a @ b)
        multiply = torch.baddbmm if a.ndim == 3 else torch.addmm
        return multiply(into, a, b, **widening, beta=int(adds), out=into)


class Torch(Library):
    name = "PyTorch"

    def evaluate(
        self,
        loss: Loss,
        request: Request,
        arrays: dict[str, Any],
        options: dict[str, Any],
        out: dict[str, Any],
    ) -> Sequence[Any]:
        if not autograd.is_recording([*arrays.values(), *out.values()]):
            results = super().evaluate(loss, request, arrays, options, out)
            if out:
                torch.autograd.graph.increment_version(list(out.values()))
            return results
        if out:
            raise InputError(
                "'out' cannot join autograd, but a tensor requires grad: "
                "detach it, or call under torch.no_grad()"
            )
        return self.evaluator(loss, request, arrays, options)(tuple(arrays.values()))

    def evaluator(
        self, loss: Loss, request: Request, arrays: dict[str, Any], options: dict[str, Any]
    ) -> Evaluator:
        return autograd.Task(self, loss, request, arrays, options).evaluate

    def algebra(self) -> Algebra:
        return _Algebra(self, torch)

    def owns(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def settled(self, array: Any) -> Any:
        return autograd.settled(array)

    def adopt(self, array: np.ndarray[Any, Any], like: Any) -> Any:
        dtype = getattr(torch, array.dtype.name)
        if array.ndim == 0:  # unlike a copy, a fill does not wait for the device
            return torch.full((), array.item(), dtype=dtype, device=like.device)
        return torch.from_numpy(array.copy()).to(like.device, non_blocking=True)

    def key(self, array: Any) -> Hashable:
        if array.layout is not torch.strided or array.is_nested or autograd.is_lazy(array):
            return object()
        view = array.dtype, array.shape, array.stride(), array.device
        return *view, array.requires_grad, array.__class__

    def spell_likeness(self, source: Source, arrays: dict[str, Any]) -> str:
        guards = _Guards(*arrays.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        # They abort the process on a tensor that has no strides.
        tests = (
            f"{x}.layout is {source.name(torch.strided)} and not {x}.is_nested" for x in arrays
        )
        return " and ".join([*tests, f"{source.name(guards.check)}{listed(arrays)}"])

    def view(self, array: Any) -> View:
        is_plain = type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if (
            array.layout is not torch.strided
            or array.is_nested
            or autograd.is_lazy(array)
            or not is_plain
        ):
            advice = "; pass its `.to_local()`, with `shard=`" if hasattr(array, "to_local") else ""
            raise InputError(
                "a tensor must be dense and hold its own values: not sparse, nested, lazy or a "
                f"wrapper, as this {type(array).__name__} ({array.layout}) is{advice}"
            )
        if array.device.type not in ("cpu", "cuda"):
            raise InputError(f"a tensor must be on the CPU or on CUDA, not on '{array.device}'")
        strides = tuple(step * array.element_size() for step in array.stride())
        device = array.device.index if array.is_cuda else None
        return View(dtype_name(array), tuple(array.shape), strides, device)

    def address(self, array: Any) -> int:
        return self.addresses([array])[0]

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        found = list(map(torch.Tensor.data_ptr, arrays))
        if 0 in found and any(x.numel() and not x.data_ptr() for x in arrays):
            raise InputError("a tensor has no values: its storage has been freed")
        return found

    def empty(self, view: View, like: Any) -> Any:
        dtype, strides, size = _allocation(view)
        if size < recycle.SMALLEST_BYTES or view.device is not None:
            return torch.empty_strided(view.shape, strides, dtype=dtype, device=like.device)
        storage = torch.from_numpy(recycle.allocate(size)).untyped_storage()
        return like.new_empty(0, dtype=dtype).set_(storage, 0, view.shape, strides)

    def allocator(self, view: View) -> Callable[[Any], Any]:
        dtype, strides, size = _allocation(view)
        shape = view.shape
        if view.device is not None:
            device = torch.device("cuda", view.device)
            return lambda like: torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if size >= recycle.SMALLEST_BYTES:
            return functools.partial(self.empty, view)
        return lambda like: _empty_on_host(shape, strides, dtype)

    def is_writable(self, array: Any) -> bool:
        return True

    def convert(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(torch, dtype))

    def ends(self, array: Any) -> tuple[Any, Any]:
        return array.amin(), array.amax()  # `min` first copies a permuted tensor

    def sum_to(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.sum_to_size(shape)

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array.numpy(force=True))

    def element(self, array: Any, position: tuple[int, ...]) -> object:
        return array[position].item()

    def stream(self, like: Any) -> int:
        # The public way makes a Stream object, which takes as long as a launch.
        return torch._C._cuda_getCurrentRawStream(like.get_device())


LIBRARIES = {"torch": Torch()}
