"""Maxima, powers, complements and moments of a softmax, which share its passes."""

import numpy as np
import pytest
from literal import Literal

import lossc
from lossc import compiler
from lossc.runtime import binding
from lossc.runtime.variant import Layout
from lossc.tools import explain, variants
from lossc.tools.reference import Reference

SPEC = """
loss f(x: float[N, C], y: int[N]):
    p[n in N, c in C] = exp(x[n, c]) / sum(exp(x[n, k]) for k in C)
    q[n in N, c in C] = exp(x[n, c]) / sum(exp(x[n, k]) for k in C if k != y[n])
    z[n in N] = {}
    return z[n] per 1
"""
RIVAL = "max(p[n, c] for c in C if c != y[n])"
# With the passes over a row, and the costly functions of each element.
STATISTICS = {
    "max(p[n, c] for c in C)": (3, 1),
    "min(p[n, c] for c in C)": (5, 1),
    "sum(p[n, c] * log(p[n, c]) for c in C)": (4, 1),
    "min(-log(p[n, c]) for c in C if c <= y[n])": (3, 1),
    f"(1 - p[n, y[n]] + {RIVAL}) ** 2": (3, 1),
    "sigmoid(max(sigmoid(x[n, c]) for c in C if c > y[n]))": (3, 0),
    "log(1 - max(sigmoid(x[n, c]) for c in C))": (3, 0),
    "min(sqrt(1 + x[n, c] ** 2) for c in C)": (3, 0),
    "p[n, y[n]] / sqrt(sum(p[n, c] ** 2 for c in C))": (3, 1),
    "log(sum(p[n, c] ** 3 for c in C))": (3, 1),
    "log(sum(p[n, c] ** 0.5 for c in C))": (3, 2),
    "sum(p[n, c] ** 2 for c in C if c != y[n])": (3, 1),
    "log(sum(p[n, c] for c in C if c <= y[n]))": (3, 2),
    "sum(q[n, c] * x[n, c] for c in C if c != y[n] and c > 0)": (4, 1),
    "sum(q[n, c] * x[n, c] for c in C if c > 0)": (4, 2),
    "sum(q[n, c] * sum(q[n, k] for k in C) for c in C if c != y[n])": (5, 2),
    "sum(p[n, c] * (1 - p[n, c]) for c in C)": (4, 1),
    "sum(log(1 - p[n, c]) for c in C if c != y[n])": (5, 2),
    "sum(p[n, c] * abs(c - y[n]) for c in C)": (3, 1),
    "(sum(c * p[n, c] for c in C) - y[n]) ** 2": (3, 1),
}
TIES = np.array([[0.5, -1, 2, 2], [3, 0.25, 0.25, -2], [1, 1, 1, 1], [-1, 0, -4, 0.75]])
LABELS = np.array([2, 0, 3, 1])


def spec(statistic):
    return lossc.compile(SPEC.format(statistic)).f


@pytest.fixture
def expanded(monkeypatch):
    """The reference then runs what the kernels are printed from."""
    assemble = compiler.assemble

    def with_last_stage(*arguments):
        assembly = assemble(*arguments)
        assembly.stages["differentiated"] = assembly.program
        return assembly

    monkeypatch.setattr(compiler, "assemble", with_last_stage)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_it_means_what_it_says(statistic, expanded):
    literal = Literal(SPEC.format(statistic), {"x": TIES, "y": LABELS}, ["x"])
    f = Reference.of(spec(statistic))
    value, slope = f.value_and_grad(TIES, LABELS, reduction="sum")
    _, curve = f.grad_and_hessian(TIES, LABELS, reduction="sum")
    for ours, theirs in zip((value, slope, curve), literal.run("sum"), strict=True):
        np.testing.assert_allclose(np.ravel(ours), np.ravel(theirs), 1e-11, 1e-13)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_it_takes_no_more_passes(statistic):
    f = spec(statistic)
    variant = variants.variant(f.signature, variants.Wish())
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    (heavy,) = (s for s in map(explain.summarise, schedule.kernels) if "x" in s.reads)
    assert (heavy.row_passes, heavy.costly.total()) == STATISTICS[statistic]


@pytest.mark.parametrize("statistic", [each for each in STATISTICS if "p[n" in each])
def test_a_row_without_a_softmax_is_nan(statistic, expanded):
    rows = np.array([[0, np.nan, 1], [-np.inf] * 3, [1, np.inf, 0]])
    assert np.isnan(Reference.of(spec(statistic))(rows, [2, 2, 2], reduction="none")).all()


