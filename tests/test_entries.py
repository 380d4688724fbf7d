"""Tables of all pairs, of which labels pick a few entries."""

import numpy as np
import pytest
from backends import assert_close

import lossc
from lossc.runtime import choice, gathers, sized
from lossc.tools.reference import Reference

pytestmark = pytest.mark.usefixtures("unoptimised")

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


@pytest.mark.parametrize(("read", "columns"), [("candidates", 0), ("sampled", 3)])
def test_the_work_does_not_grow_with_the_table(read, columns, products):
    f = lossc.compile(text_of("product", READS[read])).f
    f.value_and_grad(**arguments(40, 5000, 16), wrt=("x", "w"))
    assert sum(products) == 3 * 40 * columns * 16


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
