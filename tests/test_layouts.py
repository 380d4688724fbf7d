"""Which layout a shape gets, and that the layouts of large calls are right and lean."""

import numpy as np
import pytest
from backends import schedule_of

import lossc
from lossc import compiler
from lossc.runtime import recycle
from lossc.runtime.arrays import dense_view
from lossc.runtime.binding import Binding
from lossc.runtime.variant import Request
from lossc.schedule import loops as ir
from lossc.schedule.panels import find_panels
from lossc.tools import explain, variants

SPEC = lossc.compile("""
    loss masked(x: float[B, T, K], m: float[B, T]):
        return sum(m[b, t] * x[b, t, k] ** 2 for t, k) ** 2

    loss whole(x: float[B, T, K]):
        return sqrt(sum(x[b, t, k] ** 2 for t, k))

    loss spread(x: float[B, T, K]):
        return sqrt(mean((x[b, t, k] - mean(x[b, s, k] for s)) ** 2 for t))

    loss balance(x: float[B, T, K]):
        p[b, t, k] = exp(x[b, t, k]) / sum(exp(x[b, t, j]) for j)
        return sum(mean(p[b, t, k] for t) ** 2 for k)

    loss running(x: float[B, T, K]):
        d[b, t in T, k] = sum(x[b, s, k] for s if s <= t)
        return d[b, t, k] ** 2

    loss velocity(x: float[B, T, K]):
        return mean((x[b, t + 1, k] - x[b, t, k]) ** 2 for t in range(T - 1), k)

    loss length(x: float[B, T, K]):
        return sqrt(sum(x[b, t, k] ** 2 for k))

    loss fall(x: float[B, T, K]):
        top[b, t, k in K] = max(x[b, t, j] for j if j <= k)
        low[b, t, k in K] = min(x[b, t, j] for j if j >= k)
        return sum(top[b, t, k] * (k + 1) - low[b, t, k] for k)

    loss nearest(x: float[B, T, K], y: float[B, M, K]):
        return mean(min(sum((x[b, t, k] - y[b, m, k]) ** 2 for k) for m) for t)
""")


def layout_of(f, shape):
    sizes = dict(zip("BTK", shape, strict=True)) | {"M": 16}
    shapes = {p.name: [sizes[dim.text] for dim in p.dims] for p in f.signature.tensors}
    views = {name: dense_view("float32", s, range(len(s)), None) for name, s in shapes.items()}
    return Binding(f.signature, Request("mean"), views, {}).variant().layout


@pytest.mark.parametrize(
    ("name", "shape", "lanes", "split", "inner"),
    [
        ("masked", (200, 300, 80), "K", "", ""),
        ("masked", (200, 64, 10), "B", "", "TK"),
        ("masked", (200, 36, 37), "K", "", ""),
        ("fall", (200, 36, 37), "T", "", "K"),
        ("masked", (20, 300, 10), "T", "T", "K"),
        ("whole", (500, 7, 7), "B", "", "TK"),  # T has merged into K
        ("spread", (200, 40, 8), "B", "", "TK"),
        ("spread", (200, 300, 20), "K", "", ""),
        ("spread", (1, 50000, 100), "T", "T", "K"),
        ("spread", (1, 50000, 200), "K", "T", ""),
        ("balance", (1, 200000, 16), "T", "T", "K"),
        ("running", (50, 5000, 8), "T", "", "K"),
        ("running", (1, 100000, 8), "T", "T", "K"),
        ("running", (1, 100000, 64), "K", "T", ""),
        ("velocity", (5000, 10, 8), "B", "", "TK"),
        ("velocity", (1, 100000, 20), "T", "T", "K"),
        ("velocity", (50, 1000, 80), "K", "", ""),
        ("nearest", (256, 64, 3), "T", "T", "K"),
        ("nearest", (8, 100, 64), "T", "T", "K"),
        ("length", (2, 600, 150), "T", "", ""),
        ("length", (2, 600, 128), "K", "", ""),
        ("length", (2, 600, 200), "K", "", ""),
        ("length", (600, 2, 150), "T", "", ""),  # B has merged into T
        ("length", (2, 30, 150), "K", "", ""),
        ("fall", (2, 600, 200), "T", "", "K"),
        ("fall", (2, 600, 300), "K", "", ""),
    ],
)
def test_the_layout_for_a_shape(name, shape, lanes, split, inner):
    layout = layout_of(getattr(SPEC, name), shape)
    found = [layout.lanes[1:], layout.split, layout.inner]
    assert ["".join("BTK"[i] for i in dims) for dims in found] == [lanes, split, inner]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 9, 113), (1, 9, 128), (1, 9, 1103), (1, 520, 150)])
