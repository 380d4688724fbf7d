"""Losses over groups, picks and frames, against PyTorch's scatters: python -m benchmarks.groups"""

from __future__ import annotations

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, rand, randint, randn
from torch.nn.functional import embedding, one_hot

import lossc
from benchmarks import eager


def packed_sequences(new: Tensor, sequence: Tensor, advantage: Tensor) -> Tensor:
    means = torch.zeros_like(advantage).scatter_reduce(1, sequence, new, "mean", include_self=False)
    return -torch.min(means.exp() * advantage, means.exp().clamp(0.8, 1.2) * advantage).mean()


def query_softmax(score: Tensor, relevance: Tensor, query: Tensor) -> Tensor:
    empty = score.new_zeros(20000)
    shifted = score - empty.scatter_reduce(0, query, score.detach(), "amax")[query]
    return -(relevance * (shifted - empty.index_add(0, query, shifted.exp()).log()[query])).mean()


def superclasses(x: Tensor, group: Tensor, target: Tensor) -> Tensor:
    return -(target * (x.softmax(1) @ one_hot(group).to(x.dtype)).log()).sum(1).mean()


def copied_word(attention: Tensor, word: Tensor, target: Tensor) -> Tensor:
    return -((attention.softmax(1) * (word == target[:, None])).sum(1) + 1e-6).log().mean()


def edge_lengths(vertex: Tensor, edge: Tensor) -> Tensor:
    return ((vertex[:, edge[:, 0]] - vertex[:, edge[:, 1]]).norm(dim=2) - 1).square().mean()


def frame_energies(x: Tensor, target: Tensor, window: Tensor) -> Tensor:
    energy = (x.unfold(1, len(window), 160) * window).square().mean(2)
    return (energy.log() - target).square().mean()


def soft_argmax(x: Tensor, joint: Tensor) -> Tensor:
    p = x.flatten(2).softmax(2).view_as(x)
    means = [(p.sum(5 - axis) * torch.arange(x.shape[axis])).sum(2) for axis in (2, 3)]
    return (torch.stack(means, 2) - joint).abs().mean()


def centres(x: Tensor, centre: Tensor, label: Tensor) -> Tensor:
    return (x - embedding(label, centre)).square().sum(1).mean()


def sampled_softmax(user: Tensor, item: Tensor, sampled: Tensor) -> Tensor:
    return -(embedding(sampled, item) @ user[..., None]).log_softmax(1)[:, 0].mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    row = partial(eager.row, lossc.load(Path(__file__).with_suffix(".loss")))
    tokens = randn(128, 32768), randint(32, (128, 32768)).sort().values, randn(128, 32)
    documents, query = (randn(2**22), rand(2**22)), randint(20000, (2**22,))
    words = randn(8192, 400), randint(300, (8192, 400)), randint(300, (8192,))
    mesh = randn(8, 16384, 3), randint(16384, (49152, 2))
    sound = randn(64, 64240), randn(64, 400), rand(400)
    maps = randn(128, 17, 64, 48), 48 * rand(128, 17, 2)
    faces = randn(256, 512), randn(85742, 512), randint(85742, (256,))
    clicks = randn(4096, 64) / 8, randn(50000, 64), randint(50000, (4096, 33))
    rows = [
        row(packed_sequences, "32 in each of 128 rows of 32,768", 1, *tokens),
        row(query_softmax, "2^22 in 20,000, in order", 1, *documents, query.sort().values),
        row(query_softmax, "The same, shuffled", 1, *documents, query),
        *(
            row(superclasses, f"{size} in 20, for {count:,} rows", 1, *arrays)
            for count, size in ((65536, 100), (8192, 1000))
            for arrays in [(randn(count, size), torch.arange(size) % 20, rand(count, 20))]
        ),
        row(copied_word, "400 in each of 8192 rows", 1, *words),
        row(edge_lengths, "49,152 edges of 8 meshes", 1, *mesh),
        row(frame_energies, "400 frames of 400, in 64 rows", 1, *sound),
        row(soft_argmax, "128 x 17 maps of 64 x 48", 1, *maps),
        row(centres, "256 of 85,742 rows of 512", 2, *faces),
        row(sampled_softmax, "4096 x 33 of 50,000 rows of 64", 2, *clicks),
    ]
    eager.publish("groups", "Sizes", rows)
