"""Two sweeps take turns on the same tiles where whole samples fit in a chunk, and only there."""

import copy
import tracemalloc

import numpy as np
import pytest

import lossc
from lossc import compiler, losses
from lossc.runtime import recycle
from lossc.runtime.chunks import cut_samples
from lossc.tools import variants

HEAD = """
loss f(x: float[B, T, H], w: float[V, H], y: int[B, T], mate: int[B]):
    z[b, t, v] = sum(x[b, t, h] * w[v, h] for h)
    p[b, t] = z[b, t, y[b, t]] - logsumexp(z[b, t, v] for v)
    s[b] = mean(p[b, t] for t if y[b, t] >= 0)
    half[b, k in range(2)] = sum(p[b, t] * cos(t * k) for t if y[b, t] >= 0)
    return {}
"""
APART = {
    "a ratio": "exp(s[b] / 3)",
    "shares of a sample": "(p[b, t] - s[b]) ** 2 where y[b, t] >= 0",
    "rewards to go": "sin(sum(p[b, u] for u if u >= t and y[b, u] >= 0)) where y[b, t] >= 0",
    "a guard": "min(exp(s[b]), 0.01) where sum(y[b, t] >= 0 for t) > 0",
    "two parts": "sin(half[b, 0] - half[b, 1])",
}
MIXED = {
    "a mean": "(s[b] - mean(s[a] for a)) ** 2",
    "a mate": "sin(s[b] - s[mate[b]])",
    "a neighbour": "sin(s[b] - s[(b + 1) % B])",
    "pairs": "sum(sin(s[b] - 2 * s[a]) for a)",
    "positions": "sum(p[b, t] for b if y[b, t] >= 0) ** 2",
    "parts of two samples": "sin(half[b, 0] - half[0, 1])",
    "the whole": "sum(s[b] for b) ** 2",
}


def batch(samples=7, tokens=5, width=6, classes=40):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(samples, tokens, width)), random.normal(size=(classes, width))
    y = random.integers(classes, size=(samples, tokens))
    y[1], y[2, 3:], y[-1, 1:] = -1, -1, -1
    return x, w, y, random.permutation(samples)


@pytest.mark.parametrize("name", APART | MIXED)
@pytest.mark.in_turns
def test_only_independent_samples_save_a_product(name, backend, products):
    f, arrays = lossc.compile(HEAD.format((APART | MIXED)[name])).f, batch()
    backend.agrees(f, *arrays, wrt=("x", "w"), memory_budget=8000)
    if products:  # a real device's are not counted
        assert len(products) > 4
        rows = sum(products) / arrays[1].size
        assert (rows in (3 * 35, 3 * (arrays[2] >= 0).sum())) == (name in APART)


@pytest.mark.parametrize(
    "result",
    [
        "sin(s[b]) where mate[b] > 2",
        "sin(half[b, 0] - half[b, 1]) where mate[b] > 2",
        "sin(half[b, 0] - half[0, 1]) where mate[b] > 2",
        "sin(s[b]) * sum(s[a] for a) where mate[b] > 2",
        "sin(sum(p[b, t] * (2 if mate[b] > 2 else 3) for t if y[b, t] >= 0))",
        "sin(s[b]) if mate[b] > 2 else cos(s[b])",
    ],
)
def test_a_sample_is_skipped_only_if_nothing_reads_it(result, cpu, products):
    x, w, y, mate = batch()
    cpu.agrees(lossc.compile(HEAD.format(result)).f, x, w, y, mate, wrt=("x", "w"))
    skips = result.startswith(("sin(s[b]) where", "sin(half[b, 0] - half[b, 1])"))
    kept = (y >= 0)[mate > 2 if skips else ...]
    assert products[0] == kept.sum() * w.size


@pytest.mark.parametrize("op", "*/")
def test_a_factor_within_the_logarithm_costs_no_product(op, cpu, products):
    x, w, y, mate = batch()
    ratio = f"log(exp(p[b, t]) {op} (mate[b] + t + 0.5))"
    f = lossc.compile(HEAD.format(f"exp(mean({ratio} for t if y[b, t] >= 0))")).f
    cpu.agrees(f, x, w, y, mate, wrt=("x", "w"))
    assert sum(products) == 3 * (y >= 0).sum() * w.size


def test_a_float_mask_spares_the_gradient_though_an_output_needs_all_rows(products):
    f = lossc.compile("""
        loss f(x: float[B, T, H], w: float[V, H], m: float[B, T]):
            p[b, t] = logsumexp(sum(x[b, t, h] * w[v, h] for h) for v)
            return sin(sum(p[b, t] for t if m[b, t] != 0)) * stop_gradient(sum(p[b, t] for t))
    """).f
    x, w, _, _ = batch()
    f.value_and_grad(x, w, np.eye(7, 5), wrt=("x", "w"))
    assert sum(products) <= (35 + 3 * 5) * w.size


