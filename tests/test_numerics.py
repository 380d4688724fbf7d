"""The numerical rules, and the accuracy of the vector math."""

import itertools
import math

import mpmath
import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from benchmarks.accuracy import worst_ulps
from lossc import losses
from lossc.runtime.toolchain import instruction_sets
from lossc.tools.reference import Reference

inf, nan = math.inf, math.nan
# A formula in x and y, and for some (x, y) the value and the derivative by x.
FORMULAS = {
    "x * y": [(0, inf, 0, inf), (nan, 0, 0, 0), (nan, 1, nan, 1)],
    "x * y * exp(x) + 1": [(inf, 0, 1, 0)],
    "1 if x * y < 1 else x": [(0, inf, 1, 0)],
    "x / y": [(0, 0, nan, inf)],
    "y * log(x)": [(0, 0, 0, 0), (1e-40, 1e-40, -9.2103e-39, 1)],
    "sqrt(x) if x > 0 else y": [(-1, 3, 3, 0)],
    "max(x, y)": [(1, 1, 1, 0.5), (1, nan, nan, 1), (nan, 1, nan, 1)],
    "min(x, y) + abs(x - 1) + relu(x - 1)": [(1, 1, 1, 0.5), (1, nan, nan, 1)],
    "clamp(x, 0, y)": [(0, 1, 0, 1), (1, 1, 1, 1), (2, 1, 1, 0), (nan, 1, nan, 1)],
    "log(1 + exp(x))": [(200, 0, 200, 1), (-50, 0, 1.9287498e-22, 1.9287498e-22)],
    "1 - 1 / (1 + exp(-x))": [(50, 0, 1.9287498e-22, -1.9287498e-22)],
    "log(sigmoid(x)) + log(exp(y))": [(-200, 300, 100, 1)],
    "log(1 + x)": [(1e-20, 0, 1e-20, 1)],
    "exp(x) - 1": [(1e-20, 0, 1e-20, 1)],
    "log(1 - exp(x))": [(-1e-20, 0, -46.0517019, -1e20), (-50, 0, -1.9287498e-22, -1.9287498e-22)],
    "-log(exp(x) / (exp(x) + exp(y)))": [(1050, 1000, 1.9287498e-22, -1.9287498e-22)],
    "log(cosh(x))": [
        (1e-10, 0, 5e-21, 1e-10),
        (-500, 0, 499.306853, -1),
        (-2, 0, 1.3250027, -0.9640276),
        (19, 0, 18.306853, 1),
        (inf, 0, inf, 1),
        (0, 0, 0, 0),
    ],
    "log(exp(x) - exp(y))": [(-inf, -inf, -inf, 0), (1, -inf, 1, 1), (1, 0, 0.5413249, 1.5819767)],
    "logaddexp(x, y)": [(-inf, -inf, -inf, 0.5), (1, -inf, 1, 1)],
    "x - logaddexp(x + log(0.5), y)": [
        (-inf, 0, -inf, 1),
        (1e7, -inf, 0.69314718, 0),
        (nan, 0, nan, nan),
    ],
    "logaddexp(log(0.25) + x, log(0.75) + y) - y": [
        (1e7 + 1, 1e7, 0.35737402, 0.47536689),
        (0, nan, nan, nan),
    ],
    "(exp(x) + 3 * exp(y)) * log(exp(x) + 3 * exp(y))": [(0, 0, 5.54517744, 2.38629436)],
    "(exp(x) + 2 * exp(y)) * log(exp(x) + 3 * exp(y))": [(0, 0, 4.15888308, 2.13629436)],
    "(exp(x) - 3 * exp(y)) * log(exp(x) + 3 * exp(y))": [(0, 0, -2.77258872, 0.88629436)],
    "tanh(x)": [(15, 0, 1, 3.7430492e-13)],
    "x // y + x % y + floor(x) + ceil(x) + sign(x)": [(-7.5, 2, -19.5, 1)],
    "x ** y": [
        *[(0, 2, 0, 0), (0, 1, 0, 1), (0, 0.5, 0, inf), (0, 0, 1, 0), (-2, 3, -8, 12)],
        *[(inf, 0.5, inf, 0), (1e-30, 2, 0, 2e-30), (1e30, 2, inf, 2e30), (-2, 0.5, nan, nan)],
    ],
    "x ** 2.5 + y ** -1.5": [(4, 4, 32.125, 20), (0, inf, 0, 0), (-1, 1, nan, nan)],
}


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.in_turns
def test_formula(formula, backend):
    f = lossc.compile(
        f"def g(x, y):\n  return {formula}\nop f(x: float[N], y: float[N]):\n  return g(x[n], y[n])"
    ).f
    # Among ordinary elements, which share its vector.
    x, y, value, slope = np.tile(np.array(FORMULAS[formula], "f").T, 19)
    found = backend(f.value_and_grad, np.append(x, np.float32(0.5)), np.append(y, np.float32(2)))
    np.testing.assert_allclose(np.array(found)[:, :-1], [value, slope], rtol=2e-5)


