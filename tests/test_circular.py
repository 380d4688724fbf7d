"""Circular shifts, as at periodic boundaries, against `torch.roll`."""

import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc import compiler
from lossc.schedule import loops as ir
from lossc.tools import variants

CASES = {
    "x[h, (w + s) % W]": lambda x, s, t: x.roll(-s, 1),
    "x[(h - 1) % H, (w - s) % W] * x[h, (w + W + 1) % W]": (
        lambda x, s, t: x.roll((1, s), (0, 1)) * x.roll(-1, 1)
    ),
    "step[h, (w + s) % W] - step[h, w]": (
        lambda x, s, t: (x.roll(-1, 1) - x).roll(-s, 1) - (x.roll(-1, 1) - x)
    ),
    "x[h, (w + t[h]) % W]": lambda x, s, t: torch.stack([*map(torch.roll, x, (-t).tolist())]),
    "max(x[(h + s) % H, v] for v)": lambda x, s, t: x.roll(-s, 0).amax(1, keepdim=True),
}


def loss_of(term):
    return lossc.compile(f"""
        loss f(x: float[H, W], t: int[H], s: int):
            step[h, w] = x[h, (w + 1) % W] - x[h, w]
            return sin({term}) * x[h, w]
    """).f


@pytest.mark.parametrize("term", CASES)
def test_value_and_gradient(term, backend):
    f, random = loss_of(term), np.random.default_rng(0)
    x, t = random.normal(size=(5, 131)), random.integers(-300, 300, size=5)
    for shift in (0, 3, -70, 131, 400):
        leaf = torch.tensor(x, requires_grad=True)
        value = (CASES[term](leaf, shift, t).sin() * leaf).mean()
        wanted = value.item(), torch.autograd.grad(value, leaf)[0].numpy()
        assert_close(backend(f.value_and_grad, x, t, s=shift), wanted)


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_it_takes_no_gather_and_no_scatter(target):
    f = loss_of("step[h, (w + s) % W]")
    variant = variants.variant(f.signature, variants.Wish(target))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    steps = [s for kernel in schedule.kernels for s in ir.walk(kernel.body)]
    accesses = [s.access for s in steps if isinstance(s, ir.Read | ir.Write)]
    assert not any(access.is_gather or access.buffer.is_scattered for access in accesses)
