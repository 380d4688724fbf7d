"""A rank that is only compared with a bound: finding the k-th key must give what counting gives."""

from dataclasses import replace

import numpy as np
import pytest
from backends import assert_close
from test_orders import BEFORE, SPEC, arguments
from test_witnesses import has_nested_loops

import lossc
from lossc import compiler
from lossc.ir.nodes import SORTS, Cut, Reduce, postorder
from lossc.runtime import binding, layout, teams
from lossc.runtime.arrays import dense_view
from lossc.runtime.variant import Layout, Request
from lossc.schedule.loops import Selection, walk
from lossc.tools import variants
from lossc.tools.reference import Reference

ABOVE, BOUND = "sum(t[b, j] > t[b, i] for j)", "g[b, 0]"
SOFTMAX = "exp(x[b, {0}]) / sum(exp(x[b, q]) for q)"
CUTS = {
    "top": f"x[b, i] * ({ABOVE} < {BOUND})",
    "bottom, with itself": "x[b, i] * (sum(1 for j if t[b, j] <= t[b, i]) <= 4)",
    "the rest": f"x[b, i] * (1 + {ABOVE} > K // 3)",
    "counted back": f"x[b, i] * (K - {ABOVE} >= {BOUND})",
    "share": "x[b, i] * (mean(t[b, j] < t[b, i] for j if m[b, j]) < 0.27)",
    "not a number": f"x[b, i] * ({ABOVE} / K >= t[b, 0])",
    "negatives": "x[b, i] * (sum(1 for j if not m[b, j] and t[b, j] >= t[b, i])"
    " < sum(g[b, j] > 5 for j) // 2)",
    "stable": f"x[b, i] * (sum(1 for j if {BEFORE} < i) < {BOUND})",
    "stable among some": f"x[b, i] * (sum(1 for j if g[b, j] > 0 and ({BEFORE} <= i)) < 6)",
    "median": f"sum(x[b, k] for k if sum({BEFORE.replace('i]', 'k]')} < k for j) == K // 2)",
    "all but one rank": f"x[b, i] * ({ABOVE} != 2)",
    "whole batch": "x[b, i] * (sum(t[c, j] > t[b, i] for c, j if m[c, j]) < B * K // 4)",
    "others": "x[b, i] * (sum(1 for j if i != j and t[b, j] > t[b, i]) < 3)",
    "columns": "x[b, i] * (sum(t[c, i] < t[b, i] for c) < 2)",
    "formula": f"x[b, i] * (sum({SOFTMAX.format('j')} > {SOFTMAX.format('i')} for j) < 3)",
    "summed key": "x[b, i] * (sum(sum(x[c, j] ** 2 for c) <= sum(x[c, i] ** 2 for c) for j) < 4)",
    "of each class": "sum(c * x[b, i] for c in range(3)"
    " if sum(t[b, j] > t[b, i] for j if g[b, j] == c) < 2)",
    "softmax of the top": "logsumexp(x[b, k] * u[k] for k if sum(x[b, j] > x[b, k] for j) < 3)",
}
OTHERS = {
    "integer keys": "x[b, i] * (sum(g[b, j] > g[b, i] for j) < 5)",
    "others that tie": "x[b, i] * (sum(1 for j if j != i and t[b, j] >= t[b, i]) < 3)",
    "other keys": "x[b, i] * (sum(u[j] > t[b, i] for j) < 5)",
    "a few ask": "sum(x[b, i] for c in range(2) if sum(t[b, j] > t[b, c % K] for j) < 5)",
    "a divisor of -0": f"x[b, i] * (({ABOVE} - 3) / sqrt(t[b, 0]) < 0)",
    "its own bound": f"x[b, i] * ({ABOVE} < g[b, i])",
    "not monotone": f"x[b, i] * (abs({ABOVE} - 5) < 3)",
    "twice": f"x[b, i] * ({ABOVE} - 2 * {ABOVE} * m[b, 0] < 0)",
    "unknown sign": f"x[b, i] * ({ABOVE} / u[0] < 3)",
}


def program_of(f, **wish):
    variant = variants.variant(f.signature, variants.Wish(**wish))
    return compiler.assemble(f.provider.spec, f.signature, variant).program


