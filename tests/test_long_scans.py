"""A scan that tasks share runs in two sweeps, whatever its terms take to compute."""

import os

import numpy as np
import pytest

import lossc
from lossc.runtime import binding
from lossc.runtime.variant import Layout

SPEC = """
op f(x: float[T, K]):
    p[t, k] = exp(x[t, k])
    z[t] = sum(p[t, k] for k)
    {}
    c[t in T] = sum(h[s] for s if s {} t)
    return c[t]
"""
TERMS = {
    "kept": "h[t] = sum(p[t, k] * tanh(p[t, k] / z[t]) for k)",
    "scanned": """r[t, k in K] = sum(p[t, j] for j if j <= k)
    m[t] = mean(r[t, k] for k)
    h[t] = sum(tanh(r[t, k] / m[t]) for k)""",
}


@pytest.mark.parametrize("lanes", [0, 1])
@pytest.mark.parametrize(("terms", "order"), [("kept", "<="), ("scanned", ">")])
def test_terms_that_keep_values_between_passes(terms, order, lanes, backend, monkeypatch):
    monkeypatch.setattr(binding, "choose_layout", lambda *_: Layout(("x", lanes), (0,)))
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -DLC_TASK_WORK=16.0")
    f = lossc.compile(SPEC.format(TERMS[terms], order)).f
    x = np.random.default_rng(0).normal(size=(4500 if lanes == 0 else 300, 37))
    backend.agrees(f, x, method="__call__")


@pytest.mark.parametrize("shape", [(70001, 3), (1100, 113)])
@pytest.mark.optimised
def test_in_the_layouts_of_real_sizes(shape):
    x = np.random.default_rng(0).normal(size=shape)
    p = np.exp(x)
    wanted = np.cumsum((p * np.tanh(p / p.sum(1, keepdims=True))).sum(1))
    np.testing.assert_allclose(lossc.compile(SPEC.format(TERMS["kept"], "<=")).f(x), wanted, 1e-11)


def test_a_row_that_is_left_out_still_shows_the_running_value(backend, monkeypatch):
    monkeypatch.setattr(binding, "choose_layout", lambda *_: Layout(("x", 1), (0,)))
    f = lossc.compile("""
        op f(x: float[T, K], m: bool[T]):
            c[t in T] = sum(sum(x[s, k] for k) for s if s <= t and m[s])
            return c[t]
    """).f
    x, m = np.random.default_rng(0).random((300, 40)), np.arange(300) % 3 == 0
    np.testing.assert_allclose(backend(f, x, m), np.cumsum(x.sum(1) * m), 1e-11)


@pytest.mark.parametrize("lanes", [0, 1])
@pytest.mark.in_turns
def test_running_counts_and_extremes_of_integers(lanes, backend, monkeypatch):
    monkeypatch.setattr(binding, "choose_layout", lambda *_: Layout(("y", lanes)))
    f = lossc.compile("""
        op f(y: int[T, K]):
            before[t in T, k] = sum(y[s, k] for s if s < t)
            return before[t, k] + max(y[s, k] for s if s >= t) * min(y[s, k] for s if s <= t)
    """).f
    y = np.random.default_rng(0).integers(-(2**30), 2**30, (37, 70))
    wanted = y.cumsum(0) - y + np.maximum.accumulate(y[::-1])[::-1] * np.minimum.accumulate(y)
    np.testing.assert_array_equal(backend(f, y), wanted)


def test_a_running_sum_for_each_class_visits_no_pairs():
    f = lossc.compile("""
        op f(x: float[T], y: int[T]):
            s[t in T, c in range(3)] = sum(x[k] for k if k <= t and y[k] == c)
            return s[t, c]
    """).f
    y = np.arange(3 * 10**6) % 3
    value, gradient = f.value_and_grad(np.ones(len(y)), y)
    np.testing.assert_array_equal(value, (y[:, None] == np.arange(3)).cumsum(0))
    np.testing.assert_array_equal(gradient, np.arange(len(y), 0, -1))
