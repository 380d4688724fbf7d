"""Scans whose terms depend on the reader, and Hessians across scans: right, and linear."""

import dataclasses
import os

import numpy as np
import pytest
import torch
from backends import assert_close
from literal import Literal

import lossc
from lossc import compiler
from lossc.ir.nodes import Reduce, Table, postorder
from lossc.runtime import binding
from lossc.runtime.variant import VALUE, Layout, Pullback, Request, hessian_name
from lossc.tools import variants
from lossc.tools.reference import Reference

SPEC = """
loss f(x: float[B, T], g: float[B], last: int[T], m: bool[B, T], j: int):
    y[b in B, t in T] = {}
    z[b in B, t in T] = 2 + sin(y[b, t]) + x[b, t] * g[b]
    return z[b, t]
"""
DISCOUNTS = {
    "returns": "sum(g[b] ** (k - t) * x[b, k] for k in T if k >= t)",
    "by lag": "sum((0.9 * g[b]) ** l * x[b, t + l] for l in T if t + l < T and m[b, t + l])",
    "past lags": "sum(x[b, t - l] * g[0] ** l for l in T if l <= t)",
    "later steps": "sum(g[b] ** (k - t - 1) * x[b, k] for k in T if k > t and m[b, k])",
    "average": "sum(-(1 - g[b]) * g[b] ** (t - k + 2) * x[b, k] * x[b, t] for k in T if k <= t)",
    "far end": "sum(g[b] ** (t + j - k) * x[b, k] for k in T if k <= t + j)",
    "two rates": "sum(0.5 ** (k - t) * x[b, k] * g[b] ** (k - t) for k in T if k >= t)",
    "normaliser": "sum(g[b] ** (t - k) for k in T if k <= t)",
    "flags": "sum(g[b] ** (k - t) * m[b, k] for k in T if k >= t)",
    "learned": "sum(sigmoid(g[b]) ** (k - t) * x[b, k] for k in T if k >= t)",
    "decay": "sum(exp(-g[b] * (t - k)) * x[b, k] for k in T if k < t and m[b, k])",
    "lifetime": "sum(exp(-(t - k) / (2 * g[b])) * 0.9 ** (t - k) * x[b, k] for k in T if k <= t)",
    "hawkes": "log(0.2 + g[b] * sum(exp(-g[b] * (t - k)) * m[b, k] for k in T if k < t))",
    "counts": "log(2 + sum(exp(-g[b] * (t - k)) * x[b, k] ** 2 for k in T if k < t))",
    "two kernels": "log(1 + sum(exp(-g[b] * (t - k)) for k in T if k < t and m[b, k])"
    " + 0.5 * sum(exp(k - t) * x[b, k] ** 2 for k in T if k < t))",
    "log1p": "log(1 + sum(exp(-g[b] * (t - k)) * x[b, k] ** 2 for k in T if k < t))",
    "decay by lag": "sum(exp(-0.3 * l) * x[b, t + l] for l in T if t + l < T)",
    "growth": "sum(exp(0.01 * g[b] * (k - t)) * x[b, k] for k in T if k > t)",
    "traces": "sum(g[b] ** (k - t) * exp(sum(log(sigmoid(x[b, i])) for i in T if t <= i < k)) * x[b, k]"
    " for k in T if k >= t)",
    "gates": "sum(exp(-sum(x[b, i] ** 2 for i in T if k < i <= t)) * x[b, k] for k in T if k < t)",
    "episodes": "sum(g[b] ** (k - t) * x[b, k] for k in T"
    " if k >= t and sum(not m[b, i] for i in T if t <= i < k) == 0)",
    "mean": "mean(g[b] ** (t - k) * x[b, k] for k in T if k <= t)",
    "divided": "sum(g[b] ** (t - k) * x[b, k] / t for k in T if k < t and m[b, k])",
}
OFFSETS = {
    "drawdown": "max(x[b, k] - x[b, t] for k in T if k <= t)",
    "rise": "clamp(min(x[b, t] - x[b, k] for k in T if k > t + j and m[b, k]), -9, 9)",
    "odds": "log(sum(exp(x[b, k] - x[b, t]) for k in T if k >= t))",
}
CURVED = {
    "cox": "log(sum(exp(x[b, k]) for k in T if k <= t))",
    "tied times": "log(1 + sum((1 + m[b, k]) * exp(x[b, k]) for k in T if k <= last[t]))",
    "ranking": "logsumexp(x[b, k] for k in T if k >= t)",
    "returns": DISCOUNTS["returns"],
    "decay": DISCOUNTS["decay"],
}
QUADRATIC = {
    "growing": "sum(g[b] ** (t - k) * x[b, k] for k in T if k >= t)",
    "starts below 0": "sum(g[b] ** (k - t - 1) * x[b, k] for k in T if k >= t)",
    "own rate": "sum(x[b, t] ** (k - t) * x[b, k] for k in T if k >= t)",
    "own decay": "sum(exp(x[b, t] * (k - t)) * x[b, k] for k in T if k >= t)",
    "few lags": "sum(g[b] ** l * x[b, t + l] for l in range(3) if t + l < T)",
    "padded lags": "sum(g[b] ** l * (x[b, t + l] if t + l < T else 1) for l in T if l + t < T + 2)",
}
EVERY = DISCOUNTS | OFFSETS | CURVED | QUADRATIC


