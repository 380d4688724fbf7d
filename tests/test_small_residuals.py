"""Robust and angular losses, which subtract their own value at 0."""

import re

import mpmath
import numpy as np
import pytest
import torch

import lossc
from lossc import cli

SPEC = """
def g(x, c):
    return {}
op f(x: float[N], c: float[]):
    return g(x[n], c)
"""
RESIDUALS = np.float32([-3e-9, 1e-6, -1e-4, 1e-2, 0.4, -3, 40])
TANGENTS = [
    "exp(x) - x - 1",
    "exp(x) - 1 - x",
    "exp(c * x) - (c * x + 1)",
    "exp(-2 * x) + 2 * x - 1",
    "-0.5 * (1 + x - (c * x) ** 2 - exp(x))",
    "exp(x) ** 2 - log(exp(x) ** 2) - 1",
    "abs(x) / c - log(1 + abs(x) / c)",
]
FORMULAS = [
    "c ** 2 * (sqrt(1 + (x / c) ** 2) - 1)",
    "sqrt(x * x + c * c) - c",
    "(c ** 2 + x ** 2) ** 0.5 - c",
    "sqrt(x ** 2 + c) - sqrt(c)",
    "-0.125 + sqrt(x ** 2 + 0.015625)",
    "1 - sqrt(1 - x / 64)",
    "abs(c - 2) / c * ((x ** 2 / abs(c - 2) + 1) ** (c / 2) - 1)",
    "1 - (1 + abs(x)) ** -0.3",
    "1 - cos(x)",
    "cosh(x) - 1",
    "c ** 2 / 6 * (1 - (1 - (x / c) ** 2) ** 3)",
    "1 - 1 / (1 + x ** 2)",
    "1 - c / (x ** 2 + c)",
    "(1 + x ** 2 / c) ** -2 - 1",
    "1 - 1 / sqrt(1 + x ** 2)",
    "log(1 - (1 - x ** 2 / 4096) ** 2)",
    "log(1 - cos(x))",
    "(1 + (1 - cos(x)) / 2) ** 0.3 - 1",
    "sqrt(x ** 2 + exp(c) ** 2) - exp(c)",
    "((x / exp(c)) ** 2 + 1) ** exp(-c) - 1",
    *TANGENTS,
]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.in_turns
def test_a_small_residual_keeps_its_digits(formula, backend):
    def exact(x):
        return eval(formula, vars(mpmath) | {"x": x, "c": mpmath.mpf(0.75)})

    with mpmath.workdps(100):
        wanted = [[float(mpmath.diff(exact, at, n)) for at in RESIDUALS.tolist()] for n in (0, 1)]
    f = lossc.compile(SPEC.format(formula)).f
    found = backend(f.value_and_grad, RESIDUALS, np.array(0.75, "float32"))
    np.testing.assert_allclose(found, wanted, rtol=2e-6)


@pytest.mark.parametrize("formula", [*FORMULAS[1:4], FORMULAS[6], "(1 + x) ** c - 1"])
def test_a_learned_constant_of_either_sign_and_the_hessian(formula):
    f = lossc.compile(SPEC.format(formula)).f
    for constant in (-3.0, 0.75, 3.0):
        x = torch.tensor([-4, -0.5, 0.125, 9], dtype=torch.float64, requires_grad=True)
        c = torch.tensor(constant, dtype=torch.float64, requires_grad=True)
        wanted = eval(formula, {"x": x, "c": c, "sqrt": torch.sqrt})
        slopes = torch.autograd.grad(wanted.sum(), (x, c), create_graph=True)
        (curve,) = torch.autograd.grad(slopes[0].sum(), x)
        arrays = x.detach().numpy(), c.detach().numpy()
        value, gradients = f.value_and_grad(*arrays, wrt=("x", "c"))
        found = value, *gradients, f.grad_and_hessian(*arrays)[1]
        for ours, theirs in zip(found, (wanted, *slopes, curve), strict=True):
            np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("formula", [*TANGENTS[::2], "x * x - log(x * x) - 1"])
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-6), ("float64", 4e-15)])
def test_both_sides_of_the_series_and_the_hessian(formula, dtype, rtol):
    def exact(x):
        return eval(formula, vars(mpmath) | {"x": x, "c": mpmath.mpf(0.5)})

    x = (np.arange(-255, 256, 2) / 128).astype(dtype)
    x = np.append(x, np.array([2.0**-20, 60], dtype))
    with mpmath.workdps(60):
        wanted = [[float(mpmath.diff(exact, at, n)) for at in x.tolist()] for n in (0, 1, 2)]
    f, c = lossc.compile(SPEC.format(formula)).f, np.array(0.5, dtype)
    np.testing.assert_allclose([f(x, c), *f.grad_and_hessian(x, c)], wanted, rtol=rtol)


