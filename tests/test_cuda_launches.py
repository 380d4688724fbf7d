"""Large calls over pairs, nests and orders must give a GPU enough to do, and no more than that."""

import dataclasses
import math
import re

import numpy as np
import pytest
from test_cuda import needs_nvcc, nvcc

import lossc
from lossc import compiler, losses
from lossc.runtime import binding, layout
from lossc.runtime.arrays import dense_view
from lossc.runtime.formula import extent
from lossc.runtime.strides import merge_alike
from lossc.runtime.teams import Launches
from lossc.runtime.variant import value_and_gradients

SPEC = lossc.compile("""
    loss hardest(z: float[N, D], y: float[N]):
        d[i, j] = sqrt(sum((z[i, k] - z[j, k]) ** 2 for k))
        return relu(max(d[i, j] for j if y[i] == y[j]) - min(d[i, j] for j if y[i] != y[j]) + 1)

    loss nearest(z: float[N, D], centre: float[C, D]):
        return min(sum((z[n, k] - centre[c, k]) ** 2 for k) for c)

    loss softest(z: float[N, D], centre: float[C, D]):
        return logsumexp(-sum((z[n, k] - centre[c, k]) ** 2 for k) for c)

    loss crowding(x: float[N], y: float[N]):
        return log(sum(1 / (1 + (x[i] - y[j]) ** 2) for j))

    loss ranking(s: float[B, K], y: float[B, K]):
        return sum(softplus(s[b, j] - s[b, i]) for i, j if y[b, i] > y[b, j])

    loss spread(s: float[B, K], y: float[B, K]):
        count[b] = sum(y[b, i] > y[b, j] + 1 for i, j)
        return count[b] * max(s[b, i] * y[b, j] for i, j)

    loss batch_dice(x: float[B, C, H, W], y: float[B, C, H, W]):
        p[b, c, h, w] = sigmoid(x[b, c, h, w])
        return sum(p[b, c, h, w] * y[b, c, h, w] for b, h, w) / sum(p[b, c, h, w] for b, h, w)

    loss masked(x: float[B, C, H, W], y: float[B, C, H, W], m: float[B, C]):
        return sum(m[b, c] * (x[b, c, h, w] - y[b, c, h, w]) ** 2 for c, h, w) / (1 + sum(abs(m[b, c]) for c))

    loss gated(x: float[B, C, H, W], gate: float[B, D]):
        return x[b, c, h, w] ** 2 * max(gate[b, d] for d)

    loss winner(x: float[B, C, H, W]):
        return min(sum(x[b, c, h, w] ** 2 for h, w) for c)

    loss cornered(x: float[B, C, H, W]):
        return mean(x[b, c, h, w] ** 2 for b, c, h, w) + mean(max(x[b, c, 0, 0] for c) for b)

    loss spread_out(x: float[N, C]):
        return logsumexp(x[n, c] for c)

    loss agreement(x: float[N, C], y: float[N, C]):
        p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
        q[n, c] = exp(y[n, c]) / sum(exp(y[n, k]) for k)
        return sum(p[n, c] * log((p[n, c] + q[n, c]) / 2) * sigmoid(x[n, c] * y[n, c]) for c)

    loss biased(x: float[N, C], bias: float[C]):
        return sin(x[n, c] + bias[c])

    loss biased_softmax(x: float[N, C], bias: float[C]):
        return logsumexp(x[n, c] + bias[c] for c)

    loss balanced(x: float[N, C]):
        return mean(exp(x[n, c]) / sum(exp(x[n, k]) for k) for n) ** 2

    loss centred(x: float[B, C, K]):
        return logsumexp(x[b, c, k] - mean(x[b, c, j] for j) for c)

    loss drift(x: float[B, K, D]):
        position[b, k in K, d] = sum(x[b, j, d] for j if j <= k)
        return sqrt(sum(position[b, k, d] ** 2 for d))

    loss steps(x: float[B, K, D], w: float[B, K]):
        return w[b, k] * x[b, k, d] ** 2

    loss ranked(x: float[B, K], y: float[B, K]):
        return x[b, i] * sum(y[b, j] > y[b, i] for j)

    loss top(x: float[B, K], y: float[B, K]):
        return x[b, i] ** 2 where sum(y[b, j] > y[b, i] for j) < K // 3
""")
LARGE = [
    ("hardest", {"N": 2048, "D": 256}),
    ("nearest", {"N": 65536, "C": 512, "D": 64}),
    ("softest", {"N": 16384, "C": 100, "D": 128}),
    ("crowding", {"N": 2**17}),
    ("ranking", {"B": 8192, "K": 100}),
    ("ranking", {"B": 32, "K": 2000}),
    ("spread", {"B": 8192, "K": 100}),
    ("batch_dice", {"B": 16, "C": 3, "H": 512, "W": 512}),
    ("masked", {"B": 64, "C": 1024, "H": 32, "W": 32}),
    ("gated", {"B": 8, "C": 3, "H": 512, "W": 512, "D": 64}),
    ("winner", {"B": 16, "C": 80, "H": 256, "W": 256}),
    ("cornered", {"B": 16, "C": 80, "H": 256, "W": 256}),
    ("biased_softmax", {"N": 32, "C": 2**18}),
    ("balanced", {"N": 8192, "C": 151_936}),
    ("centred", {"B": 8, "C": 150, "K": 2**18}),
    ("drift", {"B": 4, "K": 2**15, "D": 80}),
    ("steps", {"B": 2**21, "K": 16, "D": 2}),
    ("ranked", {"B": 512, "K": 8732}),
    ("top", {"B": 512, "K": 8732}),
]
SMALL = {"N": 41, "D": 37, "C": 3, "B": 5, "K": 70, "H": 4, "W": 35}
PROCESSORS, SHARED_BYTES = 132, 227 * 1024


