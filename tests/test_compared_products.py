"""A product's entry that is compared with itself has one value in every sweep."""

import numpy as np
import pytest
import torch
from backends import assert_close

import lossc

HEADER = "loss f(x: float[N, D], y: float[N, D]):\n    z[n, m] = sum(x[n, k] * y[m, k] for k)\n"


def others(z):
    return z - 1e9 * torch.eye(len(z))


def hinges(z):
    return [(0.2 + others(each) - z.diag()[:, None]).relu() for each in (z, z.T)]


CASES = {
    "both ways": (
        "max(z[n, m] for m) + max(z[m, n] for m)",
        lambda z, x: z.amax(1) + z.amax(0),
    ),
    "worst row": (
        "max(logsumexp(z[n, m] for m) - z[n, n] for n)",
        lambda z, x: (z.logsumexp(1) - z.diag()).max(),
    ),
    "with a sum of its own": (
        "max(z[m, n] + sum(sin(x[m, k]) for k) for m) + max(z[n, m] for m)",
        lambda z, x: (z + x.sin().sum(1, keepdim=True)).amax(0) + z.amax(1),
    ),
    "hardest negatives": (
        "max(relu(0.2 + z[n, m] - z[n, n]) for m if m != n)"
        " + max(relu(0.2 + z[m, n] - z[n, n]) for m if m != n)",
        lambda z, x: sum(each.amax(1) for each in hinges(z)),
    ),
    "all negatives": (
        "sum(relu(0.2 + z[n, m] - z[n, n]) + relu(0.2 + z[m, n] - z[n, n]) for m if m != n)",
        lambda z, x: sum(each.sum(1) for each in hinges(z)),
    ),
}


def test_a_mask_on_the_columns_leaves_every_row_its_share(backend):
    f = lossc.compile(f"{HEADER}    return sum(z[m, n] * sin(z[n, n]) for m) where n > 5\n").f
    x, y = np.random.default_rng(0).normal(size=(2, 12, 4))
    backend.agrees(f, x, y, wrt=("x", "y"))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.in_turns
def test_in_chunks_of_any_size(name, backend):
    formula, unfused = CASES[name]
    f = lossc.compile(f"{HEADER}    return {formula}\n").f
    x, y = np.random.default_rng(0).standard_normal((2, 67, 130), "f") / 5
    a, b = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (x, y))
    value = unfused(a @ b.T, a).sum()
    wanted = value.item(), tuple(g.numpy() for g in torch.autograd.grad(value, (a, b)))
    for budget in (50_000, 70_000, 100_000):
        options = {"wrt": ("x", "y"), "reduction": "sum", "memory_budget": budget}
        assert_close(backend(f.value_and_grad, x, y, **options), wanted)
