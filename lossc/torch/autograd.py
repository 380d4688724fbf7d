"""Joins PyTorch's autograd. A backward pass is one more request, so derivatives nest to any order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from lossc.runtime.arrays import Library
from lossc.runtime.variant import SHARD, VALUE, Request, seed_name, value_and_gradients

if TYPE_CHECKING:
    from lossc.runtime.function import Loss

Tensors = tuple[torch.Tensor, ...]
Adjust = Callable[[Any, Tensors, list[torch.Tensor], torch.Tensor], bool]
_LARGE_ON_DEVICE = 2**22  # for fewer elements, more launches cost more than a second read
_SEED = seed_name(1, VALUE)
# The last upstream gradient of each loss on each device. A CUDA graph may hold one, so they stay.
_usual_upstreams: dict[tuple[int, torch.device], torch.Tensor] = {}
_is_transforming = torch._C._are_functorch_transforms_active


@dataclass(slots=True)
class Task:
    library: Library
    loss: Loss
    request: Request
    names: tuple[str, ...]  # of the tensors
    options: dict[str, Any]

    def run(self, tensors: Iterable[torch.Tensor]) -> Tensors:
        arrays = dict(zip(self.names, tensors, strict=True))
        call = self.loss.prepare(self.library, self.request, arrays, self.options, {})
        return tuple(call.run(self.library, arrays, {}))


def is_recording(tensors: Iterable[torch.Tensor]) -> bool:
    """True also where autograd would have to refuse, rather than drop a derivative."""
    if _is_transforming() or forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def record(task: Task, arrays: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    if _is_transforming():
        return list(_Transformable.apply(task, *arrays.values()))  # type: ignore[no-untyped-call]
    request = task.request
    is_training = request.results == (VALUE,) and request.reduction != "none"
    tensors = list(arrays.values())
    if is_training and SHARD not in task.options and (fused := _fusion(task, tensors)):
        return [fused.apply(task, *tensors)]
    return list(_Plain.apply(task, *tensors))  # type: ignore[no-untyped-call]


def _fusion(task: Task, tensors: list[torch.Tensor]) -> Any:
    """How a scalar loss's gradient is computed with its value, if that pays."""
    if tensors[0].is_cpu:
        return _GuessedOnHost
    if task.loss.signature.has_products:  # float16 would have underflowed before it is scaled
        return None if any(tensor.dtype == torch.float16 for tensor in tensors) else _Scaled
    return _GuessedOnDevice if max(map(torch.numel, tensors)) >= _LARGE_ON_DEVICE else None


def pull_back(
    request: Request,
    names: Sequence[str],
    needs: Sequence[bool],
    upstream: Sequence[torch.Tensor | None],
) -> tuple[Request, dict[str, torch.Tensor]]:
    """The request for a backward pass, and the seeds that it takes besides the saved tensors."""
    seeds = {name: g for name, g in zip(request.results, upstream, strict=True) if g is not None}
    backward = request.pulled_back(tuple(seeds), _needed(names, needs))
    return backward, {seed_name(len(backward.pullbacks), name): g for name, g in seeds.items()}


def _needed(names: Sequence[str], needs: Sequence[bool]) -> tuple[str, ...]:
    return tuple(name for name, is_needed in zip(names, needs, strict=True) if is_needed)


@functools.lru_cache(256)
def _with_gradients(reduction: str, names: tuple[str, ...], needs: tuple[bool, ...]) -> Request:
    return value_and_gradients(reduction, (), _needed(names, needs))


def spread(needs: Sequence[bool], gradients: Iterable[torch.Tensor]) -> list[torch.Tensor | None]:
    found = iter(gradients)
    return [next(found) if is_needed else None for is_needed in needs]


def _save(ctx: Any, task: Task, tensors: Tensors) -> None:
    ctx.task = task
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    return _recompute(ctx, ctx.saved_tensors, upstream)


def _recompute(
    ctx: Any, saved: Tensors, upstream: Sequence[torch.Tensor | None]
) -> tuple[torch.Tensor | None, ...]:
    task, needs = ctx.task, ctx.needs_input_grad[1:]
    request, seeds = pull_back(task.request, task.names, needs, upstream)
    if not seeds:
        return (None,) * (len(needs) + 1)
    arrays = dict(zip(task.names, saved, strict=True)) | seeds
    return None, *spread(needs, task.library.evaluate(task.loss, request, arrays, task.options, {}))


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, task: Task, *tensors: torch.Tensor) -> Tensors:
        _save(ctx, task, tensors)
        return task.run(tensors)

    backward = staticmethod(_backward)


