"""Histograms and picks: single cells, tables of lookups, and bins that stay within a row."""

import numpy as np
import pytest
from backends import assert_close
from random_histograms import histogram_case

import lossc
from lossc import compiler
from lossc.runtime import binding
from lossc.schedule import loops as ir

TEXT = """
loss groups(x: float[N, C], group: int[C], t: float[N, G]):
    p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
    return -sum(t[n, j] * log(sum(p[n, c] for c if group[c] == j)) for j)

loss copied(x: float[N, S], word: int[N, S], y: int[N]):
    z[n, v in range(5000)] = logsumexp(x[n, s] for s if word[n, s] == v)
    return logsumexp(x[n, s] for s) - z[n, y[n]]

loss reordered(x: float[N, C], order: int[N, K]):
    return logsumexp(x[n, order[n, k]] for k)

loss lists(x: float[N], query: int[N], count: int):
    m[q in range(count)] = mean(x[i] for i if query[i] == q)
    return (x[i] - exp(m[query[i]])) ** 2 where 0 <= query[i] < count

op tally(x: float[N], key: int[N]):
    count[j in range(9)] = sum(1 for i if key[i] == j)
    most[j in range(9)] = max(x[i] for i if key[i] == j)
    bins[i] = int(x[i])
    output count, most, bins
    total[j in range(9)] = sum(x[i] for i if key[i] == j)
    return total[j]
"""
random = np.random.default_rng(0)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--specs") // 2))


def kernels(f):
    (call,) = f._calls.values()
    return compiler.lower(f.provider.spec, f.signature, call.built.variant)[0][0].kernels


def tables(f):
    return [b for kernel in kernels(f) for b in kernel.written("table", "partial") if b.dims]


def test_random_histograms(seed, cpu, monkeypatch):
    text, arguments, layout = histogram_case(seed)
    print(text, layout)
    monkeypatch.setattr(binding, "choose_layout", lambda *_: layout)
    cpu.agrees(lossc.compile(text).f, **arguments, wrt=("x", "t"))


@pytest.mark.parametrize(("rows", "classes"), [(5, 300), (200, 30)])
def test_a_rows_histogram_never_goes_to_memory(rows, classes, cpu):
    f, x = lossc.compile(TEXT).groups, random.normal(size=(rows, classes)).astype("f")
    cpu.agrees(f, x, np.arange(classes) % 7, random.random((rows, 7), "f"))
    assert not tables(f)
    assert sum(bool(kernel.outer) for kernel in kernels(f)) == 1


def test_the_gradient_of_many_picks_needs_no_table(cpu):
    f, x = lossc.compile(TEXT).reordered, random.normal(size=(6, 200))
    order = random.integers(200, size=(6, 150))
    wanted = cpu.agrees(f, x, order)
    assert not tables(f)
    assert_close(f.value_and_grad(x, order, out=x), wanted)


def test_tasks_share_a_lone_rows_picks():
    f, x = lossc.compile(TEXT).reordered, np.zeros((1, 2**16), "f")
    _, gradient = f.value_and_grad(x, np.arange(2**16)[None])
    np.testing.assert_allclose(gradient, 2.0**-16, 1e-6)
    assert tables(f)


def test_one_cell_of_each_row_is_a_filtered_fold(backend):
    x, word = 50 * random.normal(size=(4, 200)), random.integers(9, size=(4, 200))
    f, is_copied = lossc.compile(TEXT).copied, word == np.arange(4)[:, None]
    whole, part = (np.logaddexp.reduce(z, 1) for z in (x, np.where(is_copied, x, -np.inf)))
    slope = np.exp(x - whole[:, None]) - np.exp(np.where(is_copied, x - part[:, None], -np.inf))
    found = backend(f.value_and_grad, x, word, np.arange(4), reduction="sum")
    assert_close(found, ((whole - part).sum(), slope))
    assert not tables(f)


def test_a_function_of_a_cell_is_computed_once_for_the_cell(cpu):
    f = lossc.compile(TEXT).lists
    cpu.agrees(f, random.normal(size=500), np.sort(random.integers(-1, 6, size=500)), count=5)
    along_elements = (k for k in kernels(f) if k.outer and k.outer[0].name.startswith("n"))
    steps = [s.op for k in along_elements for s in ir.walk(k.body) if isinstance(s, ir.Let)]
    assert "sub" in steps
    assert "exp" not in steps


@pytest.mark.optimised
@pytest.mark.parametrize("run", [1, 31, 64, 500])
def test_runs_of_equal_keys(run, cpu):
    key = (np.arange(1500) // run) % 11 - 1
    key[700], key[1100] = 2**40 + key[700], -(2**63)
    x = (random.normal(size=1500) * 9).astype("f")
    x[[5, 900]] = 2.0**31, -(2.0**40)
    cpu.agrees(
        lossc.compile(TEXT).tally, x, key, method="__call__", outputs=("count", "most", "bins")
    )


def test_few_elements_do_not_pay_for_a_function_of_many_cells(cpu):
    f = lossc.compile(TEXT).lists
    cpu.agrees(f, random.normal(size=50), random.integers(900, size=50), count=900)
    assert all(table.role == "partial" for table in tables(f))


def test_columns_get_no_bins_of_their_own(cpu):
    f = lossc.compile("loss f(v: float[V, D], e: int[E]):\n return v[e[i], d] ** 2").f
    cpu.agrees(f, random.normal(size=(300, 20)), random.integers(300, size=200))
    assert not any(kernel.written("bins") for kernel in kernels(f))


@pytest.mark.parametrize(("labels", "wanted"), [([2, 0, 2], [1, 0, 1]), ([], [-np.inf] * 3)])
def test_any_match_in_a_list_is_a_histogram(labels, wanted):
    f = lossc.compile("op f(x: float[V], y: int[K]):\n return x[v] * max(y[k] == v for k)").f
    np.testing.assert_array_equal(f(np.ones(3), np.array(labels, int)), wanted)
    assert f.signature.histograms
