"""A chain of stencils, as in an image pyramid or a PDE's steps, costs what its links do."""

import numpy as np
import pytest
from backends import assert_close, schedule_of

import lossc
from lossc import compiler
from lossc.passes import stencils
from lossc.schedule.loops import walk
from lossc.tools import variants
from lossc.tools.reference import Reference

STEPS = {
    "pyramid": "{new}[b, i in range(T // {span})] = ({u}[b, 2 * i] + sin({u}[b, 2 * i + 1])) / 2",
    "inner": "{new}[b, i in range(T - 2 * {k})] = {u}[b, i] * {u}[b, i + 2] - {u}[b, i + 1]",
    "clamped": "{new}[b, i] = {u}[b, i] + ({u}[b, min(i + 1, T - 1)] - {u}[b, max(i - 1, 0)]) ** 2",
    "periodic": "{new}[b, i] = {u}[b, i] - {u}[b, (i + 1) % T] * {u}[b, (i - 1) % T]",
    "padded": "{new}[b, i] = {u}[b, i] / 2 + (tanh({u}[b, i + 1]) if i + 1 < T else 0)",
}


def chain(step, depth):
    lines = [step.format(new=f"u{k + 1}", u=f"u{k}", k=k + 1, span=2 << k) for k in range(depth)]
    return lossc.compile(
        "loss f(u0: float[B, T]):\n    "
        + "\n    ".join([*lines, f"return sum(u{depth}[b, i] ** 2 for i)"])
    ).f


def statements(f):
    variant = variants.variant(f.signature, variants.Wish())
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    return sum(1 for kernel in schedule.kernels for _ in walk(kernel.body))


@pytest.mark.parametrize("name", STEPS)
def test_twice_the_steps_are_at_most_four_times_the_code(name):
    assert statements(chain(STEPS[name], 16)) < 4 * statements(chain(STEPS[name], 8))


@pytest.mark.in_turns
@pytest.mark.parametrize("name", STEPS)
def test_tables_change_no_result(name, backend, monkeypatch):
    x = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 70))
    monkeypatch.setattr(stencils, "_MOST_READS", 8)
    found = backend(chain(STEPS[name], 5).value_and_grad, x)
    monkeypatch.setattr(stencils, "_are_too_many", lambda _: False)
    assert_close(found, Reference.of(chain(STEPS[name], 5)).value_and_grad(x))


LABELLED = """
op f(x: float[N], y: int[T], m: bool[T]):
    rises[t in range(T - 1)] = x[y[t + 1]] > x[y[t]]
    runs[t in range(T - 5)] = rises[t] + rises[t + 1] + rises[t + 2] + rises[t + 3] + rises[t + {}]
    return runs[t] if m[0] or t < 2 else -1
"""


def test_a_stored_read_is_checked_where_it_is_used_and_nowhere_else(monkeypatch):
    monkeypatch.setattr(stencils, "_MOST_READS", 8)
    x, y, m = np.arange(4.0), np.array([0, 1, 2, 1, 2, 3, 0, 0, 0, 9]), np.zeros(10, bool)
    f = lossc.compile(LABELLED.format(4)).f
    assert f(x, y, m).tolist() == [4, 3, -1, -1, -1]
    with pytest.raises(lossc.InputError, match=r"y\[9\].*9"):
        f(x, y, ~m)
    with pytest.raises(lossc.InputError, match="a subscript of 'rises'"):
        lossc.compile(LABELLED.format(5)).f(x, y % 4, ~m)


def has_tables(f):
    variant = variants.variant(f.signature, variants.Wish())
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    return any(kernel.written("table") for kernel in schedule.kernels)


def test_a_short_chain_needs_no_table():
    assert not has_tables(chain(STEPS["inner"], 3))


def test_no_table_is_made_of_all_pairs(monkeypatch):
    monkeypatch.setattr(stencils, "_MOST_READS", 0)
    f = lossc.compile("""
        loss f(x: float[N]):
            gap[i, j] = abs(x[i] - x[j])
            return sum(gap[i, i + 1] * gap[i, i + 2] for i in range(N - 2))
    """).f
    assert not has_tables(f)


def test_a_function_of_a_stored_stencil_is_still_stabilised(monkeypatch):
    monkeypatch.setattr(stencils, "_MOST_READS", 0)
    f = lossc.compile("""
        loss f(x: float[T]):
            p[t in range(T - 1)] = sigmoid(x[t + 1] - x[t])
            return -sum(p[t] * log(1 - p[t + 1]) for t in range(T - 2))
    """).f
    assert has_tables(f)
    assert f(np.array([0, 0, 30], np.float32)) == pytest.approx(15)


def test_strided_taps_within_rows_store_nothing(cpu):
    f = lossc.compile("""
        loss f(x: float[B, W]):
            return sum(abs(x[b, 2 * j] - x[b, j]) for j in range(W // 2))
    """).f
    cpu.agrees(f, np.random.default_rng(0).normal(size=(3, 300)))
    tables = [table for k in schedule_of(f).kernels for table in k.written("partial", "table")]
    assert all(len(table.dims) < 2 for table in tables)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_differences_at_several_scales_are_added_to_the_gradient_in_place(dtype, cpu):
    scale = "mean((x[{0} * i + {0}, {0} * j] - x[{0} * i, {0} * j + 1]) ** 2 for {1})"
    ranges = "i in range((H - 1) // {0}), j in range(W // {0})"
    scales = " - ".join(scale.format(step, ranges.format(step)) for step in (2, 3))
    f = lossc.compile(f"loss f(x: float[H, W]):\n    return {scales} + sum(x[i, j] for i, j)\n").f
    x = np.random.default_rng(0).normal(size=(9, 131)).astype(dtype)
    wanted = cpu.agrees(f, x)
    sums = [table for kernel in schedule_of(f).kernels for table in kernel.written("partial")]
    assert any(len(table.dims) == 2 for table in sums) == (dtype == "float16")  # it rounds once
    assert_close(f.value_and_grad(x, out=x), wanted)
