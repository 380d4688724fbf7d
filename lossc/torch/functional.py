"""The losses of `torch.nn.functional`, with its signatures, on lossc's kernels.

This module alone deals with None, the legacy arguments and broadcasting.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from lossc import losses
from lossc.errors import InputError
from lossc.runtime.function import Loss

_NO_TARGET = -(2**63)  # an ignore_index that leaves nothing out
# Loaded at import, since torch.compile cannot trace the compiler.
_LOSSES: dict[str, Loss] = {
    name: getattr(losses, name)
    for name in losses.__all__
    if hasattr(torch.nn.functional, name) or name in ("soft_cross_entropy", "linear_cross_entropy")
}


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    reduces, averages = (flag is None or flag for flag in (reduce, size_average))
    chosen = ("mean" if averages else "sum") if reduces else "none"
    warnings.warn(f"size_average and reduce are deprecated: use reduction='{chosen}'", stacklevel=3)
    return chosen


def _call(name: str, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = _LOSSES[name](*args, **{k: v for k, v in kwargs.items() if v is not None})
    return result


def _broadcast(*tensors: Tensor) -> tuple[Tensor, ...]:
    if all(tensor.shape == tensors[0].shape for tensor in tensors):
        return tensors
    try:
        return tuple(torch.broadcast_tensors(*tensors))  # type: ignore[no-untyped-call]
    except RuntimeError:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise InputError(f"the input and target shapes {shapes} do not broadcast") from None


def _same_width(*tensors: Tensor) -> None:
    """PyTorch would take each one's own norm, and so give what no broadcast does."""
    if len({tensor.shape[-1:] for tensor in tensors}) > 1:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise InputError(f"the shapes {shapes} must have the same last dimension")


def _regression(
    name: str, input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, **options: Any
) -> Tensor:
    if input.shape != target.shape:
        shapes = f"{tuple(target.shape)} is broadcast against the input's {tuple(input.shape)}"
        warnings.warn(f"the target's size {shapes}, which is likely a mistake", stacklevel=3)
    pair = _broadcast(input, target)
    if weight is None:
        return _call(name, *pair, reduction=reduction, **options)
    if weight.shape != input.shape or reduction not in ("none", "sum", "mean"):
        raise InputError("'weight' needs the input's shape, and a reduction of none, sum or mean")
    weighted = _call(name, *pair, reduction="none", **options) * weight
    if reduction == "mean":
        return weighted.mean() if name == "huber_loss" else weighted.sum() / weight.sum()
    return weighted.sum() if reduction == "sum" else weighted


