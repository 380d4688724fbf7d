"""A row whose weight or upstream gradient is 0 costs what a masked one does, and leaves no trace."""

import numpy as np
import pytest
import torch
from backends import assert_close, schedule_of

import lossc
from lossc import losses
from lossc.runtime.algebra import Algebra
from lossc.schedule import loops as ir
from lossc.tools import explain
from lossc.tools.reference import Reference

B, T, H, V = 4, 6, 5, 300
HEAD = """
from linear_log_prob import linear_log_prob
loss f(x: float[B, T, H], w: float[V, H], y: int[B, T], m: {}[B, T], a: float[B]):
    p = linear_log_prob(x, w, y)
    s[b] = sum(p[b, t] * m[b, t] for t)
    return {}
"""
WEIGHED = {
    "a mean": ("float", "-p[b, t] * m[b, t] per m[b, t]"),
    "each addend": ("int", "-(m[b, t] * p[b, t] + m[b, t] * p.entropy[b, t] * a[b])"),
    "shares": ("float", "p[b, t] * (m[b, t] / (1 + sum(m[b, u] for u)))"),
    "whole sequences": ("int", "sin(s[b]) * a[b]"),
}
ROWS = """
loss f(x: float[N, C], y: int[N], m: float[N], done: int[N]):
    lse[n] = logsumexp(x[n, c] for c)
    ce[n] = lse[n] - x[n, y[n]]
    return {}
"""


def head_arguments(kind):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(B, T, H)), random.normal(size=(V, H))
    m = random.integers(3, size=(B, T)).astype(kind)
    return x, w, random.integers(V, size=(B, T)), m, np.array([1.0, 0, -2, 3])


def row_arguments():
    random = np.random.default_rng(0)
    m, done = np.array([0, 0.5, 0, 2, np.nan, 1, 0, 1]), np.array([0, 0, 1, 1, 0, 0, 0, 1])
    return random.normal(size=(8, V)), random.integers(V, size=8), m, done


def skips_rows(f):
    return any(isinstance(s, ir.Branch) for k in schedule_of(f).kernels for s in ir.walk(k.body))


@pytest.mark.parametrize("name", WEIGHED)
@pytest.mark.in_turns
def test_a_head_multiplies_only_rows_of_some_weight(name, backend, products):
    f = lossc.compile(HEAD.format(*WEIGHED[name])).f
    x, w, y, m, a = head_arguments(WEIGHED[name][0])
    x[m == 0] = np.nan
    _, gradients = backend.agrees(f, x, w, y, m, a, wrt=("x", "w"), memory_budget=60000)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    rows = m.size if backend.array_type else np.count_nonzero(m)
    assert sum(products) in (0, 3 * rows * w.size)  # a real device's are not counted


def test_a_weight_that_is_differentiated_needs_every_row(cpu, products):
    x, w, y, m, a = head_arguments("float")
    cpu.agrees(lossc.compile(HEAD.format(*WEIGHED["a mean"])).f, x, w, y, m, a, wrt=("x", "m"))
    assert products[0] == m.size * w.size


def test_backward_multiplies_only_rows_with_an_upstream_gradient(monkeypatch):
    x, w, y, m, _ = map(torch.from_numpy, head_arguments("float"))
    bonus = m.flip(0)

    def gradients(log_prob, entropy):
        return torch.autograd.grad((log_prob * m + entropy * bonus).sum(), (x, w))

    logs = (x.requires_grad_() @ w.requires_grad_().T).log_softmax(-1)
    wanted = gradients(logs.gather(-1, y[..., None])[..., 0], -(logs.exp() * logs).sum(-1))
    log_prob, outputs = losses.linear_log_prob(x, w, y, outputs=("entropy",))
    rows, multiply = [], Algebra.multiply_in_blocks
    monkeypatch.setattr(
        Algebra, "multiply_in_blocks", lambda s, a, *r: rows.append(len(a)) or multiply(s, a, *r)
    )
    assert_close(gradients(log_prob, outputs["entropy"]), wanted)
    assert rows == [(m + bonus).count_nonzero()]


@pytest.mark.parametrize(
    ("result", "skips"),
    [
        ("ce[n] * m[n] per 1 + done[n]", True),
        ("ce[n] * (1 - done[n]) where m[n] != 1", True),
        ("ce[n] * done[n] + lse[n] ** 2 * m[n] + 3", True),
        ("ce[n] * m[n] + lse[n]", False),
    ],
)
@pytest.mark.in_turns
def test_a_kernel_passes_over_rows_of_no_weight(result, skips, backend):
    f = lossc.compile(ROWS.format(result)).f
    backend.agrees(f, *row_arguments(), reduction="none")
    assert skips_rows(f) == skips


