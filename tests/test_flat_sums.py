"""A sum costs the same whether its indices are written together or one within the other."""

import numpy as np
import pytest
import torch
from backends import assert_close
from test_witnesses import has_nested_loops

import lossc

SPEC = """
loss f(x: float[N, K], r: float[N, K], a: float[N, N], y: int[N]):
    s[n, k] = exp(x[n, k]) / sum(exp(x[n, c]) for c)
    return {}
"""


def agrees(formula, in_torch, rows, columns, run):
    random = np.random.default_rng(0)
    x, r = random.normal(size=(2, rows, columns))
    given = x, r, random.random((rows, rows)), random.integers(columns, size=rows)
    leaf, *others = map(torch.tensor, given)
    wanted = in_torch(leaf.requires_grad_(), *others).sum()
    f = lossc.compile(SPEC.format(formula)).f
    found = run(f.value_and_grad, *given, reduction="sum")
    assert_close(found, (wanted.item(), torch.autograd.grad(wanted, leaf)[0].numpy()))
    return f


STEPS = torch.arange(40.0, dtype=float) - torch.arange(40.0)[:, None]
SCANS = {
    "sum(x[n, t] * 0.9 ** (k - t) * r[n, k] for t, k if k >= t)": lambda x, r, *_: (
        x * (r @ (0.9**STEPS).triu().T)
    ),
    "x[n, t] * x[n, k] * r[n, k] where k < t": lambda x, r, *_: x * ((x * r).cumsum(1) - x * r),
    "logsumexp(x[n, k] - r[n, t] for t, k if k <= t)": lambda x, r, *_: (
        x.logcumsumexp(1) - r
    ).logsumexp(1),
}


@pytest.mark.parametrize("formula", SCANS)
@pytest.mark.in_turns
def test_a_triangle_of_factors_is_a_scan(formula, backend):
    assert not has_nested_loops(agrees(formula, SCANS[formula], 3, 40, backend), "K")


@pytest.mark.parametrize(
    ("formula", "in_torch", "count"),
    [
        ("sum(s[i, k] * a[i, j] for i, j) ** 2", lambda s, a: (a.sum(1) @ s) ** 2, 0),
        ("sum(a[i, j] * s[i, k] * s[j, k] / N for i, j, k)", lambda s, a: s * (a @ s) / 600, 2),
    ],
)
def test_a_sum_over_a_graph_takes_the_product_that_pays(formula, in_torch, count, cpu, products):
    agrees(formula, lambda x, _, a, y: in_torch(x.softmax(1), a), 600, 8, cpu)
    assert len(products) == count


def test_a_sum_of_short_sums_is_one_product(products):
    f = lossc.compile("""
        op f(x: float[C, H, W]):
            return sum(sum(x[i, h, w] * x[j, h, w] for w) for h)
    """).f
    x = np.random.default_rng(0).normal(size=(150, 12, 12))
    assert_close(f(x), np.einsum("ihw,jhw", x, x))
    assert products == [150**2 * 144]


@pytest.mark.parametrize(
    "members", ["sum(sum({} for n if y[n] == k) for k)", "sum({} for k, n if y[n] == k)"]
)
def test_a_sum_over_each_classes_members_visits_just_those(members, cpu):
    term = "sum((x[n, d] - centre[k, d]) ** 2 for d)"
    f = lossc.compile(f"""
        loss f(x: float[N, D], centre: float[K, D], y: int[N]):
            return {members.format(term)}
    """).f
    x, centre = np.random.default_rng(0).normal(size=(2, 300, 128))
    y = np.arange(300) * 7 % 302 - 1  # a label that no class has counts for nothing
    gaps = (x - centre[y % 300]) * ((y >= 0) & (y < 300))[:, None]
    assert_close(cpu(f.value_and_grad, x, centre, y), ((gaps**2).sum(), 2 * gaps))
    assert not any(call.built.stages for call in f._calls.values())


@pytest.mark.parametrize("order", ["k <= t", "k > t"])
def test_a_triangle_of_exponentials_keeps_its_digits_under_an_offset(order, cpu):
    f = lossc.compile(f"""
        loss f(x: float[N, K], r: float[N, K]):
            return logsumexp(x[n, k] - r[n, t] for t, k if {order})
    """).f
    x, r = np.float32(np.random.default_rng(0).normal(size=(2, 5, 70)) + 1e4)
    cpu.agrees(f, x, r, wrt=("x", "r"), reduction="none")
