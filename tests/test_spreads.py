"""Sums of each two elements' squared or absolute differences, which need not visit the pairs."""

import numpy as np
import pytest
from backends import assert_close
from random_spreads import spreads_case
from test_witnesses import has_nested_loops

import lossc
from lossc.runtime import binding, layout
from lossc.tools.reference import Reference

SPEC = """
loss f(x: float[B, K], y: float[B, K], w: float[B, K], m: bool[B, K], scale: float[B]):
    d[b, i, j] = x[b, i] - x[b, j]
    both[b, i, j] = m[b, i] and m[b, j]
    return {}
"""
LINEAR = [
    "mean((d[b, i, j] - (y[b, i] - y[b, j])) ** 2 for i, j if both[b, i, j])",
    "sqrt(sum(w[b, i] * d[b, i, j] * d[b, i, j] * w[b, j] / K for i, j if both[b, i, j] and i < j))",
    "mean((1 - scale[b] * d[b, i, j] / 3) ** 2 for i, j if both[b, i, j] and w[b, i] > 1)",
    "sum((w[b, j] - 1) * d[b, i, j] ** 2 for j if m[b, j] and j != i) where m[b, i]",
    "sum(scale[b] * abs(d[b, i, j]) for i, j if both[b, i, j] and i <= j)",
    "sum(w[b, j] * abs(d[b, i, j]) for i, j if both[b, i, j] and w[b, i] > 1)",
    "sum(exp(w[b, i]) * exp(w[b, j]) * abs(d[b, i, j]) for i, j if both[b, i, j])",
    "mean(w[b, j] * abs(d[b, j, i]) for j if m[b, j] and j != i) where m[b, i]",
]
QUADRATIC = [
    "sum(w[b, i] * d[b, i, j] ** 2 for i, j if both[b, i, j] and i < j)",
    "sum((1 - d[b, i, j]) ** 2 for i, j if both[b, i, j] and i != j)",
    "sum((w[b, i] * d[b, i, j]) ** 2 for i, j if both[b, i, j])",
    "sum(abs(d[b, i, j] - 1) for i, j if both[b, i, j])",
]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--specs") // 2))


@pytest.fixture
def sorts(monkeypatch):
    monkeypatch.setattr(layout, "_WORTH_SORTING", range(1, 2**31))
    monkeypatch.setattr(layout, "_PAIRS_WORTH_LAUNCHES", 0)


def by_pairs(text, monkeypatch):
    monkeypatch.setattr("lossc.passes.assemble.with_linear_spreads", lambda program, _: program)
    return Reference.of(lossc.compile(text).f)


@pytest.mark.parametrize("formula", LINEAR + QUADRATIC)
@pytest.mark.in_turns
def test_they_give_what_pairs_give(formula, backend, sorts, monkeypatch):
    """With an offset, ties, NaN in the padding, and rows with no element, one, or one value."""
    random, text = np.random.default_rng(0), SPEC.format(formula)
    x, y = np.float32(np.round(random.normal(size=(2, 6, 70)) * 16) / 16 + 2**14)
    w, m = np.float32(random.integers(0, 4, (6, 70))), random.random((6, 70)) < 0.7
    m[:2], m[1, 5], x[2] = False, True, 0.1
    x[~m] = np.nan
    given = {"x": x, "y": y, "w": w, "m": m, "scale": np.float32([1, 2, 3, -2, 0, 1])}
    given |= {"wrt": ("x", "y", "w", "scale"), "reduction": "none"}
    f = lossc.compile(text).f
    found = backend(f.value_and_grad, **given)
    assert has_nested_loops(f, "K") == (formula in QUADRATIC)
    assert_close(found, by_pairs(text, monkeypatch).value_and_grad(**given))


@pytest.mark.in_turns
def test_random_spreads(seed, backend, sorts, monkeypatch):
    text, arguments, forced = spreads_case(seed)
    print(text, forced)
    monkeypatch.setattr(binding, "choose_layout", lambda *_: forced)
    found = backend(lossc.compile(text).f.value_and_grad, **arguments, wrt=("x", "y"))
    wanted = by_pairs(text, monkeypatch).value_and_grad(**arguments, wrt=("x", "y"))
    for ours, theirs in zip([found[0], *found[1]], [wanted[0], *wanted[1]], strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-9, 1e-11 * (1 + np.abs(theirs).max()))


