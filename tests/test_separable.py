"""A fold over pairs whose terms have one factor for each side."""

import numpy as np
import pytest
from backends import assert_close
from test_witnesses import has_nested_loops

import lossc
from lossc.tools.reference import Reference

SPEC = """
loss f(x: float[B, K], t: bool[B, K], known: bool[B, K], scale: float[B]):
    good[b, k] = known[b, k] and t[b, k]
    bad[b, k] = known[b, k] and not t[b, k]
    return {}
"""
PAIRS = "for i, j if good[b, i] and bad[b, j]"
LINEAR = [
    f"log(1 + sum(exp(x[b, j] - x[b, i]) {PAIRS}))",
    f"log(1 + sum(exp(scale[b] * (x[b, j] - x[b, i] + 0.25)) {PAIRS}))",
    f"softplus(logsumexp(1 - (x[b, i] - x[b, j]) / 3 {PAIRS}))",
    "log(1 + sum(sum(exp(x[b, j] - x[b, i]) for j if bad[b, j]) for i if good[b, i]))",
    "sum(log(1 + sum(exp(x[b, j] - x[b, i]) for j if bad[b, j])) for i if good[b, i])",
    f"mean(exp(scale[b] * (x[b, j] - x[b, i])) {PAIRS})",
    f"mean(scale[b] * (x[b, i] - 2**14) * abs(x[b, j] - 2**14) {PAIRS})",
    f"scale[b] * sum(1 {PAIRS})",
]
QUADRATIC = [
    f"softplus(logsumexp(sin(x[b, j]) * (x[b, j] - x[b, i]) * cos(x[b, i]) {PAIRS}))",
    f"softplus(logsumexp(x[b, j] - x[b, i] {PAIRS} and (i + j) % 2 == 0))",
]


@pytest.mark.parametrize("formula", LINEAR + QUADRATIC)
@pytest.mark.in_turns
def test_sides_apart_give_what_pairs_give(formula, backend, monkeypatch):
    """With a large common offset, NaN in the padding, and rows that lack either side."""
    random, text = np.random.default_rng(0), SPEC.format(formula)
    x = np.float32(random.normal(size=(5, 70)) + 2**14 * (formula in LINEAR))
    t, known = random.random((2, 5, 70)) < 0.6
    t[0], t[1], x[~known], x[:2] = True, False, np.nan, np.nan
    given = {"x": x, "t": t, "known": known, "scale": np.float32([1, 2, 3, -2, 0])}
    given |= {"wrt": ("x", "scale"), "reduction": "none"}
    f = lossc.compile(text).f
    found = backend(f.value_and_grad, **given)
    assert has_nested_loops(f, "K") == (formula in QUADRATIC)
    monkeypatch.setattr("lossc.passes.assemble.with_separate_sides", lambda program: program)
    assert_close(found, Reference.of(lossc.compile(text).f).value_and_grad(**given))


def test_a_far_term_under_a_negative_scale_costs_no_digits():
    f = lossc.compile("""
        loss f(d: float[N], e: float[N], scale: float[]):
            return log(1 + sum(exp(scale * (d[i] - e[j])) for i, j))
    """).f
    d, e = np.float32([[0.3, 0.7, 1.1, 1e9], [0.2, 0.8, 0.5, -1e9]])
    wanted = np.log1p(np.exp(-10 * np.subtract.outer(d, e, dtype=float)).sum())
    assert f(d, e, np.float32(-10)) == pytest.approx(wanted, 1e-6)


def test_infinities_in_a_sum_of_exponentials_meet_as_they_do_in_pairs():
    f = lossc.compile("op f(a: float[N], b: float[N]):\n return sum(exp(a[j] - b[i]) for j)").f
    inf, nan = np.inf, np.nan
    np.testing.assert_array_equal(f([inf, 1], [inf, 1]), [nan, inf])
    np.testing.assert_array_equal(f([-inf, -inf], [-inf, -1000]), [nan, 0])


def test_a_logsumexp_that_meets_its_own_term_stays_whole():
    own = lossc.compile("""
        op span(a: float[N], c: float[N], y: int[]):
            return logsumexp(2 * (a[i] + c[j]) for i, j) - 2 * (a[y] + c[y])

        op rank(x: float[B, K], y: int[B]):
            p[b, k] = 1 / sum(exp(x[b, j] - x[b, k]) for j)
            return sum(p[b, k] > p[b, y[b]] for k)
    """)
    x = np.float32([8.3, 0.3])
    assert own.span(x, x, np.array(0)) == pytest.approx(2 * np.log1p(np.exp(-16)), 1e-5)
    x = np.random.default_rng(0).standard_normal((200, 9), "f")
    np.testing.assert_array_equal(own.rank(x, [0] * 200), (x > x[:, :1]).sum(1))
