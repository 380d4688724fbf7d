"""Losses over a top k, against PyTorch's `topk`: python -m benchmarks.top"""

from __future__ import annotations

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import math
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, rand, randint, randn
from torch.nn.functional import cross_entropy

import lossc
from benchmarks import eager


def hard_pixels(x: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(x, y, reduction="none").flatten().topk(50000, sorted=False).values.mean()


def hard_negatives(x: Tensor, y: Tensor) -> Tensor:
    own, is_object = cross_entropy(x.flatten(0, 1), y.flatten(), reduction="none").view_as(y), y > 0
    wanted = 3 * is_object.sum(1, keepdim=True)
    hardest = own.masked_fill(is_object, 0).topk(int(wanted.max())).values
    mined = (hardest * (torch.arange(hardest.shape[1]) < wanted)).sum()
    return ((own * is_object).sum() + mined) / is_object.sum()


def top_hinge(x: Tensor, y: Tensor) -> Tensor:
    margin = (x + (1 - x.gather(1, y[:, None]))).scatter(1, y[:, None], 0)
    return margin.topk(5, sorted=False).values.mean(1).relu().mean()


def truncated_teacher(x: Tensor, t: Tensor) -> Tensor:
    top, places = t.topk(20, sorted=False)
    return -(top.softmax(1) * x.log_softmax(1).gather(1, places)).sum(1).mean()


def median_error(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).abs().median(1).values.mean()


def nearest_rivals(a: Tensor, b: Tensor) -> Tensor:
    own, rivals = (a * b).sum(1), (a @ b.T).fill_diagonal_(-math.inf).topk(32, sorted=False).values
    return (own.logaddexp(rivals.logsumexp(1)) - own).mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    row = partial(eager.row, lossc.load(Path(__file__).with_suffix(".loss")))
    pixels = randn(4, 19, 256, 512), randint(19, (4, 256, 512))
    anchors = randn(32, 8732, 21), randint(21, (32, 8732)) * (rand(32, 8732) < 0.003)
    rows = [
        row(hard_pixels, "50,000 of 4 x 256 x 512, with 19 classes", 1, *pixels),
        row(hard_negatives, "About 75 of 8732 in 32 rows, with 21 classes", 1, *anchors),
        row(top_hinge, "5 of 1000 in 8192 rows", 1, randn(8192, 1000), randint(1000, (8192,))),
        row(truncated_teacher, "20 of 32,000 in 256 rows", 1, *randn(2, 256, 32000)),
        row(median_error, "The middle of 1001 in 4096 rows", 1, *randn(2, 4096, 1001)),
        row(nearest_rivals, "32 of 4096 in 4096 rows, with 128 terms", 2, *randn(2, 4096, 128) / 3),
    ]
    eager.publish("top", "Picks", rows)
