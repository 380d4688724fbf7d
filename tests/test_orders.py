"""Filters that compare each two elements' keys: sorting must give what comparing gives."""

import dataclasses

import numpy as np
import pytest
from backends import assert_close
from test_witnesses import has_nested_loops

import lossc
from lossc import compiler
from lossc.ir.nodes import postorder
from lossc.passes.scans import is_quadratic
from lossc.runtime import binding, layout
from lossc.runtime.variant import Layout
from lossc.tools import variants
from lossc.tools.reference import Reference

SPEC = """
loss f(x: float[B, K], t: float[B, K], g: int[B, K], m: bool[B, K], u: float[K]):
    y[b, i in K] = {}
    return y[b, i] * (2 + x[b, i]) where m[b, i]
"""
BEFORE = "t[b, j] > t[b, i] or t[b, j] == t[b, i] and j"
LINEAR = {
    "risk set": "log(1 + sum(exp(x[b, j]) for j if t[b, j] >= t[b, i]))",
    "weighted": "log(1 + sum(u[j] ** 2 * exp(x[b, j]) for j if t[b, i] > t[b, j] and m[b, j]))",
    "odds": "log(1 + sum(exp(x[b, j] - x[b, i]) for j if t[b, j] <= t[b, i]))",
    "rank": "1.0 * sum(t[b, j] > t[b, i] for j)",
    "best below": "clamp(max(x[b, j] for j if g[b, j] < g[b, i]), -9, 9)",
    "worst above": "min(x[b, j] * u[j] for j if g[b, j] >= g[b, i])",
    "stable": f"sum(x[b, j] for j if {BEFORE} < i)",
    "stable with itself": f"sum(x[b, j] * u[i] for j if {BEFORE} <= i)",
    "group": "mean(x[b, j] ** 2 for j if g[b, j] == g[b, i] and m[b, j])",
    "float group": "log(1 + sum(exp(x[b, j]) for j if t[b, i] == t[b, j]))",
    "earlier ties": "1.0 * sum(m[b, j] for j if t[b, j] == t[b, i] and j < i)",
    "later ties": "1.0 * sum(g[b, j] % 9 - 4 for j if g[b, j] == g[b, i] and j >= i)",
    "so far": "mean(x[b, j] ** 2 for j if g[b, j] == g[b, i] and j <= i)",
    "to come": "sum(x[b, j] * u[j] for j if t[b, j] == t[b, i] and j > i and m[b, j])",
    "strata": "log(1 + sum(exp(x[b, j] - x[b, i]) for j if g[b, j] == g[b, i] and t[b, j] >= t[b, i]))",
    "weighted strata": "log(1 + sum(u[j] ** 2 * m[b, j] * exp(x[b, j]) for j"
    " if t[b, j] == t[b, i] and g[b, j] < g[b, i]))",
    "lists": "clamp(logsumexp(x[b, j] for j if g[b, j] == g[b, i] and j < i and m[b, j]), -9, 9)",
    "rank in a list": f"1.0 * sum(1 for j if g[b, j] == g[b, i] and ({BEFORE} < i))",
    "ties in strata": "mean(x[b, j] for j if g[b, j] == g[b, i] and t[b, j] == t[b, i])"
    " + sum(1 for j if g[b, j] == g[b, i] and t[b, j] == t[b, i] and j < i)",
    "shared key": "sum(x[b, j] for j if u[j] <= u[i])",
    "folded key": "sum(x[b, j] for j if max(x[c, j] for c) < max(x[c, i] for c))",
    "of each class": "sum(sum(x[b, j] for j if g[b, j] == c and t[b, j] > t[b, i]) ** 2"
    " for c in range(3))",
    "nucleus": "x[b, i] * sum(exp(x[b, k]) / sum(exp(x[b, j]) for j) - 0.1 for k"
    " if sum(u[j] for j if t[b, j] > t[b, k]) < 0.5)",
    "pairs": "sum(x[b, j] * x[b, k] for j, k if t[b, j] < t[b, k] and m[b, j] and not m[b, k])",
}
QUADRATIC = {
    "hinge": "sum(relu(x[b, j] - x[b, i]) for j if t[b, j] < t[b, i])",
    "others": "sum(x[b, j] for j if g[b, j] == g[b, i] and j != i)",
    "two keys": "sum(x[b, j] for j if g[b, j] < g[b, i] and t[b, j] < t[b, i])",
    "spread": "sum((x[b, j] - x[b, i]) ** 2 for j if g[b, j] == g[b, i])",
}


