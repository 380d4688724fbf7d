"""Pairings whose term takes several arrays from one side, such as a mean and a variance."""

import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.runtime import pairings, sized
from lossc.runtime.arrays import Library

HEADER = """
loss f(x: float[N, D], mu: float[K, D], s: float[K, D], on: bool[N, D], width: float = 3):
    p[n, d] = exp(x[n, d]) / sum(exp(x[n, e]) for e)
    q[k, d] = exp(mu[k, d]) / sum(exp(mu[k, e]) for e)
"""
EVERY = ("x", "mu", "s")
GAUSSIAN = "sum(((x[n, d] - mu[k, d]) / s[k, d]) ** 2 / 2 + log(s[k, d]) for d)"
DIVERGENCE = "sum(p[n, d] * log(p[n, d] / q[k, d]) for d)"
MASKED = "mean((x[n, d] - mu[k, d]) ** 2 for d if on[n, d])"


def loss(entry, result="logsumexp(-z[n, k] for k)"):
    return lossc.compile(f"{HEADER}    z[n, k] = {entry}\n    return {result}\n").f


def arguments(rows=37, columns=41, terms=7):
    random = np.random.default_rng(0)
    x, mu = random.normal(size=(rows, terms)), random.normal(size=(columns, terms))
    return x, mu, random.uniform(1, 2, mu.shape), random.random(x.shape) < 0.7


def is_paired(f):
    stages = next(iter(f._calls.values())).built.stages
    return bool(stages and stages.pair_forms)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)
    monkeypatch.setattr(pairings, "_BLOCK", 20)


@pytest.fixture
def no_second_try(monkeypatch):
    monkeypatch.setattr(Library, "if_finite", lambda _, x, then, *rest: then())


@pytest.mark.parametrize(
    "entry",
    [
        GAUSSIAN,
        DIVERGENCE,
        "sum((x[n, d] - mu[k, d]) ** 2 / exp(s[k, d]) + s[k, d] for d)",
        "sum(((x[n, d] - mu[k, d]) / s[0, d] / width) ** 2 for d)",
        "sum(sqrt((x[n, d] - mu[k, d]) ** 2 + (cos(x[n, d]) - s[k, d]) ** 2) for d)",
    ],
)
def test_they_agree_with_loops(entry, cpu, no_second_try):
    cpu.agrees(f := loss(entry), *arguments(), wrt=EVERY)
    assert is_paired(f)


def test_a_filter_keeps_nan_out(cpu, no_second_try):
    x, mu, s, on = arguments()
    on[3] = False
    value, gradients = cpu.agrees(f := loss(MASKED), np.where(on, x, np.nan), mu, s, on, wrt=EVERY)
    assert is_paired(f)
    assert all(np.isfinite(each).all() for each in (value, *gradients))


def test_chances_that_underflow_keep_their_divergence(cpu, no_second_try):
    x, mu, s, on = arguments()
    x[0, 0] = -np.inf
    value, _ = cpu.agrees(f := loss(DIVERGENCE), x, 500 * mu, s, on, wrt=EVERY)
    assert is_paired(f)
    assert np.isfinite(value)


@pytest.mark.parametrize("scale", [0, np.nan])
def test_zero_over_zero_or_nan_is_nan(scale, no_second_try):
    x, mu, s, on = arguments()
    mu[2, 3], s[2, 3] = x[1, 3], scale
    f = loss("sum(((x[n, d] - mu[k, d]) / s[k, d]) ** 2 for d)", "z[n, k]")
    assert np.isnan(f(x, mu, s, on, reduction="none")[1, 2])
    assert is_paired(f)


def test_a_quotient_that_is_rounded_down_is_still_divided():
    x, mu, s, on = arguments()
    f = loss("sum(floor((x[n, d] - mu[k, d]) / s[k, d]) for d)", "z[n, k]")
    assert f(0 * x + 49, 0 * mu, 0 * s + 49, on) == 7  # 49 * (1 / 49) is less than 1
    assert is_paired(f)


@pytest.mark.parametrize(
    "entry",
    [
        "sum(log(1 - sigmoid(x[n, d]) * sigmoid(mu[k, d])) for d)",
        "sum(sqrt(p[n, d] + q[k, d]) * s[k, d] for d)",
        "log(sum(exp(x[n, d]) * (x[n, d] - mu[k, d]) ** 2 for d))",
    ],
)
def test_a_term_that_needs_a_rewrite_stays_in_loops(entry):
    f = loss(entry)
    f(*arguments())
    assert not is_paired(f)


@pytest.mark.parametrize("terms", [1, 5, 6])
def test_few_columns_that_lie_apart_take_each_share_once(terms, cpu):
    x, mu, s, on = map(np.asfortranarray, arguments(256, 43, terms))
    cpu.agrees(loss(GAUSSIAN), x, mu, s, on, wrt=EVERY)
    cpu.agrees(loss("sum(abs(x[n, d] - mu[k, d]) for d)"), x, mu, s, on, wrt=("x", "mu"))


def test_a_mixture_through_autograd():
    *floats, on = map(torch.tensor, arguments())
    x, mu, s = leaves = [each.requires_grad_() for each in floats]
    wanted = -(((x[:, None] - mu) / s) ** 2 / 2 + s.log()).sum(2)
    found = loss(GAUSSIAN)(x, mu, s, on, reduction="none")
    cotangent = torch.linspace(-1, 1, len(x)).double()
    ours, theirs = (torch.autograd.grad(v, leaves, cotangent) for v in (found, wanted.logsumexp(1)))
    assert_close(ours, theirs)


def test_a_budget_that_no_way_keeps_gives_a_warning(cpu):
    with pytest.warns(RuntimeWarning, match="'memory_budget' is 64 bytes, but this call needs"):
        cpu.agrees(loss(GAUSSIAN), *arguments(), wrt=EVERY, memory_budget=64)


def test_a_fold_may_be_as_long_as_there_are_slots(cpu):
    f = lossc.compile("""
        loss f(x: float[N, 2, 2], mu: float[K, 2], s: float[K, 2]):
            size[n, d] = sqrt(sum(x[n, d, e] ** 2 for e))
            return max(sum(abs(size[n, d] - mu[k, d]) * x[n, d, 0] / s[k, d] for d) for k)
    """).f
    x, mu, s, _ = arguments(terms=4)
    cpu.agrees(f, x.reshape(-1, 2, 2), mu[:, :2], s[:, :2], wrt=EVERY)
    assert is_paired(f)


def test_one_that_loops_serve_better_leaves_the_products_to_the_library(cpu, products):
    result = "z[n, 0] + logsumexp(mean(x[n, d] * mu[k, d] for d) for k)"
    cpu.agrees(loss(GAUSSIAN, result), *arguments(columns=9))
    assert products
