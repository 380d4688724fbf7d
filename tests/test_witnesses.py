"""Checking labels keeps a scan, a sort or a top-k linear, and finds the same bad label."""

import re

import numpy as np
import pytest

import lossc
from lossc import compiler
from lossc.ir.indexing import reduce
from lossc.passes import witnesses
from lossc.runtime import layout
from lossc.runtime.variant import Layout
from lossc.schedule.loops import Loop, walk
from lossc.tools import variants

SPEC = """
loss f(x: float[B, K, C], y: int[B, K], t: float[B, K], m: bool[B, K], asks: bool[B, K]):
    own[b, i] = logsumexp(x[b, i, c] for c) - x[b, i, y[b, i]]
    found[b, i in K] = {}
    return found[b, i] * x[b, i, 0] where asks[b, i]
"""
ABOVE = "own[b, j] > own[b, i]"
FOLDS = {
    "drawdown": "max(own[b, j] - own[b, i] for j if j <= i and m[b, j])",
    "discounted": "sum(0.9 ** (j - i) * own[b, j] * own[b, i] for j if j > i and m[b, j])",
    "by its lag": "sum(0.9 ** d * own[b, i + d] for d in K if i + d < K)",
    "risk set": "log(sum(exp(own[b, j] - own[b, i]) for j if t[b, j] >= t[b, i]))",
    "rank among some": f"sum(1 for j if m[b, j] and {ABOVE})",
    "stable rank": f"sum(1 for j if m[b, j] and ({ABOVE} or own[b, j] == own[b, i] and j < i))",
    "hard negatives": f"sum(1 for j if m[b, j] and {ABOVE}) < 3 * sum(t[b, j] > 0 for j)",
    "top of the others": f"sum(1 for j if j != i and {ABOVE}) < 3",
    "group": "sum(t[b, j] * own[b, i] for j if m[b, j] and t[b, j] == t[b, i])",
}


def has_nested_loops(f, dim, target="c"):
    """True if some loop along the dimension runs within another, though it is long."""
    long = Layout(variants.layouts(f.signature)[0].lanes, sorted_dims=(dim,))
    variant = variants.variant(f.signature, variants.Wish(target), layout=long)

    def loops(body):
        along = (s for s in walk(body) if isinstance(s, Loop))
        return [s for s in along if getattr(s.counter.size, "name", "") == dim]

    schedules = compiler.lower(f.provider.spec, f.signature, variant)[0]
    return any(loops(o.body) for s in schedules for k in s.kernels for o in loops(k.body))


@pytest.mark.parametrize("target", ["c", "cuda"])
@pytest.mark.parametrize("name", FOLDS)
def test_no_check_visits_each_pair(name, target):
    assert not has_nested_loops(lossc.compile(SPEC.format(FOLDS[name])).f, "K", target)


def test_a_fold_over_pairs_does():
    assert has_nested_loops(lossc.compile(SPEC.format("sum(tanh(t[b, j] - t[b, i]) for j)")).f, "K")


def culprit(call, *arguments):
    try:
        call(*arguments)
    except lossc.InputError as error:
        return re.match(r"y\[\d+, \d+\] is 7", str(error))[0]


@pytest.mark.parametrize("name", FOLDS)
@pytest.mark.in_turns
def test_the_first_bad_label_that_is_read(name, backend, monkeypatch):
    random, text = np.random.default_rng(0), SPEC.format(FOLDS[name])

    def arguments():
        y = random.choice([0, 1, 2, 7], (2, 4), p=[0.3, 0.3, 0.25, 0.15])
        times = random.integers(3, size=y.shape) * 1.0
        return random.normal(size=(2, 4, 3)), y, times, *(random.random((2, *y.shape)) < 0.3)

    calls = [arguments() for _ in range(40)]
    with monkeypatch.context() as patch:
        patch.setattr(witnesses, "_parts", lambda witness: [witness])
        patch.setattr(witnesses, "_least", lambda over, witness: reduce("min", over, witness))
        plain = lossc.compile("# cached apart from the real one" + text).f
        wanted = [culprit(plain, *each) for each in calls]
    monkeypatch.setattr(layout, "_WORTH_SORTING", range(100))
    for limit in ("_PAIRS_WORTH_LAUNCHES", "_WORTH_CUTTING_ON_CPU", "_WORTH_CUTTING_ON_GPU"):
        monkeypatch.setattr(layout, limit, 0)
    f = lossc.compile(text).f
    assert [culprit(backend, f, *each) for each in calls] == wanted
    assert 5 < wanted.count(None) < 35


def test_an_edge_counts_at_both_its_ends_without_a_visit_to_each_vertex(backend):
    f = lossc.compile("""
        op f(w: float[E], ends: int[E, 2], x: float[V]):
            around[v in V] = sum(w[e] * x[ends[e, 0]] for e if ends[e, 0] == v or ends[e, 1] == v)
            return around[v]
    """).f
    variant = variants.variant(f.signature, variants.Wish())
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    assert all(len(kernel.outer) + len(kernel.inner_loops) < 2 for kernel in schedule.kernels)
    w, ends = np.array([1.0, 2, 4]), np.array([[0, 1], [1, 1], [2, 0]])
    value, slope = backend(f.value_and_grad, w, ends, np.ones(3))
    assert (value.tolist(), slope.tolist()) == ([5, 3, 4], [2, 1, 2])


@pytest.mark.parametrize(
    ("read", "is_checked"),
    [
        ("x[t + 1] if t < T - 1", False),
        ("x[t - 1] if t > 0", False),
        ("x[t + 2] if t < T - 1", True),
        ("x[t - 1] if t >= 0", True),
    ],
)
def test_a_read_that_its_condition_keeps_in_range_has_no_check(read, is_checked):
    f = lossc.compile(f"op f(x: float[T]):\n    y[t in T] = {read} else 0\n    return y[t]").f
    variant = variants.variant(f.signature, variants.Wish())
    assert (
        bool(compiler.assemble(f.provider.spec, f.signature, variant).program.checks) == is_checked
    )