def shapes_of(f, sizes):
    return {p.name: [sizes[dim.text] for dim in p.dims] for p in f.signature.tensors}


def large_call(f, sizes):
    views = {n: dense_view("float32", s, range(len(s)), 0) for n, s in shapes_of(f, sizes).items()}
    return binding.Binding(f.signature, value_and_gradients("mean", (), tuple(views)), views, {})


def generated(f, call):
    ((source, plan),), _ = compiler.generate(f.provider.spec, f.signature, call.variant())
    return source, plan


@pytest.mark.parametrize(("name", "sizes"), LARGE)
def test_every_long_kernel_fills_the_device_with_threads_that_have_work(name, sizes):
    f = getattr(SPEC, name)
    call = large_call(f, sizes)
    values, plan = (
        call.values | merge_alike(f.signature, call.placed.values()),
        generated(f, call)[1],
    )
    steps = {s.function: s for s in Launches(plan, values, SHARED_BYTES, PROCESSORS).steps}

    def each(formulas):
        return [extent(formula, values) for formula in formulas]

    works = [math.prod(each(k.outer)) * max(each(k.inner), default=1) for k in plan.kernels]
    assert max(works) >= 2**22
    for kernel in (k for k, work in zip(plan.kernels, works, strict=True) if work >= 2**22):
        step, lanes = (
            steps[kernel.name],
            kernel.outer[-1:] if kernel.is_across_rows else kernel.lanes,
        )
        assert step.blocks * step.teams * step.team >= 256 * PROCESSORS
        assert step.team < 2 * max(each(lanes)) / kernel.vector
    assert name not in ("ranked", "top") or max(works) == math.prod(sizes.values())


def longest_launch(f, sizes):
    call = large_call(f, sizes)
    launches = Launches(generated(f, call)[1], call.values, SHARED_BYTES, PROCESSORS)
    return max(launches.steps, key=lambda step: step.blocks * step.teams * step.team)


def test_a_cells_sum_over_pairs_has_its_loop_inside():
    plan = generated(SPEC.nearest, large_call(SPEC.nearest, dict(LARGE)["nearest"]))[1]
    assert [k.folds_columns for k in plan.kernels if k.outer == ("C", "N", "D")] == [True]


@pytest.mark.parametrize(
    ("f", "width", "slices"),
    [
        (SPEC.spread_out, 25_000, 1),
        (SPEC.spread_out, 32_768, 2),
        (SPEC.spread_out, 65_536, 4),
        (SPEC.spread_out, 131_072, 8),
        (SPEC.spread_out, 262_144, 2),
        (SPEC.agreement, 65_536, 2),
    ],
)
def test_how_many_blocks_share_a_row(f, width, slices):
    call = large_call(f, {"N": 4096, "C": width})
    plan = generated(f, call)[1]
    for has_clusters in (False, True):
        steps = Launches(plan, call.values, SHARED_BYTES, PROCESSORS, has_clusters).steps
        assert max(step.slices for step in steps) == (slices if has_clusters else 1)