# Each with points x, where y is 1.5, at which a step of the plain formula or of its slope fails.
FAR_OUT = {
    "y / exp(x)": [-80, -50, 50, 80],
    "y ** 2 / (2 * exp(x) ** 2)": [-30, 30],
    "y / (x * cosh(x) + 1e-6)": [-50, 50],
    "y / softplus(x) + y / sigmoid(x)": [-80, -50],
    "y * softplus(x) ** -2 + rsqrt(softplus(2 * x))": [-40],
    "1 / (1 + y / exp(x))": [-80, -55, -48],
    "log(1 / softplus(x) + softplus(x + y) ** -1) + y / (1 + rsqrt(softplus(x)))": [-70],
    "log(1 / (1 + (y / exp(x)) ** 4))": [-25, 9],
    "y * log(y / x)": [1e-30, 1e30],
    "log(1.000001 - sigmoid(x))": [12, 18, 50],
    "log(1 + 1e-6 - tanh(x) ** 2)": [-7, 7, 12],
    "log(1 - tanh(x)) - log(tanh(x) + 1)": [-50, 12],
    "log(1 - (1 + tanh(x)) / 2)": [-18, 18],
    "log(1 - (0.5 + 0.5 * tanh(x)))": [-10, 6, 10],
    "log(1 - (1 - exp(log(1 - sigmoid(x)) + log(1 - sigmoid(y)))))": [-20, 17, 120],
    "log(1 - (1 - (1 - sigmoid(x)) * (1 - sigmoid(x + y))))": [-20, 12],
    "log(1 - sigmoid(x) * sigmoid(x + y) * sigmoid(2 * x))": [-9, 0, 2, 20],
    "log(1 - (0.25 + (1 - 0.25) * sigmoid(x)))": [-9, 18],
    "log(1 - (y / 7 + (1 - y / 7) * sigmoid(x)))": [-9, 18],
    "log(exp(-exp(-x)) - exp(-exp(y - x)))": [-5, 0, 19],
    "log((1 - exp(-exp(x + y))) - (1 - exp(-exp(x))))": [-19, 0, 2.7, 5],
    "log((1 if x > 4 else 1 - exp(-exp(x + y))) - (0 if x < 0 else 1 - exp(-exp(x))))": [-19, 3, 5],
    "log(1 - (0 if x < 0 else 1 - exp(-x))) + log(1 - (sigmoid(x) if x > 9 else 0))": [3, 19],
    "log(exp(-x) * y ** (9 * x)) + log(0.25 ** x * 0.5 ** (200 - x))": [0.1, 30, 100],
    "log((2 * exp(-x)) ** (x / 99)) + log((sigmoid(x + 1) - sigmoid(x)) ** (x / 99))": [30, 120],
    "log(1 / (1 + (27 * x / exp(y / x)) ** x))": [0.5, 30],
    "log(1 - 1 / (1 + y * x ** 2))": [1e-10, 1e-4, 0.5, 3, 1e4],
    "log(1 - (x ** 2 + 1) ** -1) + y / (1 - y / (x + y))": [1e-10, 1e-4, 0.5, 3],
    "(softplus(x) - x) + y * (2 * x - softplus(2 * x))": [18, 50],
}


@pytest.mark.parametrize("formula", FAR_OUT)
@pytest.mark.in_turns
def test_formula_far_out(formula, backend):
    f = lossc.compile(
        f"def g(x, y=1.5):\n  return {formula}\nop f(x: float[N]):\n  return g(x[n])"
    ).f
    names = vars(mpmath) | {"y": 1.5, "rsqrt": lambda x: x**-0.5}
    names["softplus"] = lambda x: mpmath.log1p(mpmath.exp(x))
    exact = eval(f"lambda x: {formula}", names)
    x = np.array(FAR_OUT[formula], "f")
    with mpmath.workdps(100):
        wanted = [[float(mpmath.diff(exact, at, order)) for at in x.tolist()] for order in (0, 1)]
    np.testing.assert_allclose(backend(f.value_and_grad, x), wanted, rtol=1e-5)


