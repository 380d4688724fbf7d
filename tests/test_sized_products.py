"""Batched and other contractions that go to the library only when they are large."""

import importlib

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.cli import main
from lossc.runtime import sized
from lossc.runtime.algebra import Algebra
from lossc.tools.reference import Reference

TEXT = """
loss style(x: float[B, C, H, W], goal: float[B, C, C]):
    gram[b, i, j] = mean(x[b, i, h, w] * x[b, j, h, w] for h, w)
    return (gram[b, i, j] - goal[b, i, j]) ** 2

loss pointer(query: float[B, N, D], key: float[B, M, D], known: bool[B, M], target: int[B, N]):
    z[b, n, m] = sum(query[b, n, d] * key[b, m, d] for d)
    lse[b, n] = logsumexp(z[b, n, m] for m if known[b, m])
    return lse[b, n] - z[b, n, target[b, n]] where target[b, n] >= 0

loss quadratic(x: float[N, D], form: float[D, D]):
    return sqrt(1000 + sum(x[n, i] * form[i, j] * x[n, j] for i, j))

loss crossed(x: float[B, N, D], y: float[B, N, D]):
    z[b, i, j] = sum(x[b, i, d] * y[b, j, d] for d)
    return (z[b, i, j] - z[b, j, i]) ** 2
"""
OWN = lossc.compile(TEXT)


@pytest.fixture
def multiplied(monkeypatch):
    shapes, multiply = [], Algebra.multiply
    monkeypatch.setattr(Algebra, "multiply", lambda *a: shapes.append(a[3].shape) or multiply(*a))
    return shapes


@pytest.fixture
def as_on_the_cpu(monkeypatch):
    monkeypatch.setattr(sized, "_LEAST_WORK_ON_GPU", sized._LEAST_WORK)


def staged(f):
    """For each of its calls so far, whether that left products to the library."""
    return [bool(call.built.variant.products) for call in f._calls.values()]


def images(channels):
    random = np.random.default_rng(0)
    return random.normal(size=(4, channels, 24, 24)), random.normal(size=(4, channels, channels))


@pytest.mark.parametrize(("channels", "products"), [(3, 0), (32, 2)])
def test_only_a_large_gram_matrix_goes_to_the_library(channels, products, multiplied):
    x, goal = images(channels)
    leaf = torch.tensor(x, requires_grad=True)
    gram = torch.einsum("bihw,bjhw->bij", leaf, leaf) / 24**2
    value = (gram - torch.tensor(goal)).square().mean()
    wanted = value.item(), torch.autograd.grad(value, leaf)[0].numpy()
    assert_close(OWN.style.value_and_grad(x, goal), wanted)
    assert len(multiplied) == products


@pytest.mark.parametrize(("channels", "is_large"), [(3, False), (32, True)])
def test_a_large_gram_matrix_goes_to_a_devices_library(channels, is_large, cuda, as_on_the_cpu):
    style = lossc.compile(TEXT).style
    cuda.agrees(style, *images(channels))
    assert staged(style) == [is_large]


@jax.default_matmul_precision("highest")
def test_a_large_gram_matrix_goes_to_xla(as_on_the_cpu):
    style, (x, goal) = lossc.compile(TEXT).style, (a.astype("f") for a in images(32))
    step = jax.jit(jax.value_and_grad(style))
    assert "dot_general" in step.lower(x, goal).as_text()
    assert_close(step(x, goal), Reference.of(style).value_and_grad(x, goal))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a device cannot look at its results")
