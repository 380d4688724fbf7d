"""A loop over pairs takes a slow value at one of its indices once for each element."""

import numpy as np
import pytest

import lossc
from lossc import compiler
from lossc.runtime.arrays import dense_view
from lossc.runtime.binding import Binding
from lossc.runtime.variant import value_and_gradients
from lossc.schedule import loops as ir
from lossc.schedule.cost import COSTLY, SLOW

SPEC = """
loss f(x: float[N, K], y: float[N, K]):
    p[n, i] = {}
    return {} where y[n, 0] > -1
"""
VALUES = {
    "sigmoid": "sigmoid(x[n, i])",
    "softmax": "exp(x[n, i]) / sum(exp(x[n, k]) for k)",
    "normalised": "x[n, i] / sqrt(mean(x[n, k] ** 2 for k))",
}
PAIRS = {
    "gaps": "sum((p[n, i] - p[n, j]) ** 2 for i, j if y[n, i] > y[n, j])",
    "ranks": "sum(y[n, i] * x[n, i] * sum(p[n, j] > p[n, i] + y[n, j] for j) for i)",
}


def compiled(value, pairs):
    return lossc.compile(SPEC.format(VALUES[value], PAIRS[pairs])).f


def steps_for_each_pair(body, depth=0):
    for step in ir.walk(body, into_loops=False):
        if isinstance(step, ir.Loop):
            yield from steps_for_each_pair(step.body, depth + (step.counter.size.name == "K"))
        elif isinstance(step, ir.Let) and depth == 2:
            yield step.op


def kernels(f, shape):
    view = dense_view("float32", shape, range(2), None)
    request = value_and_gradients("mean", (), ("x",))
    variant = Binding(f.signature, request, {"x": view, "y": view}, {}).variant()
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    return schedule.kernels


@pytest.mark.parametrize("pairs", PAIRS)
@pytest.mark.parametrize("value", VALUES)
def test_no_pair_takes_a_slow_step(value, pairs):
    for shape, slow in [((5000, 30), SLOW), ((500, 300), COSTLY)]:
        own = kernels(compiled(value, pairs), shape)
        steps = {op for kernel in own for op in steps_for_each_pair(kernel.body)}
        assert steps
        assert not steps & slow


def test_short_rows_need_no_table():
    own = kernels(compiled("softmax", "gaps"), (5000, 30))
    assert not any(kernel.written("table") for kernel in own)


@pytest.mark.in_turns
@pytest.mark.parametrize("shape", [(70, 9), (6, 170)])
@pytest.mark.parametrize("pairs", PAIRS)
@pytest.mark.parametrize("value", VALUES)
def test_the_values_are_those_of_each_index(value, pairs, shape, backend):
    x, y = np.random.default_rng(0).standard_normal((2, *shape))
    y[1, 0] = -2
    backend.agrees(compiled(value, pairs), x, y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(70, 9), (3, 1031)])
def test_a_count_takes_each_live_lane_once(shape, dtype):
    f = lossc.compile("op f(x: float[N, K]):\n    return sum(x[n, k] < 0.5 for k)").f
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    np.testing.assert_array_equal(f(x), (x < 0.5).sum(1))