def arguments(rows, length, j=1):
    random = np.random.default_rng(length)
    return {
        "x": random.normal(size=(rows, length)),
        "g": random.uniform(0.3, 0.95, rows),
        "last": random.integers(-1, length + 1, length),
        "m": random.random((rows, length)) < 0.7,
        "j": j,
    }


def is_linear(f, request=None):
    variant = variants.variant(f.signature, variants.Wish(wrt=("x", "g")))
    variant = dataclasses.replace(variant, request=request or variant.request)
    for node in postorder(compiler.assemble(f.provider.spec, f.signature, variant).program.roots):
        if isinstance(node, Reduce | Table):
            sizes = [index.size for index in {*node.over, *node.free}]
            if len(set(sizes)) < len(sizes):
                return False
    return True


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize(("length", "j"), [(1, 0), (5, 2), (6, -2)])
def test_it_means_what_it_says(name, length, j):
    text, given = SPEC.format(EVERY[name]), arguments(2, length, j)
    value, gradients, hessians = Literal(text, given, ("x", "g")).run("sum")
    f = Reference.of(lossc.compile(text).f)
    found, slopes = f.value_and_grad(**given, wrt=("x", "g"), reduction="sum")
    curves = [f.grad_and_hessian(**given, wrt=each, reduction="sum")[1] for each in "xg"]
    for ours, theirs in zip([found, *slopes, *curves], [value, *gradients, *hessians], strict=True):
        np.testing.assert_allclose(np.ravel(ours), theirs, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("formula", (DISCOUNTS | OFFSETS).values())
def test_value_and_gradient_are_linear(formula):
    assert is_linear(lossc.compile(SPEC.format(formula)).f)


@pytest.mark.parametrize("name", CURVED)
@pytest.mark.in_turns
def test_a_hessian_is_linear(name, backend):
    f = lossc.compile(SPEC.format(CURVED[name])).f
    assert is_linear(f, Request("sum", (hessian_name("x"),), (Pullback((VALUE,), ("x",)),)))
    backend.agrees(f, **arguments(3, 77), method="grad_and_hessian", reduction="sum")


def test_the_hessian_of_a_deep_row_formula_is_linear():
    f = lossc.compile("""
        loss f(x: float[B, T], g: float[B, T]):
            p[b, t] = exp(x[b, t]) / sum(exp(x[b, k]) for k)
            m[b, t] = (p[b, t] + g[b, t]) / 2
            return sum(p[b, t] * log(p[b, t] / m[b, t]) + g[b, t] * log(g[b, t] / m[b, t]) for t)
    """).f
    assert is_linear(f, Request("sum", (hessian_name("x"),), (Pullback((VALUE,), ("x",)),)))
    x, g = np.random.default_rng(0).random((2, 1, 9))
    moved = x + 1e-5 * np.eye(9), x - 1e-5 * np.eye(9)
    high, low = (f.value_and_grad(m, g.repeat(9, 0), reduction="sum")[1] for m in moved)
    np.testing.assert_allclose(f.grad_and_hessian(x, g)[1][0], np.diag(high - low) / 2e-5, 1e-6)


@pytest.mark.parametrize("name", ["later steps", "past lags"])
@pytest.mark.parametrize(("lanes", "split"), [(0, ()), (1, ()), (1, (1,))])
@pytest.mark.in_turns
def test_discounts_in_each_layout(name, lanes, split, backend, monkeypatch):
    monkeypatch.setattr(binding, "choose_layout", lambda *_: Layout(("x", lanes), split))
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -DLC_TASK_WORK=16.0")
    given = arguments(5, 4500 if split else 301)
    given["g"][1:] = 0, 1, -0.999, 1.0001
    backend.agrees(lossc.compile(SPEC.format(DISCOUNTS[name])).f, **given, wrt=("x", "g"))


RETURNS = lossc.compile("""
    op f(x: float[B, T], g: float[]):
        y[b, t in T] = sum(g ** (k - t) * x[b, k] for k in T if k >= t)
        return y[b, t]
""").f


@pytest.mark.parametrize("shape", [(1, 70_001), (200, 21)])
def test_a_long_horizon_keeps_its_digits(shape, backend):
    rate = np.float32(0.9999)
    steps = np.arange(shape[1], 0, -1)
    wanted = (1 - float(rate) ** steps) / (1 - float(rate))
    found = backend(RETURNS, np.ones(shape, "f"), np.array(rate))
    np.testing.assert_allclose(found, np.broadcast_to(wanted, shape), rtol=5e-7)


TRACED = lossc.compile("""
    op f(x: float[B, T], u: float[B, T], done: bool[B, T]):
        goes_on[b, t in T, k in T] = k >= t and sum(done[b, i] for i if t <= i < k) == 0
        y[b, t in T] = sum(exp(sum(u[b, i] for i if t <= i < k)) * x[b, k] for k if goes_on[b, t, k])
        return y[b, t]
""").f


@pytest.mark.parametrize("shape", [(1, 70_001), (200, 21)])
def test_each_step_may_have_a_discount_of_its_own(shape, backend):
    x, done = np.ones(shape, "f"), np.zeros(shape, bool)
    u = np.broadcast_to(np.arange(shape[1]) % 3 * np.float32(-1e-4), shape).astype("f")
    done[:, -4], x[:, -1] = True, np.nan
    level = np.cumsum(u[0], dtype=float)[:-3] - u[0, :-3]
    wanted = np.cumsum(np.exp(level)[::-1])[::-1] / np.exp(level)
    found = backend(TRACED, x, u, done)
    np.testing.assert_allclose(found[-1], [*wanted, np.nan, np.nan, np.nan], rtol=1e-6)


DECAYED = "sum(exp(-g[b] * (t - k)) * x[b, k] for k in T if k <= t)"
DECAY = """
op f(x: float[B, T], g: float[B]):
    y[b, t in T] = sum({})
    return y[b, t]
"""


@pytest.mark.parametrize("way", [1, -1])
def test_a_slow_decay_keeps_its_digits(way, backend):
    term = "exp(-g[b] * (t - k)) * x[b, k] for k in T if k <= t"
    term = term if way > 0 else "exp(g[b] * (t - k)) * x[b, k] for k in T if k >= t"
    rates, steps = np.float32([1e-9, 1e-5, 3e-4, 0.7, 95, 300]), np.arange(70_001)
    weights = np.exp(-rates.astype(float)[:, None] * steps)
    f = lossc.compile(DECAY.format(term)).f
    found, slope = backend(f.value_and_grad, np.ones(weights.shape, "f"), rates, wrt="g")
    np.testing.assert_allclose(found[:, ::way], weights.cumsum(1), rtol=1e-6)
    wanted = -(steps * weights).cumsum(1).sum(1)
    np.testing.assert_allclose(slope, wanted, rtol=2e-6, atol=1e-30)


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        ("log(1 + sum(exp(g[b] * (t - k)) for k in T if k <= t))", [np.log(2), 100, 200]),
        (f"log({DECAYED})", [0, -100, -200]),
        (f"log({DECAYED} / (1 + {DECAYED}))", [-np.log(2), -100, -200]),
        (
            "log(1e-50 + sum(exp(-g[b] * (t - k)) for k in T if k <= t and x[b, k] > 0))",
            [0, -100, np.log(1e-50)],
        ),
        ("log(1 + sum(exp(k - t) * exp(g[b] * x[b, k]) for k in T if k <= t))", [100, 99, 98]),
    ],
)
def test_the_logarithm_of_a_decay_stays_in_range(formula, wanted):
    f = lossc.compile(DECAY.replace("sum({})", formula)).f
    np.testing.assert_allclose(f(np.float32([[1, 0, 0]]), np.float32([100])), [wanted], rtol=1e-6)


