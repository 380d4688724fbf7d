"""A fold over a sample's few views or members runs within a chunk, and needs no table of logits."""

import tracemalloc

import jax
import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.runtime import fans, recycle
from lossc.tools.reference import Reference

N, K, H, V = 40, 3, 6, 512
SPEC = """
loss f(x: float[{0}, H], w: float[V, H], y: int[N]):
    z[n, k, v] = sum({1} for h)
    l[n, k, v] = z[n, k, v] - logsumexp(z[n, k, u] for u)
    m[n, v] = {2}
    return logsumexp(m[n, v] for v) - m[n, y[n]] where y[n] >= 0
"""
CASES = {
    "the best interest": ("N, K", "x[n, k, h] * w[v, h]", "max(z[n, k, v] for k)"),
    "members first": ("K, N", "x[k, n, h] * w[v, h]", "log(mean(exp(l[n, k, v]) for k))"),
    "two views": ("N, K", "w[v, h] * x[n, k, h]", "l[n, 0, v] + exp(l[n, 1, v])"),
}


@pytest.fixture(autouse=True)
def small_products_count(monkeypatch):
    monkeypatch.setattr(fans, "_FEWEST_CELLS", 0)


def case(name):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(N, K, H)), random.integers(V, size=N)
    x[3], y[3] = np.nan, -1
    x = x if CASES[name][0] == "N, K" else x.swapaxes(0, 1).copy()
    return lossc.compile(SPEC.format(*CASES[name])).f, (x, random.normal(size=(V, H)), y)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.in_turns
def test_they_take_three_products_within_a_budget_smaller_than_the_logits(name, backend, products):
    f, arrays = case(name)
    _, gradients = backend.agrees(f, *arrays, wrt=("x", "w"), memory_budget=2**16)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    if products:  # a real device's are not counted
        assert sum(products) == 3 * (N - (not backend.array_type)) * K * H * V


def test_the_budget_is_kept(monkeypatch):
    monkeypatch.setattr(recycle, "SMALLEST_BYTES", 2**60)  # tracemalloc then sees every array
    f, (x, w, y) = case("members first")
    x, y = np.tile(x, (1, 20, 1)), np.tile(y, 20)
    for _ in range(2):
        tracemalloc.start()
        f.value_and_grad(x, w, y, wrt=("x", "w"), memory_budget=2**20)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - x.nbytes - w.nbytes <= 2**20


@pytest.mark.parametrize("convert", [torch.from_numpy, jax.numpy.asarray])
def test_other_libraries(convert):
    f, (x, w, y) = case("the best interest")
    arrays = x.astype("f"), w.astype("f"), y.astype("i")
    found = f.value_and_grad(*map(convert, arrays), wrt=("x", "w"), memory_budget=2**16)
    assert_close(found, Reference.of(f).value_and_grad(*arrays, wrt=("x", "w")))


@pytest.mark.parametrize(
    ("inputs", "term", "kept"),
    [
        ("x: float[N, H], w: float[V, K, H]", "x[n, h] * w[v, k, h]", ""),
        ("x: float[N, K, H], w: float[V, H]", "x[n, k, h] * w[v, h]", "if real[n, k]"),
    ],
)
def test_subcentres_and_padded_views_that_fit_take_no_fan(inputs, term, kept):
    f = lossc.compile(f"""
        loss f({inputs}, real: bool[N, K]):
            m[n, v] = sum(tanh(sum({term} for h)) for k {kept})
            return logsumexp(m[n, v] for v)
    """).f
    shapes = ((N, K, H), (V, H)) if kept else ((N, H), (V, K, H))
    f(*map(np.ones, shapes), np.ones((N, K), bool))
    assert [call.built.variant.fan for call in f._calls.values()] == [None]
