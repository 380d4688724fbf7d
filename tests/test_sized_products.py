"""Batched and other contractions that go to the library only when they are large."""

import importlib

import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.cli import main
from lossc.runtime.algebra import Algebra

pytestmark = pytest.mark.usefixtures("unoptimised")

TEXT = """
loss style(x: float[B, C, H, W], goal: float[B, C, C]):
    gram[b, i, j] = mean(x[b, i, h, w] * x[b, j, h, w] for h, w)
    return (gram[b, i, j] - goal[b, i, j]) ** 2

loss pointer(query: float[B, N, D], key: float[B, M, D], known: bool[B, M], target: int[B, N]):
    z[b, n, m] = sum(query[b, n, d] * key[b, m, d] for d)
    lse[b, n] = logsumexp(z[b, n, m] for m if known[b, m])
    return lse[b, n] - z[b, n, target[b, n]] where target[b, n] >= 0

loss quadratic(x: float[N, D], form: float[D, D]):
    return sqrt(1000 + sum(x[n, i] * form[i, j] * x[n, j] for i, j))

loss crossed(x: float[B, N, D], y: float[B, N, D]):
    z[b, i, j] = sum(x[b, i, d] * y[b, j, d] for d)
    return (z[b, i, j] - z[b, j, i]) ** 2
"""
OWN = lossc.compile(TEXT)


@pytest.fixture
def multiplied(monkeypatch):
    shapes, native = [], Algebra.native
    monkeypatch.setattr(Algebra, "native", lambda *a: shapes.append(a[3].shape) or native(*a))
    return shapes


def images(channels):
    random = np.random.default_rng(0)
    return random.normal(size=(4, channels, 24, 24)), random.normal(size=(4, channels, channels))


@pytest.mark.parametrize(("channels", "products"), [(3, 0), (32, 3)])
def test_only_a_large_gram_matrix_goes_to_the_library(channels, products, multiplied):
    x, goal = images(channels)
    leaf = torch.tensor(x, requires_grad=True)
    gram = torch.einsum("bihw,bjhw->bij", leaf, leaf) / 24**2
    value = (gram - torch.tensor(goal)).square().mean()
    wanted = value.item(), torch.autograd.grad(value, leaf)[0].numpy()
    assert_close(OWN.style.value_and_grad(x, goal), wanted)
    assert len(multiplied) == products


@pytest.mark.parametrize("budget", [100, 100_000, 10**7])
@pytest.mark.parametrize("padded", ["query", "key"])
def test_padding_leaves_no_trace_in_a_batch_of_products(cpu, budget, padded):
    random = np.random.default_rng(0)
    query, key = random.normal(size=(9, 70, 48)), random.normal(size=(9, 72, 48))
    known, target = random.random((9, 72)) < 0.8, random.integers(-1, 3, size=(9, 70))
    known[:, :3] = True
    query[target < 0], key[~known] = (np.nan, 1) if padded == "query" else (1, np.nan)
    found = cpu.agrees(
        OWN.pointer, query, key, known, target, wrt=("query", "key"), memory_budget=budget
    )
    assert all(np.isfinite(gradient).all() for gradient in found[1])


@pytest.mark.parametrize(
    "term", ["exp(x[b, n, d]) * exp(y[b, m, d])", "p[b, n, d] * y[0, 0, 0] * w[m, d]"]
)
def test_a_contraction_of_exponentials_stays_stable(cpu, term):
    f = lossc.compile(f"""
loss f(x: float[B, N, D], y: float[B, M, D], w: float[M, D]):
    p[b, n, d] = exp(x[b, n, d]) / sum(exp(x[b, n, k]) for k)
    return log(sum({term} for d))
""").f
    x, y = np.abs(np.random.default_rng(0).normal(size=(2, 8, 64, 64))) * 400
    assert np.isfinite(cpu.agrees(f, x, y, y[0])[0])


def test_a_quadratic_form_holds_a_product(cpu, multiplied):
    random = np.random.default_rng(0)
    x, form = random.normal(size=(600, 64)), random.normal(size=(64, 64))
    cpu.agrees(OWN.quadratic, x, form, wrt=("x", "form"))
    assert set(multiplied) == {x.shape, form.shape}


def test_a_batch_that_no_sweep_fits_takes_loops(cpu, multiplied):
    cpu.agrees(OWN.crossed, *np.random.default_rng(0).normal(size=(2, 8, 64, 64)))
    assert not multiplied


def test_a_package_has_both_ways_without_a_compiler(tmp_path, monkeypatch, multiplied):
    spec = tmp_path / "styles.loss"
    spec.write_text("""
loss spread(x: float[N, C]):
    return mean(x[n, i] * x[n, j] for n) ** 2
""")
    assert main(["compile", str(spec), "-o", str(tmp_path), "--dtype", "float64"]) == 0
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "false")
    spread = importlib.import_module("styles").spread
    for columns, products in [(3, 0), (64, 1)]:
        x = np.random.default_rng(0).normal(size=(600, columns))
        assert_close(spread(x), np.mean((x.T @ x / 600) ** 2))
        assert len(multiplied) == products