def test_a_decay_leaves_its_newest_term_exact(backend):
    f = lossc.compile(DECAY.replace("sum({})", DECAYED)).f
    x = np.diag(np.float32([*np.linspace(0.1, 9, 98), np.inf, 3e38]))
    found = backend(f, x, np.linspace(0.01, 104, 100, dtype="f") ** 2 / 104)
    np.testing.assert_array_equal(np.diag(found), np.diag(x))


def test_a_decay_at_once_or_never(backend):
    f = lossc.compile(DECAY.format("exp(-(t - k) * g[b]) * x[b, k] for k in T if k <= t")).f
    found = backend(f, np.float32([[1, 2, 3]] * 3), np.float32([np.inf, 0, np.nan]))
    np.testing.assert_array_equal(found, [[1, 2, 3], [1, 3, 6], [1, np.nan, np.nan]])


@pytest.mark.parametrize("shape", [(2, 150), (200, 21)])
def test_zero_wins_against_a_discount(shape, backend):
    x = np.zeros(shape, "f")
    x[:, 0] = 3
    np.testing.assert_array_equal(backend(RETURNS, x, np.array(1e30, "f")), x)
    x[:, 9] = np.inf
    np.testing.assert_array_equal(backend(RETURNS, x, np.array(0, "f")), x)


