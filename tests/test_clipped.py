"""Chances that a spec clips, or adds to, before it takes their logarithm."""

import mpmath
import numpy as np
import pytest
import torch

import lossc
from lossc import compiler
from lossc.tools import explain, variants

LOGITS = [-60, -25, -15, -12, -3, 0.25, 3, 12, 15, 25, 60]
SPEC = """
def g(x, eps):
    p = clamp(sigmoid(x), eps, 1 - eps)
    return {}
op f(x: float[N], eps: float = 1e-7):
    return g(x[n], eps)
"""
FORMULAS = [
    "log(p)",
    "log1p(-p)",
    "log(p if x < 13 else 1 - p)",
    "log(1 - min(0.999999, max(sigmoid(x), 1e-12)))",
    "log(max(1 - 1 / (1 + exp(-x)), eps))",
    "log(clamp(exp(2 * x) + exp(x), eps, inf))",
    "log(1 - p + eps) - 20",
    "log(p / (1 - p))",
    "log(1 - min(1 - exp(-exp(x / 4)), 1 - eps))",
    "log(1 - min(1 - sigmoid(-x) * sigmoid(-x / 2), 1 - eps)) - 1",
    "log(1 - clamp(exp(-((x / 16000) ** 2)), 1e-12, 1 - 1e-8))",
    "log(1 - x ** 4 / (x ** 4 + 0.01 + eps))",
    "log(sigmoid(x) + eps)",
    "log(1e-20 + 1 / (1 + exp(-x)))",
    "log(1 - sigmoid(x) + 0.1)",
]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.in_turns
def test_both_ends_keep_their_digits(formula, backend):
    def exact(x):
        eps = mpmath.mpf(1e-7)
        names = vars(mpmath) | {"x": x, "eps": eps, "clamp": lambda *three: sorted(three)[1]}
        return eval(formula, names | {"p": names["clamp"](mpmath.sigmoid(x), eps, 1 - eps)})

    with mpmath.workdps(100):
        wanted = [[float(mpmath.diff(exact, at, order)) for at in LOGITS] for order in (0, 1)]
    found = backend(lossc.compile(SPEC.format(formula)).f.value_and_grad, np.float32(LOGITS))
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("formula", ["log(p)", "log(1 - p)", "1 / (1 - p)"])
def test_bounds_that_are_idle_or_meet_or_cross(formula):
    f = lossc.compile(SPEC.format(formula)).f
    for eps in (-1, 0, 0.25, 0.5, 0.75, 2):
        x = torch.tensor([-9, -1, 0, 0.5, 9], dtype=torch.float64, requires_grad=True)
        wanted = eval(formula, {"p": x.sigmoid().clamp(eps, 1 - eps), "log": torch.log})
        value, slope = f.value_and_grad(x.detach().numpy(), eps=eps)
        np.testing.assert_allclose(value, wanted.detach(), rtol=1e-11)
        np.testing.assert_allclose(slope, *torch.autograd.grad(wanted.sum(), x), rtol=1e-11)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.in_turns