def _labels(input: Tensor, target: Tensor) -> tuple[Tensor, int]:
    """The target and the class axis. Without a batch, the one label may come in a vector."""
    if input.ndim == 1:
        return target.reshape(()) if target.shape == (1,) else target, 0
    return target, 1


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    labels, axis = _labels(input, target)
    common = {
        "weight": weight,
        "label_smoothing": label_smoothing,
        "axis": axis,
        "reduction": reduction,
    }
    if not target.is_floating_point():
        return _call("cross_entropy", input, labels, ignore_index=ignore_index, **common)
    if ignore_index >= 0:
        raise InputError("'ignore_index' cannot be used when 'target' holds probabilities")
    return _call("soft_cross_entropy", input, target, **common)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    labels, axis = _labels(input, target)
    return _call(
        "nll_loss",
        input,
        labels,
        weight=weight,
        ignore_index=ignore_index,
        axis=axis,
        reduction=reduction,
    )


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    return _call("binary_cross_entropy", input, target, weight=weight, reduction=reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    return _call(
        "binary_cross_entropy_with_logits",
        input,
        target,
        weight=weight,
        pos_weight=pos_weight,
        ignore_index=_NO_TARGET,
        reduction=reduction,
    )


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    pair = _broadcast(input, target)
    if reduction == "batchmean" and pair[0].shape != input.shape:  # divides by the input's batch
        total = _call("kl_div", *pair, log_target=log_target, reduction="sum")
        return total / input.shape[0] if input.ndim else total
    return _call("kl_div", *pair, log_target=log_target, reduction=reduction)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _regression(
        "l1_loss", input, target, weight, _reduction(size_average, reduce, reduction)
    )


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    return _regression(
        "mse_loss", input, target, weight, _reduction(size_average, reduce, reduction)
    )


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    return _regression("huber_loss", input, target, weight, reduction, delta=delta)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    return _regression("smooth_l1_loss", input, target, None, reduction, beta=beta)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    return _call(
        "poisson_nll_loss", *_broadcast(input, target), log_input, full, eps, reduction=reduction
    )


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    if not isinstance(var, Tensor):
        var = input.new_full((), var, dtype=torch.promote_types(input.dtype, torch.float32))
    elif var.shape == input.shape[:-1] and input.ndim:
        var = var.unsqueeze(-1)
    elif var.ndim != input.ndim:
        raise InputError(
            f"'var' has the shape {tuple(var.shape)}, but 'input' has {tuple(input.shape)}"
        )
    return _call(
        "gaussian_nll_loss", *_broadcast(input, target, var), full, eps, reduction=reduction
    )


def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    return _call("soft_margin_loss", *_broadcast(input, target), reduction=reduction)


def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    return _call("hinge_embedding_loss", *_broadcast(input, target), margin, reduction=reduction)


def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    if not input1.ndim == input2.ndim == target.ndim:
        raise InputError("'input1', 'input2' and 'target' must have as many dimensions each")
    return _call(
        "margin_ranking_loss", *_broadcast(input1, input2, target), margin, reduction=reduction
    )


def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    _same_width(input1, input2)
    input1, input2, column = _broadcast(input1, input2, target.unsqueeze(-1))
    rows = target if target.shape == input1.shape[:-1] else column[..., 0]
    return _call("cosine_embedding_loss", input1, input2, rows, margin, reduction=reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    triplet = _broadcast(anchor, positive, negative)
    if swap or anchor.shape[-1:] != triplet[0].shape[-1:]:
        _same_width(positive, negative)
    return _call("triplet_margin_loss", *triplet, margin, p, eps, swap, reduction=reduction)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    if input.ndim == 1 and target.ndim == 1:
        input = input.unsqueeze(0)
    elif input.ndim == 2 and target.ndim == 0:
        input = input.squeeze(0)
    p = int(p) if p in (1, 2) else p
    return _call("multi_margin_loss", input, target, p, margin, weight=weight, reduction=reduction)


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    pair = _broadcast(input, target)
    if pair[0].ndim != input.ndim or pair[0].shape[-1:] != input.shape[-1:]:
        raise InputError(
            f"'target' {tuple(target.shape)} would change the classes of 'input' {tuple(input.shape)}"
        )
    return _call("multilabel_soft_margin_loss", *pair, weight=weight, reduction=reduction)


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = _reduction(size_average, reduce, reduction)
    return _call("multilabel_margin_loss", input, target, reduction=reduction)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,  # how PyTorch chunks; lossc chooses for itself
) -> Tensor:
    ignored = -100 if ignore_index is None else ignore_index
    common: dict[str, Any] = {
        "ignore_index": ignored,
        "label_smoothing": label_smoothing,
        "reduction": reduction,
    }
    if linear_weight.ndim == 2 and not target.is_floating_point():
        return _call(
            "linear_cross_entropy",
            input,
            linear_weight,
            target,
            bias=linear_bias,
            class_weight=weight,
            **common,
        )
    # With soft targets or a spatial head, the logits are no larger than what is there already.
    logits = torch.tensordot(input, linear_weight, ([-1], [-1]))
    return cross_entropy(
        logits if linear_bias is None else logits + linear_bias, target, weight, **common
    )
