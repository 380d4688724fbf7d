"""Products whose operand is a softmax, a sigmoid or another product's result."""

import re

import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.runtime import budget, choice, sized
from lossc.runtime.call import Call

SPEC = """
loss f(x: float[B, N, D], y: float[B, M, D], eps: float = 1e-8):
    p[b, n, d] = exp(x[b, n, d]) / sum(exp(x[b, n, k]) for k)
    q[b, m, d] = exp(y[b, m, d]) / sum(exp(y[b, m, k]) for k)
    whole[b, n] = sum(exp(x[b, n, k]) for k)
    z[b, n, m] = {}
    return {}
"""
JOINT, MIXED = "sum(p[b, n, d] * q[b, m, d] for d)", "sum(p[b, n, d] * y[b, m, d] for d)"
RAW = "sum(exp(x[b, n, d]) * y[b, m, d] for d)"
ATTENTION = """
loss f(query: float[B, N, D], key: float[B, M, D], value: float[B, M, E]):
    z[b, n, m] = sum(query[b, n, d] * key[b, m, d] for d)
    p[b, n, m] = exp(z[b, n, m]) / sum(exp(z[b, n, k]) for k)
    return sum(p[b, n, m] * value[b, m, e] for m) ** 2
"""


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)


@pytest.fixture
def no_second_try(monkeypatch):
    """As on a GPU, which cannot look at its results."""
    monkeypatch.setattr(Call, "_checks_results", property(lambda _: False, lambda *_: None), False)


def compiled(entry, result):
    return lossc.compile(SPEC.format(entry, re.sub(r"\bz\b", "z[b, n, m]", result))).f


def with_pytorch(formula, *arrays):
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    value = formula(*leaves).mean()
    return value.item(), [slope.numpy() for slope in torch.autograd.grad(value, leaves)]


def joint(x, y):
    return x.softmax(-1) @ y.softmax(-1).mT


def attended(query, key, value):
    return ((query @ key.mT).softmax(-1) @ value) ** 2


def far_apart():
    x, y = np.random.default_rng(0).standard_normal((2, 3, 6, 5), "f")
    return 60 * x, 60 * y


FAST = [
    (MIXED, "z ** 2", lambda x, y: (x.softmax(-1) @ y.mT) ** 2),
    (RAW + " / whole[b, n]", "z ** 2", lambda x, y: (x.softmax(-1) @ y.mT) ** 2),
    ("mean(sigmoid(x[b, n, d]) * y[b, m, d] for d)", "z", lambda x, y: x.sigmoid() @ y.mT / 5),
    (JOINT, "log(z + eps)", lambda x, y: (joint(x, y) + 1e-8).log()),
    (JOINT, "log(max(z, 1e-12))", lambda x, y: joint(x, y).clamp(1e-12).log()),
    (JOINT, "log(1 + z)", lambda x, y: joint(x, y).log1p()),
]


@pytest.mark.parametrize(("entry", "result", "formula"), FAST)
def test_chances_go_to_the_library(entry, result, formula, products, no_second_try):
    value, slopes = compiled(entry, result).value_and_grad(*far_apart(), wrt=("x", "y"))
    wanted = with_pytorch(formula, *far_apart())
    np.testing.assert_allclose(value, wanted[0], rtol=1e-5)
    np.testing.assert_allclose(slopes, wanted[1], atol=1e-5 * np.abs(wanted[1]).max())
    assert len(products) == 3


def test_a_device_multiplies_chances(cuda):
    f = compiled(JOINT, "log(z + eps)")
    cuda.agrees(f, *np.random.default_rng(0).normal(size=(2, 3, 6, 5)), wrt=("x", "y"))
    assert all(call.built.stages for call in f._calls.values())


@pytest.mark.parametrize(
    ("entry", "result"),
    [
        (JOINT, "log(z)"),
        (JOINT.replace("sum", "mean"), "log(z)"),
        (JOINT, "log(z + 1e-40)"),
        (JOINT, "log(1 - z + eps)"),
        (JOINT, "log(z * exp(x[b, n, 0]) + eps)"),
        (JOINT, "z / exp(y[b, m, 0] / 2)"),
        (RAW.replace("y[b, m, d]", "exp(y[b, m, d])"), "log(1 + z)"),
        (RAW.replace("y[b, m, d]", "y[b, m, d] * (1 / whole[b, n])"), "z"),
        ("sum(q[b, m, d] / exp(x[b, n, d] / 9) for d)", "z"),
    ],
)
def test_a_sum_that_a_rewrite_opens_stays_in_loops(entry, result, products):
    assert np.isfinite(compiled(entry, result)(*far_apart()))
    assert not products