@pytest.mark.parametrize(("cdf", "far"), [("sigmoid(z)", 60), ("(1 + erf(z / sqrt(2))) / 2", 20)])
@pytest.mark.in_turns
def test_end_classes_that_are_written_as_branches(cdf, far, backend):
    f = lossc.compile(f"""
        def cdf(z):
            return {cdf}
        op f(x: float[N], y: int[N], cut: float[K]):
            below[n] = 0 if y[n] == 0 else cdf(cut[y[n] - 1] - x[n])
            return log((cdf(cut[y[n]] - x[n]) if y[n] < K else 1) - below[n])
    """).f
    x, y = np.float32([-far, 0.3, far]).repeat(3), np.tile([0, 1, 2], 3)
    bounds, exact = [-inf, -1, 1, inf], eval(f"lambda z: {cdf}", vars(mpmath).copy())

    def log_chance(label):
        return lambda at: mpmath.log(exact(bounds[label + 1] - at) - exact(bounds[label] - at))

    with mpmath.workdps(200):
        points = list(zip(map(log_chance, y), x.tolist(), strict=True))
        wanted = [[float(mpmath.diff(*point, order)) for point in points] for order in (0, 1)]
    found = backend(f.value_and_grad, x, y, np.float32([-1, 1]))
    np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=1e-7)


def test_a_softmax_under_a_bound_just_above_one(backend):
    f = lossc.compile("""
        loss f(x: float[N, C], label: int[N], eps: float = 1e-5):
            p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
            return -log(1 + eps - p[n, label[n]])
    """).f
    x, label = np.array([[13, 0, 1], [0, 2, 20]], "f"), np.array([0, 2])
    exact = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    wanted = -torch.log(1 + 1e-5 - exact.softmax(1)[[0, 1], label]).mean()
    wanted.backward()
    value, gradient = backend(f.value_and_grad, x, label)
    np.testing.assert_allclose(value, wanted.item(), rtol=1e-6)
    np.testing.assert_allclose(gradient, exact.grad, rtol=1e-5)


def test_folds_at_their_edges(backend):
    f = lossc.compile("""
        op f(x: float[N, C], m: bool[N, C]):
            total[n] = sum(x[n, c] for c if m[n, c])
            average[n] = mean(x[n, c] for c if m[n, c])
            low[n] = min(x[n, c] for c if m[n, c])
            smooth[n] = log(sum(exp(x[n, c]) for c if m[n, c]))
            weighed[n] = log(sum(2 * m[n, c] * exp(x[n, c]) for c))
            best[n] = argmax(x[n, c] for c if m[n, c])
            output total, average, low, smooth, weighed, best
            return max(x[n, c] for c if m[n, c])
    """).f
    x = np.array([[500, nan, 500], [1, 2, 3], [-inf, -inf, -inf], [1, nan, 2]], "f")
    m = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 1, 1]], bool)
    value, gradient, outputs = backend(f.value_and_grad, x, m, outputs=tuple(f.signature.outputs))
    np.testing.assert_equal(value, [500, -inf, -inf, nan])
    np.testing.assert_equal(gradient[:3], [[0.5, 0, 0.5], [0, 0, 0], [0, 0.5, 0.5]])
    wanted = [[1000, 0, -inf, nan], [500, 0, -inf, nan], [500, inf, -inf, nan]]
    wanted += [[500 + math.log(k), -inf, -inf, nan] for k in (2, 4)] + [[0, -1, 1, 1]]
    np.testing.assert_allclose(list(outputs.values()), wanted, rtol=1e-6)


def test_a_softmax_with_float_weights(backend):
    f = lossc.compile(
        "op f(x: float[C], w: float[C]):\n return w[c] * exp(x[c]) / sum(w[k] * exp(x[k]) for k)"
    ).f
    x, w = np.array([[500, 9000, 500], [1, 0, 3]], "f")
    value, gradient = backend(f.value_and_grad, x, w, cotangent=np.array([1, 0, 0], "f"))
    np.testing.assert_allclose([value, gradient], [[0.25, 0, 0.75], [0.1875, 0, -0.1875]], 1e-6)


