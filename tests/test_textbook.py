"""Formulas as papers print them, against mpmath or PyTorch running the same words."""

import math

import mpmath
import numpy as np
import pytest
import torch
from backends import assert_close

import lossc

SIZE = 4
TOTAL = "sum(exp(x[k]) for k in C)"
# Each is an element c, and is valid Python as well.
FORMULAS = {
    "attention pooling": f"sum(exp(x[k]) * (w[k] - 1) for k in C) / {TOTAL} * c",
    "weighted pooling": "sum(w[k] * exp(x[k]) * k for k in C) / sum(w[k] * exp(x[k]) for k in C) * c",
    "several positives": f"-log(sum(w[k] * exp(x[k]) for k in C) / {TOTAL}) * c",
    "a reciprocal": f"exp(x[c]) * {TOTAL} ** -1 + exp(x[c]) * (1 / {TOTAL})",
    "forward KL": f"(w[c] + 1) * log((w[c] + 1) / (exp(x[c]) / {TOTAL}))",
    "Bhattacharyya": f"log(sum(sqrt(exp(x[k] / 2) / {TOTAL} * exp(-x[k])) for k in C)) * c",
    "N pairs": "log(1 + sum(w[k] * exp(x[k]) for k in C)) * c + log(1 + w[c] * exp(x[c]))",
    "a mixture density": "log(sum(w[k] * exp(-x[k] ** 2 / 50) / (k + 1) for k in C)) * c",
    "weighted Cox": "log(exp(x[c]) / (sum(w[k] * exp(x[k]) for k in C if k >= c)))",
    "a scan beside a number": "log(w[1] + sum(w[k] * exp(x[k]) for k in C if k <= c))",
    "weighted groups": "log(w[1] + sum(w[k] * exp(x[k]) for k in C if k * k % 3 == c))",
    "two components": "log(w[c] / 4 * exp(x[c]) + (1 - w[c] / 4) * exp(-x[c] ** 2 / 99))",
    "tanh": "(exp(x[c]) - exp(-x[c])) / (exp(x[c]) + exp(-x[c])) + (exp(x[c]) - 1) / (exp(x[c]) + 1)",
    "an ordinal class": "log(sigmoid(w[c] + 1 - x[c]) - sigmoid(-x[c]))",
    "a padded ordinal class": "log({} - {})".format(
        *(f"(0 if {k} == 0 else 1 if {k} == 4 else sigmoid({k} - x[c]))" for k in ("c + 1", "c"))
    ),
    "a clipped ratio as a weight": (
        "log(sum(w[k] * max(1, exp(x[k] - x[0]) ** 2) * exp(x[k]) for k in C)) * c"
    ),
    "probit": "log(0.5 * (1 + erf(x[c] / 8))) + log(1 - erf(x[c] / 16))",
    "the other tail": "log(1 - (1 + erf(x[c] / 8)) / 2)",
    "log-normal survival": "log(0.5 - 0.5 * erf(x[c] / 8)) + log(erf(x[c] / 8) / 2 + 0.5)",
    "an ordered probit": "log((1 + erf(w[c] + 1 - x[c] / 8)) / 2 - (1 + erf(-x[c] / 8)) / 2)",
    "a bin of a Gaussian": "log(erf(x[c] / 8 + 0.25) - erf(x[c] / 8 - 0.25))",
    "a squashed action": "log(1 - tanh(x[c]) ** 2)",
    "a share of a soft count": "log(sigmoid(x[c]) / (0.001 + sum(sigmoid(x[k]) for k in C)))",
    "a softplus rate": "log(softplus(x[c]))",
}
ROWS = [[0.5, -1, 2, 0], [130, 120, 131, 129], [-130, -120, -140, -128], [-20, 100, 30, 20]]
WEIGHTS = [0, 1.5, 0.5, 2]


def literally(formula, x, w):
    names = vars(mpmath) | {"x": x, "w": w, "C": range(SIZE)}
    names |= {"sigmoid": mpmath.sigmoid, "softplus": lambda v: mpmath.log1p(mpmath.exp(v))}
    return [eval(formula, names | {"c": c}) for c in range(SIZE)]


def exact(formula, row):
    """The elements, and their sum's gradient by x."""
    with mpmath.workdps(300):
        x, w, step = [*map(mpmath.mpf, row)], [*map(mpmath.mpf, WEIGHTS)], mpmath.mpf(1e-30)
        values = literally(formula, x, w)
        moved = ([v + step * (i == k) for i, v in enumerate(x)] for k in range(SIZE))
        slopes = [(sum(literally(formula, each, w)) - sum(values)) / step for each in moved]
        return np.array([values, slopes], float)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.in_turns
