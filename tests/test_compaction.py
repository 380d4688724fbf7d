"""Loops over pairs that visit only the elements that their masks keep."""

import numpy as np
import pytest
from backends import assert_close, schedule_of
from random_sides import sides_case
from test_spans import any_size, has_spans, pytest_generate_tests  # noqa: F401

import lossc
from lossc.runtime import binding
from lossc.schedule.loops import Let, walk

SPELLINGS = {
    "bool": "sum(softplus(s[j] - s[i]) for i, j if y[i] and not y[j])",
    "int": "softplus(s[j] - s[i]) where y[i] == 1 and y[j] == 0",
    "number": "softplus(s[j] - s[i]) where y[i] > y[j]",
    "float": "y[i] * (1 - y[j]) * softplus(s[j] - s[i])",
}


@pytest.mark.in_turns
@pytest.mark.usefixtures("any_size")
def test_random_sides(seed, backend, monkeypatch):
    text, arguments, forced = sides_case(seed)
    print(text, forced)
    monkeypatch.setattr(binding, "choose_layout", lambda *_: forced)
    backend.agrees(lossc.compile(text).f, **arguments, wrt=("x", "z", "t")[: 2 + seed % 2])


@pytest.mark.parametrize("kind", SPELLINGS)
def test_a_few_positives_among_a_million(kind):
    f = lossc.compile(f"loss f(s: float[N], y: {kind}[N]):\n    return {SPELLINGS[kind]}").f
    random = np.random.default_rng(0)
    s, y = random.standard_normal(2**20, "f"), np.arange(2**20) % 300_000 == 7
    gaps, gradient = np.float64(s[~y]) - s[y, None], np.empty(len(s))
    slopes = 1 / (1 + np.exp(-gaps))
    gradient[y], gradient[~y] = -slopes.sum(1), slopes.sum(0)
    value, found = f.value_and_grad(
        s, y.astype(kind if kind in ("bool", "int") else "f"), reduction="sum"
    )
    assert_close(
        (value, found[y], found[~y]), (np.logaddexp(0, gaps).sum(), gradient[y], gradient[~y])
    )


@pytest.mark.usefixtures("any_size")
def test_padding_leaves_no_trace(backend):
    f = lossc.compile("""
        loss f(s: float[B, K], m: bool[B, K]):
            return logsumexp(tanh(s[b, j] - s[b, i]) for i, j if m[b, i] and m[b, j])
    """).f
    random = np.random.default_rng(0)
    s, m = random.normal(size=(4, 130)), random.random((4, 130)) < [[0], [0.02], [0.5], [1]]
    backend.agrees(f, np.where(m, s, np.nan), m, reduction="none")
    assert has_spans(f)


@pytest.mark.parametrize(
    "term", ["softplus(2 * (s[b, j] - s[b, i]))", "exp(-(s[b, i] - s[b, j]) ** 2)"]
)
def test_both_ends_of_a_pair_share_one_exponential(term, cpu):
    f = lossc.compile(f"""
        loss f(s: float[B, K], y: float[B, K]):
            return {term} where y[b, i] > y[b, j]
    """).f
    cpu.agrees(f, *np.random.default_rng(0).normal(size=(2, 3, 130)).round(1))
    steps = (step for kernel in schedule_of(f).kernels for step in walk(kernel.body))
    assert sum(isinstance(step, Let) and step.op.startswith("exp") for step in steps) == 1


@pytest.mark.parametrize(("length", "lanes"), [(100, 0), (112, 1)])
def test_short_lists_run_across_the_lanes_and_longer_ones_are_compacted(length, lanes, cpu):
    f = lossc.compile("""
        loss f(x: float[B, K], m: bool[B, K]):
            return softplus(x[b, i] - x[b, j]) where m[b, i] and not m[b, j]
    """).f
    x = np.random.default_rng(0).normal(size=(120, length))
    cpu.agrees(f, x, x[::-1] > 1)
    (call,) = f._calls.values()
    assert call.built.variant.layout.lanes == ("x", lanes)
    assert has_spans(f) == bool(lanes)


@pytest.mark.usefixtures("any_size")
def test_keys_that_tie_or_have_no_order(backend):
    f = lossc.compile("""
        loss f(s: float[B, K], y: float[B, K], m: bool[B, K]):
            return tanh(s[b, j] - s[b, i]) where m[b, i] and y[b, i] < y[b, j]
    """).f
    random = np.random.default_rng(0)
    y = random.choice([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-310, 2], (3, 90))
    backend.agrees(f, random.normal(size=y.shape), y, random.random(y.shape) < 0.7)
    assert has_spans(f)


def test_the_precision_at_a_few_positives_of_a_long_list():
    f = lossc.compile("""
        loss f(s: float[N], y: bool[N]):
            h[i, j] = clamp(s[j] - s[i], 0, 1)
            return sum(h[i, j] for j if not y[j]) / (1 + sum(h[i, j] for j)) where y[i]
    """).f
    s, y = np.random.default_rng(0).normal(size=2**20), np.arange(2**20) % 300_000 == 7
    h = np.clip(s - s[y, None], 0, 1)
    assert_close(f.value_and_grad(s, y)[0], np.mean(h[:, ~y].sum(1) / (1 + h.sum(1))))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("budget", [None, 60_000])
@pytest.mark.in_turns
def test_the_sides_of_a_products_rows(budget, backend):
    f = lossc.compile("""
        loss f(user: float[B, D], item: float[M, D], liked: bool[B, M]):
            s[b, i] = sum(user[b, d] * item[i, d] for d)
            return softplus(s[b, j] - s[b, i]) where liked[b, i] and not liked[b, j]
    """).f
    random = np.random.default_rng(0)
    arrays = random.normal(size=(21, 9)), random.normal(size=(70, 9)), random.random((21, 70)) < 0.1
    backend.agrees(f, *arrays, wrt=("user", "item"), memory_budget=budget)
    (call,) = f._calls.values()
    assert any(t.is_sorted for kernel in call.built.kernels for t in kernel.plan.temporaries)


def test_a_long_masked_side_with_few_readers_stays_split(cpu):
    f = lossc.compile("""
        loss f(x: float[N], m: bool[N], centre: float[K]):
            return mean(relu(1 - abs(x[i] - centre[j])) for i if m[i]) ** 2
    """).f
    x = np.random.default_rng(0).standard_normal(2**16, "f")
    cpu.agrees(f, x, x > -1, np.linspace(-2, 2, 128, dtype="f"))
    assert schedule_of(f).long
