"""Stencils, pools and sliding windows, whose cost must follow the window and not the dimension."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import assert_close

import lossc
from lossc import compiler
from lossc.ir.nodes import Reduce, postorder
from lossc.ir.printer import show
from lossc.passes.formulas import to_formula
from lossc.runtime.formula import evaluate
from lossc.tools import variants


def band(reach):
    t = torch.arange(45)
    return reach(t[:, None] - t)


CASES = {
    "box": (
        "m[i in range(H - 2), j in range(W - 2)]"
        " = mean(x[i + u, j + v] for u in range(3), v in range(3))",
        lambda x, r: F.avg_pool2d(x[None], 3, 1),
    ),
    "pool": (
        "m[i in range(H // 2), j in range(W // 2)]"
        " = max(x[2 * i + u, 2 * j + v] for u in range(2), v in range(2))",
        lambda x, r: F.max_pool2d(x[None], 2),
    ),
    "overlapping pool": (
        "m[i, j in range((W - 3) // 2 + 1)] = mean(x[i, 2 * j + v] for v in range(3))",
        lambda x, r: F.avg_pool1d(x, 3, 2),
    ),
    "pool of any size": (
        "m[i, j in range(W // r)] = mean(x[i, r * j + v] for v in range(r))",
        lambda x, r: F.avg_pool1d(x, r),
    ),
    "trailing": (
        "m[i, j in W] = sum(x[i, k] for k if j - 8 < k <= j)",
        lambda x, r: x @ band(lambda gap: (gap >= 0) & (gap < 8)).T.double(),
    ),
    "clipped": (
        "m[i, j in W] = sum(x[i, k] for k if max(0, j - 5) <= k < min(j + 3, W))",
        lambda x, r: x @ band(lambda gap: (gap > -3) & (gap <= 5)).T.double(),
    ),
    "nearby": (
        "m[i, j in W] = log(sum(exp(x[i, k]) for k if abs(k - j) <= r))",
        lambda x, r: (x.exp() @ band(lambda gap: gap.abs() <= r).double()).log(),
    ),
}


def loss_of(name):
    header = "loss f(x: float[H, W], r: int = 3):"
    return lossc.compile(f"{header}\n    {CASES[name][0]}\n    return sin(m[i, j])\n").f


def check(backend, name, r):
    x = np.random.default_rng(0).normal(size=(7, 45))
    leaf = torch.tensor(x, requires_grad=True)
    value = CASES[name][1](leaf, r).sin().mean()
    wanted = value.item(), torch.autograd.grad(value, leaf)[0].numpy()
    assert_close(backend(loss_of(name).value_and_grad, x, r=r), wanted)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.in_turns
def test_a_window_agrees_with_pytorch(backend, name):
    check(backend, name, 4)


@pytest.mark.parametrize("reach", [0, 44, 10**9, 2**63 - 1])
def test_a_window_may_be_wider_than_its_dimension(cpu, reach):
    check(cpu, "nearby", reach)


@pytest.mark.parametrize("name", CASES)
def test_no_element_folds_over_a_whole_dimension(name):
    f = loss_of(name)
    variant = variants.variant(f.signature, variants.Wish(), baked=[])
    program = compiler.assemble(f.provider.spec, f.signature, variant).program
    folds = [node for node in postorder(program.roots) if isinstance(node, Reduce) and node.free]
    assert folds
    for size in (index.size for fold in folds for index in fold.over):
        assert evaluate(to_formula(size), {"H": 1000, "W": 1000, "r": 4}) < 10


def over_a_log_softmax(definition):
    return lossc.compile(f"""
loss f(x: float[H, W], r: int = 2):
    share[i, k] = x[i, k] - logsumexp(x[i, q] for q)
    {definition}
    return m[i, j]
""").f


def test_the_highest_of_a_window_gets_its_gradient(cpu):
    f = over_a_log_softmax("m[i, j in range(W - 4)] = max(share[i, j + u] for u in range(5))")
    cpu.agrees(f, np.random.default_rng(0).normal(size=(64, 40)))


@pytest.mark.parametrize("term", ["x", "share"])
def test_a_windows_logsumexp_keeps_its_digits_under_an_offset(term):
    f = over_a_log_softmax(f"m[i, j in W] = logsumexp({term}[i, k] for k if abs(k - j) <= 2)")
    x = np.random.default_rng(0).integers(-16, 16, (4, 40)).astype(np.float32) / 8
    assert_close(f.value_and_grad(x + 10**6)[1], f.value_and_grad(x)[1])


def test_a_window_that_slides_backwards_has_a_hessian(cpu):
    f = over_a_log_softmax("m[i, j in W] = sum(x[i, k] for k if abs(k - (W - 1 - j)) <= r) ** 2")
    cpu.agrees(f, np.random.default_rng(0).normal(size=(2, 7)), method="grad_and_hessian")


@pytest.mark.parametrize(
    ("entry", "shapes"),
    [
        ("sum(w[0, u] * x[b, i, 7 * j + u] for u)", [(2, 3, 40), (2, 3, 4), (1, 19)]),
        ("sum(x[b, i, 150 * j + u] for u in range(300))", [(2, 3, 750), (2, 3, 4), (1, 1)]),
        ("logsumexp(w[0, u] * x[b, i, L * j + u] for u)", [(2, 3, 80), (2, 3, 4), (1, 19)]),
        ("sum(w[0, u] * x[b, i, j + 2 * u] for u in range(3))", [(2, 3, 44), (2, 3, 40), (1, 3)]),
        ("sum(w[u, v] * x[b, i + u, j + v] for u, v)", [(2, 9, 40), (2, 7, 37), (3, 4)]),
    ],
)
def test_windows_whose_count_has_a_name_of_its_own(entry, shapes, backend):
    f = lossc.compile(f"""
        loss f(x: float[B, {"H" if "i + u" in entry else "P"}, W], t: float[B, P, Q], w: float[K, L]):
            return ({entry} - t[b, i, j]) ** 2
    """).f
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    backend.agrees(f, *arrays)
    (call,) = f._calls.values()
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, call.built.variant)
    inner = {show(loop.counter.size) for kernel in schedule.kernels for loop in kernel.inner_loops}
    assert inner.isdisjoint("PQ")


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize(("places", "taps"), [(3, 200), (200, 3)])
def test_the_gradient_folds_over_whichever_is_shorter(places, taps, step, cpu):
    f = lossc.compile(f"""
        loss f(x: float[S], t: float[P], w: float[K]):
            return (sum(w[u] * x[{step} * p + u] for u) - t[p]) ** 2
    """).f
    arrays = (np.random.default_rng(0).normal(size=n) for n in (step * places + taps, places, taps))
    cpu.agrees(f, *arrays)
    (call,) = f._calls.values()
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, call.built.variant)
    (writer,) = (k for k in schedule.kernels if k.outer and show(k.outer[-1].size) == "S")
    assert all(evaluate(to_formula(s.counter.size), call.values) <= 3 for s in writer.inner_loops)
