"""Products with few rows and very many terms, as between masks over an image's pixels."""

import numpy as np
import pytest
import torch

import lossc
from lossc import compiler
from lossc.ir.printer import show
from lossc.runtime.algebra import Algebra
from lossc.runtime.arrays import NUMPY
from lossc.schedule import loops as ir

DICE = """
loss f(x: float[B, Q, P], y: float[B, G, P]):
    s[b, q, i] = {}
    both[b, q, g] = sum(s[b, q, i] * y[b, g, i] for i)
    return 1 - 2 * both[b, q, g] / (sum(s[b, q, i] for i) + sum(y[b, g, i] for i))
"""


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
@pytest.mark.parametrize("chance", ["sigmoid(x[b, q, i])", "x[b, q, i]"])
def test_a_good_masks_small_cost_keeps_its_digits(chance, array, products):
    y = np.random.default_rng(0).integers(0, 2, (1, 4, 2**20 + 5)).astype("f")
    logits = 14 * y - 7
    s = (1 / (1 + np.exp(-logits.astype("d")))).astype("f" if chance[0] == "x" else "d")
    x = s if chance[0] == "x" else logits
    s = s.astype("d")
    wanted = 1 - 2 * s @ y.swapaxes(1, 2) / (s.sum(2)[..., None] + y.sum(2)[:, None])
    found = lossc.compile(DICE.format(chance)).f(array(x), array(y), reduction="none")
    np.testing.assert_allclose(found, wanted, rtol=0, atol=5e-6)
    assert products


@pytest.mark.parametrize("shape", [(40, 3), (3, 40), (20, 2, 3), (2, 17, 19)])
def test_subtotals_are_taken_in_parts_where_scratch_is_short(shape):
    *batch, rows, columns = shape
    random = np.random.default_rng(0)
    # Small whole numbers add exactly in any order.
    a, b = (
        random.integers(0, 9, (*batch, *s)).astype("f") for s in ((rows, 9000), (9000, columns))
    )
    found = Algebra(NUMPY, np).multiply_in_blocks(a, b, np.full(shape, np.nan, "f"), scratch=64)
    np.testing.assert_array_equal(found, a.astype("d") @ b)


@pytest.mark.parametrize("masks", [(20, 4), (4, 20)])
def test_every_loop_over_the_pixels_is_in_lanes(masks):
    f = lossc.compile(DICE.format("sigmoid(x[b, q, i])")).f
    f.value_and_grad(*(np.ones((2, count, 2**14), "f") for count in masks))
    (call,) = f._calls.values()
    schedules, stages = compiler.lower(f.provider.spec, f.signature, call.built.variant)
    steps = [step for each in schedules for k in each.kernels for step in ir.walk(k.body)]
    counters = [step.counter for step in steps if isinstance(step, ir.Loop)]
    assert stages
    assert {counter.is_lanes for counter in counters if show(counter.size) == "P"} == {True}


def test_channels_last_logits_are_read_as_they_lie(products):
    f, random = lossc.compile(DICE.format("sigmoid(x[b, q, i])")).f, np.random.default_rng(0)
    x, y = random.random((2, 2**14, 20), "f").swapaxes(1, 2), random.random((2, 4, 2**14), "f")
    in_loops = f(x, y)
    assert not products
    assert in_loops == pytest.approx(f(np.ascontiguousarray(x), y), 1e-6)
    assert products


@pytest.mark.parametrize(("masks", "order"), [((100, 100), (0, 2, 3, 1)), ((20, 8), (0, 1, 3, 2))])
def test_many_masks_or_turned_images_are_worth_a_product(masks, order, products):
    f = lossc.compile(DICE.replace("P]", "*P]").format("sigmoid(x[b, q, i])")).f
    x, y = (np.random.default_rng(0).random((2, count, 64, 128), "f") for count in masks)
    found = f(x.transpose(order).copy().transpose(np.argsort(order)), y)
    assert products
    assert found == pytest.approx(f(x, y), 1e-6)
