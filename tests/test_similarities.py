"""Matrices of similarities in other forms than the plain one, against PyTorch."""

import functools

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import assert_close

import lossc
from lossc.runtime import sized
from lossc.runtime.budget import Budget
from lossc.runtime.formula import extent

N, D, M = 41, 6, 3
HEADER = "loss f(q: float[N, D], k: float[N, D], keep: float[M, D], ends: int[M], y: int[N]):\n"
INFO_NCE = "return logsumexp(s[m, i, j] for j) - s[m, i, i]"
SCORE = "s[i, j] = sum(q[i, d] * k[j, d] for d)"


def prefixes(q, k, ends, y):
    return sum(F.cross_entropy(q[:, :n] @ k[:, :n].T, torch.arange(N)) for n in ends) / M


def proxies(q, k, ends, y):
    return ((q @ k.T).exp() * F.one_hot(y, N)).sum(0).log1p().mean()


CASES = {
    "filtered": (["s[m, i, j] = sum(q[i, d] * k[j, d] for d if d < ends[m])", INFO_NCE], prefixes),
    "weighted": (["s[i, j, m] = sum(q[i, d] * k[j, d] * keep[m, d] for d)",
                  INFO_NCE.replace("m, i, j", "i, j, m").replace("m, i, i", "i, i, m")], prefixes),
    "attention": (
        [SCORE, "e[i, d] = sum(exp(s[i, j] - logsumexp(s[i, u] for u)) * k[j, d] for j)",
         "return (e[i, d] - q[i, d]) ** 2"],
        lambda q, k, *_: F.mse_loss((q @ k.T).softmax(1) @ k, q),
    ),
    "proxies": (
        [SCORE.replace("[i, j]", "[j, i]"), "return log(1 + sum(exp(s[j, i]) for i if y[i] == j))",],
        proxies,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_as_large_as_the_matrix(name, backend, monkeypatch):
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)
    monkeypatch.setattr(sized, "_MOST_COPIES", M)
    monkeypatch.setattr(Budget, "rows", lambda *_: 16)
    lines, formula = CASES[name]
    f = lossc.compile(HEADER + "".join(f"    {line}\n" for line in lines)).f
    random, ends = np.random.default_rng(0), np.array([1, 3, 6])
    pair, y = random.normal(size=(2, N, D)), random.integers(9, size=N)
    leaves = [torch.tensor(each, requires_grad=True) for each in pair]
    value = formula(*leaves, ends, torch.tensor(y))
    wanted = value.item(), tuple(each.numpy() for each in torch.autograd.grad(value, leaves))
    keep = np.float64(np.arange(D) < ends[:, None])
    assert_close(backend(f.value_and_grad, *pair, keep, ends, y, wrt=("q", "k")), wanted)
    (call,) = f._calls.values()
    tables = [table.dims for kernel in call.built.kernels for table in kernel.plan.temporaries]
    for dims in [*call.built.stages.dims.values(), *tables]:
        cells = np.prod([extent(size, call.values | {"$chunk": N}) for size in dims])
        assert cells < N * N or (dims[0] == "$chunk" and dims not in tables)


@pytest.mark.parametrize(("keys", "views", "last"), [(512, 2, "M"), (2, 512, "A"), (32, 32, "A")])
def test_the_lanes_avoid_a_short_last_dimension(keys, views, last):
    f = lossc.compile("""
        loss f(q: float[N, D], k: float[M, A, D]):
            s[i, j, a] = sum(q[i, d] * k[j, a, d] for d)
            return logsumexp(max(s[i, j, a] for a) for j) - s[i, 0, 1]
    """).f
    torch.manual_seed(0)
    q, k = (torch.randn(*shape, 16).double().requires_grad_() for shape in [[128], [keys, views]])
    s = torch.einsum("id,jad->ija", q, k)
    values = f(q, k), (s.amax(2).logsumexp(1) - s[:, 0, 1]).mean()
    torch.testing.assert_close(*((v, torch.autograd.grad(v, (q, k))) for v in values))
    stages = next(iter(f._calls.values())).built.stages
    assert {stages.dims[tile.name][-1] for step in stages.steps for tile in step.tiles} == {last}


def test_loops_refuse_a_budget_that_their_tables_exceed():
    f = lossc.compile(HEADER + "".join(f"    {line}\n" for line in CASES["filtered"][0])).f
    arguments = *np.ones((2, N, D)), np.ones((M, D)), [1, 3, 6], np.arange(N)
    with pytest.raises(lossc.InputError, match="'memory_budget' is 9,000 bytes, but this call"):
        f.value_and_grad(*arguments, memory_budget=9000)
    assert f.value_and_grad(*arguments, memory_budget=10**6)[0] == pytest.approx(np.log(N))


def test_a_second_try_never_breaks_a_budget_that_the_chunks_keep(monkeypatch):
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)
    f = lossc.compile(HEADER + "".join(f"    {line}\n" for line in CASES["filtered"][0])).f
    q, k = np.ones((2, N, D), "f")
    rest = k, np.ones((M, D), "f"), np.int32([1, 3, 6]), np.arange(N, dtype="int32")
    step = functools.partial(f.value_and_grad, memory_budget=30000)
    assert jax.jit(step)(q, *rest)[0] == pytest.approx(np.log(N))
    q[3] = np.nan
    assert np.isnan(step(q, *rest)[0])


def test_a_chained_product_can_be_the_result(backend):
    f = lossc.compile(f"""
        op f(q: float[N, D], k: float[M, D]):
            {SCORE}
            o[i, d] = sum(tanh(s[i, j]) * k[j, d] for j)
            output o
            return o[i, d]
    """).f
    q, k = np.split(np.random.default_rng(0).normal(size=(N, D)), [9])
    wanted = np.tanh(q @ k.T) @ k
    assert_close(backend(f, np.asfortranarray(q), k, outputs="o"), (wanted, {"o": wanted}))
    slope = (k.sum(1) / np.cosh(q @ k.T) ** 2) @ k
    assert_close(backend(f.value_and_grad, q, k), (wanted, slope))


def test_a_padded_pair_leaves_no_trace(backend):
    f = lossc.compile(f"""
        loss f(q: float[N, D], k: float[N, D], kept: bool[N]):
            {SCORE}
            return logsumexp(s[i, j] for j if kept[j]) - s[i, i] where kept[i]
    """).f
    pair, kept = np.random.default_rng(0).normal(size=(2, 5, D)), np.arange(5) < 4
    value, gradients = f.value_and_grad(*pair[:, :4], kept[:4], wrt=("q", "k"))
    pair[:, 4] = np.nan
    wanted = value, tuple(np.pad(gradient, [(0, 1), (0, 0)]) for gradient in gradients)
    assert_close(backend(f.value_and_grad, *pair, kept, wrt=("q", "k")), wanted)
