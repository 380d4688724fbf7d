"""A definition equals itself at any subscripts, whichever shortcuts each spelling would allow."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import assert_close

import lossc

SPEC = """
op f(x: float[N, C], w: float[C], y: int[N]):
    p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
    key[n, c] = {}
    return {}
"""
KEYS = [
    "p[n, c]",
    "w[y[n]] * p[n, c]",
    "log(1 - p[n, c])",
    "log(p[n, c] + 1e-8)",
    "log(w[c] * exp(x[n, c]) / sum(w[k] * exp(x[n, k]) for k))",
    "log(w[y[n]] * p[n, c] + p[n, c] ** 2)",
]
# Each counts the elements that equal one of them.
COUNTS = [
    "sum(key[n, k] == key[n, c] for k)",
    "sum(key[n, k] == key[n, y[n]] for k)",
    "sum(key[n, k] - key[n, 0] == 0 for k)",
    "sum(sign(key[n, k] - key[n, y[n]]) == 0 for k)",
    "sum(key[n, k] / key[n, y[n]] == 1 for k)",
    "int(key[n, argmax(key[n, k] for k)] == max(key[n, k] for k))",
]


def arguments(dtype="float32"):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(40, 9)), random.random(9) + 0.5
    return x.astype(dtype), w.astype(dtype), random.integers(9, size=40)


@pytest.mark.parametrize(
    ("key", "count"), [*zip(KEYS, COUNTS, strict=True), *((KEYS[0], each) for each in COUNTS[1:])]
)
@pytest.mark.in_turns
def test_an_element_equals_itself(key, count, backend):
    assert (backend(lossc.compile(SPEC.format(key, count)).f, *arguments()) == 1).all()


@pytest.mark.parametrize(
    ("formula", "twin"),
    [
        (
            "sum(p[n, c] for c if sum(p[n, k] > p[n, c] for k) < 2)",
            lambda p: p.topk(2).values.sum(1),
        ),
        (
            "sum(max(p[n, k] for k if abs(k - c) <= 1) for c in C)",
            lambda p: F.max_pool1d(p, 3, 1, 1).sum(1),
        ),
        (
            "max(p[n, k] - p[n, j] for k, j if k < j)",
            lambda p: (p.cummax(1).values[:, :-1] - p[:, 1:]).amax(1),
        ),
    ],
    ids=["top two", "pool", "drawdown"],
)
@pytest.mark.in_turns
def test_the_largest_chances_get_their_gradients(formula, twin, backend):
    x, *rest = arguments("float64")
    leaf = torch.tensor(x, requires_grad=True)
    value = twin(leaf.softmax(1))
    wanted = value.detach().numpy(), torch.autograd.grad(value.sum(), leaf)[0].numpy()
    f = lossc.compile(SPEC.format(KEYS[0], formula)).f
    assert_close(backend(f.value_and_grad, x, *rest), wanted)


@pytest.mark.parametrize(
    "logit",
    [
        "sum(x[n, k] * cos(k * c) * w[c] for k)",
        "sum(x[n, k] * x[c, k] for k)",
        "sum(x[n, k] for k if k <= c)",
        "sin(1.7 * c + y[n])",
    ],
)
@pytest.mark.in_turns
def test_whatever_the_logits_are(logit, backend):
    f = lossc.compile(f"""
        op f(x: float[N, C], w: float[C], y: int[N]):
            z[n, c in C] = {logit}
            p[n, c] = w[0] * exp(z[n, c]) / sum(exp(z[n, k]) for k)
            return sum(p[n, k] == p[n, y[n]] for k)
    """).f
    assert (backend(f, *arguments()) == 1).all()


def test_a_hinge_on_chances_is_zero_at_its_label(backend):
    f = lossc.compile(SPEC.format(KEYS[0], "sum(relu(p[n, k] - p[n, y[n]]) / 3 > 0 for k)")).f
    x, w, y = arguments()
    np.testing.assert_array_equal(backend(f, x, w, y), (x[range(len(y)), y] < x.T).sum(0))


def test_a_weighted_softmax_has_a_logarithm_far_from_its_peak():
    f = lossc.compile(SPEC.format(KEYS[4], "key[n, c]")).f
    assert_close(f(np.float32([[0, 200]]), np.float32([1, 1]), [0]), np.float32([[-200, 0]]))