def test_formula_far_from_zero(name, backend):
    formula = FORMULAS[name]
    f = lossc.compile(f"op f(x: float[C], w: float[C]):\n e[c in C] = {formula}\n return e[c]").f
    for row in ROWS:
        found = backend(f.value_and_grad, *np.array([row, WEIGHTS], "f"))
        np.testing.assert_allclose(found, exact(formula, row), 2e-5, 2e-5)


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        ("log(sum(w[k] * exp(x[k]) for k if k <= c)) where c == 1", [0.5, 0.5]),
        ("log(sum(exp(x[k]) for k if k < c) + w[c] * exp(x[c]) + exp(x[c])) where c == 0", [1, 0]),
    ],
)
def test_a_zero_weight_before_any_term_has_its_gradient(formula, wanted):
    term, condition = formula.split(" where ")
    text = f"op f(x: float[C], w: float[C]):\n e[c in C] = {term}\n return e[c] where {condition}"
    _, gradient = lossc.compile(text).f.value_and_grad([900.0, 900], [0.0, 2], wrt="w")
    np.testing.assert_allclose(gradient, wanted)


def test_a_tiny_weight_beside_one():
    f = lossc.compile("op f(x: float[N], w: float[N]):\n return log(1 + w[n] * exp(x[n]))").f
    x, w = np.array([[35, 45, 30, 42, 200], [1e-14, 1e-18, 1e-20, 1e-17, 1e-9]], "f")
    term = w * np.exp(x.astype(float))
    np.testing.assert_allclose(f.value_and_grad(x, w), [np.log1p(term), term / (1 + term)], 1e-6)


@pytest.mark.parametrize(
    "total",
    [
        "exp(x[0]) + w[0]",
        "sum(exp(x[k]) for k) + w[0]",
        "sum(w[k] * exp(x[k] + 900 * (k == 0)) for k)",
    ],
)
def test_a_zero_beside_vanishing_exponentials_has_its_gradient(total):
    f = lossc.compile(f"op f(x: float[C], w: float[C]):\n return log({total} + 0.001)").f
    _, gradient = f.value_and_grad([-900.0, -900], [0.0, 1], wrt="w")
    np.testing.assert_allclose(gradient, [1000, 0])


def test_a_branch_at_the_label_still_runs_in_place():
    f = lossc.compile("""
        loss f(x: float[N, C], y: int[N]):
            return softplus(-x[n, c]) * tanh(x[n, c]) if c == y[n] else softplus(x[n, c])
    """).f
    x, y = np.random.default_rng(0).standard_normal((40, 80), "f"), np.arange(40)
    _, wanted = f.value_and_grad(x, y)
    np.testing.assert_array_equal(f.value_and_grad(x, y, out=x)[1], wanted)


def test_padding_of_zero_weight_and_a_row_of_nothing():
    f = lossc.compile("""
        op f(x: float[N, C], w: float[N, C], m: bool[N, C]):
            pairs[n] = log(1 + sum(w[n, c] * exp(x[n, c]) for c))
            first[n] = log(2 + w[n, 1] * exp(x[n, 1]))
            output pairs, first
            return sum(w[n, c] * exp(x[n, c]) for c if m[n, c]) / sum(exp(x[n, c]) for c if m[n, c])
    """).f
    arrays = [[-50, math.nan]] * 2, [[3.0, 0]] * 2, [[True, False], [False, False]]
    value, outputs = f(*arrays, outputs=("pairs", "first"))
    np.testing.assert_allclose(value, [3, math.nan])
    np.testing.assert_allclose(outputs["pairs"], 3 * math.exp(-50))
    np.testing.assert_allclose(outputs["first"], math.log(2))


def test_a_normal_tail_in_float64():
    x = np.array([8, 23.9, 24.01, 30, 1e3])
    found = lossc.compile("op f(x: float[N]):\n return log(erfc(x[n]))").f(x)
    np.testing.assert_allclose(found, [float(mpmath.log(mpmath.erfc(v))) for v in x], 1e-15)


def test_attention_that_is_normalised_after_its_product():
    f = lossc.compile("""
        op f(s: float[N, K], v: float[K, D]):
            return sum(exp(s[n, k]) * v[k, d] for k) / sum(exp(s[n, k]) for k)
    """).f
    s, v = np.array([[900, 900], [-900, 0]], "f"), np.array([[1, 2], [3, 6]], "f")
    value, (by_s, by_v) = f.value_and_grad(s, v, wrt=("s", "v"), memory_budget=2**20)
    np.testing.assert_allclose(value, [[2, 4], [3, 6]], 1e-6)
    np.testing.assert_allclose(by_s, [[-1.5, 1.5], [0, 0]], 1e-6)
    np.testing.assert_allclose(by_v, [[0.5, 0.5], [1.5, 1.5]], 1e-6)


