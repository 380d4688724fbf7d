"""Tables of all pairs, of which labels pick a few entries."""

import numpy as np
import pytest
from backends import assert_close

import lossc
from lossc.runtime import choice, gathers, sized
from lossc.tools.reference import Reference

HEADER = "loss f(x: float[N, D], w: float[V, D], a: int[N], c: int[N, S], shared: int[S]):\n"
TABLES = {
    "product": "sum(x[n, d] * w[v, d] for d) / 2",
    "distance": "sqrt(sum((x[n, d] - w[v, d]) ** 2 for d))",
    "filtered": "mean(x[n, d] * tanh(w[v, d]) for d if d != 1)",
}
READS = {
    "pairs": "softplus(z[c[n, 0], a[n]] - z[c[n, 0], c[n, 1]])",
    "candidates": "logsumexp(z[n, c[n, s]] for s) - z[n, c[n, 0]] where a[n] > 0",
    "sampled": "log(1 + sum(exp(z[n, shared[s]] - z[n, a[n]]) for s))",
    "hardest": "max(z[n, c[n, s]] for s) + sum(z[n, c[n, s]] >= z[n, a[n]] for s)",
    "chosen": "z[n, c[n, argmax(z[n, c[n, s]] for s)]] - z[n, a[n]]",
}


def text_of(table, result):
    return f"{HEADER}    z[n, v] = {TABLES[table]}\n    return {result}\n"


def arguments(rows, columns, width):
    random = np.random.default_rng(0)
    labels = (random.integers(min(rows, columns), size=shape) for shape in [rows, (rows, 3), 3])
    floats = random.normal(size=(rows, width)), random.normal(size=(columns, width))
    return dict(zip(("x", "w", "a", "c", "shared"), (*floats, *labels), strict=True))


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("table", TABLES)
def test_single_entries_are_those_of_the_table(table, read, monkeypatch):
    f, given = lossc.compile(text_of(table, READS[read])).f, arguments(9, 7, 3)
    wanted = Reference.of(f).value_and_grad(**given, wrt=("x", "w"))  # too small to be taken apart
    monkeypatch.setattr(gathers, "_CELLS_AN_ENTRY", 0)
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)
    assert_close(f.value_and_grad(**given, wrt=("x", "w")), wanted)
    assert next(iter(f._calls.values())).built.variant.layout.entries


@pytest.mark.parametrize(("read", "columns"), [("candidates", 0), ("chosen", 0), ("sampled", 3)])
def test_the_work_does_not_grow_with_the_table(read, columns, products):
    f = lossc.compile(text_of("product", READS[read])).f
    f.value_and_grad(**arguments(40, 5000, 16), wrt=("x", "w"))
    assert sum(products) == 3 * 40 * columns * 16


def test_a_diagonal_beside_the_picks_needs_no_table():
    f = lossc.compile("""
        loss f(x: float[B, T, D], w: float[B, T, D], c: int[B, T, S]):
            z[b, t, u] = sum(x[b, t, d] * w[b, u, d] for d)
            return logsumexp(z[b, t, c[b, t, s]] for s) - z[b, t, t]
    """).f
    x, c = np.ones((2, 400, 16)), np.zeros((2, 400, 3), int)
    assert f.value_and_grad(x, x, c, memory_budget=10**6)[0] == pytest.approx(np.log(3))
    assert not next(iter(f._calls.values())).built.stages


def test_edges_beside_all_pairs_leave_the_product_in_chunks(backend):
    result = "mean(softplus(z[n, v]) for v) - z[c[n, 0], c[n, 1]]"
    f, given = lossc.compile(text_of("product", result)).f, arguments(400, 400, 8)
    backend.agrees(f, **given, wrt=("x", "w"), memory_budget=400_000)


def test_rows_across_memory_take_single_entries_where_no_library_takes_the_table():
    given = arguments(40, 400, 16)
    f = lossc.compile(text_of("distance", READS["candidates"])).f
    f(**given | {"w": np.asfortranarray(given["w"])})
    assert len(next(iter(f._calls.values())).built.variant.layout.entries) == 2