def test_an_infinite_upstream_gradient_reaches_only_its_running_maximum(backend):
    f = lossc.compile("op f(x: float[T]):\n c[t in T] = max(x[s] for s if s <= t)\n return c[t]").f
    _, gradient = backend.agrees(f, np.array([1.0, 2, 3]), cotangent=np.array([1, 1, np.inf]))
    assert gradient.tolist() == [1, 1, np.inf]


def test_a_running_logsumexp_keeps_its_digits(backend):
    scores = np.array([[40, 20, 0], [1e7 + 2, 1e7 + 1, 1e7]], "f")
    wanted = [
        2 * math.exp(-20),
        math.log(1 + math.exp(-1) + math.exp(-2)) + math.log1p(math.exp(-1)),
    ]
    np.testing.assert_allclose(backend(losses.listmle_loss, scores, reduction="none"), wanted, 1e-6)


@pytest.mark.parametrize(("beta", "noise"), [(0.5, 1), (0.1, 1), (0.1, 0.01)])
def test_a_wide_mixture_is_more_accurate_than_in_pytorch(beta, noise, backend):
    def in_pytorch(student, teacher):
        student = student.clone().requires_grad_()
        s, t = student.log_softmax(1), teacher.log_softmax(1)
        p, q = (1 - beta) * s.exp(), beta * t.exp()
        value = (p * (s - (p + q).log()) + q * (t - (p + q).log())).sum(1)
        return value.detach().numpy(), torch.autograd.grad(value.sum(), student)[0].numpy()

    student, change = torch.randn(2, 8, 20000, generator=torch.manual_seed(0))
    pair = 2 * student, 2 * student + noise * change
    arrays = [x.numpy() for x in pair]
    ours = backend(losses.jsd_loss.value_and_grad, *arrays, beta=beta, reduction="none")
    exact = in_pytorch(*(x.double() for x in pair))
    for own, peer, right in zip(ours, in_pytorch(*pair), exact, strict=True):
        assert np.linalg.norm(own - right) < np.linalg.norm(peer - right)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.optimised
def test_a_library_function_of_a_rows_own_value_has_the_bits_that_it_has_in_lanes(dtype):
    f = lossc.compile("""
        op f(x: float[N, C]):
            each[n, c] = atan2(sin(x[n, c]), erfc(x[n, c]))
            top[n] = max(x[n, c] for c)
            return sum(each[n, c] == atan2(sin(top[n]), erfc(top[n])) for c)
    """).f
    x = np.random.default_rng(0).normal(size=(100, 1)).astype(dtype).repeat(256, 1)
    assert f(x).tolist() == [256] * 100


@pytest.mark.in_turns
@pytest.mark.parametrize(
    "term",
    [
        "q[c] ** a * p[c] ** (1 - a)",
        "q[c] * (q[c] / p[c]) ** 0.5",
        "w[c] * p[c] * (q[c] / p[c]) ** a",
    ],
)
def test_a_renyi_divergence_skips_a_class_that_both_sides_mask(term, backend):
    f = lossc.compile(f"""
        loss f(x: float[C], t: float[C], w: float[C], a: float):
            p[c] = exp(x[c]) / sum(exp(x[k]) for k)
            q[c] = exp(t[c]) / sum(exp(t[k]) for k)
            return log(sum({term} for c))
    """).f
    value, slope = backend(
        f.value_and_grad, *np.array([[0, 1, -inf], [1, 0, -inf], [1, 1, 1]]), 1.5
    )
    np.testing.assert_allclose([value, *slope], [0.3136663, -0.3059278, 0.3059278, 0], 1e-6)


def test_a_share_of_a_mixture_of_nothing_is_nan(backend):
    f = lossc.compile(
        "op f(x: float[N], y: float[N]):\n return x[n] - logaddexp(x[n] + log(0.5), y[n])"
    ).f
    found = backend(f, *np.array([[-inf, 0], [-inf, -inf]], "f"))
    np.testing.assert_allclose(found, [nan, math.log(2)], 1e-6)


