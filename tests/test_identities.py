"""Formulas from probability and geometry, at the inputs where their words lose the digits."""

import mpmath
import numpy as np
import pytest

import lossc

# Each is typed for lossc and for mpmath at once, with y as a second input.
CASES = [
    ("log(x + sqrt(x ** 2 + 1))", [-5000, -2, 1e-6, 3, 1e25], 0),
    ("log((1 + x) / (1 - x))", [-0.999, 1e-8, 0.3], 0),
    ("log((1 - x) / (x + 1))", [-0.999, 1e-8, 0.3], 0),
    ("asinh(x) + atanh(x / y)", [-40, 1e-7, 3], 41),
    ("acosh(x)", [1.001, 4, 1e30], 0),
    ("acosh(1 + 2 * x ** 2)", [1e-5, 0.3, 1e4], 0),
    ("log(2 - 2 * sigmoid(x))", [-3, 15, 90], 0),
    ("log(1 - clamp(tanh(x), -1 + 1e-7, 1 - 1e-7) ** 2)", [-8, 1, 7.5], 0),
    ("log(sqrt(1 - exp(-0.5 * x) ** 2))", [1e-8, 1e-4, 3], 0),
    ("exp(-x) * exp(-y * x) / (1 - exp(-x) * exp(-y * x))", [1e-8, 1e-4, 3], 2),
    ("log(cos(x) ** 2 / (1 - cos(x) ** 2))", [1e-4, 1e-2, 1], 0),
    ("log((1 + cos(x)) / (1 - cos(x)))", [1e-8, 1e-3, 1], 0),
    ("log((1 + sqrt(sigmoid(x))) / (1 - sqrt(sigmoid(x))))", [0, 25], 0),
    ("log(exp(x) + sqrt(exp(x) ** 2 + 1))", [1, 95], 0),
    ("log(1 - sin(x) ** 2)", [1e-3, 1.57], 0),
    ("log(1 - clamp(tanh(x), -0.999, 0.999) ** 2)", [1e-3, 1e-8], 0),
    ("log(x ** y / (x + 1) ** y)", [3, 100], 2),
    ("(1 - exp(-y * x)) / (1 - exp(-x))", [-100, 2], 1.125),
    ("(1 - exp(-y * x)) / (2 * (1 - exp(-x)))", [-100, 2], 1.125),
    ("log(1 + x ** y)", [0.5, 30, 1e9], 8),
    ("log(y * x ** (y - 1) / (1 + x ** y) ** 2)", [0.5, 300, 1e5], 8),
    ("log(x / sinh(x))", [3, 25, 100, -300], 0),
    ("log(1 / cosh(x) ** 2)", [1, -45, 60], 0),
    ("log(0.3 * (y == 0) + exp(y - x) * (x / (5 + x)) ** y)", [1, 2], 100),
    ("log(0.3 * (y == 0) + exp(y - x) * (x / (5 + x)) ** y)", [1, 2], 0),
]
EXACT = vars(mpmath) | {
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "clamp": lambda x, low, high: min(max(x, low), high),
}


def compiled(formula):
    term = formula.replace("exp", "EXP").replace("x", "x[n]").replace("EXP", "exp")
    return lossc.compile(f"loss f(x: float[N], y: float[]):\n return {term}").f


@pytest.mark.parametrize(("formula", "points", "y"), CASES)
def test_value_and_slope(formula, points, y, cpu):
    def exact(x):
        return eval(formula, EXACT | {"x": x, "y": mpmath.mpf(y)})

    x = np.float32(points)
    found = compiled(formula).value_and_grad(x, np.float32(y), reduction="none")
    with mpmath.workdps(120):
        wanted = [[float(mpmath.diff(exact, float(at), n)) for at in x] for n in (0, 1)]
    np.testing.assert_allclose(found, wanted, rtol=2e-5)


def test_the_inverse_functions_on_each_back_end(backend):
    f, x = compiled("asinh(9 * x) + atanh(x) + acosh(2 + x)"), np.linspace(-0.9, 0.9, 7)
    value, _ = backend.agrees(f, x, 0.0, reduction="none")
    np.testing.assert_allclose(value, np.arcsinh(9 * x) + np.arctanh(x) + np.arccosh(2 + x))
    _, curve = backend(f.grad_and_hessian, x, 0.0, reduction="sum")
    parts = -729 * x / (1 + 81 * x * x) ** 1.5, 2 * x / (1 - x * x) ** 2
    np.testing.assert_allclose(curve, sum(parts) - (2 + x) / ((2 + x) ** 2 - 1) ** 1.5)


def test_a_specs_own_helper_keeps_its_name():
    f = lossc.compile("def asinh(x):\n return 2 * x\nop f(x: float[]):\n return asinh(x)").f
    assert f(3.0) == 6


@pytest.mark.parametrize(
    "noise", ["1 - exp(-x) ** 2", "2 * (1 - exp(-x))", "(1 - exp(x) * exp(x)) ** 3"]
)
def test_a_signal_with_no_noise_has_a_positive_infinite_ratio(noise):
    assert compiled(f"1 / ({noise})")(np.float32([0]), 0.0) == np.inf


def test_a_ratio_of_densities_whose_normalisers_leave_the_range():
    f = lossc.compile("""
        loss f(new: float[D], old: float[D], s: float[]):
            p = exp(-sum(new[d] ** 2 for d) / (2 * s ** 2)) / (2 * pi * s ** 2) ** (D / 2)
            q = exp(-sum(old[d] ** 2 for d) / (2 * s ** 2)) / (2 * pi * s ** 2) ** (D / 2)
            return p / q
    """).f
    old = np.random.default_rng(0).normal(size=100).astype("f")
    new = old * np.float32(1.01)
    ratio = np.exp((np.float64(old) ** 2 - np.float64(new) ** 2).sum() / 2)
    value, gradient = f.value_and_grad(new, old, np.float32(1))
    np.testing.assert_allclose([value, *gradient], [ratio, *(-ratio * new)], rtol=5e-5)