@pytest.mark.parametrize("spread", [1, 100])
def test_a_plain_product_that_underflows_is_computed_again(spread, products):
    f = lossc.compile("""
        loss f(x: float[N, K], y: float[V, K]):
            p[n, k] = exp(x[n, k]) / sum(exp(x[n, j]) for j)
            return log(sum(p[n, k] * exp(y[v, k]) for k))
    """).f
    x, y = spread * np.random.default_rng(0).standard_normal((2, 9, 5), "f")
    wanted = with_pytorch(lambda x, y: (x.log_softmax(1)[:, None] + y).logsumexp(2), x, y)
    value, slopes = f.value_and_grad(x, y, wrt=("x", "y"))
    assert_close((value, *slopes), (wanted[0], *wanted[1]))
    assert len(products) == 3


def test_a_guard_of_zero_is_no_guard(products, no_second_try):
    found = compiled(JOINT, "log(z + eps)")(*far_apart(), eps=0)
    assert found == pytest.approx(with_pytorch(lambda *a: joint(*a).log(), *far_apart())[0])
    assert not products


def test_other_products_stay_with_the_library(products):
    compiled(JOINT, "log(z) * sum(x[b, n, d] * y[b, m, d] for d)")(*far_apart())
    assert len(products) == 1


def test_a_power_of_chances_keeps_a_small_residual(products):
    x, y = np.float32([[[20, 0]]]), np.float32([[[0, 20]]])
    assert compiled(JOINT, "(1 + z) ** 0.3 - 1")(x, y) == pytest.approx(0.6 / np.e**20, 1e-5, 0)
    assert products


def attention_inputs():
    random = np.random.default_rng(0)
    return [random.normal(size=(2, 200, width)) for width in (4, 4, 3)]


@pytest.mark.parametrize(("room", "widths"), [(None, {4, 3}), (10**7, {4, 3}), (400_000, {4})])
def test_a_batch_of_attention_takes_the_products_that_fit(room, widths, products):
    f, arrays = lossc.compile(ATTENTION).f, attention_inputs()
    value, slopes = f.value_and_grad(*arrays, wrt=("query", "key", "value"), memory_budget=room)
    wanted = with_pytorch(attended, *arrays)
    assert_close((value, *slopes), (wanted[0], *wanted[1]))
    assert sum(products) == 3 * sum(widths) * 2 * 200 * 200


def test_a_large_product_is_not_stored_for_the_sake_of_the_next(monkeypatch, products):
    monkeypatch.setattr(budget, "_DEFAULT_ON_CPU", 300_000)
    found = lossc.compile(ATTENTION).f(*attention_inputs())
    assert found == pytest.approx(with_pytorch(attended, *attention_inputs())[0])
    assert sum(products) == 2 * 200 * 200 * 4


def test_nor_is_it_beside_a_mask_of_its_own_size(monkeypatch, products):
    monkeypatch.setattr(budget, "_DEFAULT_ON_CPU", 300_000)
    f = lossc.compile("""
        loss f(h: float[N, D], w: float[V, D], g: float[N, G], ok: bool[N, V]):
            p[n, v] = ok[n, v] * sigmoid(sum(h[n, d] * w[v, d] for d))
            return mean(g[n, j] * p[n, v] for n) ** 2
    """).f
    h, w, g = np.random.default_rng(0).normal(size=(3, 300, 4))
    found = f(h, w, g, np.ones((300, 300), bool))
    assert found == pytest.approx(((g.T @ (1 / (1 + np.exp(-h @ w.T))) / 300) ** 2).mean())
    assert sum(products) == 300 * 300 * 4


def test_huge_operands_are_not_stored(monkeypatch, products):
    monkeypatch.setattr(choice, "_is_too_large", lambda _: True)
    assert np.isfinite(compiled(MIXED, "z ** 2")(*far_apart()))
    assert not products


def test_a_gated_running_sum_stays_a_scan(products):
    f = lossc.compile("""
        op f(g: float[T, K], x: float[T, D]):
            o[t in T, j, d] = sum(sigmoid(g[k, j]) * x[k, d] for k if k <= t)
            return o[t, j, d]
    """).f
    x = np.random.default_rng(0).normal(size=(6, 5))
    np.testing.assert_allclose(f(np.zeros((6, 1)), x)[:, 0], x.cumsum(0) / 2)
    assert not products
