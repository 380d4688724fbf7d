"""Kernels whose lanes are rows: labels that pick a column, and results that go out late."""

import os

import numpy as np
import pytest

import lossc
from lossc.runtime.toolchain import instruction_sets

PICKS = """
op f(x: float[N, C], y: int[N]):
    top[n] = max(x[n, c] for c if x[n, c] < inf)
    return (x[n, y[n]] if 0 <= y[n] < C else 7) - top[n]
"""
SQUARES = """
loss f(a: float[*N, C], b: float[*N, C]):
    return sum(a[n, c] * b[n, c] for c) ** 2
"""


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_label_picks_its_own_column_alone(dtype, instruction_set, monkeypatch):
    monkeypatch.setenv("LOSSC_ISA", instruction_set)
    f, random = lossc.compile(PICKS).f, np.random.default_rng(0)
    for classes in (2, 4, 5, 8, 9, 16, 17, 32, 33):
        x, y = random.normal(size=(333, classes)).astype(dtype), random.integers(classes, size=333)
        x[::3, 0], x[1::3, 0] = np.nan, np.inf
        picked = x[np.arange(333), y]
        # The low 32 bits of some would name a column.
        y[:5], picked[:5] = [-1, classes, 2**32 + 1, 1 - 2**32, -(2**63)], 7
        wanted = picked - np.where(x < np.inf, x, -np.inf).max(1)
        np.testing.assert_array_equal(f(x, y), wanted)
        np.testing.assert_array_equal(f(np.asfortranarray(x), y), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_two_results_that_go_out_during_the_next_block(dtype, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} '-DLC_IS_LARGE(bytes)=1'")
    f, random = lossc.compile(SQUARES).f, np.random.default_rng(0)
    for rows, classes in [(64, 2), (200, 3), (257, 7), (1024, 10), (333, 64), (333, 65)]:
        # Small whole numbers add exactly. The slice leaves pieces, some of which end mid-block.
        a, b = random.integers(-3, 4, (2, 5, rows + 1, classes)).astype(dtype)[:, :, 1:]
        memory = np.full(2 * (a.size + 32), np.nan, dtype)
        out = tuple(
            half[-half.ctypes.data % 64 // a.itemsize :][: a.size].reshape(a.shape)
            for half in np.split(memory, 2)
        )
        f.value_and_grad(a, b, wrt=("a", "b"), reduction="sum", out=out)
        twice = 2 * (a * b).sum(-1, keepdims=True)
        np.testing.assert_array_equal(out, (twice * b, twice * a))
        assert np.isnan(memory).sum() == 64


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_far_columns_that_go_out_during_the_next_block(dtype, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} '-DLC_IS_LARGE(bytes)=1'")
    f, random = lossc.compile(SQUARES).f, np.random.default_rng(0)
    for classes, pixels in [(2, 1024), (3, 400), (4, 4225), (8, 640), (21, 4097), (130, 4099)]:
        a, b = random.integers(-3, 4, (2, 3, classes, pixels)).astype(dtype)
        twice = 2 * (a * b).sum(1, keepdims=True)
        for shift in (0, 1):
            memory = np.full(a.size + 32, np.nan, dtype)
            out = memory[-memory.ctypes.data % 64 // a.itemsize + shift :][: a.size]
            out = out.reshape(a.shape)
            np.copyto(out, a)
            f.value_and_grad(out.mT, b.mT, reduction="sum", out=out.mT)
            np.testing.assert_array_equal(out, twice * b)
            assert np.isnan(memory).sum() == 32


UNEVEN = {
    "sliced sequences": lambda b, t, c: ((b, t + 1, c), lambda x: x[:, 1:]),
    "sliced rows too": lambda b, t, c: ((b, t + 1, c + 2), lambda x: x[:, 1:, 1:-1]),
    "small images": lambda b, t, c: ((b, c, t), lambda x: x.mT),
    "every other pixel": lambda b, t, c: ((b, c, 2 * t + 1), lambda x: x[..., :0:-2].mT),
}


@pytest.mark.parametrize("view", UNEVEN)
def test_short_runs_of_wide_integers_under_a_mask(view):
    f = lossc.compile("""
        loss f(a: float[*N, C], b: float[*N, C], kept: bool[*N]):
            return sum(a[n, c] * b[n, c] for c) ** 2 where kept[n]
    """).f
    random = np.random.default_rng(0)
    for shape in [(300, 3, 5), (40, 49, 21)]:
        whole, cut = UNEVEN[view](*shape)
        a, b = (cut(random.integers(-3, 4, whole).astype(dtype)) for dtype in ("f", "int64"))
        kept = (random.random((shape[0], shape[1] + 1)) < 0.005)[:, 1:]
        wanted = 2 * (a * b).sum(-1, keepdims=True) * b * kept[..., None]
        f.value_and_grad(a, b, kept, reduction="sum", out=a)
        np.testing.assert_array_equal(a, wanted)


@pytest.mark.parametrize("view", UNEVEN)
def test_a_block_spans_short_runs(view):
    f, random = lossc.compile(SQUARES).f, np.random.default_rng(0)
    for shape in [(150, 2, 3), (99, 3, 21), (50, 7, 100), (9, 49, 8), (3, 197, 5), (9, 20, 300)]:
        whole, cut = UNEVEN[view](*shape)
        memories = [np.full(whole, np.nan, dtype) for dtype in ("float32", "float16")]
        a, b = map(cut, memories)
        a[...], b[...] = random.integers(-1, 2, (2, *shape))
        dot = (a * b).sum(-1, keepdims=True)
        wanted = 2 * dot * b, 2 * dot * a
        value, _ = f.value_and_grad(a, b, wrt=("a", "b"), reduction="none", out=(a, b))
        np.testing.assert_array_equal(value, dot[..., 0] ** 2)
        np.testing.assert_array_equal((a, b), wanted)
        assert [np.isfinite(memory).sum() for memory in memories] == [a.size] * 2
