"""A weight's gradient adds up in one array, whatever else uses that weight."""

import tracemalloc

import jax
import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.runtime import recycle
from lossc.tools.reference import Reference

N, M, H, V = 12, 9, 64, 600
SPEC = """
from cross_entropy import cross_entropy

loss f(x: float[N, H], w: float[V, H], y: int[N], twin: float[N, H], other: float[M, H]):
    unit[v, h] = w[v, h] / max(sqrt(sum(w[v, k] ** 2 for k)), 1e-12)
    z[n, v] = sum(x[n, h] * w[v, h] for h)
    u[n, v] = sum(twin[n, h] * w[v, h] for h)
    t[m, v] = sum(other[m, h] * w[v, h] for h)
    cosine[n, v] = sum(x[n, h] / sqrt(sum(x[n, k] ** 2 for k)) * unit[v, h] for h)
    padded[n, v in range(V - 7)] = sum(x[n, h] * w[v, h] for h)
    return {}
"""
# Each with the rows that it multiplies.
CASES = {
    "two views": ("logsumexp(z[n, v] + tanh(u[n, v]) for v) where y[n] >= 0", 2 * (N - 1)),
    "two batches": ("cross_entropy(z, y) + mean(softplus(t[m, v]) for m, v)", N - 1 + M),
    "decay": ("cross_entropy(z, y) - sum(w[v, h] ** 2 for v, h) / V", N - 1),
    "padding": ("cross_entropy(padded, y)", N - 1),
    "norms first": ("cross_entropy(cosine, y)", N - 1),
}
WRT = "x", "w", "twin", "other"
BUDGET = 2 * V * H  # half of the weight's gradient in float32


def case(name, dtype="float32"):
    random = np.random.default_rng(0)
    x, w, twin, other = (random.normal(size=(n, H)).astype(dtype) for n in (N, V, N, M))
    y = random.integers(V - 7, size=N)
    x[3], twin[3], y[3] = np.nan, np.nan, -100
    w[-7:] = np.nan if name == "padding" else w[-7:]
    return lossc.compile(SPEC.format(CASES[name][0])).f, [x, w * w.dtype.type(0.1), y, twin, other]


@pytest.mark.parametrize(
    ("name", "dtype"), [("two batches", "float32"), *((name, "float16") for name in CASES)]
)
@pytest.mark.in_turns
def test_a_budget_needs_no_room_for_a_copy_of_the_weight(name, dtype, backend, products):
    f, arrays = case(name, dtype)
    _, gradients = backend.agrees(f, *arrays, wrt=WRT, cotangent=100, memory_budget=BUDGET)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    if not backend.array_type:
        each = {"float32": 3, "float16": 4}[dtype]
        assert round(sum(products) / (CASES[name][1] * H * V)) == each


def test_a_transposed_weight_with_a_second_use(monkeypatch):
    monkeypatch.setattr(recycle, "SMALLEST_BYTES", 2**60)  # tracemalloc then sees every array
    f, arrays = case("decay")
    arrays[1] = np.asfortranarray(np.tile(arrays[1], (8, 1)))
    for _ in range(2):
        tracemalloc.start()
        found = f.value_and_grad(*arrays, wrt="w", memory_budget=4 * BUDGET)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - arrays[1].nbytes <= 4 * BUDGET
    assert_close(found, Reference.of(f).value_and_grad(*arrays, wrt="w"))


@pytest.mark.parametrize("convert", [torch.from_numpy, jax.numpy.asarray])
def test_other_libraries(convert):
    f, arrays = case("two batches", "float16")
    arrays[2] = arrays[2].astype("i")
    found = f.value_and_grad(*map(convert, arrays), wrt=WRT, cotangent=100, memory_budget=BUDGET)
    assert_close(found, Reference.of(f).value_and_grad(*arrays, wrt=WRT, cotangent=100))


@pytest.mark.parametrize(("budget", "count"), [(None, 2), (2**15, 3)])
def test_a_whole_gram_matrix_takes_one_product_for_its_gradient(budget, count, cpu, products):
    f = lossc.compile("""
        loss f(x: float[N, H], goal: float[N, N]):
            return (sum(x[i, h] * x[j, h] for h) - goal[i, j]) ** 2
    """).f
    random = np.random.default_rng(0)
    cpu.agrees(f, random.normal(size=(N, V)), random.normal(size=(N, N)), memory_budget=budget)
    assert sum(products) == count * N * N * V


def test_xla_holds_no_second_gradient_of_the_weight():
    shapes = [
        jax.ShapeDtypeStruct(*x) for x in [((128, 512), "f"), ((8192, 512), "f"), ((128,), "i")]
    ]
    call = lossc.losses.linear_cross_entropy.value_and_grad
    step = jax.jit(lambda *x: call(*x, wrt=("hidden", "weight"), memory_budget=2**22))
    assert step.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2**22 * 1.25


def test_jax_hands_on_only_a_tile_that_has_all_rows():
    image, text = np.random.default_rng(0).normal(size=(2, 256, 16)).astype("f")
    f = lossc.losses.clip_loss
    found = f.value_and_grad(*map(jax.numpy.asarray, (image, text)), memory_budget=600_000)
    assert_close(found, Reference.of(f).value_and_grad(image, text))


def test_a_product_that_two_gradients_share_is_taken_once(cpu, products):
    f = lossc.compile("""
        loss f(x: float[N, H], u: float[N, H], w: float[V, H]):
            z[n, v] = sum(x[n, h] * w[v, h] for h) * sum(u[n, h] * w[v, h] for h)
            return tanh(z[n, v] + sum((x[n, h] + u[n, h]) * w[v, h] for h))
    """).f
    cpu.agrees(f, *np.random.default_rng(0).normal(size=(3, N, N)), wrt=("x", "u"))
    assert len(products) == 6
