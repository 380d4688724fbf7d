"""Iterations that a spec unrolls, small matrices and vectors of a few coordinates take no detour."""

import numpy as np
import pytest

import lossc
from lossc import compiler
from lossc.ir import indexing
from lossc.ir.nodes import Const, Load, postorder
from lossc.tools import variants


def bisection(steps):
    lines = ["low0[n] = max(x[n, c] for c) - 1"]
    for k in range(steps):
        middle = f"low{k}[n] + {0.5 ** (k + 1)}"
        mass = f"sum(relu(x[n, c] - ({middle})) for c)"
        lines.append(f"low{k + 1}[n] = {middle} if {mass} >= 1 else low{k}[n]")
    return "op f(x: float[N, C]):\n    " + "\n    ".join([*lines, f"return low{steps}[n]"])


def test_a_fold_is_renamed_once_however_many_steps_reach_it(monkeypatch):
    made, reduce = [], indexing.reduce
    monkeypatch.setattr(indexing, "reduce", lambda *args: made.append(1) or reduce(*args))
    f = lossc.compile(bisection(16)).f
    np.testing.assert_allclose(f([[0.3, 0.4, -2]]), [-0.15], atol=2**-16)
    assert len(made) < 1000


MIX = """
loss f(x: float[N, C], mix: float[K, C]):
    return sin(sum(x[n, c] * mix[k, c] for c))
"""


@pytest.mark.parametrize(
    ("rows", "channels", "more", "is_fused"),
    [(5000, 3, {}, True), (5000, 12, {}, False), (5000, 3, {"memory_budget": 2**24}, False)],
)
def test_a_few_channels_are_mixed_in_loops(rows, channels, more, is_fused, cpu, products):
    x, mix = map(np.random.default_rng(0).standard_normal, [(rows, channels), (channels, channels)])
    cpu.agrees(lossc.compile(MIX).f, x, mix, wrt=("x", "mix"), **more)
    assert bool(products) != is_fused


def test_a_package_compiles_no_loops_for_that(monkeypatch, products):
    f = lossc.compile(MIX).f
    monkeypatch.setattr(f.provider, "is_a_package", True)
    assert f(np.ones((5000, 3)), np.eye(3)) == pytest.approx(np.sin(1))
    assert products


def test_many_small_products_together_are_worth_the_library(products):
    squares = [f"m{k + 1}[i, j] = sum(m{k}[i, l] * m{k}[l, j] for l)" for k in range(4)]
    text = "op f(m0: float[D, D]):\n    " + "\n    ".join([*squares, "return sum(m4[i, i] for i)"])
    value, slope = lossc.compile(text).f.value_and_grad(np.eye(100))
    np.testing.assert_allclose(slope, 16 * np.eye(100))
    assert value == 100
    assert products


ROTATION = """
loss f(a: float[N, 3], b: float[N, 3]):
    cross[n, k in range(3)] = a[n, (k + 1) % 3] * b[n, (k + 2) % 3] - a[n, (k + 2) % 3] * b[n, (k + 1) % 3]
    turn[n, i in range(3), j in range(3)] = (
        0 if i == j else a[n, 3 - i - j] * (-1 if (j - i) % 3 == 1 else 1)
    )
    return sum(b[n, i] * turn[n, i, j] * cross[n, j] for i in range(3), j in range(3))
"""


def test_shuffled_coordinates_are_read_at_constant_places(backend):
    f = lossc.compile(ROTATION).f
    program = compiler.assemble(
        f.provider.spec, f.signature, variants.variant(f.signature, variants.Wish())
    ).program
    reads = [n for n in postorder([program.results["$value"].node]) if isinstance(n, Load)]
    assert {type(read.subscripts[1]) for read in reads} == {Const}
    a, b = np.random.default_rng(0).standard_normal((2, 40, 3))
    value, slope = backend(f.value_and_grad, a, b, reduction="none")
    np.testing.assert_allclose(value, -(np.cross(a, b) ** 2).sum(1))
    np.testing.assert_allclose(slope, -2 * np.cross(b, np.cross(a, b)))


def test_a_sum_of_a_few_exponentials_keeps_its_range():
    f = lossc.compile("""
        op f(x: float[4]):
            mixed[i in range(4)] = log(sum(exp(x[k] - x[j]) for k, j if k != j and k != i))
            return mixed[i]
    """).f
    np.testing.assert_allclose(f(np.float32([120, 0, 0, 0]))[1:], 120 + np.log(3), 1e-6)


def test_a_filter_of_many_alternatives_is_not_taken_apart(monkeypatch):
    tried, histogram = [], indexing._Filtered.as_histogram
    monkeypatch.setattr(
        indexing._Filtered, "as_histogram", lambda own: tried.append(1) or histogram(own)
    )
    clauses = " and ".join(f"(x[j] > x[i] + {k} or x[j] < -{k})" for k in range(6))
    f = lossc.compile(f"op f(x: float[N]):\n    return sum(x[j] for j if {clauses}) * x[i]").f
    assert f([1.0, 9.0]).tolist() == [9, 0]
    assert len(tried) < 100
