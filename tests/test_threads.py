"""Threads keep out of each other's memory, and their number changes no bit of a result."""

import re

import numpy as np
import pytest
import torch
from backends import schedule_of

import lossc
from lossc import losses
from lossc.tools import explain, variants

OWN = lossc.compile("""
op extremes(x: float[N, C]):
    return max(x[n, c] for n) - min(x[n, c] for n) + sum(x[n, c] > 0 for n)

op peaks(x: float[N], bin: int[N], like: float[K]):
    return like[k] + max(x[n] for n if bin[n] == k)

op ranks(x: float[N, C]):
    return sum(x[n, j] for j if x[n, j] > x[n, c])

op top_of_columns(x: float[N, C]):
    return sum(x[n, c] for n if sum(x[m, c] > x[n, c] for m) < 5)
""")
random = np.random.default_rng(0)
rows, labels = random.standard_normal((3000, 300), "f"), random.integers(300, size=3000)
maps, classes = (
    random.standard_normal((3, 9, 200, 201), "f"),
    random.integers(9, size=(3, 200, 201)),
)


@pytest.fixture
def with_any_threads():
    def run(call):
        found = set()
        for threads in (1, 2, 3, 7):
            lossc.set_num_threads(threads)
            found.add(b"".join(result.tobytes() for result in call()))
        assert len(found) == 1
        return call()

    before = lossc.get_num_threads()
    yield run
    lossc.set_num_threads(before)


@pytest.mark.optimised
def test_rows_columns_and_a_long_scan(with_any_threads):
    def call():
        value, gradients = losses.cross_entropy.value_and_grad(
            rows, labels, rows[0] ** 2, wrt=("logits", "weight")
        )
        return value, *gradients, losses.cumsum(rows.ravel())

    with_any_threads(call)


def test_panels_and_sums_that_share_a_slot(with_any_threads):
    with_any_threads(lambda: losses.dice_loss.value_and_grad(maps, classes))


def test_a_task_leaves_the_other_cells_of_its_slot_alone(with_any_threads):
    x = rows.reshape(3, -1).T
    (found,) = with_any_threads(lambda: [OWN.extremes(x)])
    np.testing.assert_allclose(found, np.ptp(x, 0) + (x > 0).sum(0), 1e-6)
    kernel = schedule_of(OWN.extremes).kernels[0]
    assert len(kernel.outer) == 2
    assert [len(buffer.shared) for buffer in kernel.written("partial")] == [1, 1, 1]


@pytest.mark.parametrize("count", [3, 512, 513])
def test_bins_that_are_empty_or_not_a_number(count, with_any_threads):
    x, bins = rows.ravel().copy(), random.integers(1, count, size=rows.size)
    x[-1], wanted = np.nan, np.full(count, -np.inf, "f")
    with np.errstate(invalid="ignore"):
        np.maximum.at(wanted, bins, x)
    (found,) = with_any_threads(lambda: [OWN.peaks(x, bins, np.zeros(count, "f"))])
    np.testing.assert_array_equal(found, wanted)


def test_sorts_and_selections(with_any_threads):
    x = random.permuted(np.tile(np.arange(300, dtype="f"), (300, 1)), axis=1)
    above, top = with_any_threads(lambda: [OWN.ranks(x), OWN.top_of_columns(x.T.copy())])
    np.testing.assert_array_equal(above, (299 * 300 - x * (x + 1)) / 2)
    np.testing.assert_array_equal(top, sum(range(295, 300)))
    kernels = schedule_of(OWN.top_of_columns).kernels
    assert any(table.among for kernel in kernels for table in kernel.written("table"))


@pytest.mark.parametrize("f", [losses.dice_loss, OWN.ranks, OWN.top_of_columns])
def test_every_buffer_of_a_thread_has_a_gap(f):
    texts = (
        explain.explain(f.provider.spec, f.signature, variant, "c")
        for variant in variants.for_a_package(f.signature, variants.Wish("c"))
    )
    assert set(re.findall(r"\bthread \* (\w*)", "".join(texts))) == {"LC_SPACED"}


def test_they_flush_denormals_if_their_caller_does(with_any_threads):
    def call():
        return losses.cross_entropy.value_and_grad(30 * rows, labels)

    def has_denormals(x):
        return ((x != 0) & (abs(x) < np.finfo("f").tiny)).any()

    assert has_denormals(with_any_threads(call)[1])
    torch.set_flush_denormal(True)
    try:
        flushed = with_any_threads(call)[1]
    finally:
        torch.set_flush_denormal(False)
    assert not has_denormals(flushed)