GRAPH = """
loss f(e: float[E, D], r: float[R, D], h: int[K], p: int[K], t: int[K]):
    z[a, q, b] = {}
    return {} - z[h[k], p[k], t[k]]
"""
TAILS = "logsumexp(z[h[k], p[k], v] for v)"


def triples():
    random = np.random.default_rng(0)
    e, r = random.normal(size=(90, 16)), random.normal(size=(40, 16))
    return e, r, *(random.integers(size, size=30) for size in (90, 40, 90))


@pytest.mark.parametrize(
    ("score", "result", "columns"),
    [
        ("sum(e[a, d] * r[q, d] * e[b, d] for d)", TAILS + " + max(z[v, p[k], t[k]] for v)", 180),
        ("mean(r[q, d] * (e[a, d] * e[b, d] + e[a, d] ** 2 * cos(e[b, d])) for d)", TAILS, 180),
        ("mean(e[a, d] * r[q, d] * e[b, d] for d)", "sum(z[h[k], p[k], v] for v in range(3))", 3),
    ],
)
def test_picked_lines_are_products_of_their_own(score, result, columns, products, monkeypatch):
    f = lossc.compile(GRAPH.format(score, result)).f
    wanted = Reference.of(f).value_and_grad(*triples(), wrt=("e", "r"))
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)
    monkeypatch.setattr(sized, "_MOST_COPIES", 1)
    assert_close(f.value_and_grad(*triples(), wrt=("e", "r")), wanted)
    assert sum(products) == 3 * 30 * columns * 16


@pytest.mark.parametrize("fold", ["sum", "mean"])
def test_a_picked_lines_leading_entry_keeps_its_tiny_loss(fold, monkeypatch):
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)
    f = lossc.compile(GRAPH.format(f"{fold}(e[a, d] * r[q, d] * e[b, d] for d)", TAILS)).f
    e, r, h, p, _ = triples()
    e = (e * (8 if fold == "sum" else 32) / np.linalg.norm(e, axis=1, keepdims=True)).astype("f")
    given = e, np.ones_like(r, "f"), h, p, h
    z = getattr(np, fold)(e[h, None].astype("d") * e, axis=2)
    is_own = h[:, None] == np.arange(len(e))
    wanted = np.log1p(np.exp(z - z[is_own][:, None]).sum(1, where=~is_own))
    assert wanted.max() < 1e-4
    np.testing.assert_allclose(f(*given, reduction="none"), wanted, rtol=1e-4)


def test_many_picks_take_the_whole_product(products, monkeypatch):
    monkeypatch.setattr(choice, "are_slight", lambda *_: False)
    lossc.compile(text_of("product", READS["pairs"] + " * max(z[n, c[n, s]] for s)")).f(
        **arguments(40, 20, 16)
    )
    assert products == [40 * 20 * 16]


def test_so_do_rows_that_lie_across_memory(products):
    given = arguments(40, 400, 16)
    lossc.compile(text_of("product", READS["candidates"])).f(
        **given | {"w": np.asfortranarray(given["w"])}
    )
    assert products


def test_so_does_a_budget_without_room_for_the_gradients_tables(cpu, products):
    f, given = lossc.compile(text_of("product", READS["candidates"])).f, arguments(400, 400, 64)
    cpu.agrees(f, **given, wrt=("x", "w"), memory_budget=150_000)
    assert products


def test_a_label_beyond_the_table_is_reported(backend):
    given = arguments(40, 5000, 16)
    given["c"][7, 1] = 5000
    with pytest.raises(lossc.InputError, match=r"c\[7, 1\] is 5000"):
        backend(lossc.compile(text_of("product", READS["pairs"])).f.value_and_grad, **given)


def test_a_size_may_be_an_option_at_its_default(products):
    f = lossc.compile("""
        loss f(x: float[N, D], w: float[V, D], c: int[N, S], tried: int = 2):
            z[n, v] = sum(x[n, d] * w[v, d] for d)
            return logsumexp(z[n, c[n, s]] for s in range(tried))
    """).f
    given = arguments(40, 5000, 16)
    f.value_and_grad(given["x"], given["w"], given["c"])
    assert not products