@pytest.mark.parametrize("term", ["abs(x[b, i] - x[b, j])", "(x[b, i] - x[b, j]) ** 2"])
def test_nan_reaches_all_that_it_is_paired_with_and_no_more(term, sorts):
    f = lossc.compile(f"""
        loss f(x: float[B, K], m: bool[B, K]):
            return sum({term} for i, j if m[b, i] and m[b, j] and i < j)
    """).f
    x, m = np.float32([[1, np.nan, 3, 4]] * 2), np.array([[1, 1, 1, 0], [0, 1, 0, 0]], bool)
    value, gradient = f.value_and_grad(x, m, reduction="none")
    np.testing.assert_array_equal(value, [np.nan, 0])
    np.testing.assert_array_equal(gradient, [[np.nan] * 3 + [0], [0] * 4])


def test_a_shifted_copy_has_no_error_and_no_gradient():
    f = lossc.compile("""
        loss f(x: float[N], y: float[N]):
            return sqrt(mean(((x[i] - x[j]) - (y[i] - y[j])) ** 2 for i, j))
    """).f
    x = np.float32(np.random.default_rng(0).integers(0, 8, 1001) + 512)
    value, gradient = f.value_and_grad(x, x + 7000)
    assert value == 0
    assert not gradient.any()


def test_exponential_weights_stay_in_range():
    f = lossc.compile("""
        loss f(x: float[K], at: float[K]):
            w[i, j] = exp(x[i]) * exp(x[j])
            return sum(w[i, j] * (at[i] - at[j]) ** 2 for i, j) / sum(w[i, j] for i, j)
    """).f
    assert f(np.float32([200, 200, 0]), np.float32([1, 3, 9])) == pytest.approx(2, 1e-5)


def test_the_pairs_of_a_million_scores_and_their_hessian():
    f = lossc.compile("""
        loss f(s: float[N], good: bool[N]):
            return (1 - (s[i] - s[j])) ** 2 where good[i] and not good[j]
    """).f
    random = np.random.default_rng(0)
    s, good = np.float32(random.normal(size=10**6) + 100), random.random(10**6) < 0.1
    p, q = s[good].astype(float), s[~good].astype(float)
    _, hessian = f.grad_and_hessian(s, good)
    assert f(s, good) == pytest.approx(p.var() + q.var() + (1 - p.mean() + q.mean()) ** 2, 1e-6)
    assert_close(hessian, np.where(good, 2 / len(p), 2 / len(q)))


def test_a_dominant_weight_leaves_the_others_their_digits(monkeypatch):
    text = """
        loss f(x: float[B, K], w: float[B, K]):
            return sqrt(sum(w[b, i] * w[b, j] * (x[b, i] - x[b, j]) ** 2 for i, j))
    """
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(200, 4)) + 100)
    w = np.float32(random.uniform(0.5, 1, x.shape) * [1, 1e-16, 1e-16, 1e-16])
    found = lossc.compile(text).f.value_and_grad(x, w, reduction="none")
    assert_close(found, by_pairs(text, monkeypatch).value_and_grad(x, w, reduction="none"))


def test_an_infinite_element_is_infinitely_far():
    f = lossc.compile(
        "loss f(x: float[N], y: float[M]):\n    return exp(-sum((x[i] - y[j]) ** 2 for j))"
    ).f
    value, gradient = f.value_and_grad(np.float32([1, -2]), np.float32([0, np.inf, -np.inf]))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("fold", ["0.9 ** (k - t) * {} for k if k >= t", "{} for k if k != t"])
def test_a_scan_or_a_fold_over_the_others_stays_one(fold):
    f = lossc.compile(f"""
        loss f(x: float[T], y: float[M]):
            s[t in T, m] = sum({fold.format("(x[k] - y[m]) ** 2")})
            return sqrt(s[t, m])
    """).f
    assert not has_nested_loops(f, "T")


def test_the_pairs_of_a_heads_classes():
    f = lossc.compile("""
        loss f(h: float[N, H], w: float[V, H], q: float[N, V]):
            z[n, v] = sum(h[n, d] * w[v, d] for d)
            return sum(q[n, i] * q[n, j] * (z[n, i] - z[n, j]) ** 2 for i, j)
    """).f
    random = np.random.default_rng(0)
    h, w, q = random.normal(size=(9, 4)), random.normal(size=(99, 4)), random.dirichlet([1] * 99, 9)
    centred = h @ w.T - (q * (h @ w.T)).sum(1, keepdims=True)
    found = f.value_and_grad(h, w, q, reduction="sum", memory_budget=2**13)
    assert_close(found, (2 * (q * centred**2).sum(), 4 * (q * centred) @ w))
    assert not has_nested_loops(f, "V")