def _fuse(
    ctx: Any, task: Task, tensors: Tensors, seed: torch.Tensor | None, rounds: bool = True
) -> torch.Tensor:
    """Gives the value, and leaves the gradients for the upstream gradient `seed` in `ctx`."""
    _save(ctx, task, tensors)
    request = _with_gradients(task.request.reduction, task.names, ctx.needs_input_grad[1:])
    arrays = dict(zip(task.names, tensors, strict=True))
    if seed is not None:
        arrays[_SEED] = seed
    ctx.call = task.loss.prepare(task.library, request, arrays, task.options, {})
    value, *ctx.gradients = ctx.call.run(task.library, arrays, {}, rounds)
    return value  # type: ignore[no-any-return]


def _hand_over(
    adjust: Adjust, ctx: Any, upstream: torch.Tensor | None
) -> tuple[torch.Tensor | None, ...]:
    """Gives the forward pass's gradients once, if `adjust` can make them right."""
    saved = ctx.saved_tensors  # raises if an input has been changed in place
    gradients, ctx.gradients = ctx.gradients, None
    is_usable = gradients and not (torch.is_grad_enabled() or _is_transforming())
    if is_usable and upstream is not None and adjust(ctx, saved, gradients, upstream):
        return None, *spread(ctx.needs_input_grad[1:], gradients)
    del gradients
    return _recompute(ctx, saved, [upstream])


def _compare(
    ctx: Any, saved: Tensors, gradients: list[torch.Tensor], upstream: torch.Tensor
) -> bool:
    ctx.task.loss.usual_upstream = upstream.item()
    return bool(ctx.task.loss.usual_upstream == ctx.guess)


class _GuessedOnHost(torch.autograd.Function):
    """Takes the upstream gradient to be the last one. If it is not, backward computes again."""

    @staticmethod
    def forward(ctx: Any, task: Task, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.guess = guess = task.loss.usual_upstream
        seed = None if guess == 1 else torch.tensor(guess, dtype=torch.float64, device="cpu")
        return _fuse(ctx, task, tensors, seed)

    backward = staticmethod(functools.partial(_hand_over, _compare))


def _repeat(
    ctx: Any, saved: Tensors, gradients: list[torch.Tensor], upstream: torch.Tensor
) -> bool:
    task, call, is_wrong = ctx.task, ctx.call, upstream != ctx.guess
    ctx.usual.copy_(ctx.guess.copy_(upstream))
    arrays = dict(zip(task.names, saved, strict=True)) | {_SEED: ctx.guess}
    # A hook may have given the saved tensors other strides or types.
    is_same = task.loss.prepare(task.library, call.request, arrays, task.options, {}) is call
    if not (is_same and call.can_repeat):
        return False
    out = dict(zip(call.request.results[1:], gradients, strict=True))
    call.repeat(task.library, arrays, out, is_wrong)
    return True


class _GuessedOnDevice(torch.autograd.Function):
    """The same, but the device holds the guess and compares it, so that nothing waits."""

    @staticmethod
    def forward(ctx: Any, task: Task, *tensors: torch.Tensor) -> torch.Tensor:
        key = task.loss.key, tensors[0].device
        if key not in _usual_upstreams:
            _usual_upstreams[key] = torch.ones((), dtype=torch.float64, device=key[1])
        ctx.usual, ctx.guess = _usual_upstreams[key], _usual_upstreams[key].clone()
        return _fuse(ctx, task, tensors, ctx.guess)

    backward = staticmethod(functools.partial(_hand_over, _repeat))


def _scale(ctx: Any, saved: Tensors, gradients: list[torch.Tensor], upstream: torch.Tensor) -> bool:
    inputs = itertools.compress(saved, ctx.needs_input_grad[1:])
    for place, (wide, x) in enumerate(zip(gradients, inputs, strict=True)):
        scaled = wide if wide.dtype == x.dtype else torch.empty_like(wide, dtype=x.dtype)
        gradients[place] = torch.mul(wide, upstream, out=scaled)
    return True


class _Scaled(torch.autograd.Function):
    """A device cannot skip a matrix product by itself, so backward scales the unrounded sums."""

    @staticmethod
    def forward(ctx: Any, task: Task, *tensors: torch.Tensor) -> torch.Tensor:
        return _fuse(ctx, task, tensors, None, rounds=False)

    backward = staticmethod(functools.partial(_hand_over, _scale))


class _Transformable(torch.autograd.Function):
    """The form that `torch.func` needs, which is slower to call."""

    @staticmethod
    def forward(task: Task, *tensors: torch.Tensor) -> Tensors:
        return task.run(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        _save(ctx, inputs[0], inputs[1:])

    backward = staticmethod(_backward)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], task: Task, *tensors: torch.Tensor) -> Any:
        def one(i: int) -> list[torch.Tensor]:
            pairs = zip(tensors, dims[1:], strict=True)
            own = (tensor if dim is None else tensor.select(dim, i) for tensor, dim in pairs)
            arrays = dict(zip(task.names, own, strict=True))
            return task.library.evaluate(task.loss, task.request, arrays, task.options, {})

        results = tuple(map(torch.stack, zip(*map(one, range(info.batch_size)), strict=True)))
        return results, (0,) * len(results)