def test_ties_and_what_is_not_finite(dtype, backend):
    formula = "log(max(sigmoid(x), 0.5)) + log(1 - min(sigmoid(x), eps)) + 2 * log(p)"
    x = np.array([0, -np.inf, np.inf, np.nan], dtype)
    value, slope = backend(lossc.compile(SPEC.format(formula)).f.value_and_grad, x, eps=0.5)
    np.testing.assert_allclose(value, np.log([1 / 16, 1 / 8, 1 / 8, np.nan]), rtol=1e-6)
    np.testing.assert_allclose(slope, [0.25 - 0.25 + 1, 0, 0, np.nan], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_two_equal_classes_tie_with_a_half(dtype):
    f = lossc.compile("""
        op f(x: float[C], half: float):
            return log(max(exp(x[0]) / sum(exp(x[k]) for k), half))
    """).f
    np.testing.assert_allclose(f.value_and_grad(np.zeros(2, dtype), 0.5)[1], [0.25, -0.25])


@pytest.mark.parametrize("rival", ["x[n, k]", "x[n, k] - 200"])
@pytest.mark.in_turns
def test_a_softmax_with_a_guard_keeps_its_digits(rival, backend):
    f = lossc.compile(f"""
        op f(x: float[N, C]):
            return log(exp(x[n, c]) / sum(exp({rival}) for k) + 1e-8)
    """).f
    x = np.float32([[0, 0, 0], [1, 1, -np.inf], [1, 0, -2], [14, 0, 1], [0, 25, 3], [90, -9, 0]])
    exact = torch.tensor(x).double().requires_grad_()
    shift = 200 * ("200" in rival)
    wanted = ((exact.log_softmax(1) + shift).exp() + 1e-8).log()
    value, slope = backend(f.value_and_grad, x)
    np.testing.assert_allclose(value, wanted.detach(), rtol=2e-6)
    np.testing.assert_allclose(slope, *torch.autograd.grad(wanted.sum(), exact), atol=1e-6)


@pytest.mark.parametrize("chance", ["sigmoid(x[0])", "exp(x[c]) / sum(exp(x[k]) for k)"])
@pytest.mark.in_turns
def test_a_guard_keeps_the_curvature_of_a_confident_mistake(chance, backend):
    f = lossc.compile(f"""
        loss f(x: float[C], y: float[C]):
            return -y[c] * log({chance} + 1e-15)
    """).f
    with mpmath.workdps(100):
        wanted = mpmath.diff(lambda x: -mpmath.log(mpmath.sigmoid(x) + 1e-15), -17, 2)
    _, curve = backend(f.grad_and_hessian, *np.float32([[-17, 0], [1, 0]]), reduction="sum")
    assert curve[0] == pytest.approx(float(wanted), rel=1e-4, abs=0)


def test_a_learned_bound_keeps_its_gradient():
    f = lossc.compile("""
        op f(x: float[N], low: float[]):
            return log(1 - clamp(sigmoid(x[n]), low, 0.9))
    """).f
    _, slope = f.value_and_grad([-9.0, 0.0, 9.0], np.array(0.2), wrt="low")
    assert slope == pytest.approx(-1 / 0.8)


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_clipping_adds_no_function_to_an_element_and_a_guard_one(target):
    def functions(chance, guard=""):
        f = lossc.compile(f"""
            loss f(x: float[N], y: float[N]):
                p[n] = {chance}
                return -y[n] * log(p[n]{guard}) - (1 - y[n]) * log(1 - p[n]{guard})
        """).f
        variant = variants.variant(f.signature, variants.Wish(target))
        (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
        return [explain.summarise(kernel).costly for kernel in schedule.kernels]

    assert functions("clamp(sigmoid(x[n]), 1e-7, 1 - 1e-7)") == functions("sigmoid(x[n])")
    assert functions("sigmoid(x[n])", " + 1e-7")[0] == {"exp_nonpositive": 1, "log": 2}


@pytest.mark.parametrize("hot", ["clamp(float(hit), 1e-4, 1)", "(1 - s) * hit + s / C"])
@pytest.mark.in_turns
def test_a_one_hot_target_takes_no_logarithm_for_each_class(hot, backend):
    f = lossc.compile(f"""
        loss f(x: float[N, C], y: int[N], s: float[]):
            q[n, c in C] = {hot.replace("hit", "(c == y[n])")}
            return sum(s * x[n, c] * log(q[n, c]) for c)
    """).f
    variant = variants.variant(f.signature, variants.Wish("c"))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    assert not any(explain.summarise(kernel).costly for kernel in schedule.kernels)
    x, y = np.random.default_rng(0).random((5, 19)), np.array([0, 3, 18, 3, 7])
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, np.array(0.1))]
    names = {"hit": torch.eye(19).double()[y], "s": leaves[1], "C": 19}
    q = eval(hot, names | {"clamp": torch.clamp, "float": torch.clone})
    wanted = (leaves[1] * leaves[0] * q.log()).sum(1).mean()
    value, slopes = backend(f.value_and_grad, x, y, np.array(0.1), wrt=("x", "s"))
    np.testing.assert_allclose(value, wanted.item(), rtol=1e-12)
    for ours, theirs in zip(slopes, torch.autograd.grad(wanted, leaves), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize(
    "weight", ["exp(1 - r if {} else r)", "1 / log(1.02 + (r if {} else 0.5))"]
)
@pytest.mark.parametrize(("kind", "test"), [("bool", "y[n]"), ("float", "y[n] > 0.5")])
@pytest.mark.in_turns
def test_a_class_weight_sees_the_share_of_the_whole_batch(weight, kind, test, backend):
    f = lossc.compile(f"""
        op f(x: float[N], y: {kind}[N]):
            r = mean({test} for n)
            return {weight.format(test)} * x[n]
    """).f
    y = np.array([1, 0, 0, 0], kind)
    wanted = [eval(weight.format(each), {"r": 0.25, "exp": np.exp, "log": np.log}) for each in y]
    found = backend(f.value_and_grad, np.ones(4), y)
    np.testing.assert_allclose(found, [wanted, wanted], rtol=1e-12)
