"""Reads and histograms whose places data chooses: their cost follows the picks."""

import dataclasses
import os

import numpy as np
import pytest
from backends import assert_close, schedule_of
from random_gathers import gather_case

import lossc
from lossc import compiler
from lossc.ir.nodes import Reduce, postorder
from lossc.ir.printer import show
from lossc.passes.scans import is_quadratic
from lossc.runtime import binding
from lossc.runtime.formula import extent
from lossc.tools import explain, variants
from lossc.tools.reference import Reference

SPEC = lossc.compile("""
    loss top_k(x: float[N, V], index: int[N, K], p: float[N, K]):
        log_q[n, v] = x[n, v] - logsumexp(x[n, u] for u)
        return -sum(p[n, k] * log_q[n, index[n, k]] for k if index[n, k] >= 0)

    loss centre(centres: float[V, D], label: int[N], x: float[N, D]):
        return sum((x[n, d] - centres[label[n], d]) ** 2 for d)

    loss boxes(x: float[*N, C, 4], label: int[*N], target: float[*N, 4]):
        return (x[n, label[n], k] - target[n, k]) ** 2 where label[n] < C
""")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--specs") // 4))


def picks(lowest=-1):
    """Most rows pick some class twice."""
    random = np.random.default_rng(0)
    index = random.integers(lowest, 40, (40, 12)) * 50
    return random.standard_normal((40, 2000), "f"), index, random.random((40, 12), "f")


def largest_temporary(f):
    call = list(f._calls.values())[-1]
    sizes = ([extent(dim, call.values) for dim in t.dims] for t in call.bound.plan.temporaries)
    return max(map(np.prod, sizes))


def test_picked_elements_need_no_table_of_the_input(backend):
    x, index, p = picks()
    backend.agrees(SPEC.top_k, x, index, p)
    assert largest_temporary(SPEC.top_k) <= x.shape[1]


@pytest.mark.parametrize(
    ("result", "has_bins"),
    [
        ("sum(p[n, k] * exp(x[n, index[n, k]]) for k)", True),
        ("logsumexp(x[n, index[0, k]] for k)", True),
        ("sum(softplus(x[n, index[n, j]] - x[n, index[n, k]]) for j, k)", False),
    ],
)
def test_close_picks_take_bins_unless_that_needs_a_table(result, has_bins, cpu):
    f = lossc.compile(
        f"loss f(x: float[N, V], index: int[N, K], p: float[N, K]):\n return {result}"
    ).f
    x, index, p = picks(0)
    cpu.agrees(f, x, index, p)
    assert any(kernel.written("bins") for kernel in schedule_of(f).kernels) == has_bins
    assert largest_temporary(f) <= x.shape[1]


def test_picked_rows_need_no_table_of_the_input(backend):
    random = np.random.default_rng(0)
    centres, x = random.normal(size=(2000, 40)), random.normal(size=(90, 40))
    backend.agrees(SPEC.centre, centres, random.integers(60, size=90) * 30, x)
    assert largest_temporary(SPEC.centre) <= x.size


def test_a_picked_gradient_is_rounded_once():
    x, index, p = picks()
    x = x.astype("float16")
    wide = SPEC.top_k.value_and_grad(x.astype("f"), index, p)[1]
    np.testing.assert_array_equal(SPEC.top_k.value_and_grad(x, index, p)[1], wide.astype("float16"))


def test_a_picked_gradient_overwrites_its_input(backend):
    f, (x, index, p) = SPEC.top_k, picks()
    wanted = Reference.of(f).value_and_grad(x, index, p)
    assert_close(backend(lambda x, *rest: f.value_and_grad(x, *rest, out=x), x, index, p), wanted)


def test_it_takes_a_table_where_patches_would_need_the_input_too_late():
    f = lossc.compile("""
        loss f(x: float[N, V], index: int[N, K], p: float[N, K]):
            spread = mean((p[m, k] - mean(p[i, j] for i, j)) ** 2 for m, k)
            return sum(tanh(x[n, index[n, k]] / spread) for k)
    """).f
    x, index, p = picks(0)
    index, p = index[:, :7], p[:, :7]  # too few for bins
    wanted = Reference.of(f).value_and_grad(x, index, p)
    assert_close(f.value_and_grad(x, index, p, out=x), wanted)
    assert next(iter(f._calls.values())).built.variant.layout.patched


