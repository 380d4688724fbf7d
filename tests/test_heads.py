"""Losses that gather from a head, or decide by it, must neither hold it whole nor multiply it often."""

import math

import numpy as np
import pytest
import torch
from backends import assert_close
from test_witnesses import has_nested_loops

import lossc
from lossc import compiler
from lossc.runtime import layout
from lossc.runtime.budget import Budget
from lossc.runtime.formula import extent
from lossc.schedule.loops import Fold, walk
from lossc.tools.reference import Reference

B, T, H, V, K = 3, 7, 6, 53, 5
HEADER = """\
loss f(
    h: float[B, T, H], w: float[V, H], y: int[B, T], m: bool[B, T], top: int[B, T, K],
    share: float[B, T, K], at: int[B, K], some: int[K],
):
    z[b, t, v] = sum(h[b, t, d] * w[v, d] for d)
    lse[b, t] = logsumexp(z[b, t, u] for u)
    l[b, t, v] = z[b, t, v] - lse[b, t]
    c[b, t] = -l[b, t, y[b, t]]
"""
ALL = B * T * V
# Each with the entries of its product, and how many products it takes.
CASES = {
    "top k": ("-sum(share[b, t, k] * l[b, t, top[b, t, k]] for k)", ALL, 3),
    "reverse top k": ("sum(exp(l[b, t, top[b, t, k]]) * l[b, t, top[b, t, k]] for k)", ALL, 3),
    "unlikelihood": ("-sum(log(1 - exp(l[b, t, top[b, t, k]])) for k)", ALL, 3),
    "dense targets": (
        "sum((l[b, t, v] - sum(share[b, t, k] for k if top[b, t, k] == v)) ** 2 for v)",
        ALL,
        3,
    ),
    "two branches": ("c[b, t] if c[b, t] < 4 else sqrt(c[b, t])", ALL, 3),
    "mistakes": ("c[b, t] if argmax(z[b, t, v] for v) != y[b, t] else 0", ALL, 3),
    "hardest": ("c[b, t] * (sum(c[b, s] > c[b, t] for s if m[b, s]) < 3)", ALL, 4),
    "candidates": ("logsumexp(z[b, t, some[k]] for k)", B * T * K, 3),
    "a label among candidates": (
        "sum(sign(z[b, t, some[k]] - z[b, t, y[b, t]]) for k) * c[b, t]",
        ALL,
        3,
    ),
    "an expected embedding": (
        "sum(sum(exp(l[b, t, v]) * w[v, d] for v) ** 2 for d)",
        ALL,
        7,
    ),
}
PICKS = {
    "masked tokens": ("-l[b, at[b, k], top[b, 0, k]] where at[b, k] >= 0", B * K * V),
    "the last token": ("c[b, T - 1]", B * V),
    "both sides": ("sum(z[b, abs(at[b, 0]), some[k]] ** 2 for k)", B * K),
}


def arguments():
    random = np.random.default_rng(0)
    top, y = random.integers(V, size=(B, T, K)), random.integers(V, size=(B, T))
    return {
        "h": random.normal(size=(B, T, H)),
        "w": random.normal(size=(V, H)) / 2,
        "y": y,
        "m": random.random((B, T)) < 0.7,
        "top": top,
        "share": random.random((B, T, K)),
        "at": random.integers(-1, T, size=(B, K)),
        "some": y[0, :K],
        "wrt": ("h", "w"),
    }


def check_stages(f, entries, products):
    (call,) = f._calls.values()
    stages, sizes = call.built.stages, call.values | {"$chunk": 1}

    def cells(dims):
        return math.prod(extent(size, sizes) for size in dims)

    tables = [table.dims for kernel in call.built.kernels for table in kernel.plan.temporaries]
    assert max(map(cells, [*stages.dims.values(), *tables])) < B * (T - 1) * V
    assert sum(len(step.tiles) + len(step.pulls) for step in stages.steps) == products
    for step in stages.steps:
        assert all(cells([step.size, *stages.dims[t.name]]) == entries for t in step.tiles)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.in_turns
def test_a_head_stays_in_chunks_and_its_padding_leaves_no_trace(name, backend):
    result, entries, products = CASES[name]
    f, given = lossc.compile(f"{HEADER}    return {result} where m[b, t]").f, arguments()
    given["h"][~given["m"]] = np.nan
    _, gradients = backend.agrees(f, **given, memory_budget=24000)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    check_stages(f, entries, products)


@pytest.mark.parametrize("name", PICKS)
def test_only_picked_rows_are_multiplied(name, backend):
    result, entries = PICKS[name]
    f = lossc.compile(f"{HEADER}    return {result}").f
    backend.agrees(f, **arguments())
    check_stages(f, entries, 3)


def test_a_row_that_the_head_itself_leaves_out_leaves_no_trace(backend):
    f, given = lossc.compile(f"{HEADER}    return c[b, t] where z[b, t, 0] > -1").f, arguments()
    given["h"][1, 2] = np.nan
    _, gradients = backend.agrees(f, **given, reduction="sum", memory_budget=12000)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    check_stages(f, ALL, 3)


