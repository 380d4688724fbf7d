"""1 less a softmax or a pool of sigmoids under a steep function, on rows where one class leads by far."""

import mpmath
import numpy as np
import pytest

import lossc
from lossc import compiler
from lossc.tools import explain, variants
from lossc.tools.reference import Reference

SIZE = 4
SPEC = """
op f(x: float[N, C], y: int[N]):
    p[n, c] = exp(x[n, c] / 2) / sum(exp(x[n, k] / 2) for k)
    return {}
"""
# Each has the elements' indices in brackets, and is valid Python once they are dropped.
FORMULAS = [
    "-log(1 - p[n, y[n]])",
    "log(p[n, y[n]] / (1 - p[n, y[n]]))",
    "-sum(log(1 - p[n, c]) for c in C)",
    "-log(max(1 - p[n, y[n]], 1e-12))",
    "log(exp(x[n, 0] - 90) + sum(exp(x[n, c]) for c in C) - exp(x[n, y[n]]))",
    "-log(1 - p[n, y[n]] + 1e-5)",
    "-log(1 - min(max(p[n, y[n]], 1e-7), 1 - 1e-7))",
    "-log(1 - sum(p[n, c] for c in C if c <= y[n]))",
    "p[n, 3] / (1 - sum(p[n, c] * (c != 1 and c <= y[n]) for c in C))",
    "-sum(log(1 - sum(p[n, c] for c in C if c < j)) for j in C)",
    "-log(1 - sum(p[n, c] * (c == y[n]) for c in C))",
    "-log(1 - max(p[n, c] for c in C))",
    "-log(1 - sum(exp(x[n, c] / 2) for c in C if c <= y[n]) / sum(exp(x[n, c] / 2) for c in C))",
    "1e4 * sqrt(1 - p[n, y[n]]) + 1e4 * (1 - p[n, 0]) ** 0.25",
    "(-log(p[n, y[n]])) ** 0.3",
    "log(1e-9 - 2 * log(p[n, y[n]]))",
    "log(1 - exp(log(p[n, y[n]]) / (1 + y[n])))",
    "1 / (log(sum(exp(x[n, c] / 2) for c in C)) - x[n, y[n]] / 2)",
]


POOLS = [
    "max(sigmoid(x[n, c]) for c in C)",
    "min(sigmoid(x[n, c]) for c in C if c <= y[n])",
    "mean(sigmoid(x[n, c]) for c in C if c != 1)",
    "sum(sqrt(c) * sigmoid(x[n, c]) for c in C) / sum(sqrt(c) for c in C)",
    "sum(x[n, c] ** 2 / sum(x[n, k] ** 2 for k in C) * sigmoid(x[n, c]) for c in C)",
    "sum(p[n, c] * sigmoid(x[n, c]) for c in C)",
    "sum(sigmoid(x[n, c]) * exp(x[n, c] / 2) for c in C) / sum(exp(x[n, c] / 2) for c in C)",
    "sum(sigmoid(x[n, c]) ** 2 for c in C) / sum(sigmoid(x[n, c]) for c in C)",
    "sum(p[n, c] * p[n, c] for c in C)",
    "sum(p[n, c] ** 2 for c in C)",
    "min(mean(sigmoid(x[n, c]) for c in C), 1 - 1e-15)",
    "1 / 4 * sum(sigmoid(x[n, c]) for c in range(4))",
    "sum(sigmoid(x[n, c]) for c in C if c < y[n]) / y[n]",
    "sum(sigmoid(x[n, c]) for c in C) / (3 * y[n])",
    "sum((c != 1) * sigmoid(x[n, c]) for c in C) / sum(c != 1 for c in C)",
]


def exact_gradient(formula, row, label):
    def value(*x):
        weights = [mpmath.exp(each / 2) for each in x]
        chances = [w / sum(weights) for w in weights]
        names = vars(mpmath) | {"x": x, "p": chances, "C": range(SIZE)}
        names["mean"] = lambda terms: np.mean(list(terms))
        return eval(formula.replace("y[n]", str(label)).replace("n, ", ""), names)

    with mpmath.workdps(80):
        orders = np.eye(SIZE, dtype=int).tolist()
        return np.array([mpmath.diff(value, row.tolist(), order) for order in orders], float)


