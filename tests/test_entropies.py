"""A mean of chances under its own logarithm, or under a guard, is computed as it is written."""

import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.runtime import sized
from lossc.runtime.call import Call

SPEC = """
loss f(x: float[N, C], y: float[N, C]):
    p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
    q[n, c] = exp(y[n, c]) / sum(exp(y[n, k]) for k)
    m[c] = mean(p[n, c] for n)
    joint[i, j] = mean(p[n, i] * q[n, j] for n)
    both[i, j] = sum(joint[i, k] for k) * sum(joint[k, j] for k)
    return {}
"""
INFORMATION = {
    "sum(joint[i, j] * log(joint[i, j] / both[i, j]) for i, j)": 0,
    "sum(joint[i, j] * log(joint[i, j] / (both[i, j] + 1e-9) + 1e-9) for i, j)": 1e-9,
}


def logits(rows, classes):
    return np.random.default_rng(0).standard_normal((2, rows, classes), "f")


def with_pytorch(formula, x, y):
    leaf = torch.tensor(x).double().requires_grad_()
    value = formula(leaf.softmax(1), torch.tensor(y).double().softmax(1))
    return value.item(), torch.autograd.grad(value, leaf)[0].numpy()


def test_a_nearly_even_batch_keeps_the_digits_of_its_divergence():
    x, y = logits(8192, 100)
    wanted = with_pytorch(lambda p, _: p.mean(0) @ (100 * p.mean(0)).log(), x, y)[0]
    found = lossc.compile(SPEC.format("sum(m[c] * log(m[c] * C) for c)")).f(x, y)
    assert found == pytest.approx(wanted, abs=2e-8)


@pytest.mark.parametrize("formula", INFORMATION)
@pytest.mark.parametrize("is_large", [False, True])
def test_mutual_information_with_classes_that_vanish(formula, is_large, products, monkeypatch):
    monkeypatch.setattr(sized, "_is_large", lambda *_: is_large)
    monkeypatch.setattr(Call, "_checks_results", property(lambda _: False, lambda *_: None), False)
    x, y = logits(6, 5)
    x[:, :2] -= [60, 200]
    y[:, :2] -= [60, 200]

    def information(p, q, eps=INFORMATION[formula]):
        joint = p.T @ q / len(p)
        return (joint * (joint / (p.mean(0).outer(q.mean(0)) + eps) + eps).log()).sum()

    found = lossc.compile(SPEC.format(formula)).f.value_and_grad(x, y)
    wanted = with_pytorch(information, x, y)
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=2e-7)
    assert bool(products) == is_large


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        ("m[1] * log(m[1])", -70 * np.exp(-70)),
        ("m[2] * log(m[2])", 0),
        ("m[1] * log(m[1] * 1e-20)", (np.log(1e-20) - 70) * np.exp(-70)),
        ("m[0] * log(m[2])", -200),
        ("log(1 + m[1])", np.exp(-70)),
        ("m[2] / (m[2] + m[2]) * log(m[2] / m[2] / 2)", np.log(0.5) / 2),
        ("log(m[2]) * m[2] / (m[2] + m[2])", -100),
        ("log(1 + m[0] + exp(-y[0, 2]))", 200),
        ("log(m[2] / (m[2] + 1e-8))", -200 - np.log(1e-8)),
        ("log((m[2] + 1e-8) ** 6)", 6 * np.log(1e-8)),
        (
            "mean(p[n, 0] * y[n, 1] for n) * log(mean(p[n, 0] * y[n, 1] for n) / -7)",
            -70 * np.log(10),
        ),
        ("m[1] * log(m[1] / m[2])", 130 * np.exp(-70)),
    ],
)
def test_only_what_underflows_is_lost(formula, wanted):
    x = np.float32([[0, -70, -200]])
    assert_close(lossc.compile(SPEC.format(formula)).f(x, x), wanted)


def test_an_entropy_has_a_hessian_where_a_class_vanishes():
    x = np.float32([[0, 0, -60]])
    f = lossc.compile(SPEC.format("sum(m[c] * log(m[c]) for c)")).f
    np.testing.assert_allclose(f.grad_and_hessian(x, x)[1], [[0.25, 0.25, 0]], atol=1e-6)


@pytest.mark.parametrize("formula", INFORMATION)
def test_mutual_information_over_parzen_windows_with_empty_bins(formula, products):
    f = lossc.compile(f"""
        loss f(x: float[N], y: float[N], bins: int = 16, width: float = 0.5):
            p[n, c in range(bins)] = exp(-(x[n] - c) ** 2 / (2 * width ** 2))
            q[n, c in range(bins)] = exp(-0.5 * ((y[n] - c) / width) ** 2)
            joint[i, j] = mean(p[n, i] * q[n, j] for n)
            both[i, j] = sum(joint[i, k] for k) * sum(joint[k, j] for k)
            return {formula}
    """).f
    x, noise = np.random.default_rng(0).random((2, 9000), "f")
    x, y, eps = 6 * x, 6 * x + noise, INFORMATION[formula]
    leaf = torch.tensor(x).double().requires_grad_()
    p, q = (
        (-2 * (z[:, None] - torch.arange(16)) ** 2).exp() for z in (leaf, torch.tensor(y).double())
    )
    joint = p.T @ q / len(p)
    value = (joint * (joint / (joint.sum(1).outer(joint.sum(0)) + eps) + eps).log()).sum()
    assert_close(f.value_and_grad(x, y), (value.item(), torch.autograd.grad(value, leaf)[0]))
    assert sum(products) == 2 * 9000 * 16 * 16


@pytest.mark.parametrize("curve", ["exp(-2 * ({}[n] - 6 * k) ** 2)", "sigmoid({}[n] - 70 * k)"])
@pytest.mark.parametrize(
    "result", ["log(o[k] * m[k] ** -1 + 1e-8)", "log(-sum(m[k] * log(m[k]) for k if k > 0))"]
)
def test_a_mean_that_underflows_counts_under_a_negative_power_or_a_logarithm(curve, result):
    f = lossc.compile(f"""
        loss f(x: float[N], y: float[N]):
            m[k in range(3)] = mean({curve.format("x")} for n)
            o[k in range(3)] = mean({curve.format("y")} for n)
            return {result}
    """).f
    x, y = np.array([[-1, -0.5, -2], [-1.1, -0.4, -1.9]]) - 20 * curve.startswith("sigmoid")
    found = f.value_and_grad(x.astype("f"), y.astype("f"))
    for ours, theirs in zip(found, f.value_and_grad(x, y), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
