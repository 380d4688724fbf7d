"""Products that are read at shifted rows, feed other products, or meet rows that are left out."""

import numpy as np
import pytest
import torch

import lossc

HEADER = """\
loss f(x: float[T, H], w: float[V, H], d: float[V, H], y: int[T], k: int = 2):
    z[t, v] = sum(x[t, h] * w[v, h] for h)
    lse[t] = logsumexp(z[t, v] for v)
"""
BODIES = {
    "behind": "row[t in T] = lse[t - 1] if t > 0 else log(V)",
    "ahead": "row[t] = x[t, 0] ** 2 + (lse[t + k] if t + k < T else 0)",
    "longer": "row[t in range(T + 1)] = lse[t] if t < T else 7",
    "shorter": "row[t in range(T - k)] = lse[t] - z[t, y[t + k]]",
    "fixed": "row[t] = w[t, 0] + (z[9 * k, t] if 9 * k < T else 1)",
    "highest": "row[t in V] = max(z[s + 1, t] if s + 1 < T else 2.0 for s in T)",
    "smoothed": "row[t in T] = mean(lse[s] for s if abs(s - t) <= 1) ** 2",
    "own label": "row[t] = lse[t] - z[t, argmax(z[t, v] for v)]",
    "nearest": "row[t] = sum((x[t, h] - w[argmin(-z[t, v] for v), h]) ** 2 for h)",
    "chained": "row[t] = logsumexp(sum(z[t, v] * d[v, h] for v) for h)",
}


def loss_of(*lines):
    return lossc.compile(HEADER + "".join(f"    {line}\n" for line in lines)).f


def arrays():
    random = np.random.default_rng(0)
    return *(random.normal(size=(n, 4)) for n in (13, 9, 9)), random.integers(9, size=13)


@pytest.mark.parametrize("name", BODIES)
def test_rows_that_a_product_lacks_still_count(cpu, name):
    f = loss_of(BODIES[name], "return row[t]")
    cpu.agrees(f, *arrays(), wrt=("x", "w"), memory_budget=3000)


def test_the_best_of_nothing_or_of_a_filter_is_still_checked():
    x, w, d, y = arrays()
    with pytest.raises(lossc.InputError, match="out of range"):
        loss_of("return z[t, argmax(z[t, v] for v)]")(x, w[:0], d[:0], y)
    with pytest.raises(lossc.InputError, match="out of range"):
        loss_of("return z[t, argmax(z[t, v] for v if v < t)]")(x, w, d, y)


def test_elements_beyond_a_products_rows(backend):
    f = loss_of(BODIES["behind"], "return row[t]")
    backend.agrees(f, *arrays(), reduction="none", memory_budget=3000)


@pytest.mark.parametrize(
    ("lines", "left_out"),
    [
        (["return lse[t] where y[t] != -100 and t != 5"], [3, 5]),
        (["require w[v, h] < 9", "return lse[t] where y[t] != -100"], [3]),
        (["row[t in range(T - 1)] = lse[t]", "next[t in range(T - 1)] = y[t + 1]",
          "return row[t] where next[t] != -100"], [2, 12]),
    ],
)  # fmt: skip
def test_each_condition_keeps_its_rows_out_of_the_products(backend, lines, left_out):
    x, w, d, y = arrays()
    x[left_out], y[3] = np.nan, -100
    _, gradient = backend.agrees(loss_of(*lines), x, w, d, y, wrt="w")
    assert np.isfinite(gradient).all()


def test_a_head_behind_a_projection_drops_its_rows_and_computes_its_logits_once(backend):
    f = loss_of(
        "top[t, u] = sum(tanh(z[t, v]) * d[v, u] for v)",
        "return logsumexp(top[t, u] for u) where y[t] != -100",
    )
    x, w, d, y = arrays()
    x[3], y[3] = np.nan, -100
    _, gradients = backend.agrees(f, x, w, d, y, wrt=("x", "w", "d"))
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    (call,) = f._calls.values()
    assert sum(len(step.tiles) for step in call.built.stages.steps) == 3  # `z` twice


def test_weighted_sums_down_the_columns_take_the_product_no_more_often(cpu):
    f = loss_of("return log(1 + sum(d[v, 0] ** 2 * exp(z[t, v]) for t))")
    cpu.agrees(f, *arrays(), wrt=("x", "w"))
    (call,) = f._calls.values()
    assert sum(len(step.tiles) for step in call.built.stages.steps) == 1


def test_a_softmax_over_a_whole_product(backend):
    f = loss_of("return logsumexp(z[t, v] for t, v) - z[0, 0]")
    backend.agrees(f, *arrays(), wrt=("x", "w"), memory_budget=1000)


def test_a_masked_product_with_no_columns_gives_a_zero_gradient(emulated):
    f = loss_of("return sin(z[t, v]) where d[v, 0] > 0")
    x, w, d, y = arrays()
    assert not emulated(f.value_and_grad, x, w[:0], d[:0], y)[1].any()


def test_equal_gradients_do_not_share_memory(cpu):
    f = loss_of("return sum(x[t, h] * (w[v, h] + d[v, h]) for h) ** 2")
    _, gradients = cpu.agrees(f, *arrays(), wrt=("w", "d"))
    assert not np.shares_memory(*gradients)


@pytest.mark.parametrize("term", ["x[b, t, h] * w[v, h]", "abs(x[b, t, h] - w[v, h])"])
def test_a_backward_pass_that_does_not_read_the_product(term):
    f = lossc.compile(f"""
        op f(x: float[B, T, H], w: float[V, H]):
            z[b, t, v] = sum({term} for h)
            return z[b, t, v]
    """).f
    torch.manual_seed(0)
    leaves = [torch.randn(shape).double().requires_grad_() for shape in [(3, 50, 64), (300, 64)]]
    x, w = leaves
    wanted = torch.cdist(x, w[None], 1) if "abs" in term else x @ w.T
    upstream = torch.randn_like(wanted)
    gradients = (torch.autograd.grad(value, leaves, upstream) for value in (f(x, w), wanted))
    torch.testing.assert_close(*gradients)


def test_a_budget_for_a_product_whose_operand_is_left_out(backend):
    f = lossc.compile("""
        loss f(x: float[N, H], bias: float[V], w: float[V, H] = 1):
            return logsumexp(sum(x[n, h] * w[v, h] for h) + bias[v] for v)
    """).f
    backend.agrees(f, np.eye(4, 3), np.arange(5.0), wrt=("x", "bias"), memory_budget=10**5)