def arguments(rows, length, dtype):
    """The keys have ties, both zeros, infinities, NaN and the extreme integers."""
    random, shape, ints = np.random.default_rng(length), (rows, length), np.iinfo(int)
    times = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, *random.normal(size=length // 2)]
    return {
        "x": random.normal(size=shape).astype(dtype),
        "t": random.choice(times, shape).astype(dtype),
        "g": random.choice([ints.min, ints.max, 2**32, 2**32 + 1, *range(-5, 9)], shape),
        "m": random.random(shape) < 0.8,
        "u": random.normal(size=length).astype(dtype),
    }


@pytest.mark.parametrize("name", LINEAR | QUADRATIC)
@pytest.mark.in_turns
def test_sorting_changes_no_result(name, backend, monkeypatch):
    number = [*LINEAR, *QUADRATIC].index(name)
    text, dtype = SPEC.format((LINEAR | QUADRATIC)[name]), ["float64", "float32"][number % 2]
    calls = [arguments(*shape, dtype) for shape in [(3, 70), (35, 1), (2, 0), (70, 9)]]
    plain = Reference.of(lossc.compile(text).f)
    wanted = [plain.value_and_grad(**given, wrt=("x", "u"), reduction="none") for given in calls]
    forced = [Layout(("x", 1)), Layout(("x", 0)), Layout(("x", 1), (1,))][number % 3]
    monkeypatch.setattr(binding, "choose_layout", lambda *_: forced)
    monkeypatch.setattr(layout, "_WORTH_SORTING", range(100))
    monkeypatch.setattr(layout, "_PAIRS_WORTH_LAUNCHES", 0)
    f = lossc.compile(text).f
    for given, results in zip(calls, wanted, strict=True):
        given |= {"wrt": ("x", "u"), "reduction": "none"}
        assert_close(backend(f.value_and_grad, **given), results)
        assert_close(Reference.of(f).value_and_grad(**given), results)


@pytest.mark.parametrize("name", LINEAR)
def test_no_two_elements_are_compared(name):
    f = lossc.compile(SPEC.format(LINEAR[name])).f
    assert [dim.text for dim in f.signature.sortable] == ["K"]
    plain = variants.variant(f.signature, variants.Wish())
    variant = dataclasses.replace(plain, layout=Layout(sorted_dims=("K",)))
    program = compiler.assemble(f.provider.spec, f.signature, variant).program
    folds = [node for node in postorder(program.roots) if hasattr(node, "over")]
    assert not any(map(is_quadratic, folds))
    sizes = ([index.size for index in fold.over] for fold in folds)
    assert all(len(some) == len(set(some)) for some in sizes)


def test_classes_that_are_not_sorted_get_a_histogram():
    f = lossc.compile(SPEC.format(LINEAR["of each class"])).f
    variant = variants.variant(f.signature, variants.Wish(), layout=Layout())
    program = compiler.assemble(f.provider.spec, f.signature, variant).stages["sorted"]
    assert not any(map(is_quadratic, postorder(program.roots)))


def test_the_gradient_of_a_zero_in_a_softmax_average():
    f = lossc.compile("""
        op f(w: float[N], x: float[N], t: float[N]):
            total[i] = sum(exp(x[j]) for j if t[j] >= t[i])
            return sum(w[j] * exp(x[j]) for j if t[j] >= t[i]) / total[i]
    """).f
    t = np.arange(300, dtype="f")
    w, x = np.float32(t < 299), np.float32(t == 299) * 100
    assert f.value_and_grad(w, x, t)[1][-1] == pytest.approx(300)


@pytest.mark.parametrize(
    "body",
    [
        "sum((x[2 * p, k] - x[2 * p + 1, k]) ** 2 for p in range(B // 2), k)",
        "sum(abs(d[b, i] - d[b, j]) * softplus(x[b, j] - x[b, i]) for i, j)",
    ],
)
def test_an_input_is_overwritten_though_the_best_schedule_would_still_need_it(body):
    f = lossc.compile(f"""
        loss f(x: float[B, K]):
            d[b, i] = 1 / log(2 + sum(x[b, j] > x[b, i] for j))
            return {body}
    """).f
    x = np.random.default_rng(0).standard_normal((4, 300), "f")
    wanted = f.value_and_grad(x)
    assert_close(f.value_and_grad(x, out=x), wanted)


def test_a_million_unsorted_subjects():
    f = lossc.compile("""
        loss cox(risk: float[N], time: float[N]):
            return log(sum(exp(risk[j]) for j if time[j] >= time[i])) - risk[i]
    """).cox
    random = np.random.default_rng(0)
    risk, time = random.standard_normal(10**6, "f"), random.integers(10**5, size=10**6)
    at_risk = np.bincount(time, np.exp(risk, dtype="float64"))[::-1].cumsum()[::-1][time]
    slope = np.exp(risk) * np.bincount(time, 1 / at_risk).cumsum()[time] - 1
    found = f.value_and_grad(risk, np.float32(time), reduction="none")
    assert_close(found, (np.log(at_risk) - risk, slope))


@pytest.mark.parametrize(
    "terms",
    [
        "exp(x[j]) for j if t[j] >= t[i]",
        "exp(x[j]) for j if g[j] == g[i]",
        "w[j] * exp(x[j]) for j if t[j] == t[i]",
        "w[j] * exp(x[j]) for j",
    ],
)
def test_a_large_offset_costs_no_digits(terms):
    f = lossc.compile(f"""
        op f(x: float[N], t: float[N], g: int[N], w: float[N]):
            return x[i] - log(sum({terms}))
    """).f
    random = np.random.default_rng(0)
    x, labels = random.integers(-99, 99, 600) / 32, random.integers(50, size=600)
    rest = np.float32(labels), labels, random.random(600, "f")
    near, far = (f.value_and_grad(np.float32(x + offset), *rest) for offset in (0, 2**14))
    np.testing.assert_allclose(far, near, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("test", ["j // g == i // g", "j % g == i % g", "j // g <= i // g"])
@pytest.mark.parametrize("size", [8, -3])
def test_blocks_of_positions_are_groups_too(test, size):
    f = lossc.compile(f"""
        loss f(x: float[N], g: int):
            return x[i] * sum(x[j] for j if {test})
    """).f
    x, places = np.random.default_rng(0).normal(size=300), np.arange(300)
    kept = eval(test, {"i": places[:, None], "j": places, "g": size})
    found = f.value_and_grad(x, size, reduction="sum")
    assert_close(found, (x @ kept @ x, kept @ x + x @ kept))
    (call,) = f._calls.values()
    assert any(table.is_sorted for table in call.bound.plan.temporaries)


@pytest.mark.parametrize("kind", ["int", "float"])
def test_a_groups_variance_about_its_own_mean(kind, cpu):
    f = lossc.compile(f"""
        loss f(x: float[N], key: {kind}[N]):
            m[i] = mean(x[j] for j if key[j] == key[i])
            return x[i] * mean((x[j] - m[i]) ** 2 for j if key[j] == key[i])
    """).f
    random = np.random.default_rng(0)
    x, key = random.normal(size=300), random.integers(40, size=300).astype(kind)
    key[::50] = np.nan if kind == "float" else -1
    value, _ = cpu.agrees(f, x, key, reduction="none")
    variances = [x[key == own].var() if own == own else 0 for own in key]
    assert_close(value, x * variances)
    (call,) = f._calls.values()
    program = compiler.assemble(f.provider.spec, f.signature, call.built.variant).program
    assert not any(map(is_quadratic, postorder(program.roots)))


@pytest.mark.parametrize("rest", ["{0} - {1}", "1 - {1} / {0}"])
def test_a_groups_total_less_its_running_sum_ends_at_zero(rest):
    total = "sum(x[j] for j if g[j] == g[i]{})".format
    rest = rest.format(total(""), total(" and j <= i"))
    f = lossc.compile(f"op f(x: float[N], g: int[N]):\n    return {rest}").f
    x = np.random.default_rng(0).random((100, 10), np.float32)
    wanted = x[::-1].cumsum(0, float)[::-1] - x
    wanted /= 1 if "/" not in rest else x.sum(0, float)
    np.testing.assert_allclose(f(x.ravel(), np.arange(1000) % 10), wanted.ravel(), 2e-6)


def test_a_running_logsumexp_within_groups_keeps_its_digits():
    f = lossc.compile("""
        op f(x: float[N], g: int[N]):
            return logsumexp(x[j] for j if g[j] == g[i] and j <= i) - x[i]
    """).f
    steps = np.arange(100_000)
    x = np.stack([1e4 + 20 * (steps % 500), -300 + steps * 2.0**-15], 1).astype("f")
    wanted = np.logaddexp.accumulate(x.astype(float)) - x
    wanted[:500, 0] = np.log1p((steps[:500] > 0) * np.exp(-20))
    found = f(x.ravel(), np.arange(x.size) % 2).reshape(x.shape)
    np.testing.assert_allclose(found[:500, 0], wanted[:500, 0], 1e-6)
    np.testing.assert_allclose(found[:, 1], wanted[:, 1], 1e-6)


def test_the_gradient_of_a_zero_weight_far_above_its_group():
    f = lossc.compile("""
        op f(w: float[N], x: float[N], g: int[N]):
            total[i] = sum(exp(x[j]) for j if g[j] == g[i] and j >= i)
            return sum(w[j] * exp(x[j]) for j if g[j] == g[i] and j >= i) / total[i]
    """).f
    place = np.arange(300)
    w, x = np.float32(place < 299), np.float32(place == 299) * 100
    assert f.value_and_grad(w, x, place % 3)[1][-1] == pytest.approx(100)


def test_efrons_ties_are_linear_with_events_as_floats(cpu):
    f = lossc.compile("""
        loss f(x: float[N], t: float[N], event: float[N]):
            ties[i] = sum(event[j] for j if t[j] == t[i])
            earlier[i] = sum(event[j] for j if t[j] == t[i] and j < i)
            tied[i] = sum(event[j] * exp(x[j]) for j if t[j] == t[i])
            risk[i] = sum(exp(x[j]) for j if t[j] >= t[i])
            return log(risk[i] - earlier[i] / ties[i] * tied[i]) - x[i] where event[i] > 0
    """).f
    random = np.random.default_rng(0)
    x, t, event = np.float32(
        [random.normal(size=300) + 200, *random.integers([[40], [2]], size=(2, 300))]
    )
    risks, same = np.exp(np.float64(x)), (t == t[:, None]) * event
    shares = np.tril(same, -1).sum(1) / same.sum(1).clip(1)
    wanted = np.log((t >= t[:, None]) @ risks - shares * (same @ risks)) - x
    assert_close(cpu.agrees(f, x, t, event, reduction="none")[0], wanted * event)
    assert not has_nested_loops(f, "N")


def test_a_far_zero_weight_leaves_the_others_in_its_group_their_gradients():
    f = lossc.compile("""
        loss f(w: float[N], x: float[N], g: int[N]):
            return log(sum(w[j] * exp(x[j]) for j if g[j] == g[i] and j <= i)) where w[i] > 0
    """).f
    place = np.arange(300)
    w, x, g = np.float32(place % 7 > 3), np.float32(np.sin(place) + 1e3), place % 2
    x[:2] += 120, -1e9
    terms = np.tril(g == g[:, None])[w > 0] * np.exp(np.float64(x) - 1e3)
    wanted = (terms / (terms @ w)[:, None]).sum(0)
    assert_close(f.value_and_grad(w, x, g, reduction="sum")[1][1:], wanted[1:])


def test_the_root_of_what_a_share_up_to_a_time_leaves():
    f = lossc.compile("""
        op f(x: float[B, N], t: float[N]):
            share[b, i in N] = sum(x[b, j] for j if t[j] <= t[i]) / sum(x[b, j] for j)
            return sqrt(1 - share[b, i])
    """).f
    x = np.random.default_rng(0).random((50, 300), np.float32) * 0.9 ** np.arange(300, dtype="f")
    wanted = np.pad(x[:, :0:-1].cumsum(1, float)[:, ::-1], [(0, 0), (0, 1)])
    wanted /= x.sum(1, float, keepdims=True)
    np.testing.assert_allclose(f(x, np.arange(300, dtype="f")), wanted**0.5, 2e-6)


def test_a_groups_total_less_its_sum_up_to_a_time_ends_at_zero():
    f = lossc.compile("""
        op f(x: float[N], t: float[N], g: int[N]):
            whole[i] = sum(x[j] for j if g[j] == g[i])
            return whole[i] - sum(x[j] for j if g[j] == g[i] and t[j] <= t[i])
    """).f
    (x, t), g = np.random.default_rng(0).random((2, 400), np.float32), np.arange(400) % 20
    t[:2] = np.nan
    np.testing.assert_allclose(f(x, t, g), ((g == g[:, None]) & ~(t <= t[:, None])) @ x, 2e-6)
