"""The workloads: a lossc loss, the same loss in PyTorch and in JAX, sizes and goals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch
import torch.nn.functional as F

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    shape: Shape
    goal: float | None  # CPU: the lead over the fastest peer. GPU: the multiple of the floor.
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Peer:
    package: str
    build: Callable[[], Callable[..., torch.Tensor]]
    needs_gpu: bool = True


@dataclass(frozen=True)
class Workload:
    loss: str
    make: Callable[[Shape], list[torch.Tensor]]
    in_torch: Callable[..., torch.Tensor]
    in_jax: Callable[..., Any]
    cpu: Case
    gpu: Case
    options: dict[str, Any] = field(default_factory=dict)
    more_peers: dict[str, Peer] = field(default_factory=dict)
    gradients: int = 1  # of this many inputs
    floor: Callable[..., Callable[[], object]] | None = None  # where it is not set by memory
    small_budget: int | None = None


def labelled(shape: Shape) -> list[torch.Tensor]:
    return [torch.randn(shape), torch.randint(shape[1], (shape[0], *shape[2:]))]


def binary(shape: Shape) -> list[torch.Tensor]:
    return [torch.randn(shape), torch.randint(2, shape).float()]


def distributions(shape: Shape) -> list[torch.Tensor]:
    return [torch.randn(shape).log_softmax(-1), torch.randn(shape).softmax(-1)]


def torch_focal(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    p = torch.sigmoid(x)
    entropy = F.binary_cross_entropy_with_logits(x, y, reduction="none")
    return ((0.25 * y + 0.75 * (1 - y)) * (1 - (p * y + (1 - p) * (1 - y))) ** 2 * entropy).mean()


def torch_jsd(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    s, t = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    p, q = s.exp(), t.exp()
    mixture = (0.5 * (p + q)).log()
    return 0.5 * (p * (s - mixture) + q * (t - mixture)).sum(-1).mean()


def jax_jsd(student: Any, teacher: Any) -> Any:
    s, t = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in (student, teacher))
    p, q = jnp.exp(s), jnp.exp(t)
    mixture = jnp.log(0.5 * (p + q))
    return 0.5 * (p * (s - mixture) + q * (t - mixture)).sum(-1).mean()


def torch_dice(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    p = x.flatten(2).softmax(1)
    g = y.flatten(1)[:, None] == torch.arange(x.shape[1], device=x.device)[:, None]
    return (1 - (2 * (p * g).sum(2) + 1e-5) / (p.sum(2) + g.sum(2) + 1e-5)).mean()


def jax_dice(x: Any, y: Any) -> Any:
    p = jax.nn.softmax(x.reshape(*x.shape[:2], -1), axis=1)
    g = jax.nn.one_hot(y.reshape(len(y), -1), x.shape[1], axis=1)
    return (1 - (2 * (p * g).sum(2) + 1e-5) / (p.sum(2) + g.sum(2) + 1e-5)).mean()


def jax_cross_entropy(x: Any, y: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(x.astype(jnp.float32), y, axis=1).mean()


def liger(
    name: str, adapt: Callable[..., Any] = lambda loss, *inputs: loss(*inputs), **options: Any
) -> Any:
    def build() -> Callable[..., torch.Tensor]:
        import liger_kernel.transformers

        loss = getattr(liger_kernel.transformers, name)(**options)
        return lambda *inputs: adapt(loss, *inputs)

    return {"Liger": Peer("liger_kernel", build)}


def cross_entropy(cpu: Case, gpu: Case) -> Workload:
    peer = liger("LigerCrossEntropyLoss") if len(gpu.shape) == 2 else {}
    return Workload(
        "cross_entropy", labelled, F.cross_entropy, jax_cross_entropy, cpu, gpu, {"axis": 1}, peer
    )


def head(shape: Shape) -> list[torch.Tensor]:
    rows, width, classes = shape
    weight = torch.randn(classes, width) / width**0.5
    return [torch.randn(rows, width), weight, torch.randint(classes, (rows,))]


def three_products(hidden: torch.Tensor, weight: torch.Tensor, _: object) -> Callable[[], object]:
    logits = hidden @ weight.T
    return lambda: (torch.mm(hidden, weight.T, out=logits), logits @ weight, logits.T @ hidden)


def chunked_head() -> Callable[..., torch.Tensor]:
    options = torch.nn.LinearCrossEntropyOptions()
    return lambda *inputs: F.linear_cross_entropy(*inputs, options=options)


def cut_cross_entropy() -> Callable[..., torch.Tensor]:
    import cut_cross_entropy

    return cut_cross_entropy.linear_cross_entropy


HEAD_PEERS = liger("LigerFusedLinearCrossEntropyLoss", lambda loss, h, w, y: loss(w, h, y))
HEAD_PEERS["Cut Cross-Entropy"] = Peer("cut_cross_entropy", cut_cross_entropy)
if hasattr(F, "linear_cross_entropy"):
    HEAD_PEERS["chunked eager"] = Peer("torch", chunked_head, needs_gpu=False)

WORKLOADS = {
    "ce_llm": cross_entropy(Case((1024, 32768), 3.5), Case((8192, 131072), 1.15, torch.bfloat16)),
    "ce_mid": cross_entropy(Case((16384, 1000), 3.5), Case((32768, 32768), 1.1)),
    "ce_narrow": cross_entropy(Case((2**20, 10), 4), Case((2**26, 10), 1.25)),
    "ce_pixels": cross_entropy(Case((8, 21, 256, 256), 4), Case((128, 21, 512, 512), 1.25)),
    "ce_tiny": cross_entropy(Case((64, 10), 2), Case((64, 10), None)),
    "bce": Workload(
        "binary_cross_entropy_with_logits",
        binary,
        F.binary_cross_entropy_with_logits,
        lambda x, y: optax.sigmoid_binary_cross_entropy(x, y).mean(),
        Case((2**24,), 3.5),
        Case((2**29,), 1.15),
    ),
    "focal": Workload(
        "sigmoid_focal_loss",
        binary,
        torch_focal,
        lambda x, y: optax.sigmoid_focal_loss(x, y, alpha=0.25).mean(),
        Case((2**24,), 4),
        Case((2**29,), 1.15),
    ),
    "kl": Workload(
        "kl_div",
        distributions,
        lambda x, y: F.kl_div(x, y, reduction="batchmean"),
        lambda x, y: optax.losses.kl_divergence(x, y).mean(),
        Case((512, 32768), 2.5),
        Case((16384, 32768), 1.15),
        {"reduction": "batchmean"},
        liger("LigerKLDIVLoss", reduction="batchmean"),
    ),
    "jsd": Workload(
        "jsd_loss",
        lambda shape: [torch.randn(shape), torch.randn(shape)],
        torch_jsd,
        jax_jsd,
        Case((512, 32768), 5),
        Case((8192, 131072), 2.5, torch.bfloat16),
        more_peers=liger(
            "LigerJSD", lambda loss, *pair: loss(*(x.float().log_softmax(-1) for x in pair))
        ),
    ),
    "dice": Workload(
        "dice_loss",
        labelled,
        torch_dice,
        jax_dice,
        Case((2, 4, 128, 128, 64), 4),
        Case((8, 4, 256, 256, 256), 2),
    ),
    "listmle": Workload(
        "listmle_loss",
        lambda shape: [torch.randn(shape)],
        lambda x: (x.flip(1).logcumsumexp(1).flip(1) - x).sum(1).mean(),
        lambda x: (jax.lax.cumlogsumexp(x, axis=1, reverse=True) - x).sum(1).mean(),
        Case((4096, 1024), 10),
        Case((131072, 4096), 3),
    ),
    "linear_ce": Workload(
        "linear_cross_entropy",
        head,
        lambda hidden, weight, y: F.cross_entropy(hidden @ weight.T, y),
        lambda hidden, weight, y: jax_cross_entropy(hidden @ weight.T, y),
        Case((2048, 256, 32768), 1),
        Case((8192, 4096, 128256), 1.15, torch.bfloat16),
        more_peers=HEAD_PEERS,
        gradients=2,
        floor=three_products,
        small_budget=2**28,
    ),
}
