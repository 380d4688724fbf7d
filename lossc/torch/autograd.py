"""Joins PyTorch's autograd. A backward pass is one more request, so derivatives nest to any order."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from lossc.runtime.arrays import Library
from lossc.runtime.variant import SHARD, VALUE, Request, seed_name, value_and_gradients

if TYPE_CHECKING:
    from lossc.runtime.function import Loss

Tensors = tuple[torch.Tensor, ...]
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
    if is_training and SHARD not in task.options and _can_fuse(task, list(arrays.values())):
        return [_Fused.apply(task, *arrays.values())]  # type: ignore[no-untyped-call]
    return list(_Plain.apply(task, *arrays.values()))  # type: ignore[no-untyped-call]


def _can_fuse(task: Task, tensors: list[torch.Tensor]) -> bool:
    """On a GPU the gradient must be scaled afterwards. That is worth it to save a matrix product,
    but float16 would have underflowed by then."""
    is_scalable = all(tensor.dtype != torch.float16 for tensor in tensors)
    return tensors[0].is_cpu or (task.loss.signature.has_products and is_scalable)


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


class _Fused(torch.autograd.Function):
    """Computes a scalar loss's gradient with its value, for the upstream gradient seen last time.

    Backward hands that over if the guess was right, and is the plain one otherwise. Comparing the
    two would wait for a GPU, so there the guess is 1, and backward scales the gradient.
    """

    @staticmethod
    def forward(ctx: Any, task: Task, *tensors: torch.Tensor) -> torch.Tensor:
        _save(ctx, task, tensors)
        request = _with_gradients(task.request.reduction, task.names, ctx.needs_input_grad[1:])
        names, ctx.guess = task.names, task.loss.usual_upstream if tensors[0].is_cpu else 1
        if ctx.guess != 1:
            names += (seed_name(1, VALUE),)
            tensors += (torch.tensor(ctx.guess, dtype=torch.float64, device="cpu"),)
        value, *ctx.gradients = Task(task.library, task.loss, request, names, task.options).run(
            tensors
        )
        return value

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors  # raises if an input has been changed in place
        gradients, ctx.gradients = ctx.gradients, None
        if (
            gradients
            and upstream is not None
            and not (torch.is_grad_enabled() or _is_transforming())
        ):
            if not upstream.is_cpu:
                return None, *spread(
                    ctx.needs_input_grad[1:], (g.mul_(upstream) for g in gradients)
                )
            ctx.task.loss.usual_upstream = upstream.item()
            if ctx.task.loss.usual_upstream == ctx.guess:
                return None, *spread(ctx.needs_input_grad[1:], gradients)
        del gradients
        return _recompute(ctx, saved, [upstream])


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