@pytest.mark.parametrize(
    "result",
    [
        "logsumexp(z[n, k, v] for v) - z[n, k, y[n, k]] where y[n, k] != -100",
        "softplus(z[n, 0, v]) where m[n, v]",
    ],
)
def test_a_row_that_is_left_out_of_every_column_leaves_no_trace(result, backend):
    f = lossc.compile(f"""
        loss f(h: float[N, H], w: float[K, V, H], y: int[N, K], m: bool[N, V]):
            z[n, k, v] = sum(h[n, d] * w[k, v, d] for d)
            return {result}
    """).f
    random = np.random.default_rng(0)
    h, w = random.normal(size=(T, H)), random.normal(size=(B, V, H))
    y, m = random.choice([-100, 1, 9], (T, B)), random.random((T, V)) < 0.5
    h[2], y[2], m[2] = np.nan, -100, False
    _, gradients = backend.agrees(f, h, w, y, m, wrt=("h", "w"))
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_more_picks_than_rows_multiply_each_row_once(cpu):
    f = lossc.compile(f"{HEADER}    return lse[b, top[b, t, k] % T] ** 2").f
    cpu.agrees(f, **arguments())
    check_stages(f, ALL, 4)


def test_gathers_from_shifted_rows(cpu):
    f = lossc.compile(f"""{HEADER}\
    row[b, t in range(T - 1)] = sum(sin(l[b, t + 1, top[b, t, k]]) for k)
    return row[b, t]""").f
    cpu.agrees(f, **arguments(), memory_budget=12000)
    check_stages(f, ALL, 3)


def test_a_label_is_checked_only_where_the_head_lets_it_be_read(backend):
    f = lossc.compile(f"{HEADER}    return c[b, t] where z[b, t, 0] > 0").f
    given = arguments()
    is_read = given["h"] @ given["w"][0] > 0
    given["y"][~is_read] = V
    backend.agrees(f, **given, memory_budget=12000)
    given["y"][is_read] = V + 1
    with pytest.raises(lossc.InputError, match=f"is {V + 1}"):
        backend(f.value_and_grad, **given, memory_budget=12000)


RANKED = {
    "nucleus": "logsumexp(z[b, t, v] for v if v == y[b, t]"
    " or sum(exp(l[b, t, u]) for u if z[b, t, u] > z[b, t, v]) < 0.8)",
    "tail": "sum(sum(exp(l[b, t, u]) for u if z[b, t, u] <= z[b, t, v]) ** 2 for v)",
    "discounted": "sum(l[b, t, v] / log(2 + sum(z[b, t, u] > z[b, t, v] for u)) for v)",
    "best below": "sum(max(sin(z[b, t, u]) for u if z[b, t, u] <= z[b, t, v]) for v)",
}


@pytest.mark.parametrize("name", RANKED)
@pytest.mark.in_turns
def test_a_chunks_rows_are_sorted(name, backend, monkeypatch):
    monkeypatch.setattr(layout, "_WORTH_SORTING", range(V, 100))
    monkeypatch.setattr(layout, "_PAIRS_WORTH_LAUNCHES", 0)
    f = lossc.compile(f"{HEADER}    return {RANKED[name]} where m[b, t]").f
    backend.agrees(f, **arguments(), memory_budget=50_000)
    check_stages(f, ALL, 3)
    assert has_nested_loops(f, "V") == (name == "best below")  # whose gradient looks for ties


def test_a_budget_with_no_room_for_a_sort_is_kept_by_counting(cpu):
    f = lossc.compile(f"{HEADER}    return {RANKED['tail']}").f
    given = arguments() | {"w": np.random.default_rng(0).normal(size=(300, H))}
    cpu.agrees(f, **given, memory_budget=6000)
    assert not next(iter(f._calls.values())).built.variant.layout.sorted_dims


