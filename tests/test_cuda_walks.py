"""Loops in which a CUDA thread walks on alone: loads in batches, and a long scan's carries."""

import numpy as np
import pytest
from backends import assert_close

import lossc
from lossc import losses
from lossc.runtime import binding, teams
from lossc.runtime.variant import Layout

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("rows", [1, 7, 8, 9, 43])
def test_a_walk_down_columns_ends_within_a_batch_or_with_it(rows, cuda, monkeypatch):
    monkeypatch.setattr(binding, "choose_layout", lambda _, name, *rest: Layout((name, 1)))
    f, x = lossc.load("cumsum").cumsum, RANDOM.standard_normal((rows, 45), "f")
    assert_close(cuda(f, x, axis=0), x.astype(float).cumsum(0))
    assert_close(cuda(f, x, axis=0, reverse=True), x[::-1].astype(float).cumsum(0)[::-1])


def test_a_batch_of_classes_is_overwritten_by_its_gradient(cuda):
    x, y = RANDOM.standard_normal((2, 43, 70), "f"), RANDOM.integers(43, size=(2, 70))
    logits = cuda.send(x.copy())
    found = losses.cross_entropy.value_and_grad(logits, cuda.send(y), axis=1, out=logits)
    assert_close(cuda.fetch(found), losses.cross_entropy.value_and_grad(x.astype(float), y, axis=1))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("tasks", [3, 37, 270])  # one thread; part of a warp; more than a warp
def test_tasks_hand_on_the_carries_of_a_long_scan(tasks, reverse, cuda, monkeypatch):
    monkeypatch.setattr(binding, "choose_layout", lambda _, name, *rest: Layout((name, 1), (1,)))
    monkeypatch.setattr(teams, "_STEPS_A_THREAD", 1)
    monkeypatch.setattr(teams, "_TASKS_A_PROCESSOR", tasks)
    f, x = lossc.load("cumsum").cumsum, RANDOM.integers(-9, 9, (1, tasks * 2048 - 5))
    way = slice(None, None, -1 if reverse else 1)
    np.testing.assert_array_equal(cuda(f, x, reverse=reverse), x[:, way].cumsum(1)[:, way])
    (call,) = f._calls.values()
    assert max(call.bound.launch.launches.slots) == tasks