@pytest.mark.parametrize("shape", [(70, 5), (4, 200)])
def test_a_margin_at_the_label(shape, backend):
    f = lossc.compile("""
        loss f(x: float[N, C], y: int[N], size: float[C]):
            z[n, c] = x[n, c] if c != y[n] else cos(acos(x[n, c]) + size[c] ** -0.25)
            return logsumexp(z[n, c] + log(size[c]) for c) - z[n, y[n]] where y[n] >= 0
    """).f
    torch.manual_seed(0)
    x, size = torch.rand(shape).double().requires_grad_(), (1 + torch.rand(shape[1])).double()
    y = torch.randint(shape[1], shape[:1]).index_fill(0, torch.tensor(1), -1)
    is_label = torch.arange(shape[1]) == y[:, None]
    z = torch.where(is_label, (x.acos() + size.requires_grad_() ** -0.25).cos(), x)
    wanted = ((z + size.log()).logsumexp(1) - (z * is_label).sum(1))[y >= 0].mean()
    gradients = tuple(g.numpy() for g in torch.autograd.grad(wanted, (x, size)))
    arrays = (each.detach().numpy() for each in (x, y, size))
    assert_close(backend(f.value_and_grad, *arrays, wrt=("x", "size")), (wanted.item(), gradients))


@pytest.mark.parametrize(
    "cosine",
    [
        "cos(acos(x[c]) + m * (c == y))",
        "cos(acos(x[c]) + m if c == y else acos(x[c]))",
        "cos(acos(x[c])) if c != y else cos(acos(x[c]) + m)",
    ],
)
def test_an_angle_without_a_margin_gives_its_cosine_back(cosine, backend):
    f = lossc.compile(f"op f(x: float[C], y: int[], m: float = 0.5):\n    return {cosine}").f
    x = np.array([1e-20, -1, 1, 0.3, 1.5, -0.7], np.float32)
    value, gradient = backend(f.value_and_grad, x, np.array(3))
    bent = math.acos(0.3) + 0.5
    np.testing.assert_allclose(value, [1e-20, -1, 1, math.cos(bent), np.nan, -0.7], 1e-6)
    slope = math.sin(bent) / math.sqrt(0.91)
    np.testing.assert_allclose(gradient, [1, 1, 1, slope, np.nan, 1], 1e-6)


@pytest.mark.parametrize(
    "result",
    [
        "top[n] + log(total[n]) - x[n, y[n]]",
        "-x[n, y[n]] + top[n] + log(total[n])",
        "log(total[n]) - (x[n, y[n]] - top[n])",
        "-log(exp(x[n, y[n]] - top[n]) / total[n])",
    ],
)
@pytest.mark.parametrize("top", ["max(x[n, c] for c)", "stop_gradient(max(x[n, c] for c))"])
def test_a_maximum_that_is_subtracted_by_hand_changes_no_bit(result, top):
    f = lossc.compile(f"""
        loss f(x: float[N, C], y: int[N]):
            top[n] = {top}
            total[n] = sum(exp(x[n, c] - top[n]) for c)
            return {result}
    """).f
    random = np.random.default_rng(0)
    x, y = random.standard_normal((4, 9), "f") + np.float32(1e4), random.integers(9, size=4)
    for found, wanted in zip(
        *(each.value_and_grad(x, y, reduction="none") for each in (f, lossc.losses.cross_entropy)),
        strict=True,
    ):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("result", "in_logs"),
    [
        ("log(sum(s[c] * exp(x[c]) for c))", lambda x, log: (x + log).logsumexp(0)),
        ("sum(s[c] * x[c] for c) / sum(s[c] for c)", lambda x, log: log.softmax(0) @ x),
        ("log(1 + sum(s[c] for c)) * x[1]", lambda x, log: log.logsumexp(0) * x[1]),
    ],
)
def test_weights_without_a_gradient_may_leave_the_range(result, in_logs):
    f = lossc.compile(f"""
        op f(x: float[C], w: float[C]):
            s[c] = stop_gradient(w[c] * (exp(x[c] - x[0]) ** 2 if x[c] > x[0] else 1))
            return {result}
    """).f
    x = torch.tensor([-60.0, 1, 2, -70, 90], dtype=torch.float64, requires_grad=True)
    w = torch.tensor([1.0, 3, 0.5, 2, 0])
    wanted = in_logs(x, w.double().log() + 2 * (x - x[0]).relu().detach())
    value, (by_x, by_w) = f.value_and_grad(x.detach().float(), w, wrt=("x", "w"))
    np.testing.assert_allclose(value, wanted.item(), rtol=1e-6)
    np.testing.assert_allclose(by_x, torch.autograd.grad(wanted, x)[0], 1e-5, 1e-6)
    assert not by_w.any()