def cut_everything(monkeypatch):
    monkeypatch.setattr(layout, "_WORTH_CUTTING_ON_CPU", 0)
    monkeypatch.setattr(layout, "_WORTH_CUTTING_ON_GPU", 0)


def counting(text, monkeypatch, method, *calls):
    """What the interpreter gives when it compares each two."""
    with monkeypatch.context() as patch:
        patch.setattr("lossc.passes.assemble.with_cuts", lambda program, *_: program)
        plain = Reference.of(lossc.compile(text).f)
        return [getattr(plain, method)(**given) for given in calls]


@pytest.mark.parametrize("name", CUTS | OTHERS)
@pytest.mark.in_turns
def test_a_cut_changes_no_result(name, backend, monkeypatch):
    number = [*CUTS, *OTHERS].index(name)
    text, dtype = SPEC.format((CUTS | OTHERS)[name]), ["float64", "float32"][number // 2 % 2]
    calls = [arguments(*shape, dtype) for shape in [(3, 70), (35, 1), (0, 2), (40, 9)]]
    for given in calls:
        given |= {"wrt": ("x", "u"), "reduction": "none", "g": given["g"].clip(-9, 99)}
    wanted = counting(text, monkeypatch, "value_and_grad", *calls)
    forced = [Layout(("x", 1)), Layout(("x", 0)), Layout(("x", 1), (1,))][number % 3]
    monkeypatch.setattr(binding, "choose_layout", lambda *_: forced)
    cut_everything(monkeypatch)
    f = lossc.compile(text).f
    for given, results in zip(calls, wanted, strict=True):
        assert_close(backend(f.value_and_grad, **given), results)
        assert_close(Reference.of(f).value_and_grad(**given), results)


@pytest.mark.parametrize("name", CUTS)
def test_nothing_is_sorted_or_counted(name):
    nodes = list(postorder(program_of(lossc.compile(SPEC.format(CUTS[name])).f).roots))
    assert any(isinstance(node, Cut) for node in nodes)
    assert not any(getattr(node, "op", "") in SORTS for node in nodes)
    for fold in (node for node in nodes if isinstance(node, Reduce)):
        assert {i.size for i in fold.free}.isdisjoint(i.size for i in fold.over)


@pytest.mark.parametrize("name", OTHERS)
def test_other_counts_store_no_keys(name):
    assert not lossc.compile(SPEC.format(OTHERS[name])).f.signature.ranked


def test_short_rows_are_counted_and_longer_ones_get_the_lanes():
    f = lossc.compile("op f(x: float[N, C]):\n    return sum(x[n, j] > x[n, c] for j) < 2").f
    for width, lanes, counted in [(8, 0, ("C",)), (64, 1, ())]:
        views = {"x": dense_view("float32", (4096, width), range(2), None)}
        chosen = binding.Binding(f.signature, Request("none"), views, {}).variant().layout
        assert (chosen.lanes, chosen.counted_dims) == (("x", lanes), counted)
        assert chosen in [
            each.layout for each in variants.for_a_package(f.signature, variants.Wish())
        ]


TOP = "op f(x: float[B, N], k: int[B]):\n    return sum(1 for j if {}) < k[b]"


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_k_in_rows_of_any_kind(dtype, backend, request, monkeypatch):
    monkeypatch.setattr(teams, "_TALLIED_ROW", 600)
    monkeypatch.setattr(teams, "_KEYS_A_BLOCK", 300)
    f = lossc.compile(TOP.format("x[b, j] > x[b, i] or x[b, j] == x[b, i] and j < i")).f
    random, is_emulated = np.random.default_rng(0), "emulated" in request.node.name
    for length in [129, 600] if is_emulated else [48, 64, 129, 511, 600, 20_000]:
        steps, noise = np.arange(length), random.normal(size=length)
        sparse = np.where(random.random(length) < 0.97, np.nan, noise)
        ends = random.choice([-np.inf, -0.0, 0.0, np.inf, 1e-40], length)
        rows = [noise, steps, -steps, steps % 16, 0 * steps, noise.round(), sparse, ends]
        ks = [-1, 0, 1, 2, 7, 20, length // 9, length // 2, length - 1, length, length + 1, 2**62]
        x, k = np.repeat(rows, len(ks), 0).astype(dtype), np.tile(ks, len(rows))
        ranks = np.argsort(np.argsort(-x, kind="stable")) * ~np.isnan(x)
        np.testing.assert_array_equal(backend(f, x, k), ranks < k[:, None])


IN_ROWS = [name for name in CUTS if name not in ("whole batch", "columns", "summed key")]


def schedule_of(text, **wish):
    f = lossc.compile(text).f
    variant = variants.variant(f.signature, variants.Wish(**wish))
    variant = replace(variant, layout=Layout(("x", 1)))
    return compiler.lower(f.provider.spec, f.signature, variant)[0][0]


@pytest.mark.parametrize("name", IN_ROWS)
def test_a_rows_keys_stay_in_its_kernel(name, monkeypatch):
    text = SPEC.format(CUTS[name])
    tables = [b for kernel in schedule_of(text).kernels for b in kernel.written("table")]
    assert not any(table.op == "keys" for table in tables)
    given = arguments(5, 150, "float32") | {"wrt": ("x", "u")}
    given["g"] = given["g"].clip(-9, 99)
    (wanted,) = counting(text, monkeypatch, "value_and_grad", given)
    assert_close(lossc.compile(text).f.value_and_grad(**given), wanted)


def test_a_selection_that_two_kernels_need_is_made_once():
    text = """
        loss f(x: float[N, C]):
            kept[n, c] = sum(x[n, j] > x[n, c] for j) < 3
            load[c] = mean(x[n, c] * kept[n, c] for n)
            return sum(load[c] ** 2 for c)
    """
    steps = [step for kernel in schedule_of(text).kernels for step in walk(kernel.body)]
    assert sum(isinstance(step, Selection) for step in steps) == 1
    x = np.random.default_rng(0).normal(size=(9, 200))
    kept = x >= np.sort(x)[:, -3:-2]
    load = (x * kept).mean(0)
    assert_close(lossc.compile(text).f.value_and_grad(x), (load @ load, 2 * load * kept / 9))


HEAD = """
loss f(h: float[N, H], w: float[V, H], k: int = 5):
    z[n, v] = sum(h[n, d] * w[v, d] for d)
    return logsumexp(z[n, v] for v if sum(z[n, u] > z[n, v] for u) < k)
"""


def test_the_top_of_a_matrix_product(backend):
    f, random = lossc.compile(HEAD).f, np.random.default_rng(0)
    h, w = random.normal(size=(20, 4)), random.normal(size=(150, 4))
    z = h @ w.T
    top = np.exp(z) * (z >= np.sort(z)[:, -5:-4])
    slope = top / top.sum(1, keepdims=True) / len(z)
    found = backend(f.value_and_grad, h, w, wrt=("h", "w"), memory_budget=40_000)
    assert_close(found, (np.log(top.sum(1)).mean(), (slope @ w, slope.T @ h)))
    assert not has_nested_loops(f, "V")


@pytest.mark.parametrize("result", ["logsumexp(z[n, v] for v if {})", "z[n, v] ** 2 where {}"])
def test_the_top_of_an_input_beside_a_product_stays_in_the_budget(result, cpu):
    f = lossc.compile(f"""
        loss f(h: float[N, H], w: float[V, H], t: float[N, V]):
            z[n, v] = sum(h[n, d] * w[v, d] for d)
            return {result.format("sum(t[n, u] > t[n, v] for u) < 5")}
    """).f
    h, w, t = map(np.random.default_rng(0).standard_normal, [(200, 4), (60, 4), (200, 60)])
    cpu.agrees(f, h, w, t, wrt=("h", "w"), memory_budget=t.nbytes // 3)
    assert not has_nested_loops(f, "V")


def test_a_hessian_and_an_input_that_is_overwritten():
    text = """
        loss f(x: float[N]):
            return exp(x[n]) where sum(abs(x[m]) > abs(x[n]) for m) < 7
    """
    f, x = lossc.compile(text).f, np.random.default_rng(0).normal(size=300)
    top = np.exp(x) * (abs(x) >= np.sort(abs(x))[-7]) / 7
    assert_close(f.grad_and_hessian(x), (top, top))
    assert_close(f.value_and_grad(x, out=x), (top.sum(), top))
