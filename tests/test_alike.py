"""Named dimensions that a spec cannot tell apart run as one, and no result shows it."""

import numpy as np
import pytest
from backends import assert_close

import lossc
from lossc.runtime import call
from lossc.tools.reference import Reference

HEAD = "loss f(x: float[B, T, C], y: float[B, T], k: int[B, T], u: float[C]):\n    "
RANDOM = np.random.default_rng(0)
X, Y, U = (RANDOM.standard_normal(shape) for shape in [(9, 7, 5), (9, 7), 5])
K = RANDOM.integers(5, size=(9, 7))
PICKED = "return logsumexp(x[b, t, c] + u[c] for c) - x[b, t, k[b, t]]"
ALIKE = [
    "return (x[b, t, c] - y[b, t]) ** 2",
    PICKED + " per y[b, t] ** 2 where k[b, t] != 1",
    "return mean(x[b, t, c] * y[b, t] for b, t) ** 2",
    "return sum(x[b, t, c] for b, t) ** 2 / (T * C * B)",
    "return y[b, t] * max(x[i, j, 0] for i, j)",
    "return u[c] * argmax(y[b, t] for b, t)",
]
APART = [
    "return y[b, t] * t",
    "return y[b, t] / T",
    "return y[b, t] * B * B * T",
    "return y[b, t] * u[t % C]",
    "return y[b, t] - y[b, 0]",
    "return y[b, t] * y[b, (t + 1) % T]",
    "return sum(y[b, t] for t) ** 2",
    "return sum(max(y[b, t] for t) for b)",
    "return y[b, t] * sum(y[b, j] for j if j <= t)",
    "return y[b, t] * sum(y[i, t] * y[b, j] for i, j)",
    "return y[b, t] * sum(u[0] * j for j in range(T - 1))",
    "return u[c] * argmax(y[b, t] for t, b)",
    "return y[b, t] where t > 0",
    "return y[b, t] per b + 1",
    "row[b] = sum(y[b, t] for t)\n    output row\n    return y[b, t]",
    'require y[b, t] < 9 + t, "too large"\n    return y[b, t]',
]


@pytest.fixture
def sizes(monkeypatch):
    """The B and T with which each kernel was bound."""
    found, bound = [], call.Bound

    def record(kernel, values, *rest):
        found.append((values["B"], values["T"]))
        return bound(kernel, values, *rest)

    monkeypatch.setattr(call, "Bound", record)
    return found


@pytest.mark.parametrize("body", ALIKE)
def test_alike_dimensions_run_as_one(body, backend, sizes):
    backend.agrees(lossc.compile(HEAD + body).f, X, Y, K, U, wrt=("x", "y", "u"))
    assert sizes == [(1, 63)]


@pytest.mark.parametrize("body", APART)
def test_dimensions_that_the_spec_tells_apart_stay_apart(body):
    assert lossc.compile(HEAD + body).f.signature.alike == ()


@pytest.mark.parametrize("shape", ["[B]", "[T, B]", "[B, 2, T]", "[B, T, T]", "[2 * T]"])
def test_an_input_of_another_shape_keeps_them_apart(shape):
    f = lossc.compile(f"loss f(y: float[B, T], other: float{shape}):\n    return y[b, t]").f
    assert f.signature.alike == ()


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
@pytest.mark.parametrize(
    ("y", "merged"),
    [(Y, (1, 63)), (Y[::-1, ::-1], (1, 63)), (Y[::-1], (9, 7)), (np.asfortranarray(Y), (9, 7))],
)
def test_they_merge_only_where_every_input_allows(y, merged, reduction, cpu, sizes):
    cpu.agrees(lossc.compile(HEAD + ALIKE[0]).f, X, y, K, U, reduction=reduction)
    assert sizes == [merged]


def test_a_chain_merges_as_far_as_a_broadcast_and_a_result_allow(backend, sizes):
    f = lossc.compile("""
        loss f(x: float[B, T, C], w: float[B, T, C] = 1):
            return w[b, t, c] * x[b, t, c] ** 2
    """).f
    wanted = backend.agrees(f, X, X)
    backend.agrees(f, X, U)
    out = np.zeros((9, 8, 5))[:, :7]
    assert_close(backend(f.value_and_grad, X, X, out=out), wanted)
    assert sizes == [(1, 1), (1, 63), (9, 1)]


def test_a_fault_names_the_callers_position():
    f, k = lossc.compile(HEAD + PICKED).f, K.copy()
    assert_close(f(X, Y, k, U), Reference.of(f)(X, Y, k, U))
    k[4, 2] = k[8, 1] = 5
    with pytest.raises(lossc.InputError, match=r"k\[4, 2\] is 5"):
        f(X, Y, k, U)
