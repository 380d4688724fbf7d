"""Contractions that are not written as one product of two arrays."""

import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.runtime import sized

N, M, D = 96, 400, 64
HEADER = """
loss f(
    x: float[N, D], u: float[N, D], y: float[M, D], w: float[D, D], on: bool[N, D], t: int[N],
):
"""
RANDOM = np.random.default_rng(0)
X, U, Y, W = (RANDOM.normal(size=(rows, D)) / 4 for rows in (N, N, M, D))
ON, LABELS = RANDOM.random((N, D)) < 0.6, RANDOM.integers(M, size=N)
EVERY = ("x", "u", "y", "w")
log_sigmoid = torch.nn.functional.logsigmoid


def head(score, result="logsumexp(z[n, m] for m) - z[n, t[n]]"):
    return lossc.compile(f"{HEADER}    z[n, m in M] = {score}\n    return {result}\n").f


@pytest.mark.parametrize(
    ("score", "formula", "count"),
    [
        (
            "sum(w[0, d] * (x[n, d] * y[m, d] - u[n, d] * y[m, D - 1 - d]) for d)",
            lambda x, u, y, w, on: (w[0] * x) @ y.T - (w[0] * u) @ y.flip(1).T,
            6,
        ),
        (
            "mean(x[n, d] * y[m, d] - exp(y[m, d]) + u[n, d] for d)",
            lambda x, u, y, w, on: (x @ y.T - y.exp().sum(1) + u.sum(1, keepdim=True)) / D,
            3,
        ),
        (
            "mean(y[t[n], d] * x[n, d] * y[m, d] for d)",
            lambda x, u, y, w, on: (y[LABELS] * x) @ y.T / D,
            3,
        ),
        (
            "sum(log(sigmoid(y[m, d])) if on[n, d] else x[n, d] * y[m, d] for d)",
            lambda x, u, y, w, on: on @ log_sigmoid(y).T + ((1 - on) * x) @ y.T,
            5,
        ),
        (
            "sum(x[n, a] * w[a, d] * y[m, d] for d, a)",
            lambda x, u, y, w, on: x @ w @ y.T,
            6,
        ),
    ],
)
def test_a_large_one_goes_to_the_library(score, formula, count, products, monkeypatch):
    monkeypatch.setattr(sized, "_LEAST_WORK", N * D * D)
    leaves = [torch.tensor(array, requires_grad=True) for array in (X, U, Y, W)]
    scores = formula(*leaves, torch.tensor(ON).double())
    value = torch.nn.functional.cross_entropy(scores, torch.tensor(LABELS))
    gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
    found = head(score).value_and_grad(X, U, Y, W, ON, LABELS, wrt=EVERY)
    for ours, theirs in zip((found[0], *found[1]), (value, *gradients), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-10, atol=1e-14)
    assert len(products) == count


@pytest.mark.parametrize(
    "score",
    [
        "sum(x[n, d] * (y[m, d] - u[n, d]) for d)",
        "sum(x[n, d] * y[m, d] + abs(x[n, d] - y[m, d] * u[n, d]) for d)",
        "sum(y[m, d] for d if d <= t[n])",
        "mean(x[n, d] * w[0, (m + d) % D] for d)",
    ],
)
def test_differences_scans_and_operands_that_outgrow_the_inputs_stay_in_loops(score, products):
    f = head(score, "sum(z[n, m] for m) ** 2")
    assert np.isfinite(f(X[:8], U[:8], np.tile(Y, (12, 1)), W, ON[:8], LABELS[:8]))
    assert not products


@pytest.mark.in_turns
@pytest.mark.parametrize("filler", [np.nan, np.inf])
def test_a_rows_filter_keeps_out_what_other_rows_read(backend, filler, monkeypatch):
    monkeypatch.setattr(sized, "_LEAST_WORK_ON_GPU", sized._LEAST_WORK)
    y = Y.copy()
    y[:, 5] = filler
    f = head("sum(y[m, d] for d if on[n, d])", "z[n, m]")
    found = backend(f, X, U, y, W, ON, LABELS, reduction="none")
    assert_close(found[~ON[:, 5]], (ON @ Y.T)[~ON[:, 5]])


def test_a_device_adds_products(cuda, monkeypatch):
    monkeypatch.setattr(sized, "_LEAST_WORK_ON_GPU", sized._LEAST_WORK)
    f = head("sum(x[n, d] * y[m, d] + u[n, d] * cos(y[m, d]) for d)")
    cuda.agrees(f, X, U, Y, W, ON, LABELS, wrt=EVERY)
    assert next(iter(f._calls.values())).built.stages


def test_a_score_that_is_spelled_twice_does_not_outrank_itself():
    score = "sum(x[n, d] * y[{0}, d] + u[n, d] * y[{0}, d] ** 3 for d)"
    f = head(score.format("m"), f"sum(z[n, m] > {score.format('t[n]')} for m)")
    best = (X @ Y.T + U @ Y.T**3).argmax(1)
    assert f(*(array.astype("f") for array in (X, U, Y, W)), ON, best) == 0


@pytest.mark.parametrize(
    "result", ["z[n, m] for m in range(3)", "z[n, (n + m) % M] for m in range(3)"]
)
def test_a_few_columns_or_a_band_take_no_product(cpu, result, products):
    f = head(
        "sum(x[n, d] * y[m, d] + u[n, d] * cos(y[m, d]) for d)", f"logsumexp({result}) + z[n, t[n]]"
    )
    cpu.agrees(f, X, U, Y, W, ON, LABELS, wrt=EVERY)
    assert not products
    assert next(iter(f._calls.values())).built.variant.layout.entries


@pytest.mark.parametrize(("rows", "is_stored"), [(64, True), (8200, False)])
def test_a_quadratic_form_of_differences_stores_them_while_they_are_few(rows, is_stored, products):
    f = lossc.compile("""
        loss f(x: float[N, D], mu: float[K, D], w: float[D, D]):
            gap[n, k, d] = x[n, d] - mu[k, d]
            return logsumexp(-sum(gap[n, k, a] * w[a, b] * gap[n, k, b] for a, b) for k)
    """).f
    x, mu, w = np.resize(X[:, :32], (rows, 32)), Y[:33, :32], W[:32, :32]
    gaps = torch.tensor(x[:, None] - mu)
    assert_close(f(x, mu, w), (-(gaps @ torch.tensor(w) * gaps).sum(2)).logsumexp(1).mean())
    assert bool(products) == is_stored