@pytest.mark.parametrize(
    "body",
    [
        "(sum((y[t] - y[k]) * x[k] for k if k <= t) - 1) ** 2",
        "sum(((y[t] - y[k]) * (x[t] - x[k]) - 1) ** 2 for k if k > t)",
        "sum(((y[t] - y[k]) * (x[t] - x[k]) - 1) ** 2 for k)",
    ],
)
def test_a_hessian_keeps_the_digits_of_the_specs_differences(body):
    f = lossc.compile(f"loss f(x: float[T], y: float[T]):\n return {body}").f
    random = np.random.default_rng(0)
    x, y = random.standard_normal(50, "f"), np.float32(random.integers(64, size=50) / 64)
    assert_close(f.grad_and_hessian(x, y + 2**16), Reference.of(f).grad_and_hessian(x, y))


def test_a_discounted_sum_equals_itself():
    f = lossc.compile("""
        op f(x: float[B, T]):
            y[b, t in T] = sum(0.999 ** (k - t) * x[b, k] for k if k >= t)
            return y[b, 0] == max(y[b, t] for t)
    """).f
    assert f(1 + np.random.default_rng(0).random((50, 200), "f")).all()


def test_discounted_exponentials_under_a_logarithm_do_not_overflow():
    formula = "log(sum(g[b] ** (k - t) * exp(x[b, k]) for k in T if k >= t))"
    f, given = lossc.compile(SPEC.format(formula).replace("sin(", "(")).f, arguments(2, 9)
    given |= {"x": np.float32(given["x"] + 200), "g": np.float32(given["g"])}
    assert_close(f(**given), Reference.of(f)(**given))


@pytest.mark.parametrize(
    ("fold", "running"),
    [
        ("sum({} if k < t)", lambda x: x.cumsum(1) - x),
        ("sum({} if k >= t)", lambda x: x.flip(1).cumsum(1).flip(1)),
        ("max({} if k <= t)", lambda x: x.cummax(1).values),
    ],
)
def test_a_scan_that_is_read_at_a_label_takes_no_table(fold, running, backend):
    f = lossc.compile(f"""
        loss f(x: float[B, T], y: int[B]):
            s[b, t in T] = {fold.format("sin(x[b, k]) for k")}
            return s[b, y[b]] ** 2 where y[b] >= 0
    """).f
    x, y = np.random.default_rng(0).normal(size=(5, 6)), np.array([0, 5, -1, 2, 3])
    leaf = torch.tensor(x, requires_grad=True)
    value = running(leaf.sin())[range(5), y][y >= 0].square().mean()
    wanted = value.item(), torch.autograd.grad(value, leaf)[0].numpy()
    assert_close(backend(f.value_and_grad, x, y), wanted)
    (call,) = f._calls.values()
    assert all(len(table.dims) < 2 for table in call.built.kernels[0].plan.temporaries)


def test_a_scan_at_a_label_equals_the_same_entry_read_otherwise():
    f = lossc.compile("""
        op f(x: float[B, T], y: int[B]):
            s[b, t in T] = sum(x[b, k] for k if k <= t)
            return s[b, T - 1] - s[b, y[b]]
    """).f
    assert not f(np.random.default_rng(0).random((200, 100), "f"), np.full(200, 99)).any()


def test_a_ratio_of_rates_has_its_gradient_long_after_an_event(backend):
    formula = f"log((0.3 + {DECAYED}) / (1 + {DECAYED}))"
    x, steps = np.eye(1, 120, dtype="f"), np.arange(120)
    weights = np.tril(np.exp(steps - steps[:, None]))
    wanted = (1 / (0.3 + weights[:, 0]) - 1 / (1 + weights[:, 0])) @ weights
    f = lossc.compile(DECAY.replace("sum({})", formula)).f
    np.testing.assert_allclose(backend(f.value_and_grad, x, np.ones(1, "f"))[1][0], wanted, 1e-5)


def test_the_discounts_may_take_their_own_gradient():
    f = lossc.compile("""
        loss f(x: float[T], c: float[T]):
            y[t in T] = sum(exp(sum(log(c[i]) for i if t <= i < k)) * x[k] for k if k >= t)
            return y[t] ** 2
    """).f
    x, c = np.random.default_rng(0).uniform(0.5, 1, (2, 9))
    _, wanted = f.value_and_grad(x, c, wrt="c")
    f.value_and_grad(x, c, wrt="c", out=c)
    np.testing.assert_allclose(c, wanted, 1e-12)