@pytest.mark.parametrize(
    "part",
    ["p[n, 0]", "max(p[n, c] for c)", "sum(p[n, c] for c if c < 2)", "sum(p[n, c] ** 2 for c)"],
)
@pytest.mark.parametrize(
    "chance",
    [
        "exp(z[n, c]) / sum(exp(z[n, k]) for k)",
        "m[n, c] * exp(x[n, c]) / sum(m[n, k] * exp(x[n, k]) for k)",
        "exp(x[n, c]) / sum(exp(x[n, k]) for k if m[n, k]) if m[n, c] else 0",
    ],
)
def test_hidden_classes_change_nothing(chance, part):
    f = lossc.compile(f"""
        loss f(x: float[N, C], m: bool[N, C]):
            z[n, c] = x[n, c] if m[n, c] else -inf
            p[n, c] = {chance}
            return log(1 - {part})
    """).f
    value, slope = Reference.of(f).value_and_grad([[60.0, 99, 0, 70]], [[True, False, True, False]])
    np.testing.assert_allclose(
        [value, *slope[0]], [np.log(1 + ("**" in part)) - 60, -1, 0, 1, 0], atol=1e-12
    )


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.in_turns
def test_the_leading_class_keeps_its_gradient(formula, backend):
    leads = [0, 1, 2.5, 3, 4, 16, 28, 40]
    x, y = np.float32([[lead, 0.5, -1, 0] for lead in leads] * 2), np.repeat([0, 2], len(leads))
    _, found = backend(lossc.compile(SPEC.format(formula)).f.value_and_grad, x, y)
    for ours, row, label in zip(found, x, y, strict=True):
        wanted = exact_gradient(formula, row, label)
        np.testing.assert_allclose(ours, wanted, atol=2e-6 * np.abs(wanted).max())


def test_the_inverse_of_a_cross_entropy_of_zero_is_positive():
    f = lossc.compile(
        "op f(x: float[N, C]):\n    return 1 / (logsumexp(x[n, c] for c) - x[n, 0])"
    ).f
    assert f(np.float32([[105, 0], [0, -np.inf]])).tolist() == [np.inf, np.inf]