@pytest.mark.optimised
def test_running_extremes_share_their_gradient_among_ties(shape, dtype, cpu):
    random = np.random.default_rng(0)
    x = (random.integers(3, size=shape) + np.arange(shape[-1]) // 21).astype(dtype)
    x[0, 0], x[0, 1, :40], x[0, 2, 50] = 1, -np.inf, np.inf
    cpu.agrees(SPEC.fall, x, reduction="none")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_masked_window_along_short_rows(dtype, cpu):
    f = lossc.compile("""
        loss f(x: float[N, C], kept: bool[N, C]):
            m[n, c in range(C - 2)] = sum(x[n, c + k] for k in range(3) if kept[n, c + k])
            return sum(m[n, c] ** 2 for c)
    """).f
    for columns in (3, 20, 200):
        x = np.random.default_rng(0).normal(size=(600, columns)).astype(dtype)
        cpu.agrees(f, x, x > -0.5, reduction="sum")
        layout = list(f._calls.values())[-1].built.variant.layout
        assert layout.inner == (1,)
        assert layout in variants.layouts(f.signature)


@pytest.mark.parametrize(("name", "labels"), [("cross_entropy", "target"), ("cumsum", None)])
def test_labels_and_integers_keep_their_lanes_along_middling_rows(name, labels):
    f = getattr(lossc.losses, name)
    views = {f.signature.tensors[0].name: dense_view("float32", (600, 150), range(2), None)}
    views |= {labels: dense_view("int64", (600,), range(1), None)} if labels else {}
    assert (
        Binding(f.signature, Request("none"), views, f.signature.option_defaults)
        .variant()
        .layout.lanes[1]
        == 1
    )


def test_a_groups_short_runs_do_not_leave_a_few_classes_the_lanes():
    f = lossc.compile("loss f(x: float[*N, C]):\n    return logsumexp(x[n, c] for c)").f
    views = {"x": dense_view("float32", (1000, 3, 10), (0, 2, 1), None)}
    assert Binding(f.signature, Request("mean"), views, {}).variant().layout.lanes == ("x", 0)


def test_a_gradient_that_reads_nothing_still_follows_short_rows():
    f, views = lossc.losses.cumsum, {"x": dense_view("float32", (600, 10), range(2), None)}
    layout = (
        Binding(f.signature, Request("none"), views, f.signature.option_defaults).variant().layout
    )
    variant = variants.variant(f.signature, variants.Wish(), layout=layout)
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    panels = [panel for kernel in schedule.kernels for panel in find_panels(kernel, schedule)]
    assert {panel.buffer for panel in panels} >= set(schedule.results)


SCALED = lossc.compile("""
    loss f(x: float[N, D], s: float[D]):
        return (x[n, d] * exp(-s[d])) ** 2 + s[d]
""").f


@pytest.mark.parametrize("shape", [(5000, 10), (5000, 300), (30, 2000)])
def test_a_columns_gradient_joins_the_one_pass(shape, backend):
    random, wrt = np.random.default_rng(0), ("x", "s")
    x, s = random.standard_normal(shape, "f"), random.standard_normal(shape[1], "f")
    backend.agrees(SCALED, x, s, wrt=wrt)
    call = list(SCALED._calls.values())[-1]
    if call.device is None:
        (schedule,), _ = compiler.lower(SCALED.provider.spec, SCALED.signature, call.built.variant)
        (summary,) = (s for s in map(explain.summarise, schedule.kernels) if "x" in s.reads)
        assert not summary.costly
        assert call.built.variant.layout in variants.layouts(SCALED.signature, "c", wrt)
    assert call.built.variant.layout.split == ((0,) if call.device is None or len(x) > 4096 else ())


def test_a_few_long_rows_take_no_tables_and_no_split():
    _, gradients = SCALED.value_and_grad(
        np.ones((2, 2**20 + 1), "f"), np.zeros(2**20 + 1, "f"), wrt=("x", "s"), reduction="sum"
    )
    assert [np.unique(gradient).tolist() for gradient in gradients] == [[2], [-2]]
    variant = list(SCALED._calls.values())[-1].built.variant
    (schedule,), _ = compiler.lower(SCALED.provider.spec, SCALED.signature, variant)
    assert not variant.layout.split
    assert not any(kernel.written("table") for kernel in schedule.kernels)


def test_a_package_has_the_layout_for_few_tall_columns():
    assert layout_of(SPEC.spread, (1, 50000, 10)) in variants.layouts(SPEC.spread.signature)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("spread", (2, 3001, 11)),
        ("spread", (1, 1100, 130)),
        ("balance", (3, 2001, 16)),
        ("running", (1, 70001, 3)),
        ("running", (1, 1100, 45)),
        ("running", (1001, 10, 8)),
    ],
)
@pytest.mark.optimised
def test_folds_down_columns_also_in_place(name, shape, cpu):
    f, x = getattr(SPEC, name), np.random.default_rng(0).random(shape, "f")
    x *= np.arange(1, shape[-1] + 1) / 4  # like columns would leave `balance` no gradient
    _, wanted = cpu.agrees(f, x, reduction="sum")
    f.value_and_grad(x, reduction="sum", out=x)
    np.testing.assert_array_equal(x, wanted)


