"""Other kinds of loss at a GPU's sizes, against PyTorch eager: python -m benchmarks.device"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, arange, rand, randint, randn

import lossc
from benchmarks import eager, groups, packed, pairs, report, spans, top

RAGGED = "2^21 in 65,536 groups"


def labelled(*shape: int) -> list[Tensor]:
    return [randn(shape), randint(shape[1], (shape[0], *shape[2:]))]


def ragged(*shape: int) -> list[Tensor]:
    return [*randn(2, 2**21, *shape), randint(2**16, (2**21,)).sort().values]


# The function, its sizes, how many inputs get gradients, and what makes the inputs.
CASES: list[tuple[Callable[..., Tensor], str, int, Callable[[], list[Tensor]]]] = [
    (top.hard_pixels, "16 x 19 x 512 x 1024", 1, lambda: labelled(16, 19, 512, 1024)),
    (top.top_hinge, "131,072 x 1000", 1, lambda: labelled(2**17, 1000)),
    (top.truncated_teacher, "4096 x 32,000", 1, lambda: [*randn(2, 4096, 32000)]),
    (top.median_error, "65,536 x 1001", 1, lambda: [*randn(2, 65536, 1001)]),
    (top.nearest_rivals, "16,384 x 16,384 x 128", 2, lambda: [*randn(2, 16384, 128) / 3]),
    (pairs.hardest_triplet, "2048 x 2048 x 512", 1, lambda: [randn(2048, 512), arange(2048) // 8]),
    (pairs.k_means, "65,536 x 1024 x 64", 2, lambda: [randn(65536, 64), randn(1024, 64)]),
    (pairs.one_versus_rest, "65,536 x 1000", 1, lambda: labelled(65536, 1000)),
    (pairs.scale_invariant_depth, "128 x 480 x 640", 1, lambda: [*rand(2, 128, 480, 640) + 1]),
    (pairs.ensemble_crps, "65,536 x 512", 1, lambda: [randn(65536, 512), randn(65536)]),
    (spans.query_pairs, RAGGED, 1, ragged),
    (spans.molecules, RAGGED, 1, lambda: ragged(3)),
    (spans.concordance, "256 x 1000", 1, lambda: [*randn(2, 256, 1000)]),
    (spans.rare_positives, "1% of 131,072", 1, lambda: [randn(2**17), rand(2**17) < 0.01]),
    (
        groups.query_softmax,
        "2^25 in 20,000, shuffled",
        1,
        lambda: [randn(2**25), rand(2**25), randint(20000, (2**25,))],
    ),
    (
        groups.soft_argmax,
        "2048 x 17 x 64 x 48",
        1,
        lambda: [randn(2048, 17, 64, 48), 48 * rand(2048, 17, 2)],
    ),
    (
        groups.sampled_softmax,
        "65,536 x 33 of 500,000 rows of 64",
        2,
        lambda: [randn(65536, 64) / 8, randn(500000, 64), randint(500000, (65536, 33))],
    ),
    (packed.box_distribution, "2^20 x 64", 1, lambda: [randn(2**20, 64), 14 * rand(2**20, 4)]),
    (packed.two_dropouts, "131,072 x 1000", 1, lambda: [randn(2**17, 1000)]),
]


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    rows = []
    for function, sizes, learned, make in CASES:
        print(function.__name__, file=sys.stderr, flush=True)
        spec = Path(sys.modules[function.__module__].__file__ or "").with_suffix(".loss")
        rows.append(eager.row(lossc.load(spec), function, sizes, learned, *make()))
    eager.publish("device", f"Sizes, on an {report.machine(is_cuda=True)}", rows)