@pytest.mark.parametrize("width", [40, 64, 100])
def test_many_narrow_rows_have_enough_threads(width):
    step = longest_launch(SPEC.spread_out, {"N": 2**22, "C": width})
    assert step.blocks * step.teams * step.team >= 512 * PROCESSORS


@pytest.mark.parametrize("rows", [800, 1024, 2048, 8192])
def test_the_last_wave_of_long_rows_is_nearly_full(rows):
    blocks = longest_launch(SPEC.spread_out, {"N": rows, "C": 50_000}).blocks  # one a processor
    in_turn = math.ceil(blocks / PROCESSORS) * math.ceil(rows / blocks)
    assert in_turn <= 1.05 * math.ceil(rows / PROCESSORS)


@pytest.mark.parametrize(("width", "room"), [(40, 44), (40, 41), (38, 40)])
def test_column_sums_of_rows_that_are_aligned_or_not(width, room, cuda, monkeypatch):
    f, random = SPEC.biased, np.random.default_rng(0)
    chosen = dataclasses.replace(large_call(f, {"N": 2**16, "C": 4096}).variant().layout, sizes=())
    monkeypatch.setattr(binding, "choose_layout", lambda *_: chosen)
    x = random.normal(size=(50, room)).astype("f")[:, :width]
    cuda.agrees(f, x, x[0].copy(), wrt=("x", "bias"))


@pytest.mark.parametrize(("name", "sizes"), LARGE)
def test_those_schedules_are_right(name, sizes, cuda, monkeypatch):
    f, random = getattr(SPEC, name), np.random.default_rng(0)
    chosen = dataclasses.replace(large_call(f, sizes).variant().layout, sizes=())
    monkeypatch.setattr(binding, "choose_layout", lambda *_: chosen)
    monkeypatch.setattr(binding, "sorted_dims", lambda *_: chosen.sorted_dims)
    monkeypatch.setattr(binding, "counted_dims", lambda *_: chosen.counted_dims)
    monkeypatch.setattr(f, "_calls", {})
    monkeypatch.setattr(f, "_forms", {})
    first, *others = (random.normal(size=shape) for shape in shapes_of(f, SMALL).values())
    cuda.agrees(f, first, *map(np.round, others), wrt=tuple(shapes_of(f, SMALL)))


@pytest.mark.parametrize("length", [256, 257, 4100])
def test_rows_are_sorted_in_several_merges(length, cuda, monkeypatch):
    monkeypatch.setattr(layout, "_PAIRS_WORTH_LAUNCHES", 0)
    x, y = np.random.default_rng(0).integers(-500, 500, (2, 2, length)).astype("f")
    rank = length - np.stack([np.sort(row).searchsorted(row, "right") for row in y])
    found = cuda(SPEC.ranked, x, y, reduction="none")
    np.testing.assert_array_equal(found, x * rank)
    assert list(SPEC.ranked._calls.values())[-1].built.variant.layout.sorted_dims


@needs_nvcc
def test_they_compile(tmp_path):
    chosen = [(getattr(SPEC, n), sizes) for n, sizes in LARGE if n in ("spread", "ranked", "top")]
    texts = [generated(f, large_call(f, sizes))[0] for f, sizes in chosen]
    assert b"sort0_merge" in nvcc(texts, tmp_path, "--cubin", "-arch=sm_90")


@pytest.mark.parametrize(
    ("f", "sizes"),
    [(SPEC.top, {"B": 1, "K": 2**23}), (losses.listmle_loss, {"N": 128, "K": 2**20})],
)
def test_a_few_very_long_rows_keep_most_multiprocessors_busy(f, sizes):
    call = large_call(f, sizes)
    steps = Launches(generated(f, call)[1], call.values, SHARED_BYTES, PROCESSORS).steps
    heavy = [step for step in steps if step.function.endswith("_count")] or steps[1:2]
    assert min(step.blocks for step in heavy) >= 128
    assert not any(re.fullmatch(r"cut\d+", step.function) for step in steps)


def test_small_teams_come_in_whole_waves():
    f = SPEC.spread_out
    call = large_call(f, {"N": 2**22, "C": 100})
    plan = generated(f, call)[1]
    steps = Launches(plan, call.values, SHARED_BYTES, PROCESSORS).steps
    step = next(step for step in steps if step.function == plan.kernels[0].name)
    waves = step.blocks * step.teams * step.team / (plan.kernels[0].largest_team * PROCESSORS)
    assert step.team < 32
    assert math.ceil(waves) - waves < 0.05
