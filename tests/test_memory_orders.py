"""Inputs whose memory orders differ give what inputs in one order give."""

import numpy as np
import pytest
from backends import assert_close

import lossc
from lossc import losses

RANDOM = np.random.default_rng(0)
PAIRS = lossc.compile("""
    loss f(x: float[N, D], y: float[M, D], keep: bool[N, D]):
        return sum(sum(keep[n, d] * (x[n, d] - y[m, d]) ** 2 for d) ** 2 for m)
""").f


def in_order(x, order):
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


def values(shape, dtype="float32"):
    return RANDOM.random(shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("is_last_first", [False, True])
def test_channels_last_against_channels_first(dtype, is_last_first):
    for channels in (2, 3, 4, 5, 21, 32, 64, 80, 300):
        for pixels in (17, 256, 1031):
            x, y = values((2, 3, channels, pixels), dtype)
            x, y = (in_order(x, (0, 2, 1)), y) if is_last_first else (x, in_order(y, (0, 2, 1)))
            wanted = 2 * (x.astype("d") - y)
            value, gradient = losses.mse_loss.value_and_grad(x, y, reduction="sum")
            np.testing.assert_array_equal(gradient, wanted.astype(dtype))
            if dtype != "float16":  # it would overflow
                assert_close(value, (wanted**2).sum() / 4)


@pytest.mark.parametrize("shape", [(3, 200), (5, 113), (67, 1001), (900, 130), (40, 70001)])
@pytest.mark.parametrize("name", ["soft_cross_entropy", "mse_loss"])
@pytest.mark.optimised
def test_a_transposed_target_also_in_place(name, shape):
    f, (x, y) = getattr(losses, name), values((2, *shape))
    _, wanted = f.value_and_grad(x, y)
    np.testing.assert_array_equal(f.value_and_grad(x, np.asfortranarray(y), out=x)[1], wanted)


def test_a_transposed_input_may_be_overwritten():
    x, y = values((2, 301, 1000))
    _, wanted = losses.mse_loss.value_and_grad(x, y, wrt="target")
    y = np.asfortranarray(y)
    losses.mse_loss.value_and_grad(x, y, wrt="target", out=y)
    np.testing.assert_array_equal(y, wanted)


def test_rows_that_an_inner_loop_walks_and_a_mask(cpu):
    x, y = values((70, 300)), np.asfortranarray(values((37, 300)))
    cpu.agrees(PAIRS, x, y, np.asfortranarray(values(x.shape) < 0.8))


def test_rows_that_overlap_in_memory(cpu):
    x = values((200, 300))
    windows = np.lib.stride_tricks.as_strided(values(2000), x.shape, (4, 20))
    cpu.agrees(losses.soft_cross_entropy, x, windows)
    cpu.agrees(losses.mse_loss, x, windows)