def test_weights_of_a_mixture_far_apart():
    f = lossc.compile("""
        loss f(x: float[N], y: float[N]):
            return (1e-200 * exp(x[n]) + 1e200 * exp(y[n])) * logaddexp(x[n], y[n])
    """).f
    np.testing.assert_allclose(f.value_and_grad([0.0], [0.0])[1], [5e199])


@pytest.mark.parametrize(
    ("product", "scale", "wanted"),
    [("(a[n] * y[n, c]) * p[n, c]", 1e-25, 1), ("a[n] * (a[n] * p[n, c])", 1e20, 1e40)],
)
def test_scales_of_a_softmax_keep_an_order_that_stays_in_range(product, scale, wanted):
    f = lossc.compile(f"""
        op f(x: float[N, C], y: float[N, C], a: float[N]):
            p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
            return {product}
    """).f
    found = f(np.array([[0, -50]], "f"), np.array([[1, 1e25]], "f"), np.array([scale], "f"))
    np.testing.assert_allclose(found[0, 1], wanted * math.exp(-50), 1e-6)


def test_a_running_log_mean_exp_does_not_overflow():
    text = "op f(x: float[C]):\n y[c in C] = log(mean(exp(x[k]) for k if k <= c))\n return y[c]"
    np.testing.assert_allclose(
        lossc.compile(text).f([900.0, 900, -inf]), 900 + np.log([1, 1, 2 / 3])
    )


@pytest.mark.optimised
def test_a_sum_past_two_billion_terms_stays_accurate():
    count, tenth = 2**31 + 77, np.float32(0.1)
    x, y = (np.broadcast_to(np.float32(value), (count,)) for value in (tenth, 0))
    assert losses.l1_loss(x, y, reduction="sum") == pytest.approx(count * float(tenth), rel=3e-7)