@pytest.mark.parametrize("transform", [jax.jit, lambda step: step])
def test_padded_keys_leave_no_trace_under_jax(transform):
    query, key = np.random.default_rng(0).standard_normal((2, 9, 72, 48), "f") / 4
    known, target = np.arange(9 * 72).reshape(9, 72) % 72 < 60, np.zeros((9, 72), "int32")
    key[~known] = np.nan
    found = transform(jax.value_and_grad(OWN.pointer))(
        *map(jax.numpy.array, (query, key, known, target))
    )
    assert_close(found, Reference.of(OWN.pointer).value_and_grad(query, key, known, target))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_device_zeroes_the_rows_that_a_batch_leaves_out(dtype, cuda, as_on_the_cpu):
    random, pointer = np.random.default_rng(0), lossc.compile(TEXT).pointer
    query, key = (random.normal(size=(2, 9, 72, 48)) / 4).astype(dtype)
    known, target = np.ones((9, 72), bool), random.integers(-1, 3, size=(9, 72))
    query[target < 0] = np.nan
    arguments = query, key, known, target
    found = cuda(pointer.value_and_grad, *arguments, wrt=("query", "key"))[1]
    wanted = Reference.of(pointer).value_and_grad(*arguments, wrt=("query", "key"))[1]
    for ours, exact in zip(found, wanted, strict=True):  # the product has the operands' type
        assert np.linalg.norm(ours - exact) < 4 * ml_dtypes.finfo(dtype).eps * np.linalg.norm(exact)
    assert staged(pointer) == [True]
    target[4, 5] = 72
    assert np.isnan(cuda(pointer, *arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_batch_of_products_joins_autograd_without_waiting(dtype, gpu, as_on_the_cpu):
    style, (x, goal) = lossc.compile(TEXT).style, (gpu.send(a).to(dtype) for a in images(32))
    scale = torch.full((), 1000.0, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        (found,) = torch.autograd.grad(style(x.requires_grad_(), goal), x, scale)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(staged(style))
    wanted = 1000 * style.value_and_grad(x.detach().double().cpu(), goal.double().cpu())[1]
    assert (found.cpu() - wanted).norm() < 4 * torch.finfo(dtype).eps * wanted.norm()


@pytest.mark.parametrize("budget", [800_000, 10**7])
@pytest.mark.parametrize("padded", ["query", "key"])
def test_padding_leaves_no_trace_in_a_batch_of_products(cpu, budget, padded):
    random = np.random.default_rng(0)
    query, key = random.normal(size=(9, 70, 48)), random.normal(size=(9, 72, 48))
    known, target = random.random((9, 72)) < 0.8, random.integers(-1, 3, size=(9, 70))
    known[:, :3] = True
    query[target < 0], key[~known] = (np.nan, 1) if padded == "query" else (1, np.nan)
    found = cpu.agrees(
        OWN.pointer, query, key, known, target, wrt=("query", "key"), memory_budget=budget
    )
    assert all(np.isfinite(gradient).all() for gradient in found[1])


@pytest.mark.parametrize(
    "term", ["exp(x[b, n, d]) * exp(y[b, m, d])", "p[b, n, d] * y[0, 0, 0] * w[m, d]"]
)
def test_a_contraction_of_exponentials_stays_stable(cpu, term):
    f = lossc.compile(f"""
loss f(x: float[B, N, D], y: float[B, M, D], w: float[M, D]):
    p[b, n, d] = exp(x[b, n, d]) / sum(exp(x[b, n, k]) for k)
    return log(sum({term} for d))
""").f
    x, y = np.abs(np.random.default_rng(0).normal(size=(2, 8, 64, 64))) * 400
    assert np.isfinite(cpu.agrees(f, x, y, y[0])[0])


def test_a_quadratic_form_holds_a_product(cpu, multiplied):
    random = np.random.default_rng(0)
    x, form = random.normal(size=(600, 64)), random.normal(size=(64, 64))
    cpu.agrees(OWN.quadratic, x, form, wrt=("x", "form"))
    assert set(multiplied) == {x.shape, form.shape}


def test_a_batch_that_is_read_with_its_transpose_takes_two_products(cpu, multiplied):
    cpu.agrees(OWN.crossed, *np.random.default_rng(0).normal(size=(2, 8, 64, 64)))
    assert multiplied == 4 * [(8, 64, 64)]


def test_a_package_has_both_ways_without_a_compiler(tmp_path, monkeypatch, multiplied):
    spec = tmp_path / "styles.loss"
    spec.write_text("""
loss spread(x: float[N, C]):
    return mean(x[n, i] * x[n, j] for n) ** 2
""")
    assert main(["compile", str(spec), "-o", str(tmp_path), "--dtype", "float64"]) == 0
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "false")
    spread = importlib.import_module("styles").spread
    for columns, products in [(3, 0), (64, 1)]:
        x = np.random.default_rng(0).normal(size=(600, columns))
        assert_close(spread(x), np.mean((x.T @ x / 600) ** 2))
        assert len(multiplied) == products


def test_a_product_of_differences_goes_to_a_devices_library(cuda, as_on_the_cpu):
    f = lossc.compile("""
        loss f(x: float[N, D], mu: float[K, D], a: float[K, E, D]):
            y[n, k, e] = sum(a[k, e, d] * (x[n, d] - mu[k, d]) for d)
            return logsumexp(-mean(y[n, k, e] ** 2 for e) for k)
    """).f
    random = np.random.default_rng(0)
    x, mu, a = (random.normal(size=shape) / 4 for shape in [(600, 32), (4, 32), (4, 32, 32)])
    cuda.agrees(f, x, mu, a, wrt=("x", "mu", "a"))
    assert staged(f) == [True]


CHAIN = """
loss f(h: float[N, D], p: float[R, D], e: float[V, R], y: int[N]):
    z[n, v] = sum(h[n, d] * p[r, d] * e[v, r] for {})
    return logsumexp(z[n, v] for v) - z[n, y[n]] where y[n] >= 0
"""


def chain_arguments(rows, width, rank, classes):
    random = np.random.default_rng(0)
    shapes = (rows, width), (rank, width), (classes, rank)
    return *(random.normal(size=shape) / 4 for shape in shapes), np.arange(rows) % classes


@pytest.mark.parametrize("order", ["d, r", "r, d if d > 0 and r > 0"])
@pytest.mark.parametrize("sizes", [(20, 100, 3, 400), (400, 60, 50, 5)])
def test_a_chain_takes_its_cheapest_order_however_it_is_written(order, sizes, products):
    f, given = lossc.compile(CHAIN.format(order)).f, chain_arguments(*sizes)
    found = f.value_and_grad(*given, wrt=("h", "p", "e"))
    assert_close(found, Reference.of(f).value_and_grad(*given, wrt=("h", "p", "e")))
    n, d, r, v = sizes
    assert 0 < sum(products) <= 4 * min(n * r * (d + v), d * v * (n + r))


def test_a_package_holds_each_order_of_a_chain(tmp_path, monkeypatch, products):
    (tmp_path / "chained.loss").write_text("""
op f(h: float[N, D], p: float[R, D], e: float[V, R]):
    return max(sum(h[n, d] * p[r, d] * e[v, r] for r, d) for v)
""")
    command = ["compile", str(tmp_path / "chained.loss"), "-o", str(tmp_path), "--dtype", "float64"]
    assert main(command) == 0
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "false")
    h, p, e, _ = chain_arguments(4000, 64, 64, 16)
    assert_close(importlib.import_module("chained").f(h, p, e), (h @ p.T @ e.T).max(1))
    assert sum(products) == 64 * 16 * (4000 + 64)


def test_a_filtered_sum_of_quotients_is_a_product_and_zero_over_nothing(multiplied):
    f = lossc.compile("""
        op f(x: float[B, N, D], known: bool[B, N]):
            count[b] = sum(known[b, n] for n)
            return sum(x[b, n, i] * x[b, n, j] / count[b] for n if known[b, n])
    """).f
    x, known = (
        np.random.default_rng(0).normal(size=(2, 300, 64)),
        np.arange(600).reshape(2, -1) > 400,
    )
    wanted = np.stack([np.zeros((64, 64)), x[1, 101:].T @ x[1, 101:] / 199])
    assert_close(f(x, known), wanted)
    assert len(multiplied) == 1
    assert [call.built.stages is not None for call in f._calls.values()] == [True]


def test_a_chain_keeps_its_order_under_a_tight_budget(cpu, products):
    f, given = lossc.compile(CHAIN.format("d, r")).f, chain_arguments(20, 100, 3, 400)
    cpu.agrees(f, *given, memory_budget=2**15)
    assert 0 < sum(products) <= 4 * 20 * 3 * 500


def test_a_filtered_sum_of_quotients_only_warns_of_its_budget():
    f = lossc.compile("""
        loss f(x: float[B, N, D], known: bool[B, N]):
            count[b] = sum(known[b, n] for n)
            return sum(x[b, n, i] * x[b, n, j] / count[b] for n if known[b, n]) ** 2
    """).f
    x, known = np.ones((2, 300, 64)), np.ones((2, 300), bool)
    with pytest.warns(RuntimeWarning, match="memory_budget"):
        assert f.value_and_grad(x, known, memory_budget=2**12)[0] == pytest.approx(1)
