"""Losses over all pairs, against PyTorch with a formula written for it: python -m benchmarks.pairs"""

from __future__ import annotations

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import math
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, cdist, rand, randint, randn
from torch.nn.functional import softplus

import lossc
from benchmarks import eager


def hardest_triplet(x: Tensor, label: Tensor) -> Tensor:
    d, is_same = cdist(x, x), label[:, None] == label
    gaps = d.masked_fill(~is_same, 0).amax(1) - d.masked_fill(is_same, math.inf).amin(1)
    return (gaps + 0.3).relu().mean()


def k_means(x: Tensor, centre: Tensor) -> Tensor:
    return cdist(x, centre).min(1).values.square().mean()


def gaussian_mixture(x: Tensor, mu: Tensor, sigma: Tensor) -> Tensor:
    own = ((mu / sigma) ** 2 / 2 + sigma.log()).sum(1)
    return -(x @ (mu / sigma**2).T - x**2 @ (0.5 / sigma**2).T - own).logsumexp(1).mean()


def contrasted_divergences(x: Tensor, y: Tensor) -> Tensor:
    p = x.softmax(1)
    kl = (p * x.log_softmax(1)).sum(1, keepdim=True) - p @ y.log_softmax(1).T
    return (kl.diag() + (-kl).logsumexp(1)).mean()


def neighbour_embedding(y: Tensor, x: Tensor) -> Tensor:
    near, t = (-(cdist(x, x) ** 2) / x.shape[1]).exp(), 1 / (1 + cdist(y, y) ** 2)
    return -(near * (t / t.sum()).log()).mean()


def parzen_information(a: Tensor, b: Tensor) -> Tensor:
    u, w = ((-((each[:, None] * 32 - torch.arange(32)) ** 2)).exp() for each in (a, b))
    p = u.T @ w / len(a)
    return -(p * (p / (p.sum(1).outer(p.sum(0)) + 1e-6) + 1e-6).log()).sum()


def one_versus_rest(x: Tensor, label: Tensor) -> Tensor:
    log_prob = x.log_softmax(1)
    odds = log_prob - (-log_prob.exp()).log1p()
    return (softplus(odds).sum(1) - odds.gather(1, label[:, None])[:, 0]).mean()


def exponential_ranking(x: Tensor, is_good: Tensor) -> Tensor:
    pairs = is_good.sum(1) * (~is_good).sum(1)
    return (((-x).exp() * is_good).sum(1) * (x.exp() * ~is_good).sum(1) / pairs).mean()


def scale_invariant_depth(x: Tensor, y: Tensor) -> Tensor:
    return (x.log() - y.log()).flatten(1).var(1, correction=0).mean()


def ensemble_crps(x: Tensor, y: Tensor) -> Tensor:
    members = x.shape[1]
    weights = (2 * torch.arange(members) + 1 - members) / members**2
    return ((x - y[:, None]).abs().mean(1) - (weights * x.sort(1).values).sum(1)).mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    row = partial(eager.row, lossc.load(Path(__file__).with_suffix(".loss")))
    mixture = randn(4096, 128), randn(128, 128), rand(128, 128) + 0.5
    scores = randn(4096, 1000)
    # A sort gives tied members other gradients than `abs` does, so there are none.
    members = (rand(4096, 512).argsort(1) + rand(4096, 512) / 2) / 128 - 2
    rows = [
        row(hardest_triplet, "512 x 512 x 512", 1, randn(512, 512), torch.arange(512) // 8),
        row(k_means, "8192 x 256 x 64", 2, randn(8192, 64), randn(256, 64)),
        row(gaussian_mixture, "4096 x 128 x 128", 3, *mixture),
        row(contrasted_divergences, "1024 x 1024 x 128", 2, randn(1024, 128), randn(1024, 128)),
        row(neighbour_embedding, "1024 x 1024 x (2 and 50)", 1, randn(1024, 2), randn(1024, 50)),
        row(parzen_information, "32 x 32 x 131072", 1, image := rand(2**17), image.sqrt()),
        row(one_versus_rest, "1000 x 1000, in 4096 rows", 1, scores, randint(1000, (4096,))),
        row(exponential_ranking, "1000 x 1000, in 4096 rows", 1, scores, rand(4096, 1000) < 0.1),
        row(scale_invariant_depth, "307200 x 307200, in 8 rows", 1, *(rand(2, 8, 480, 640) + 1)),
        row(ensemble_crps, "512 x 512, in 4096 rows", 1, members, randn(4096)),
    ]
    eager.publish("pairs", "Rows x columns x terms", rows)