def test_a_column_mean_is_divided_once_and_not_for_each_row():
    f = SPEC.spread
    variant = variants.variant(f.signature, variants.Wish(), layout=layout_of(f, (1, 50000, 200)))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    steps = [s for k in schedule.kernels if len(k.outer) == 3 for s in ir.walk(k.body)]
    assert steps
    assert not any(isinstance(s, ir.Let) and s.op == "div" and s.var.is_varying for s in steps)


@pytest.mark.parametrize("columns", [8, 32])
def test_a_long_running_sum_keeps_little_more_than_its_values(columns, monkeypatch):
    x, asked, allocate = np.ones((1, 2**23 // columns, columns), "f"), [], recycle.allocate
    monkeypatch.setattr(recycle, "allocate", lambda size: asked.append(size) or allocate(size))
    SPEC.running.value_and_grad(x, out=x)
    assert 0 < sum(asked) <= 3 * x.nbytes


def test_narrow_rows_beside_an_input_of_a_computed_size(cpu):
    f = lossc.compile("""
loss f(x: float[N, C], edges: float[C + 1]):
    return sum(x[n, c] * (edges[c + 1] - edges[c]) for c in C)
""").f
    assert cpu.agrees(f, np.ones((50, 10)), np.arange(11.0))[0] == 10


@pytest.mark.parametrize("width", [5, 32, 130])
def test_gathered_rows_get_their_gradients_whole(cpu, width):
    f = lossc.compile("""
loss f(x: float[N, D], a: int[E], b: int[E]):
    return sum((x[a[e], d] - x[b[e], d]) ** 2 for d) where a[e] >= 0
""").f
    random = np.random.default_rng(0)
    a, b = random.integers(-1, 200, size=300), random.integers(200, size=300)
    cpu.agrees(f, random.normal(size=(200, width)), a, b)


def test_another_inputs_own_dimension_runs_in_lanes():
    f = lossc.compile("""
        op f(teacher: float[N, E], student: float[N, D]):
            return sum(teacher[n, e] ** 2 for n, e) * sum(student[n, d] ** 2 for n, d)
    """).f
    variant = variants.variant(f.signature, variants.Wish(wrt=("student",)))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    steps = [s for kernel in schedule.kernels for s in ir.walk(kernel.body)]
    moves = [s.access for s in steps if isinstance(s, ir.Read | ir.Write) and s.access.places]
    assert moves
    assert all(access.places[-1].is_lanes for access in moves)


@pytest.mark.in_turns
def test_a_fold_for_each_of_few_columns_leaves_the_rows_one_pass(backend):
    f = lossc.compile("""
        loss f(x: float[N, C], y: int[N], flips: float[C, C]):
            p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
            return -log(sum(p[n, c] * flips[y[n], c] / sum(flips[k, c] for k) for c))
    """).f
    random = np.random.default_rng(0)
    x, y, flips = random.normal(size=(900, 10)), random.integers(10, size=900), random.random(100)
    backend.agrees(f, x, y, flips.reshape(10, 10))
    summaries = map(explain.summarise, schedule_of(f).kernels)
    assert [summary.over for summary in summaries if "x" in summary.reads] == [["N"]]


def test_several_targets_of_a_row_share_its_one_pass(cpu):
    f = lossc.compile("""
        loss f(x: float[N, C], y: float[N, E]):
            return (y[n, e] - logsumexp(x[n, c] for c)) ** 2
    """).f
    random = np.random.default_rng(0)
    cpu.agrees(f, random.normal(size=(30, 500)), random.normal(size=(30, 4)))
    assert sum("x" in s.reads for s in map(explain.summarise, schedule_of(f).kernels)) == 1
