"""Losses over ragged groups, against PyTorch's padding and scatters: python -m benchmarks.spans"""

from __future__ import annotations

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, randint, randn
from torch.nn.functional import pad, softplus

import lossc
from benchmarks import eager


def padded(group: Tensor, *arrays: Tensor) -> list[Tensor]:
    """A mask of each group's pairs, and the arrays with a row for each group."""
    sizes = group.bincount()
    kept = torch.arange(int(sizes.max())) < sizes[:, None]
    rows = (x.new_zeros(*kept.shape, *x.shape[1:]).index_put((kept,), x) for x in arrays)
    return [kept[:, :, None] & kept[:, None], *rows]


def query_pairs(score: Tensor, grade: Tensor, query: Tensor) -> Tensor:
    kept, score, grade = padded(query, score, grade)
    kept &= grade[:, :, None] > grade[:, None]
    return (softplus(score[:, None] - score[:, :, None]) * kept).sum() / len(query)


def molecules(x: Tensor, y: Tensor, molecule: Tensor) -> Tensor:
    kept, x, y = padded(molecule, x, y)
    kept &= ~torch.eye(kept.shape[1], dtype=torch.bool)
    return ((torch.cdist(x, x) - torch.cdist(y, y)).square() * kept).sum() / len(molecule)


def leave_one_out(log_prob: Tensor, reward: Tensor, prompt: Tensor) -> Tensor:
    others = (prompt.bincount(reward)[prompt] - reward) / (prompt.bincount()[prompt] - 1)
    return -(log_prob * (reward - others)).mean()


def segment_means(x: Tensor, target: Tensor, cuts: Tensor) -> Tensor:
    return (torch.segment_reduce(x, "mean", offsets=cuts) - target).square().mean()


def concordance(x: Tensor, y: Tensor) -> Tensor:
    signs = (y[:, :, None] - y[:, None]).sign().triu(1)
    return -((x[:, :, None] - x[:, None]).tanh() * signs).sum() / len(x)


def rare_positives(x: Tensor, is_good: Tensor) -> Tensor:
    return softplus(x[~is_good] - x[is_good, None]).mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    row = partial(eager.row, lossc.load(Path(__file__).with_suffix(".loss")))
    sizes = randint(4, 61, (4096,))
    group, cuts = torch.repeat_interleave(sizes), pad(sizes.cumsum(0), (1, 0))
    count, ragged = len(group), "4096 groups of 4 to 60"
    rows = [
        row(query_pairs, ragged, 1, randn(count), randn(count), group),
        row(molecules, ragged, 1, randn(count, 3), randn(count, 3), group),
        row(leave_one_out, ragged, 1, randn(count), randn(count), group),
        row(segment_means, f"{ragged} rows of 64", 1, randn(count, 64), randn(4096, 64), cuts),
        row(concordance, "32 rows of 1000", 1, randn(32, 1000), randn(32, 1000)),
        row(rare_positives, "1% of 16,384", 1, randn(2**14), torch.rand(2**14) < 0.01),
    ]
    eager.publish("spans", "Sizes", rows)
