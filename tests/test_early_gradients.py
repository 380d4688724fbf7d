"""A reduced head takes three products, also beside outputs and under torch.compile."""

import numpy as np
import pytest
import torch
from backends import assert_close

from lossc import losses
from lossc.torch.arrays import _Algebra

N, H, V = 40, 6, 50
ONE = N * H * V


@pytest.fixture
def multiplied(monkeypatch):
    sizes, native = [], _Algebra.native

    def counting(self, a, b, *rest):
        sizes.append(a.numel() * b.shape[-1])
        return native(self, a, b, *rest)

    monkeypatch.setattr(_Algebra, "native", counting)
    return sizes


def head():
    torch.manual_seed(0)
    leaves = (torch.randn(rows, H, dtype=torch.float64, requires_grad=True) for rows in (N, V))
    return *leaves, torch.randint(V, (N,))


def unfused(hidden, weight, target):
    return torch.nn.functional.cross_entropy(hidden @ weight.T, target)


@pytest.mark.parametrize("ignored", [0, 30])
def test_an_output_without_a_gradient_costs_only_its_own_rows(ignored, multiplied):
    hidden, weight, target = head()
    target[torch.randperm(N)[:ignored]] = -100
    value, outputs = losses.linear_cross_entropy(hidden, weight, target, outputs="accuracy")
    found = torch.autograd.grad(3 * value + outputs["accuracy"].sum(), (hidden, weight))
    assert sum(multiplied) == ONE + 2 * ONE * (N - ignored) // N
    wanted = torch.autograd.grad(3 * unfused(hidden, weight, target), (hidden, weight))
    torch.testing.assert_close(found, wanted)
    assert torch.equal(outputs["accuracy"], ((hidden @ weight.T).argmax(1) == target).double())


@pytest.mark.parametrize("kept", [0, 1, 13, 39])
def test_chunks_of_rows_with_and_without_gradients(kept, cpu):
    hidden, weight, target = (x.detach().numpy() for x in head())
    target[np.random.default_rng(0).permutation(N)[kept:]] = -100
    options = {"wrt": ("hidden", "weight"), "outputs": "lse", "memory_budget": 8000}
    value, gradients, _ = cpu.agrees(losses.linear_cross_entropy, hidden, weight, target, **options)
    hidden[target < 0] = np.nan
    assert_close(
        losses.linear_cross_entropy.value_and_grad(hidden, weight, target, **options)[:2],
        (value, gradients),
    )


def test_a_compiled_head_takes_three_products(multiplied):
    def step(*arrays):
        value, outputs = losses.linear_cross_entropy(*arrays, outputs="accuracy")
        return 3 * value, outputs["accuracy"]

    hidden, weight, _ = arrays = head()
    value, _ = torch.compile(step, backend="aot_eager", fullgraph=True)(*arrays)
    found = torch.autograd.grad(value, (hidden, weight))
    assert sum(multiplied) == 3 * ONE
    torch.testing.assert_close(found, torch.autograd.grad(3 * unfused(*arrays), (hidden, weight)))


def test_a_compiled_heads_second_derivative():
    def curvature(f):
        (slope,) = torch.autograd.grad(f(*arrays), hidden, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    hidden, weight, _ = arrays = head()
    compiled = torch.compile(lambda *a: losses.linear_cross_entropy(*a), backend="eager")
    torch.testing.assert_close(curvature(compiled), curvature(unfused))
