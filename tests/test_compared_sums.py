"""A sum that is compared with itself has one value, however many kernels need it."""

import numpy as np
import pytest
from backends import assert_close

import lossc
from lossc import compiler
from lossc.runtime import binding
from lossc.runtime.variant import Layout
from lossc.tools import variants

HEADER = """
loss f(x: float[N, D], y: float[M, D], t: int[N]):
    s[n] = sum(sin(x[n, k]) for k)
    d[n, m] = sum((x[n, k] - y[m, k]) ** 2 for k)
"""
BODIES = {
    "running maximum": "c[n in N] = max(s[j] for j if j <= n)\n    return c[n] * y[0, 0]",
    "worst row": "return max(s[n] for n) * y[0, 0]",
    "worst of each label": "return max(s[n] for n if t[n] == m) * y[m, 0]",
    "nearest both ways": "return sum(min(d[n, m] for m) for n) + sum(min(d[n, m] for n) for m)",
    "rank": "return sum(1 for j if s[j] > s[n]) * x[n, 0] * y[0, 0]",
    "rank of the label": "return sum(1 for m if d[n, m] < d[n, t[n]]) * x[n, 0] * y[0, 0]",
    "rank by differences": "return sum(1 for j if s[j] - s[n] > 0) * x[n, 0] * y[0, 0]",
    "signs": "return sum(sign(d[n, m] - d[n, t[n]]) for m) * x[n, 0] * y[0, 0]",
    "a fixed row": "return sum(1 for j if s[j] >= s[3]) * x[n, 0] * y[0, 0]",
    "argmax": "return x[argmax(s[n] for n), 0] * y[0, 0]",
    "pairs": """e[n] = mean(tanh(s[n] - 2 * s[j]) for j)
    return max(e[n] for n if t[n] == m) * y[m, 0]""",
}


def loss(name):
    return lossc.compile(f"{HEADER}    {BODIES[name]}\n").f


def arrays():
    random = np.random.default_rng(0)
    return random.normal(size=(70, 300)), random.normal(size=(5, 300)), np.arange(70) % 5


@pytest.mark.parametrize("layout", [Layout(("x", 0)), Layout(("x", 1), (0,))], ids=str)
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.in_turns
def test_gradients_and_counts(name, layout, backend, monkeypatch):
    monkeypatch.setattr(binding, "choose_layout", lambda *_: layout)
    backend.agrees(loss(name), *arrays(), wrt=("x", "y"))


@pytest.mark.parametrize(
    "formula",
    [
        "sum(x[n, k] for k if c - 40 < k <= c)",
        "sum(x[n, (c + k) % C] * w[k] for k)",
        "sum(x[n, 2 * c + k] * w[k] for k if 2 * c + k < C)",
    ],
)
def test_a_sliding_sum_at_a_label_equals_itself(formula, backend):
    f = lossc.compile(f"""
op f(x: float[N, C], w: float[K], y: int[N]):
    m[n, c in C] = {formula}
    return sum(m[n, c] == m[n, y[n] + 1] for c)
""").f
    random = np.random.default_rng(0)
    arrays = random.normal(size=(30, 200)), random.normal(size=45), random.integers(60, size=30)
    assert (backend(f, *arrays) == 1).all()


def test_a_running_maximum_of_row_sums_in_column_major_order():
    x, y, t = arrays()
    sums = np.sin(x).sum(1)
    leaders = [sums[: n + 1].argmax() for n in range(len(x))]
    wanted = np.bincount(leaders, minlength=len(x))[:, None] * np.cos(x) * y[0, 0]
    found = loss("running maximum").value_and_grad(np.asfortranarray(x), y, t, reduction="sum")
    assert_close(found[1], wanted)


@pytest.mark.parametrize("lanes", [0, 1])
def test_distances_that_are_added_alike_need_no_table(lanes):
    f = loss("nearest both ways")
    variant = variants.variant(f.signature, variants.Wish(), layout=Layout(("x", lanes)))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    tables = [b for kernel in schedule.kernels for b in kernel.written("table", "partial")]
    assert tables
    assert not any({"N", "M"} <= {dim.name for dim in table.dims} for table in tables)


@pytest.mark.parametrize("place", ["y[n] + 3", "(c + 1) % C"])
def test_a_circular_sum_past_the_end_is_still_itself(place, backend):
    f = lossc.compile(f"""
        op f(x: float[N, C], w: float[C], y: int[N]):
            s[n, c in C] = sum(x[n, (c + k) % C] * w[k] for k)
            own[n, c in C] = sum(x[n, ({place} + k) % C] * w[k] for k)
            ties[n, c in C] = sum(s[n, j] == own[n, c] for j)
            return ties[n, c]
    """).f
    random = np.random.default_rng(0)
    x, w = random.normal(size=(6, 130)).astype("f"), random.normal(size=130).astype("f")
    assert (backend(f, x, w, np.arange(124, 130)) == 1).all()