@pytest.mark.parametrize(("budget", "again"), [(None, 2), (8000, 3)])
def test_rows_that_a_rank_leaves_out_take_one_product(budget, again, cpu, products):
    rank = "sum(p[a, u] < p[b, t] for a, u if y[a, u] >= 0)"
    f, arrays = lossc.compile(HEAD.format(f"p[b, t] where y[b, t] >= 0 and {rank} < 6")).f, batch()
    cpu.agrees(f, *arrays, wrt=("x", "w"), memory_budget=budget)
    assert sum(products) == ((arrays[2] >= 0).sum() + again * 6) * arrays[1].size


def test_statistics_that_need_each_other_take_the_product_once(cpu, products):
    spread = "mean((p[b, t] - mean(p[a, u] for a, u)) ** 2 for b, t)"
    f, (x, w, y, mate) = lossc.compile(HEAD.format(f"sqrt({spread})")).f, batch()
    cpu.agrees(f, x, w, abs(y), mate, wrt=("x", "w"), memory_budget=12000)
    assert sum(products) == 4 * y.size * w.size


def test_packed_tokens_that_are_in_no_sequence_take_no_product(cpu, products):
    packed = "sum(exp(mean(p[a, u] for a, u if mate[a] == g)) for g in range(5))"
    f, (x, w, y, mate) = lossc.compile(HEAD.format(packed)).f, batch()
    x[mate >= 5] = np.nan
    cpu.agrees(f, x, w, abs(y), mate, wrt=("x", "w"))
    assert sum(products) == 3 * 25 * w.size


def test_long_padded_pairs_fit_by_their_tokens_and_keep_the_budget(products, monkeypatch):
    monkeypatch.setattr(recycle, "SMALLEST_BYTES", 2**60)  # tracemalloc then sees every array
    f, (x, w, y, _) = copy.copy(losses.dpo_loss), batch(12, 200, 16, 1000)
    y[:, 25:] = -1
    x, y = x.reshape(6, 2, 200, 16), y.reshape(6, 2, 200)
    options = {"wrt": ("hidden", "weight"), "ignore_index": -1}
    wanted = f.value_and_grad(x, w, y, **options)
    for _ in range(2):
        products.clear()
        tracemalloc.start()
        found = f.value_and_grad(x, w, y, memory_budget=2**20, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - x.nbytes - w.nbytes <= 2**20
    assert len(products) > 3
    assert sum(products) == 3 * (y >= 0).sum() * w.size
    for ours, theirs in zip(found[1], wanted[1], strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-10, 1e-15)


def test_the_budget_counts_a_large_total_that_chunks_add_to(monkeypatch):
    monkeypatch.setattr(recycle, "SMALLEST_BYTES", 2**60)
    f = lossc.compile(HEAD.format("sum(sum(tanh(z[b, t, v]) for t) ** 2 for v)")).f
    x, w, y, mate = batch(2000, 4, 16, 50)
    x, w = x.astype("float16"), w.astype("float16")
    for _ in range(2):
        tracemalloc.start()
        f.value_and_grad(x, w, y, mate, wrt=("x", "w"), memory_budget=10**6)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - x.nbytes - w.nbytes <= 10**6


def test_two_heads_on_one_weight_each_take_their_gradient_in_place(cpu):
    f = lossc.compile("""
        from linear_log_prob import linear_log_prob
        loss f(a: float[B, T, H], b: float[B, T, H], w: float[V, H], y: int[B, T]):
            p = linear_log_prob(a, w, y)
            q = linear_log_prob(b, w, y)
            return softplus(sum(q[n, t] for t) - sum(p[n, t] for t))
    """).f
    x, w, y, _ = batch()
    variant = variants.variant(f.signature, variants.Wish(wrt=("a", "b", "w")))
    (step,) = (s for s in compiler.lower(f.provider.spec, f.signature, variant)[1].steps if s.pulls)
    assert step.can_follow
    assert {p.gradient.partition(":")[2] for p in step.pulls} == {t.name for t in step.tiles}
    arrays, wrt = (x, x[::-1].copy(), w, abs(y)), ("a", "b", "w")
    cpu.agrees(f, *arrays, wrt=wrt, memory_budget=20000)


def test_chunks_of_whole_samples():
    assert cut_samples([0, 3, 2, 0, 4, 5, 0], 5) == [slice(0, 5), slice(5, 9), slice(9, 14)]
    assert cut_samples([3, 6], 5) == cut_samples([0, 0], 5) == cut_samples([], 5) == []