@pytest.mark.optimised
def test_long_scans_stay_accurate(cpu):
    rising = np.linspace(0, 5, 3_000_000, dtype="f")
    cpu.agrees(losses.cumsum, rising)
    np.testing.assert_allclose(
        losses.listmle_loss(rising[::-1]),
        (np.logaddexp.accumulate(rising.astype(float)) - rising).sum(),
        rtol=1e-6,
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_at_the_edge_of_overflow(dtype):
    f = lossc.compile("op f(x: float[N], y: float[N]):\n return x[n] ** y[n]").f
    x = np.full(3, np.finfo(dtype).max)
    found = f(x, np.array([1, 2, 0], dtype))
    np.testing.assert_allclose(found, [x[0], np.inf, 1], rtol=np.finfo(dtype).eps)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(("dtype", "count"), [("float32", 60_000), ("float64", 240)])
@pytest.mark.optimised
def test_math_functions_in_ulps(dtype, count, instruction_set, monkeypatch):
    from benchmarks import accuracy

    monkeypatch.setenv("LOSSC_ISA", instruction_set)
    accuracy.kernel.cache_clear()
    worst = worst_ulps(dtype, count)
    assert max(worst["exp"], worst["log"]) <= 2
    # Next to its poles digamma is the difference of two large terms.
    assert worst.pop("digamma") <= 32
    assert max(worst.values()) <= 4, worst


def test_the_gpus_own_functions_in_ulps(cuda):
    worst = worst_ulps("float32", 60_000, cuda)
    assert worst["log1p"] <= 2
    assert max(worst[name] for name in ("tanh", "sigmoid", "softplus", "log_sigmoid")) <= 4, worst


def test_a_division_by_a_scalar_rounds_as_any_other(backend):
    f = lossc.compile("op f(x: float[N], by: float[]):\n return x[n] / by").f
    x = np.random.default_rng(0).integers(2**32, size=20_000, dtype="uint32").view("f")
    x = np.concatenate([x[abs(x) > 2.0**-100], np.float32([0, -0.0, inf, -inf, nan])])
    for by in np.float32([3, -0.07, 2 - 2**-23, 1e-42, 3e38, 0, inf, nan]):
        with np.errstate(all="ignore"):
            wanted = x / by
        found, is_tiny = backend(f, x, np.array(by)), abs(wanted) < 2.0**-100
        np.testing.assert_array_equal(found[~is_tiny], wanted[~is_tiny])
        np.testing.assert_array_max_ulp(found[is_tiny], wanted[is_tiny], 1)
        assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()


def test_angles_at_zeros_and_infinities():
    sides = np.float32([0, -0.0, 1, -3, 1e-42, 3e38, inf, -inf, nan])
    up, across = (x.ravel() for x in np.meshgrid(sides, sides))
    found = lossc.compile("op f(y: float[N], x: float[N]):\n return atan2(y[n], x[n])").f(
        up, across
    )
    wanted = np.arctan2(up, across)
    np.testing.assert_allclose(found, wanted, rtol=3e-7, atol=2e-45)
    assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()


def test_a_sine_keeps_its_digits_next_to_its_zeros():
    x = np.float32(np.arange(1, 100_000) * np.pi / 2)  # past where the vectors hand over to libm
    value, slope = lossc.compile("op f(x: float[N]):\n return sin(x[n])").f.value_and_grad(x)
    np.testing.assert_allclose(value, np.sin(x, dtype="float64"), rtol=2e-7)
    np.testing.assert_allclose(slope, np.cos(x, dtype="float64"), rtol=2e-7)


@pytest.mark.parametrize(
    ("count", "dispersion"),
    [(3, 1e7), (0, 1e4), (1e7, 2), (40, 1e-6), (1e-3, 1e-8), (31, 32), (32, 31.5), (5, 5), (2, 31)],
)
def test_a_negative_binomial_with_a_large_count_or_dispersion(count, dispersion):
    log_mean, y, r = (np.float32(v) for v in (np.log(count + 2), count, dispersion))

    def exact(r):
        own, mean = mpmath.mpf(float(y)), mpmath.exp(float(log_mean))
        ways = mpmath.loggamma(own + r) - mpmath.loggamma(r) - mpmath.loggamma(own + 1)
        return r * mpmath.log1p(mean / r) + own * mpmath.log1p(r / mean) - ways

    with mpmath.workdps(50):
        wanted = [float(mpmath.diff(exact, float(r), order)) for order in (0, 1)]
    for dtype, rtol in (("float32", 1e-5), ("float64", 1e-13)):
        given = (np.array([v], dtype) for v in (log_mean, y, r))
        value, slope = losses.negative_binomial_loss.value_and_grad(*given, wrt="dispersion")
        assert value == pytest.approx(wanted[0], rtol, rtol / 10)
        assert slope[0] * r == pytest.approx(wanted[1] * float(r), rtol, 4 * rtol)


def test_the_slope_of_digamma():
    x = np.concatenate([np.geomspace(1e-19, 1e35, 5000), [-0.5, -7.3]], dtype="float32")
    f = lossc.compile("op f(x: float[N]):\n return digamma(x[n])").f
    wanted = [float(mpmath.polygamma(1, each)) for each in x[::-7].tolist()]
    np.testing.assert_allclose(f.value_and_grad(x)[1][::-7], wanted, rtol=3e-7)


def test_a_position_is_rounded_once_as_a_float():
    f = lossc.compile("op f(x: float[N]):\n  return x[n] + n").f
    count = 2**24 + 2**23 + 77
    found = f(np.broadcast_to(np.float32(0), count))
    assert np.array_equal(found, np.arange(count).astype("f"))


@pytest.mark.parametrize("around", ["{}", "3 * ({})", "({}) ** 2", "1 / (2 * ({}))"])
@pytest.mark.parametrize(("baseline", "c"), [("0.3", 0.3), ("eps", 1e-8), ("eps", 0), ("b", 0)])
def test_the_logarithm_of_a_share_with_a_baseline(around, baseline, c):
    share = f"({baseline} + sum(w[n, k] * exp(x[n, k]) for k)) / sum(exp(x[n, k]) for k)"
    f = lossc.compile(f"""
        op f(x: float[N, K], w: float[N, K], b: float[], eps: float = 1e-8):
            return log({around.format(share)})
    """).f
    x, w = np.float32([[-120], [0], [120]]) + np.float32([0, 1, -2]), np.float32([[1, 0, 0.5]] * 3)
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    exact = (c + (torch.tensor(w) * leaf.exp()).sum(1)) / leaf.exp().sum(1)
    wanted = eval(around.format("exact"), {"exact": exact}).log()
    value, slope = f.value_and_grad(x, w, c, c)
    np.testing.assert_allclose(value, wanted.detach(), rtol=2e-5)
    np.testing.assert_allclose(slope, torch.autograd.grad(wanted.sum(), leaf)[0], atol=2e-6)


@pytest.mark.parametrize("baseline", ["1e-20", "1e-50", "eps"])
def test_a_vanishing_baseline_leaves_a_share_its_hessian(baseline):
    f = lossc.compile(f"""
        loss f(x: float[K], w: float[K], eps: float = 1e-8):
            seen[t in K] = sum(w[k] * exp(x[k]) for k if k <= t)
            return log(({baseline} + seen[t]) / sum(exp(x[k]) for k))
    """).f
    x, w, c = np.float32([-46, 0, 1, 2]), np.float32([1, 0, 1, 0]), eval(baseline, {"eps": 1e-30})

    def exact(x):
        return ((c + (torch.tensor(w) * x.exp()).cumsum(0)) / x.exp().sum()).log().mean()

    wanted = torch.autograd.functional.hessian(exact, torch.tensor(x).double()).diag()
    np.testing.assert_allclose(f.grad_and_hessian(x, w, 1e-30)[1], wanted, atol=1e-5)


@pytest.mark.parametrize("baseline", [1, 1e-12])
@pytest.mark.parametrize(
    ("spelling", "power"),
    [("s ** 2", 2), ("s ** 4", 4), ("s ** -3", -3), ("s * s * s", 3), ("s ** 5 / sqrt(s)", 4.5)],
)
def test_a_power_of_a_share_with_a_baseline(spelling, power, baseline):
    f = lossc.compile(f"""
        op f(x: float[K], w: float[K]):
            s = ({baseline} + sum(w[k] * exp(x[k]) for k)) / sum(exp(x[k]) for k)
            return log({spelling})
    """).f
    for x, w in itertools.product([[-25, -26], [40, 1], [200, 199]], [[0, 0], [1, 0], [0, 1]]):
        leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        wanted = power * (
            (baseline + (torch.tensor(w) * leaf.exp()).sum()).log() - leaf.logsumexp(0)
        )
        value, slope = f.value_and_grad(np.float32(x), np.float32(w))
        np.testing.assert_allclose(value, wanted.item(), rtol=2e-5, atol=1e-6)
        np.testing.assert_allclose(slope, torch.autograd.grad(wanted, leaf)[0], 2e-5, 2e-6)


@pytest.mark.parametrize(
    ("spelling", "power", "x", "y"),
    [
        ("(s / y) ** 8", 8, [0, 12], 1e-5),
        ("(s / y) ** 4", 4, [0, 24], -1e-10),
        ("(s / y) * (s / y) * (s / y)", 3, [-31, -32], 1e14),
    ],
)
def test_a_power_of_a_share_that_another_factor_balances(spelling, power, x, y):
    f = lossc.compile(f"""
        op f(x: float[K], w: float[K], y: float[]):
            s = (1 + sum(w[k] * exp(x[k]) for k)) / sum(exp(x[k]) for k)
            return log({spelling})
    """).f
    share = (1 + math.exp(x[0])) / sum(map(math.exp, x))
    value, by_y = f.value_and_grad(np.float32(x), np.float32([1, 0]), np.float32(y), wrt="y")
    assert value == pytest.approx(power * math.log(share / abs(y)), abs=2e-5)
    assert by_y == pytest.approx(-power / y, rel=1e-6, abs=0)


def test_a_negative_share_has_a_logarithm_only_at_even_powers():
    f = lossc.compile("""
        op f(x: float[K], w: float[K]):
            s = (1 + sum(w[k] * exp(x[k]) for k)) / sum(exp(x[k]) for k)
            return log(s ** 4) if w[1] > 0 else log(s ** 3)
    """).f
    assert f(np.zeros(2), np.array([-6.0, 1])) == pytest.approx(np.log(16))
    assert np.isnan(f(np.zeros(2), np.array([-5.0, 0])))


@pytest.mark.optimised
@pytest.mark.parametrize("real", ["float32", "float64"])
def test_integer_quotients_floor_at_every_size(real):
    f = lossc.compile("""
        op f(a: int[N], b: int[N], x: float[]):
            rest[n] = a[n] % b[n]
            output rest
            return a[n] // b[n]
    """).f
    random = np.random.default_rng(0)
    for bits in (4, 30, 48, 49, 50, 53, 62):
        b = np.maximum(random.integers(2**bits, size=999) >> random.integers(bits, size=999), 1)
        a = random.integers(-(2**bits), 2**bits, size=999) // b * b + random.integers(-1, 2, 999)
        b[-40:] *= -1
        quotient, outputs = f(a, b, np.ones((), real), outputs="rest")
        np.testing.assert_array_equal([quotient, outputs["rest"]], np.divmod(a, b))


def test_a_softmax_survives_a_large_offset_however_it_is_bracketed(cpu):
    own, total = "exp(x[n, k])", "sum(exp(x[n, j]) for j)"
    spellings = [
        f"0.5 * k * {own} / {total}",
        f"2 * sigmoid(w[k]) * {own} / K / {total}",
        f"{own} / (2 * {total})",
        f"log({own} / mean(exp(x[n, j]) for j))",
        f"w[k] * (1 / {total}) * {own}",
        f"1 / sum(w[j] * exp(x[n, j]) for j) * w[k] * {own}",
        f"x[n, k] - w[k] - log({total})",
        f"w[k] * log({total}) + 1 - w[k] * x[n, k]",
        f"w[k] * (log({total}) - sum(exp(x[n, i]) / {total} * x[n, i] for i))",
    ]
    cases = " + ".join(f"({text} if a == {i} else 0)" for i, text in enumerate(spellings))
    f = lossc.compile(f"""
        op f(x: float[N, K], w: float[K]):
            each[a in range({len(spellings)}), n, k] = {cases}
            return each[a, n, k]
    """).f
    x, w = np.array([[0.0, 1, -2, 3]]), np.array([1, 2, 0.5, 3], "f")
    cotangent = np.random.default_rng(0).normal(size=(len(spellings), 1, 4))
    wanted = Reference.of(f).value_and_grad(x, w, cotangent=cotangent)
    assert_close(f.value_and_grad((x + 2**20).astype("f"), w, cotangent=cotangent), wanted)


def test_spellings_of_the_logistic_loss_keep_a_confident_element(cpu):
    likelihood = "-y[n] * log({0}) - (1 - y[n]) * log(1 - {0})"
    spellings = [
        "log(1 + exp(x[n])) - y[n] * x[n]",
        "(1 - y[n]) * x[n] + softplus(-x[n])",
        "-((y[n] > 0) * x[n] - softplus(x[n]))",
        "(1 - y[n]) * x[n] - log(sigmoid(x[n]))",
        "(4 * softplus(x[n]) - 4 * y[n] * x[n]) / 4",
        likelihood.format("(1 + exp(1) ** -x[n]) ** -1"),
        likelihood.format("exp(x[n]) * (1 / (1 + exp(x[n])))"),
        "-log1p(-(1 - y[n] * sigmoid(x[n]) - (1 - y[n]) * (1 - sigmoid(x[n]))))",
    ]
    cases = " + ".join(f"({text} if a == {i} else 0)" for i, text in enumerate(spellings))
    f = lossc.compile(f"""
        op f(x: float[N], y: float[N]):
            each[a in range({len(spellings)}), n] = {cases}
            return each[a, n]
    """).f
    x, y = np.array([30, -30, 0, inf], "f"), np.array([1, 0, 1, 1], "f")
    value, gradient = f.value_and_grad(x, y)
    tail = math.exp(-30)
    np.testing.assert_allclose(value, [[tail, tail, math.log(2), 0]] * len(spellings), 1e-6)
    np.testing.assert_allclose(gradient / len(spellings), [-tail, tail, -0.5, 0], 1e-6)


@pytest.mark.parametrize("guarded", ["max({}, 1e-12)", "{} + 1e-12"])
def test_a_guarded_bin_is_as_exact_in_either_tail(guarded):
    chance = guarded.format("sigmoid(x[n] + 1) - sigmoid(x[n] - 1)")
    f = lossc.compile(f"op f(x: float[N]):\n    return log({chance})").f
    value, gradient = f.value_and_grad(np.array([-20, 20], "f"))
    wanted = f.value_and_grad(np.array([-20.0]))
    np.testing.assert_allclose([value, gradient * [1, -1]], np.tile(wanted, 2), 1e-6)


def test_a_norm_that_underflows_is_at_the_origin(backend):
    f = lossc.compile("op f(x: float[N, D]):\n    return sqrt(sum(x[n, d] ** 2 for d))").f
    x = np.array([[3e-30, 4e-30], [3e-15, 4e-15]], "f")
    np.testing.assert_allclose(backend(f.value_and_grad, x)[1], [[0, 0], [0.6, 0.8]], 1e-6)