def test_picks_take_one_pass_over_the_input():
    f = SPEC.top_k
    plain = variants.variant(f.signature, variants.Wish())
    variant = dataclasses.replace(plain, layout=dataclasses.replace(plain.layout, patched=("x",)))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    assert sum("x" in explain.summarise(kernel).reads for kernel in schedule.kernels) == 1


def test_interleaved_pairs_need_no_table_of_the_input(backend):
    f = lossc.compile("""
        loss f(x: float[B, T, V], y: int[B, T]):
            r[b] = sum(x[b, t, y[b, t]] - logsumexp(x[b, t, v] for v) for t)
            return mean(softplus(r[2 * i + 1] - r[2 * i]) for i in range(B // 2))
    """).f
    random = np.random.default_rng(0)
    backend.agrees(f, random.normal(size=(5, 3, 200)), random.integers(200, size=(5, 3)))
    assert largest_temporary(f) <= 200


def test_interleaved_pairs_over_a_head_take_matrix_products(cpu, products):
    f = lossc.compile("""
        loss f(h: float[B, T, H], w: float[V, H], y: int[B, T]):
            z[b, t, v] = sum(h[b, t, k] * w[v, k] for k)
            r[b] = sum(z[b, t, y[b, t]] - logsumexp(z[b, t, v] for v) for t)
            return mean(softplus(r[2 * i + 1] - r[2 * i]) for i in range(B // 2))
    """).f
    random = np.random.default_rng(0)
    h, w = random.normal(size=(5, 3, 8)), random.normal(size=(20, 8))
    cpu.agrees(f, h, w, random.integers(20, size=(5, 3)), wrt=("h", "w"))
    assert 0 < sum(products) <= 4 * h.size * len(w)


def test_checking_a_histograms_bins_is_not_quadratic():
    f = lossc.compile("""
        op f(x: float[N], bins: int):
            h[b in range(bins)] = sum(x[n] - int(x[n]) for n if int(x[n]) == b)
            return h[b]
    """).f
    variant = variants.variant(f.signature, variants.Wish(wrt=()))
    program = compiler.assemble(f.provider.spec, f.signature, variant).program
    assert not any(isinstance(node, Reduce) and node.free for node in postorder(program.roots))
    np.testing.assert_allclose(f([0.5, 1.25, 1.5, 7], 2), [0.5, 0.75])
    with pytest.raises(lossc.InputError, match="met NaN"):
        f([0.5, np.nan], 2)


def test_random_spec_over_gathers(seed, backend, monkeypatch):
    text, arguments, layout = gather_case(seed)
    print(text, layout, {name: x.shape for name, x in arguments.items()})
    monkeypatch.setattr(binding, "choose_layout", lambda *_: layout)
    monkeypatch.setattr(binding, "with_sparse_reads", lambda *_: layout)
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -DLC_TASK_WORK=16.0")
    backend.agrees(lossc.compile(text).f, **arguments, wrt=("x", "e", "z"))


@pytest.mark.parametrize("test", ["key[n] == b", "b + 0 == floor(key[n] / 2) * 2 + key[n] % 2"])
def test_a_histogram_takes_floats_as_keys(test, backend):
    f = lossc.compile(f"""
        op f(x: float[N], key: float[N]):
            h[b in N] = sum(x[n] for n if {test})
            return h[b] ** 2
    """).f
    key = np.array([2, 2.5, -0.0, np.nan, np.inf, 1e30, -1, 2, 0.5, 10])
    value, gradient = backend(f.value_and_grad, np.arange(10.0), key)
    assert value.tolist() == [4, 0, 49, 0, 0, 0, 0, 0, 0, 0]
    assert gradient.tolist() == [14, 0, 4, 0, 0, 0, 0, 14, 0, 0]
    variant = variants.variant(f.signature, variants.Wish())
    program = compiler.assemble(f.provider.spec, f.signature, variant).program
    assert not any(map(is_quadratic, postorder(program.roots)))


@pytest.mark.parametrize(
    "result",
    [
        "sum((v[b, t[f, 0], d] - v[b, t[f, 1], d]) * sin(v[b, t[f, 2], d]) for d) ** 2",
        "sum(v[b, t[f, 0], d] * v[b, t[f, 1], (d + 1) % D] + v[b, t[f, 0], d] for d) ** 2",
    ],
)
def test_gathers_from_one_input_scatter_to_one_table(result, backend):
    header = "loss f(v: float[B, V, D], t: int[F, 3]):"
    f, random = lossc.compile(f"{header}\n    return {result}\n").f, np.random.default_rng(0)
    v, t = random.normal(size=(2, 9, 4)), random.integers(9, size=(150, 3))
    backend.agrees(f, v, t)
    tables = list(f._calls.values())[-1].bound.plan.temporaries
    assert sum("V" in table.dims for table in tables) == 1


