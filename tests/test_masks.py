"""A mask may say what it drops, and still gets its fold's cheap form."""

import numpy as np
import pytest
from backends import assert_close
from test_witnesses import has_nested_loops

import lossc

SPEC = """
loss f(x: float[B, K], y: int[B, K], bad: bool[B, K]):
    found[b, i in K] = {}
    return found[b, i] ** 2
"""


@pytest.mark.parametrize(
    ("dropping", "keeping"),
    [
        ("sum(0 if j > i else x[b, j] for j)", "sum(x[b, j] for j if j <= i)"),
        ("min(inf if j < i else x[b, j] for j)", "min(x[b, j] for j if j >= i)"),
        ("log(sum(exp(-inf if j > i else x[b, j]) for j))", "logsumexp(x[b, j] for j if j <= i)"),
        ("sum(x[b, j] * (1 - (y[b, j] != i)) for j)", "sum(x[b, j] for j if y[b, j] == i)"),
        ("sum(x[b, j] * (1 - float(j >= i)) for j)", "sum(x[b, j] for j if j < i)"),
        (
            "sum(x[b, j] for j if not (j > i or bad[b, j]))",
            "sum(x[b, j] for j if j <= i and not bad[b, j])",
        ),
    ],
)
def test_a_mask_by_what_it_drops(dropping, keeping):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 9)), random.integers(9, size=(2, 9))
    f, plain = (lossc.compile(SPEC.format(fold)).f for fold in (dropping, keeping))
    assert not has_nested_loops(f, "K")
    assert_close(f.value_and_grad(x, y, y > 6), plain.value_and_grad(x, y, y > 6))


def test_nan_is_not_dropped_by_an_order_that_it_fails():
    f = lossc.compile("op f(t: float[N]):\n return sum(0 if t[j] > t[i] else 1 for j)").f
    assert f([1, np.nan, 2]).tolist() == [2, 3, 3]