@pytest.mark.parametrize(
    ("statistic", "row", "wanted"),
    [
        (RIVAL, [1.0], -np.inf),
        (RIVAL, [1.0, -np.inf], 0),
        ("min(sigmoid(x[n, c]) for c in C if c > y[n])", [1.0], np.inf),
        ("max(log(p[n, c]) for c in C if c > y[n])", [-np.inf], -np.inf),
        ("max(sqrt(x[n, c]) for c in C)", [1.0, -1.0], np.nan),
        ("log(sum(p[n, c] ** 2 for c in C))", [], -np.inf),
        ("sum(p[n, c] ** 2 for c in C)", [], 0),
        ("log(sum(p[n, c] for c in C if c > y[n]))", [-np.inf], -np.inf),
    ],
)
def test_a_fold_of_nothing_or_of_a_nan(statistic, row, wanted, expanded):
    np.testing.assert_equal(Reference.of(spec(statistic))(np.array([row]), [0]), wanted)


@pytest.mark.in_turns
@pytest.mark.parametrize(
    ("statistic", "row", "value", "slope"),
    [
        (f"log({RIVAL})", [300, 0, -5], -300, [-1, 1, 0]),
        ("log(1 - max(sigmoid(x[n, c]) for c in C))", [200, 100], -200, [-1, 0]),
        ("log(sum(p[n, c] ** 2 for c in C))", [1e4 + 30, 1e4], -2 * np.exp(-30), None),
        ("sum(p[n, c] * (1 - p[n, c]) for c in C)", [1e4 + 30, 1e4], 2 * np.exp(-30), None),
        ("sum(p[n, c] * log(p[n, c]) for c in C)", [0, -30, -np.inf], -31 * np.exp(-30), None),
        ("log(sum(p[n, c] - p[n, c] * (c == y[n]) for c in C))", [30, 0], -30, [-1, 1]),
        ("sum(p[n, c] * x[n, c] for c in C)", [-3e38] * 2, -3e38, None),
    ],
)
def test_sure_rows_keep_their_digits(statistic, row, value, slope, backend):
    found = backend(spec(statistic).value_and_grad, np.float32([row]), np.array([0]))
    np.testing.assert_allclose(found[0], value, 1e-6)
    if slope:
        np.testing.assert_allclose(found[1], [slope], 1e-6, 1e-30)


@pytest.mark.parametrize("kept", ["", "if m[n, c]"])
def test_the_largest_chance_has_the_bits_of_its_class(kept):
    f = lossc.compile(f"""
        op f(x: float[N, C], y: int[N], m: bool[N, C]):
            total[n] = sum(exp(x[n, c]) for c {kept})
            p[n, c] = exp(x[n, c]) / total[n]
            return max(p[n, c] for c {kept}) - p[n, y[n]]
    """).f
    x = np.random.default_rng(0).standard_normal((200, 40), "f")
    assert not f(x, x.argmax(1), x > 0).any()


def test_a_cross_entropy_less_the_entropy_is_zero_between_equals():
    f = lossc.compile("""
        op f(x: float[N, C], y: float[N, C]):
            p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
            q[n, c] = exp(y[n, c]) / sum(exp(y[n, k]) for k)
            return sum(p[n, c] * log(p[n, c]) for c) - sum(p[n, c] * log(q[n, c]) for c)
    """).f
    x = np.random.default_rng(0).standard_normal((200, 40), "f")
    assert not f(x, x.copy()).any()


@pytest.mark.parametrize("lanes", [0, 1])
def test_a_distance_from_a_label_is_exact(lanes, monkeypatch):
    monkeypatch.setattr(binding, "choose_layout", lambda *_: Layout(("x", lanes)))
    f = lossc.compile("""
        op f(x: float[N, C], y: int[N]):
            d[n, c] = x[n, c] * (c - y[n]) + 3 * float(-abs(y[n] - c)) + 7 * float(5 - y[n] - c)
            return d[n, c] / sum(x[n, k] for k)
    """).f
    y, c = np.arange(-999, 1000, 54)[:, None], np.arange(128)
    wanted = (c - y) - 3 * abs(y - c) + 7 * (5 - y - c)
    np.testing.assert_array_equal(f(np.ones(wanted.shape, "f"), y[:, 0]), wanted / 128)