def test_a_sum_of_histograms_that_is_needed_twice_keeps_both(backend):
    f = lossc.compile("""
        op f(w: float[N], a: int[N], b: int[N], K: int = 5):
            net[k in range(K)] = sum(w[n] for n if a[n] == k) - sum(w[n] ** 2 for n if b[n] == k)
            twice[k] = 2 * net[k]
            output twice
            return 3 * net[k]
    """).f
    random = np.random.default_rng(0)
    w, (a, b) = random.normal(size=50), random.integers(5, size=(2, 50))
    net = np.bincount(a, w) - np.bincount(b, w**2)
    assert_close(backend(f, w, a, b), 3 * net)
    assert_close(backend(f, w, a, b, outputs=("twice",)), (3 * net, {"twice": 2 * net}))


def test_a_picked_row_that_is_read_in_parts_needs_no_table_of_the_input(backend):
    f = lossc.compile("""
        loss f(p: float[B, S, K], image: int[M], cell: int[M]):
            own[m, k] = p[image[m], cell[m], k]
            return own[m, 0] * own[m, 1] + sum(softplus(own[m, 2 + c]) for c in range(K - 2))
    """).f
    random = np.random.default_rng(0)
    p = random.normal(size=(4, 500, 40))
    backend.agrees(f, p, random.integers(4, size=30), random.integers(5, size=30) * 99)
    assert largest_temporary(f) <= p.size / 40


def test_many_picks_of_a_few_coordinates_get_the_lanes(cpu):
    f = lossc.compile("""
        loss f(v: float[B, V, 3], edge: int[E, 2]):
            return sqrt(sum((v[b, edge[e, 0], d] - v[b, edge[e, 1], d]) ** 2 for d))
    """).f
    random = np.random.default_rng(0)
    cpu.agrees(f, random.normal(size=(2, 300, 3)), random.integers(300, size=(450, 2)))
    (call,) = f._calls.values()
    loops = explain.explain(f.provider.spec, f.signature, call.built.variant, "loops")
    assert "in E, in lanes" in loops
    assert "in 3, in lanes" not in loops


@pytest.mark.parametrize("place", ["new", "strided", "input"])
@pytest.mark.parametrize("name", ["boxes", "centre"])
def test_a_gradient_that_is_mostly_zeros_is_cleared_and_patched(name, place):
    f = getattr(lossc.compile(SPEC.centre.provider.spec.text), name)
    random = np.random.default_rng(0)
    if name == "boxes":
        x = random.normal(size=(30, 20, 30, 4)).swapaxes(0, 1)
        rest = random.integers(31, size=(20, 30)), random.normal(size=(20, 30, 4))
    else:
        x = random.normal(size=(2000, 40))
        rest = random.integers(60, size=90) * 30, random.normal(size=(90, 40))
    room = np.full((2 * len(x), *x.shape[1:]), np.nan)
    wanted, out = Reference.of(f).value_and_grad(x, *rest), {"strided": room[::-2], "input": x}
    assert_close(f.value_and_grad(x, *rest, out=out.get(place)), wanted)
    assert np.isnan(room[::2]).all()
    (clearing,) = [kernel for kernel in schedule_of(f).kernels if kernel.clears]
    assert explain._describe(clearing).endswith(f"fills {clearing.clears.name} with zeros")


def test_the_scores_of_sampled_rows_are_computed_once_and_scattered_as_runs(backend):
    f = lossc.compile("""
        loss f(h: float[N, D], e: float[V, D], y: int[N, K]):
            s[n, k] = sum(h[n, d] * e[y[n, k], d] for d)
            return logsumexp(s[n, k] for k) - s[n, 0]
    """).f
    random = np.random.default_rng(0)
    h, e = random.normal(size=(30, 32)), random.normal(size=(9, 32))
    backend.agrees(f, h, e, random.integers(9, size=(30, 40)), wrt=("h", "e"))
    kernels = schedule_of(f).kernels
    (scattered,) = {b for kernel in kernels for b in kernel.written("partial") if b.is_scattered}
    assert show(scattered.dims[-1]) == "D"
    assert sum(sum(explain.summarise(kernel).costly.values()) for kernel in kernels) <= 2
    assert (
        sum(
            {"K", "N"} == set(explain.summarise(k).over) and "e" in explain.summarise(k).reads
            for k in kernels
        )
        == 1
    )