def test_a_zero_weight_excuses_no_label(backend):
    x, y, m, done = row_arguments()
    y[0] = V
    with pytest.raises(lossc.InputError, match=r"y\[0\] is 300"):
        backend(lossc.compile(ROWS.format("ce[n] * m[n]")).f.value_and_grad, x, y, m, done)


@pytest.mark.parametrize("rejected", ["x[b, 1, t, {}]", "z[b, t, {}]"])
def test_each_side_of_a_preference_skips_its_own_padding(rejected, cpu):
    def score(logit, side):
        label = f"y[b, {side}, t]"
        token = f"{logit.format(label)} - logsumexp({logit.format('v')} for v)"
        return f"sum({token} for t if {label} >= 0)"

    f = lossc.compile(f"""
        loss f(x: float[B, 2, T, V], z: float[B, T, V], y: int[B, 2, T]):
            return softplus({score(rejected, 1)} - {score("x[b, 0, t, {}]", 0)})
    """).f
    random = np.random.default_rng(0)
    x, y = random.normal(size=(B, 2, T, V)), random.integers(-V, V, (B, 2, T))
    cpu.agrees(f, x, x[:, 1].copy(), y, wrt="z" if "z" in rejected else "x")
    summaries = [(explain.summarise(kernel), kernel) for kernel in schedule_of(f).kernels]
    for summary, kernel in (pair for pair in summaries if pair[0].row_passes > 1):
        assert summary.costly.total() == 1
        assert any(isinstance(s, ir.Branch) for s in ir.walk(kernel.body))


NARROW = """
loss f(x: float[B, C, *S], y: int[B, *S], m: float[B, *S]):
    p[b, c, s] = x[b, c, s] - logsumexp(x[b, k, s] for k)
    return {}
"""
ARRANGEMENTS = {
    "far columns": lambda x: x,
    "short rows": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
    "gaps": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "short runs": lambda x: np.pad(x, [(0, 0)] * 3 + [(0, 1)])[..., :-1],
}


@pytest.mark.parametrize(
    ("result", "dtype"),
    [
        ("-p[b, y[b, s], s] where y[b, s] >= 0", "float32"),
        ("p[b, c, s] ** 2 * m[b, s]", "float16"),
        ("x[b, c, s] ** 2 where m[b, s] > 0", "float64"),
    ],
)
def test_blocks_of_narrow_rows_that_are_left_out_get_zeros(result, dtype):
    f = lossc.compile(NARROW.format(result)).f
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 9, 50, 41)).astype(dtype), np.full((2, 50, 41), -1)
    y[0, 0, 0] = y[0, 30, 7] = y[1, 20:26] = y[1, -1, -1] = 3
    m = (y >= 0).astype(dtype)
    for arrange in ARRANGEMENTS.values():
        f._calls.clear()
        out = arrange(np.full_like(x, np.nan))
        found = f.value_and_grad(arrange(x), y, m, reduction="none", out=out)
        assert_close(found, Reference.of(f).value_and_grad(x, y, m, reduction="none"))
        loops = (s for k in schedule_of(f).kernels for s in ir.walk(k.body))
        assert any(getattr(loop, "probe", None) for loop in loops)


def test_weighted_terms_of_one_sum_stay_in_one_kernel(cpu):
    f = lossc.compile("""
        loss f(x: float[N, C], z: float[N, C], m: float[N], k: float[N]):
            return m[n] * logsumexp(x[n, c] for c) + k[n] * logsumexp(z[n, c] for c)
    """).f
    x, _, _, done = row_arguments()
    cpu.agrees(f, x, x + 1, done, 1 - done, wrt=("x", "z"))
    assert sum(explain.summarise(kernel).costly.total() for kernel in schedule_of(f).kernels) == 2


def test_a_weight_may_be_a_column_of_a_narrow_row(cpu):
    f = lossc.compile("""
        loss f(x: float[N, 5], t: float[N, 5]):
            return t[n, 0] * sum((x[n, c] - t[n, c]) ** 2 for c)
    """).f
    x, t = np.random.default_rng(0).normal(size=(2, 700, 5))
    t[:400, 0] = 0
    cpu.agrees(f, x, t)


@pytest.mark.parametrize("zeros", [3, 1000])
def test_a_thin_head_moves_its_rows_only_if_many_are_left_out(zeros, cpu, products):
    f, random = lossc.compile(HEAD.format(*WEIGHED["a mean"])).f, np.random.default_rng(0)
    x, w, m = random.normal(size=(1, 1200, H)), random.normal(size=(9, H)), np.ones((1, 1200))
    x[0, :zeros], m[0, :zeros] = np.nan, 0
    _, gradients = cpu.agrees(f, x, w, m.astype(int), m, [1.0], wrt=("x", "w"))
    assert np.isfinite(gradients[1]).all()
    assert products[0] == (1200 if zeros == 3 else 200) * w.size