@pytest.mark.parametrize("scale", ["1", "sqrt(sum(w[ids[s], e] ** 2 for e))"])
@pytest.mark.in_turns
def test_sampled_classes_need_no_table_of_the_weights_size(scale, backend):
    f = lossc.compile(f"""
        loss f(h: float[N, D], w: float[V, D], y: int[N], ids: int[S]):
            z[n, s] = sum(h[n, d] * w[ids[s], d] for d) / {scale}
            return logsumexp(z[n, s] for s) - z[n, y[n]]
    """).f
    random = np.random.default_rng(0)
    h, w = random.normal(size=(9, 64)), random.normal(size=(1100, 64))
    y, ids = random.integers(40, size=9), random.integers(30, size=40) * 31
    backend.agrees(f, h, w, y, ids, wrt=("h", "w"), memory_budget=w.nbytes // 4)


def test_many_views_against_a_few_stay_in_the_budget_in_backward():
    f = lossc.compile("""
        loss f(h: float[K, N, D], w: float[V, D], g: float[2, N, D], teacher: float[V, D]):
            s[k, n, v] = sum(h[k, n, d] * w[v, d] for d)
            t[j, n, v] = sum(g[j, n, d] * teacher[v, d] for d)
            q[j, n, v] = exp(t[j, n, v]) / sum(exp(t[j, n, u]) for u)
            l[k, n, v] = s[k, n, v] - logsumexp(s[k, n, u] for u)
            return mean(-sum(q[j, n, v] * l[k, n, v] for v) for j, k if j != k)
    """).f
    given = [
        *map(np.random.default_rng(0).standard_normal, [(4, 9, 3), (300, 3), (2, 9, 3), (300, 3)])
    ]
    h, w, *rest = (torch.tensor(x, requires_grad=i < 2) for i, x in enumerate(given))
    total = f(h, w, *rest, reduction="none", memory_budget=4 * 9 * 300 * 4).sum()
    wanted = Reference.of(f).value_and_grad(*given, wrt=("h", "w"), reduction="sum")[1]
    assert_close(torch.autograd.grad(total, (h, w)), wanted)


@pytest.mark.parametrize(
    "result",
    [
        "c[b, t] where sum(c[a, s] > c[b, t] for a, s) < 7",
        "z[b, t, v] ** 2 where sum(z[a, s, u] > z[b, t, v] for a, s, u) < 99",
    ],
)
@pytest.mark.in_turns
def test_a_top_k_across_chunks_counts_no_ranks(result, backend):
    f = lossc.compile(f"{HEADER}    return {result}").f
    backend.agrees(f, **arguments(), memory_budget=40_000)
    (call,) = f._calls.values()
    schedules, _ = compiler.lower(f.provider.spec, f.signature, call.built.variant)
    steps = (step for each in schedules for kernel in each.kernels for step in walk(kernel.body))
    assert ("sum", "int") not in {(s.op, s.var.kind) for s in steps if isinstance(s, Fold)}


@pytest.mark.parametrize(("inner", "last"), [(1100, 5), (5, 1100)])
def test_of_two_products_in_a_chain_the_narrower_is_stored(inner, last, cpu):
    f = lossc.compile("""
        loss f(x: float[N, H], encoder: float[V, H], decoder: float[V, D]):
            code[n, v] = relu(sum(x[n, h] * encoder[v, h] for h))
            return sum(sum(code[n, v] * decoder[v, d] for v) ** 2 for d)
    """).f
    given = map(np.random.default_rng(0).standard_normal, [(1000, 3), (inner, 3), (inner, last)])
    cpu.agrees(f, *given, wrt=("x", "encoder", "decoder"), memory_budget=2**21)


def test_a_broadcast_gradient_that_breaks_the_budget_is_named():
    f = lossc.compile("""
        loss f(h: float[N, H], w: float[V, H], bias: float[N, V] = 0):
            return logsumexp(sum(h[n, d] * w[v, d] for d) + bias[n, v] for v)
    """).f
    arrays = np.ones((200, 4)), np.ones((300, 4)), np.zeros(300)
    with pytest.warns(RuntimeWarning, match=r"'bias' is computed at its declared shape \(200, 300"):
        _, gradient = f.value_and_grad(*arrays, wrt="bias", memory_budget=2**16)
    np.testing.assert_allclose(gradient, 1 / 300)


def test_a_gradient_is_finished_in_the_room_of_its_product(backend):
    f = lossc.compile("""
        loss f(h: float[N, H], w: float[V, H], y: int[N]):
            z[n, v] = sum(h[n, d] * w[v, d] for d) / sqrt(sum(w[v, d] ** 2 for d))
            return logsumexp(z[n, v] for v) - z[n, y[n]]
    """).f
    random = np.random.default_rng(0)
    h, w = random.normal(size=(9, 64)), random.normal(size=(300, 64))
    backend.agrees(f, h, w, np.arange(9), wrt=("h", "w"), memory_budget=w.nbytes // 2)


def test_a_budget_that_a_gathers_table_breaks_is_named():
    f = lossc.compile("""
        loss f(h: float[N, H], w: float[V, H], y: int[N]):
            return softplus(sum(h[n, d] * w[y[n], d] for d))
    """).f
    with pytest.warns(RuntimeWarning, match="is 1,000 bytes, but this call needs 3,2"):
        f.value_and_grad(
            np.ones((50, 8)), np.ones((50, 8)), np.arange(50), wrt="w", memory_budget=1000
        )


def test_of_two_sweeps_the_one_that_stores_no_reshaped_logits_is_taken(cpu):
    f = lossc.compile("""
        loss f(h: float[N, H], w: float[2 * V, H]):
            z[n, c] = sum(h[n, d] * w[c, d] for d)
            e[n, g in range(2), v in V] = exp(z[n, g * V + v])
            return mean(e[n, g, v] / sum(e[n, g, u] for u) for n) ** 2
    """).f
    random = np.random.default_rng(0)
    cpu.agrees(f, random.normal(size=(40, 5)), random.normal(size=(60, 5)), wrt=("h", "w"))
    (call,) = f._calls.values()
    assert Budget(call, call.built, call.values).fixed < 40 * 60 * 8 // 2