def test_a_quotient_by_one_less_a_chance_of_one_is_positive(backend):
    odds = lossc.compile("op f(x: float[N]):\n    return exp(x[n]) / (1 - exp(x[n]))").f
    x = np.array([-1e-6, 0, -0.0, 200], np.float32)
    np.testing.assert_allclose(backend(odds, x), [999999.5, np.inf, np.inf, -1], 1e-6)


@pytest.mark.parametrize(
    "formula", ["-log(1 - exp(x))", "sqrt(1 - exp(-x))", "log(exp(x) - 1)", "(1 - exp(-x)) ** 0.3"]
)
@pytest.mark.in_turns
def test_an_infinite_slope_has_the_sign_of_those_beside_it(formula, backend):
    f = lossc.compile(f"loss f(z: float[N]):\n    return {formula.replace('x)', 'z[n])')}").f
    assert (backend(f.value_and_grad, np.array([0, -0.0], np.float32))[1] == np.inf).all()


def test_a_likelihood_of_powers_at_any_base(backend):
    f = lossc.compile("""
        op f(p: float[N], k: float[N], m: float[N]):
            return log(2 * p[n] ** k[n] * (1 - p[n]) ** (m[n] - k[n]))
    """).f
    p, k, m = np.float32([[0.5, 100, 200], [0, 0, 3], [1, 3, 3], [-1, 2, 3], [1e-20, 0, 9]]).T
    wanted = np.log(2) * np.array([-199, 1, 1, 2, 1]), [0, -3, 3, -2.5, -9]
    np.testing.assert_allclose(backend(f.value_and_grad, p, k, m), wanted, 1e-6)


def test_a_zero_hazard_leaves_the_survival_its_range():
    f = lossc.compile(
        "op f(r: float[N], d: float[N]):\n  return log(r[n] ** d[n] * exp(-120 - r[n]))"
    ).f
    assert f(*np.zeros((2, 1), np.float32)) == -120


@pytest.mark.parametrize("guard", [0, 1e-16])
def test_a_points_distance_from_itself_has_no_curvature(guard):
    f = lossc.compile(f"""
        loss f(x: float[N, D]):
            return sqrt({guard} + sum((x[n, d] - x[m, d]) ** 2 for d))
    """).f
    _, curvature = f.grad_and_hessian(np.float32([[0, 0], [3, 4]]), reduction="sum")
    np.testing.assert_allclose(curvature, [[0.256, 0.144]] * 2, 1e-6)


@pytest.mark.parametrize("scale", [0.04, 30])
def test_a_density_keeps_its_normaliser_in_range(scale, backend):
    f = lossc.compile("""
        loss f(s: float[K], x: float[K, D]):
            bell[k] = exp(-sum((x[k, d] / s[k]) ** 2 for d) / 2)
            return -log(mean(bell[k] / ((2 * pi) ** (D / 2) * s[k] ** D) for k))
    """).f
    s, x = np.full(2, scale, np.float32), np.zeros((2, 128), np.float32)
    value, slope = backend(f.value_and_grad, s, x)
    assert value == pytest.approx(128 * np.log(scale * np.sqrt(2 * np.pi)), 1e-6)
    np.testing.assert_allclose(slope, 64 / s, 1e-5)


def test_a_power_of_a_size_keeps_a_base_that_is_not_positive():
    f = lossc.compile("op f(x: float[N]):\n    return log(x[n] ** N * exp(x[n]))").f
    value, slope = f.value_and_grad(np.array([-2.0, 3]))
    np.testing.assert_allclose(
        [value, slope], [[np.log(4) - 2, np.log(9) + 3], [0, 5 / 3]], atol=1e-15
    )


def test_a_low_power_of_a_size_keeps_its_curvature():
    f = lossc.compile("""
        loss f(x: float[N], z: float[D]):
            return log(sum(exp(z[d]) * x[n] ** (D / 2) + exp(-z[d]) for d))
    """).f
    curvature = f.grad_and_hessian(np.float32([1e-8]), np.float32([1, 1]))[1]
    np.testing.assert_allclose(curvature, -np.exp(4), 1e-5)
