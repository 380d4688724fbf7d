"""A mask may say what it drops, and still gets its fold's cheap form."""

import numpy as np
import pytest
from backends import assert_close, schedule_of
from test_witnesses import has_nested_loops

import lossc
from lossc.schedule.loops import Let, walk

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


def test_arithmetic_on_a_flag_leaves_no_integers():
    f = lossc.compile("""
        loss f(x: float[N], m: bool[N]):
            return (1 - m[n]) * x[n] + (2 * m[n] - 1) * x[n] ** 2 where m[n] >= 0 and m[n] != 2
    """).f
    value, gradient = f.value_and_grad([3.0, 5.0], [True, False], reduction="none")
    assert (value.tolist(), gradient.tolist()) == ([9, -20], [6, -9])
    steps = (s for kernel in schedule_of(f).kernels for s in walk(kernel.body))
    assert not any(isinstance(step, Let) and step.var.kind == "int" for step in steps)
