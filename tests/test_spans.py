"""Loops that run only where a group, a segment or a triangle lies."""

import numpy as np
import pytest
import torch
from backends import assert_close, schedule_of
from random_spans import span_case

import lossc
from lossc.runtime import binding, layout
from lossc.runtime.variant import Layout
from lossc.schedule.panels import find_panels
from lossc.tools import variants

TEXT = """
loss pairs(x: float[N], query: int[N]):
    return sum((x[j] - x[i]) ** 2 for j if query[j] == query[i] and j != i)

loss nearest(x: float[N], y: float[M], own: int[N], other: int[M]):
    return min((x[i] - y[j]) ** 2 for j if own[i] == other[j])

loss segments(x: float[N, D], cuts: int[G + 1], weight: float[G]):
    m[g in G, d] = sum(x[i, d] for i if cuts[g] <= i < cuts[g + 1])
    return weight[g] * m[g, d]

loss runs(x: float[N], start: int[G], length: int[G]):
    return logsumexp(x[i] for i if start[g] <= i < start[g] + length[g])

loss triangle(x: float[B, N]):
    return sum(softplus(x[b, j] - x[b, i]) for j if j < i)
"""
random = np.random.default_rng(0)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--specs")))


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(layout, "_WORTH_SORTING", range(1000))
    monkeypatch.setattr(layout, "_WORTH_SPANNING", 0)
    monkeypatch.setattr(layout, "_WORTH_COMPACTING", (0, 0))
    monkeypatch.setattr(layout, "_PAIRS_WORTH_LAUNCHES", 0)


def has_spans(f):
    return any(kernel.has_spans for kernel in schedule_of(f).kernels)


@pytest.mark.in_turns
@pytest.mark.usefixtures("any_size")
def test_random_spans(seed, backend, monkeypatch):
    text, arguments, forced = span_case(seed)
    print(text, forced)
    monkeypatch.setattr(binding, "choose_layout", lambda *_: forced)
    backend.agrees(lossc.compile(text).f, **arguments, wrt=("x", "y"))


def test_a_segments_length_needs_no_loop(backend):
    f = lossc.compile("""
        op f(x: float[N], low: int[G], high: int[G]):
            closed[g] = sum(1 for i in N if low[g] <= i <= high[g])
            between[g] = sum(0.5 for i in N if low[g] < i and 2 <= i and high[g] > i)
            return 100 * closed[g] + between[g]
    """).f
    ends = np.array([-(2**63), -1, 0, 1, 4, 8, 9, 2**63 - 1])
    low, high, i = ends.repeat(8)[:, None], np.tile(ends, 8)[:, None], np.arange(9)
    wanted = 100 * ((low <= i) & (i <= high)) + 0.5 * ((low < i) & (i >= 2) & (high > i))
    assert_close(backend(f, np.zeros(9), low[:, 0], high[:, 0]), wanted.sum(1))
    (kernel,) = schedule_of(f).kernels
    assert not kernel.inner_loops


@pytest.mark.optimised
def test_the_pairs_within_a_million_elements():
    x = random.standard_normal((2**17, 8), "f")
    gaps = np.float64(x[:, :, None] - x[:, None])
    labels = random.permutation(len(x)).repeat(8)  # together, but in no order
    found = lossc.compile(TEXT).pairs.value_and_grad(x.ravel(), labels, reduction="none")
    assert_close(found, ((gaps**2).sum(2).ravel(), 4 * gaps.sum(2).ravel()))


def test_the_nearest_in_another_arrays_group():
    x, y = random.normal(size=(2**15, 4, 1)), random.normal(size=(2**15, 1, 3))
    own, other = np.arange(len(x)).repeat(4), np.arange(len(y)).repeat(3)
    found = lossc.compile(TEXT).nearest(x.ravel(), y.ravel(), own, other, reduction="none")
    assert_close(found, ((x - y) ** 2).min(2).ravel())