@pytest.mark.parametrize("rest", [*(f"1 - {pool}" for pool in POOLS), f"1 + 1e-7 - {POOLS[0]}"])
@pytest.mark.in_turns
def test_a_pool_of_sure_chances_keeps_its_gradient(rest, backend):
    formula = f"-log({rest})"
    rows = [[lead, 0.5, -1, 0] for lead in (-3, 2, 20, 40)]
    x = np.float32([np.add(row, offset) for row in rows for offset in (-9, 0, 30)])
    value, found = backend(lossc.compile(SPEC.format(formula)).f.value_and_grad, x, [2] * len(x))
    assert np.isfinite(value).all()
    for ours, row in zip(found, x, strict=True):
        wanted = exact_gradient(formula, row, 2)
        np.testing.assert_allclose(ours, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("kept", ["g[k] == j", "k <= j", "k > j"])
@pytest.mark.parametrize("pool", ["max", "min", "mean"])
def test_a_pool_may_be_a_histogram_or_a_scan(pool, kept):
    """With a literal in place of the reader, it is a plain fold."""
    text = f"""
        op f(x: float[K], g: int[K]):
            q[j in {{}}] = {pool}(sigmoid(x[k]) for k if {{}})
            return log(1 - q[j]) if j < 3 else 0
    """
    x, g = np.float32([20, 33, 25, 21, 60]), [0, 1, 2, 0, 1]
    value, slope = lossc.compile(text.format("K", kept)).f.value_and_grad(x, g)
    plain = (lossc.compile(text.format("range(1)", kept.replace("j", j))).f for j in "012")
    values, slopes = zip(*(Reference.of(f).value_and_grad(x, g) for f in plain), strict=True)
    np.testing.assert_allclose(value[:3], np.ravel(values), 1e-6)
    np.testing.assert_allclose(slope, sum(slopes), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("parts", "chance"),
    [
        ("q[n, c, t in T] = sum(p[n, c, s] for s if s <= t)", "sum(q[n, c, y[n]] for c)"),
        ("q[n, c] = sum(p[n, c, t] for t if t <= y[n])", "sum(q[n, c] for c)"),
        ("q[n, j in range(2)] = sum(p[n, c, t] for c, t if g[t] == j)", "q[n, y[n]]"),
    ],
)
def test_a_softmax_may_be_summed_in_steps(parts, chance):
    f = lossc.compile(f"""
        loss f(x: float[N, C, T], y: int[N], g: int[T]):
            p[n, c, t] = exp(x[n, c, t]) / sum(exp(x[n, k, s]) for k, s)
            {parts}
            return -log(1 - {chance})
    """).f
    value, slope = f.value_and_grad(np.float32([[[30, 0], [1, 0]]]), [0], [0, 1])
    np.testing.assert_allclose([value, *slope.flat], [30 - np.log(2), 1, -0.5, 0, -0.5], 1e-6, 1e-7)


@pytest.mark.parametrize("pool", ["{} / sum(m[k] for k)", "1 / sum(m[k] for k) * {}"])
def test_a_divisor_that_counts_the_terms_keeps_its_gradient(pool):
    chance = pool.format("sum(sigmoid(x[k]) for k if m[k] > 0)")
    f = lossc.compile(f"loss f(x: float[K], m: float[K]):\n  return -log(1 - {chance})").f
    _, found = f.value_and_grad([2.0] * 4, [1.0, 1.0, 1.0, 0.0], wrt="m")
    np.testing.assert_allclose(found, [-np.exp(2) / 3] * 4, 1e-12)


def test_a_pool_of_nothing_lacks_all_of_one():
    f = lossc.compile("""
        op f(x: float[N, C], known: bool[N, C]):
            return log(1 - mean(sigmoid(x[n, c]) for c if known[n, c]))
    """).f
    value, gradient = f.value_and_grad(np.float32([[30, np.nan]] * 2), [[True, False], [False] * 2])
    np.testing.assert_allclose([value, *gradient], [[-30, 0], [-1, 0], [0, 0]], 1e-6)


@pytest.mark.parametrize(
    "whole", ["x[n, k] for k if k != 1", "x[n, k] for k in range(1)", "x[0, k] for k"]
)
def test_a_term_that_its_sum_lacks_does_not_lead_it(whole):
    f = lossc.compile(f"""
        op f(x: float[N, C], y: int[N]):
            return log(1 - exp(x[n, y[n]] - logsumexp({whole})))
    """).f
    found = f([[1, -99, -99], [1, 0.9, -99]], [1, 1])
    assert found[1] == pytest.approx(np.log(-np.expm1(-0.1)))


def test_a_named_distribution_function_keeps_both_its_ends():
    spec = SPEC.format("-log(1 - below[n, y[n]])")
    f = lossc.compile(
        spec.replace(
            "    return", "    below[n, t in C] = sum(p[n, c] for c if c <= t)\n    return"
        )
    ).f
    found = f(np.float32([[60, 0, 0], [0, 0, 60], [0, 0, 0]]), [1, 1, 2])
    np.testing.assert_allclose(found, [30, 2 * np.exp(-30), np.inf], 1e-6)


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_it_takes_no_more_passes_than_a_cross_entropy(target):
    f = lossc.compile(SPEC.format(FORMULAS[0])).f
    variant = variants.variant(f.signature, variants.Wish(target))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    assert max(explain.summarise(kernel).row_passes for kernel in schedule.kernels) == 3


@pytest.mark.parametrize("length", [1, 3])
def test_the_odds_of_a_sure_sequence_keep_their_gradient(length):
    f = lossc.compile("""
        loss f(x: float[T, V], y: int[T]):
            chance = exp(mean(log(exp(x[t, y[t]]) / sum(exp(x[t, v]) for v)) for t))
            return log(chance / (1 - chance))
    """).f
    _, gradient = f.value_and_grad(np.float32([[25, 0, 0]] * length), np.zeros(length, int))
    np.testing.assert_allclose(gradient, [[1, -0.5, -0.5]] / np.full((length, 1), length), 1e-5)


def test_the_overlap_of_two_softmaxes_that_disagree():
    f = lossc.compile("""
        loss f(x: float[C], t: float[C]):
            p[c] = exp(x[c]) / sum(exp(x[k]) for k)
            q[c] = exp(t[c]) / sum(exp(t[k]) for k)
            return -log(sum(min(p[c], q[c]) for c))
    """).f
    value, gradient = f.value_and_grad(np.float32([200, 0]), np.float32([0, 200]))
    assert value == pytest.approx(200 - np.log(2))
    np.testing.assert_allclose(gradient, [0.5, -0.5], 1e-5)


@pytest.mark.parametrize("gamma", [0.75, 0.6])
def test_the_focal_tversky_loss_of_a_well_segmented_image(gamma):
    f = lossc.compile("""
        loss f(x: float[N], g: float[N], gamma: float = 0.75):
            p[n] = sigmoid(x[n])
            hits = sum(p[n] * g[n] for n)
            misses = sum((1 - p[n]) * g[n] for n)
            alarms = sum(p[n] * (1 - g[n]) for n)
            return (1 - (hits + 1) / (hits + 0.7 * misses + 0.3 * alarms + 1)) ** gamma
    """).f
    value, gradient = f.value_and_grad(np.float32([20, -20]), np.float32([1, 0]), gamma)
    assert value == pytest.approx((np.exp(-20) / 2) ** gamma, 1e-5)
    np.testing.assert_allclose(gradient, gamma * value * np.array([-0.7, 0.3]), 1e-5)


@pytest.mark.parametrize("picked", ["t[c] * log(p[c]) for c", "log(p[c]) for c if t[c] > 0"])
def test_a_one_hot_sum_of_a_sure_class_keeps_its_gradient(picked):
    f = lossc.compile(f"""
        loss f(x: float[C], t: float[C]):
            p[c] = exp(x[c]) / sum(exp(x[k]) for k)
            return -log(1 - exp(sum({picked})))
    """).f
    _, gradient = f.value_and_grad(np.float32([-20, 0]), np.float32([0, 1]))
    np.testing.assert_allclose(gradient, [-1, 1], 1e-5)


def test_the_focal_tversky_loss_of_a_softmax():
    f = lossc.compile("""
        loss f(x: float[N, C], y: int[N]):
            p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
            hits[c] = sum(p[n, c] * (y[n] == c) for n)
            misses[c] = sum((1 - p[n, c]) * (y[n] == c) for n)
            alarms[c] = sum(p[n, c] * (y[n] != c) for n)
            return (1 - (hits[c] + 1) / (hits[c] + 0.3 * alarms[c] + 0.7 * misses[c] + 1)) ** 0.75
    """).f
    value, gradient = f.value_and_grad(20 * np.eye(2, dtype="f"), [0, 1])
    assert value == pytest.approx((np.exp(-20) / 2) ** 0.75, 1e-5)
    np.testing.assert_allclose(gradient[0, 1], 0.375 * value, 1e-5)


@pytest.mark.parametrize(
    "weights", ["y[n] * {} + (1 - y[n]) * {}", "{} * (y[n] == 1) + {} * (y[n] == 0)"]
)
def test_a_focal_loss_under_a_root_is_the_librarys(weights):
    f = lossc.compile(f"""
        loss f(x: float[N], y: float[N]):
            p[n] = sigmoid(x[n])
            right[n] = {weights.format("p[n]", "(1 - p[n])")}
            return -log(right[n]) * (1 - right[n]) ** 0.5
    """).f
    x, y = np.float32([20, -20, 1, -30]), np.float32([1, 0, 0, 1])
    wanted = lossc.losses.sigmoid_focal_loss.value_and_grad(x, y, alpha=-1, gamma=0.5)
    for pair in zip(f.value_and_grad(x, y), wanted, strict=True):
        np.testing.assert_allclose(*pair, 1e-5, 1e-13)


def test_a_contrast_that_subtracts_its_diagonal():
    text = """
        loss f(z: float[N, D]):
            e[i, j] = exp(sum(z[i, d] * z[j, d] for d) / 0.03)
            return -log(e[i, (i + 1) % N] / (sum(e[i, j] for j{}){}))
    """
    z = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0]
    wanted = lossc.compile(text.format(" if j != i", "")).f.value_and_grad(z)
    found = lossc.compile(text.format("", " - e[i, i]")).f.value_and_grad(z.astype("f"))
    for pair in zip(found, wanted, strict=True):
        np.testing.assert_allclose(*pair, 1e-4, 1e-4)


def test_a_mixture_whose_weights_are_both_0_leaves_no_trace():
    f = lossc.compile("""
        loss f(x: float[N], y: int[N]):
            return 1 - (sigmoid(x[n]) * (y[n] == 1) + (1 - sigmoid(x[n])) * (y[n] == 0))
    """).f
    np.testing.assert_equal(f.value_and_grad([np.nan], [-1]), (1, [0]))
