"""Folds over all elements but the reader's own."""

import numpy as np
import pytest
from backends import assert_close
from random_others import others_case
from test_witnesses import has_nested_loops

import lossc
from lossc.runtime import binding
from lossc.tools.reference import Reference

SPEC = """
loss f(x: float[B, K], m: bool[B, K] = true):
    a[b, i in K] = {}
    return a[b, i]
"""
LINEAR = [
    "sin(mean(x[b, j] for j if j != i and m[b, j]))",
    "sum(x[b, i] * sin(x[b, j]) * (i != j) for j)",
    "relu(max(x[b, j] for j if j != i) - x[b, i]) + min(x[b, j] for j if j != i)",
    "log(exp(x[b, i]) / sum(exp(x[b, j]) for j if j != i))",
    "log(1 + sum(m[b, j] * exp(x[b, j]) for j if j != i))",
    "x[b, i] * argmax(x[b, j] for j if j != i)",
    "max(x[b, k] * sum(x[b, j] for j if j != k) for k)",
]
random = np.random.default_rng(0)


def over_the_others(fold):
    return lossc.compile(SPEC.format(f"{fold}(x[b, j] for j if j != i)")).f


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--specs")))


@pytest.mark.in_turns
def test_random_others(seed, backend, monkeypatch):
    text, arguments, forced = others_case(seed)
    print(text, forced)
    monkeypatch.setattr(binding, "choose_layout", lambda *_: forced)
    backend.agrees(lossc.compile(text).f, **arguments, wrt=("x", "y"))


@pytest.mark.parametrize("target", ["c", "cuda"])
@pytest.mark.parametrize("formula", LINEAR)
def test_no_loop_visits_each_pair(formula, target):
    assert not has_nested_loops(lossc.compile(SPEC.format(formula)).f, "K", target)


@pytest.mark.parametrize("fold", ["sum", "max", "logsumexp"])
def test_the_element_that_is_left_out_leaves_no_trace(fold, backend):
    f, x = over_the_others(fold), random.standard_normal((6, 40), "f")
    clean = backend(f.value_and_grad, x, reduction="none", cotangent=np.eye(6, 40))
    np.fill_diagonal(x, [1e30, -1e30, 200, np.inf, -np.inf, np.nan])
    value, gradient = backend(f.value_and_grad, x, reduction="none", cotangent=np.eye(6, 40))
    assert_close((value.diagonal(), gradient), (clean[0].diagonal(), clean[1]))
    assert np.isnan(value[5]).sum() == 39


def test_an_upstream_gradient_does_not_reach_its_own_element(backend):
    upstream = np.float32([[1e30, 1, 2, 3], [1, np.nan, 2, 4]])
    f = over_the_others("sum").value_and_grad
    _, gradient = backend(f, np.ones((2, 4), "f"), reduction="none", cotangent=upstream)
    np.testing.assert_array_equal(
        gradient, np.float32([[6, *[1e30] * 3], [np.nan, 7, *[np.nan] * 2]])
    )


def test_two_impossible_events_make_all_products_of_the_others_zero(backend):
    found = backend(over_the_others("sum"), np.float32([[-np.inf, 1, -np.inf]]), reduction="none")
    assert (found == -np.inf).all()


def test_ties_among_the_others_share_a_maximums_gradient(backend):
    x = np.float32([[3, 3, 3, 1], [3, 2, 2, 2]])
    f, upstream = over_the_others("max").value_and_grad, np.float32([[6, 0, 0, 3]] * 2)
    found = backend(f, x, reduction="none", cotangent=upstream)
    assert_close(found, (np.float32([[3, 3, 3, 3], [2, 3, 3, 3]]), [[1, 4, 4, 0], [3, 2, 2, 2]]))


def test_addends_that_cancel_are_not_summed_apart():
    f = lossc.compile("""
        op f(x: float[N], w: float[N]):
            return sum(w[j] * x[j] - w[j] * x[i] for j if j != i)
    """).f
    x, w = np.float32(1e4 + random.normal(size=500)), np.float32(random.random(500) < 0.5)
    assert_close(f(x, w), np.float64(x - x[:, None]) @ w)


def test_a_confident_rival_keeps_its_digits(backend):
    text = SPEC.format("logsumexp(x[b, j] for j if j != i) - x[b, 0]")
    found = backend(lossc.compile(text).f, np.float32([[1000, 990, 970]]), reduction="none")
    np.testing.assert_allclose(found[0, 1:], np.log1p(np.exp([-30, -10])), 1e-6)


@pytest.mark.parametrize("one", ["rest[b, y[b]]", "rest[b, 3]", "sum(x[b, j] for j if j != y[b])"])
def test_a_sum_that_is_compared_with_itself(one):
    f = lossc.compile(f"""
        op f(x: float[B, K], y: int[B]):
            rest[b, i in K] = sum(x[b, j] for j if j != i)
            return sum(rest[b, i] == {one} for i)
    """).f
    assert (f(random.standard_normal((99, 50), "f"), random.integers(50, size=99)) == 1).all()


@pytest.mark.optimised
def test_a_million_others_in_a_group_of_any_order():
    f = lossc.compile("""
        loss f(x: float[*N]):
            return (x[i] - mean(x[j] for j if j != i)) ** 2
    """).f
    x = random.normal(size=(1000, 1000)).T
    scale, centred = (x.size / (x.size - 1)) ** 2, x - x.mean()
    assert_close(f.value_and_grad(x), (scale * x.var(), 2 * scale * centred / x.size))


@pytest.mark.parametrize("read", ["z[n, k] for k if k != v", "z[k, v] for k if k != n"])
def test_the_others_in_a_product_that_is_taken_in_chunks(read):
    f = lossc.compile(f"""
        loss f(a: float[N, H], b: float[V, H]):
            z[n, v] = sum(a[n, h] * b[v, h] for h)
            return softplus(z[n, v] - logsumexp({read}))
    """).f
    a, b, wrt = random.normal(size=(90, 8)), random.normal(size=(60, 8)), ("a", "b")
    found = f.value_and_grad(a, b, wrt=wrt, memory_budget=20_000)
    assert_close(found, Reference.of(f).value_and_grad(a, b, wrt=wrt))