@pytest.mark.parametrize(("rows", "width"), [(2**18, 1), (2**13, 40)])
def test_many_segments_by_their_offsets(rows, width):
    f, x = lossc.compile(TEXT).segments, random.normal(size=(rows, width))
    cuts = np.sort([0, rows, *random.integers(rows, size=rows // 4)])
    weight, totals = random.normal(size=len(cuts) - 1), np.vstack([[0] * width, x.cumsum(0)])
    found = f.value_and_grad(x, cuts, weight, reduction="none")
    slope = weight.repeat(np.diff(cuts))[:, None].repeat(width, 1)
    assert_close(found, (weight[:, None] * np.diff(totals[cuts], axis=0), slope))
    assert has_spans(f)


@pytest.mark.usefixtures("any_size")
def test_runs_that_are_empty_reversed_or_beyond_any_array(backend):
    ints = np.iinfo(int)
    start = np.array([3, 9, 60, -5, ints.min, ints.max, ints.max - 2, 0, 40, 5])
    length = np.array([0, -4, 99, 8, ints.max, 1, 70, ints.max, 3, 40])
    x = random.normal(size=70)
    x[40:43] = -np.inf
    backend.agrees(lossc.compile(TEXT).runs, x, start, length, reduction="none")


def test_a_triangle_skips_its_other_half(cpu):
    f = lossc.compile(TEXT).triangle
    cpu.agrees(f, random.normal(size=(3, 200)))
    assert all(loop.span for kernel in schedule_of(f).kernels for loop in kernel.inner_loops)


def test_a_few_segments_pass_over_all_elements(cpu):
    f = lossc.compile(TEXT).segments
    cpu.agrees(f, random.normal(size=(2000, 40)), np.array([0, 700, 2000]), np.ones(2))
    assert not has_spans(f)


def test_segments_are_not_copied_whole_where_lanes_run_across_rows(monkeypatch, cpu):
    monkeypatch.setattr(binding, "choose_layout", lambda *_: Layout(("x", 1)))
    f, cuts = lossc.compile(TEXT).segments, np.arange(0, 321, 8)
    cpu.agrees(f, random.normal(size=(320, 9)), cuts, random.normal(size=40))
    whole = schedule_of(f)
    assert has_spans(f)
    assert not any(find_panels(kernel, whole) for kernel in whole.kernels)


def test_a_package_has_spans_for_a_long_array():
    signature = lossc.compile(TEXT).segments.signature
    layouts = {each.layout for each in variants.for_a_package(signature, variants.Wish("c"))}
    assert Layout(("x", 1), split=(0,), sorted_dims=("N",)) in layouts


@pytest.mark.parametrize(
    "test",
    ["k >= t", "k >= t and e[b, k] == e[b, t]", "t <= k < t + n[b, t]"],
)
def test_a_spanned_sum_equals_itself(test):
    f = lossc.compile(f"""
        op f(x: float[B, T], e: int[B, T], n: int[B, T]):
            y[b, t in T] = sum(0.99 ** (k - t) * x[b, k] for k if {test})
            return y[b, 0] == max(y[b, t] for t)
    """).f
    x, episodes = random.random((50, 300), "f"), np.tile(np.arange(300) // 200, (50, 1))
    x[:, 0] += 40
    assert f(x, episodes, np.full(x.shape, 200)).all()


def test_the_gradient_of_the_largest_segment_keeps_its_spans(cpu):
    f = lossc.compile("""
        loss f(x: float[N], start: int[G], end: int[G]):
            return max(mean(x[i] for i if start[g] <= i < end[g]) for g)
    """).f
    cpu.agrees(f, random.normal(size=400), np.arange(0, 400, 10), np.arange(10, 401, 10))
    assert has_spans(f)


def test_a_hessian_within_groups():
    f = lossc.compile(TEXT).pairs
    x, direction = torch.randn(2, 100, 4, dtype=torch.float64)
    labels = torch.arange(100).repeat_interleave(4)
    _, found = torch.autograd.functional.hvp(
        lambda x: f(x, labels, reduction="sum"), x.ravel(), direction.ravel()
    )
    torch.testing.assert_close(found, 16 * (direction - direction.mean(1, keepdim=True)).ravel())


@pytest.mark.parametrize(
    "result",
    [
        "sum(tanh(x[j] - x[i]) for j if query[j] == query[i]) ** 2 where x[i] > 0",
        "sum(0 if query[j] != query[i] else tanh(x[j] - x[i]) for j) ** 2",
        "sqrt(1 + sum((x[i + 1] - x[i]) ** 2 for i in range(N - 1) if cuts[g] <= i < ends[g]))",
    ],
)
def test_every_inner_loop_has_a_span(result, cpu):
    head = "loss f(x: float[N], query: int[N], cuts: int[G], ends: int[G]):"
    f, cuts = lossc.compile(f"{head}\n return {result}").f, np.arange(0, 400, 10)
    cpu.agrees(f, random.normal(size=400), np.arange(400) // 10, cuts, cuts + 9)
    loops = [loop for kernel in schedule_of(f).kernels for loop in kernel.inner_loops]
    assert loops
    assert all(loop.span for loop in loops)