def test_a_versine_s_logarithm_near_its_zero():
    x = np.float32([1.5708, 1.57])
    found = lossc.compile(SPEC.format("log(1 - cos(x))")).f(x, 0)
    np.testing.assert_allclose(found, np.log1p(-np.cos(x.astype(float))), rtol=1e-6)


def test_other_addends_keep_their_brackets():
    f = lossc.compile(SPEC.format("exp(x) - 1 - (x - c)")).f
    assert f(np.float32([-4e7]), np.array(-4e7, "float32")) == -1


@pytest.mark.parametrize(
    "formula",
    [
        "1 - sigmoid(x) ** 2",
        "1 - sqrt(1 - sigmoid(x))",
        "1 - (1 + exp(2 * x)) ** -0.1",
        "log(1 - (1 + exp(-x)) ** -c)",
    ],
)
def test_a_power_of_a_saturated_chance(formula):
    names = vars(mpmath) | {"sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)), "c": 0.75}
    exact, x = eval(f"lambda x: {formula}", names), [-30, -8, 0.25, 8, 25, 60]
    with mpmath.workdps(100):
        wanted = [[float(mpmath.diff(exact, at, n)) for at in x] for n in (0, 1)]
    f = lossc.compile(SPEC.format(formula)).f
    found = f.value_and_grad(np.float32(x), np.array(0.75, "float32"))
    np.testing.assert_allclose(found, wanted, rtol=2e-6)


def test_no_constant_and_no_bound():
    f = lossc.compile(SPEC.format("sqrt(x ** 2 + c ** 2) - c")).f
    value, slope = f.value_and_grad(np.array([0.0, -2.0]), np.array(0.0))
    np.testing.assert_array_equal([value, slope], [[0, 2], [0, -1]])
    np.testing.assert_array_equal(f(np.array([np.inf, np.nan]), np.array(1.0)), [np.inf, np.nan])


@pytest.mark.parametrize(
    ("formula", "x", "wanted"),
    [
        ("(sqrt(1 + exp(2 * x)) - 1) / exp(x)", 100, [1, 0]),
        ("((1 + exp(x)) ** 0.3 - 1) / (1 + exp(x)) ** 0.3", 100, [1, 0]),
        ("(1 + x ** 2) ** 1.5 - 1", 1e20, [np.inf, np.inf]),
        ("1 - 1 / (1 + x ** 2)", 1e20, [1, 0]),
        ("x * x - 1 - log(x * x)", 2.0**70, [np.nan, 2.0**71]),
        ("(exp(x) - x - 1) / exp(x)", 100, [1, 0]),
        ("log((1 + x ** 2) ** 2.5 - 1) / 128", 1e10, [np.log(1e50) / 128, 0]),
        ("exp(x) - x - 1", -1e30, [np.float32(1e30), -1]),
    ],
)
def test_a_huge_residual(formula, x, wanted):
    f = lossc.compile(SPEC.format(formula)).f
    found = f.value_and_grad(np.float32([x]), np.array(1, "float32"))
    np.testing.assert_allclose(np.ravel(found), wanted, atol=1e-6)


def test_explain_defines_the_temporaries_of_a_long_rewrite(tmp_path, capsys):
    (path := tmp_path / "f.loss").write_text(SPEC.format(FORMULAS[0]))
    cli.main(["explain", str(path), "--stage", "rewrites"])
    text = capsys.readouterr().out
    assert {*re.findall(r"\bt\d+", text)} == {*re.findall(r"(t\d+)\[n\] = ", text)} != set()


@pytest.mark.parametrize(
    ("fold", "wanted"),
    [
        ("sum(x[k] ** 2 for k in T if k <= t)", [1, 5]),
        ("sum(0.5 ** (t - k) * x[k] ** 2 for k in T if k <= t)", [1, 4.5]),
        ("sum(x[k] ** 2 for k in T if k != t)", [4, 1]),
        ("sum(x[k] ** 2 for k in T if (x[k] > 0) == t)", [4, 1]),
        ("mean(x[k] ** 2 for k in T if k <= t)", [1, 2.5]),
        ("x[t] ** 2 * mean((x[k] > 0) for k)", [0.5, 2]),
    ],
)
def test_the_floor_of_a_power_of_a_sum(fold, wanted):
    text = f"op f(x: float[T]):\n y[t in T] = (1 + {fold}) ** 0.3 - 1\n return y[t]"
    found = lossc.compile(text).f(np.float32([1e-4, -2e-4]))
    np.testing.assert_allclose(found, np.multiply(wanted, 3e-9), rtol=1e-6)


def test_a_whole_power_of_a_sum_below_minus_one():
    f = lossc.compile("""
        op f(x: float[T], a: float[]):
            y[t in T] = (1 + sum((x[k] ** 2 if k > 0 else x[k]) for k if k <= t)) ** a - 1
            return y[t]
    """).f
    np.testing.assert_allclose(f(np.float32([-4, 1]), 3), [-28, -9], rtol=1e-6)
