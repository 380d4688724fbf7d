"""Windows that overlap share their lines' sums, their costly terms and their neighbours' loads."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import assert_close

import lossc
from lossc import compiler
from lossc.ir.nodes import Apply, Load, Reduce, postorder
from lossc.ir.primitives import PRIMITIVES
from lossc.tools import variants

SPEC = """
loss f(x: float[H, W], g: float[K], s: float = 1.5):
    bell[u in K, v in K] = exp(-((u - (K - 1) / 2) ** 2 + (v - (K - 1) / 2) ** 2) / (2 * s ** 2))
    normal[u, v] = bell[u, v] / sum(bell[p, q] for p, q)
    m[i in range(H - K + 1), j in range(W - K + 1)] = {}
    return m[i, j] ** 2
"""
BLURS = {
    "outer product": "sum(g[u] * g[v] * sigmoid(x[i + u, j + v]) for u, v)",
    "gaussian": "sum(normal[u, v] * x[i + u, j + v] for u, v)",
    "box": "mean(x[p, q] ** 2 for p, q if abs(p - i) <= 4 and abs(q - j) <= 4)",
}


def folds_for_each_element(formula):
    f = lossc.compile(SPEC.format(formula)).f
    variant = variants.variant(f.signature, variants.Wish())
    nodes = postorder(compiler.assemble(f.provider.spec, f.signature, variant).program.roots)
    return [node for node in nodes if isinstance(node, Reduce) and len(node.free) > 1]


@pytest.mark.parametrize("name", BLURS)
def test_a_blur_takes_one_dimension_at_a_time(name):
    assert {len(fold.over) for fold in folds_for_each_element(BLURS[name])} == {1}


@pytest.mark.parametrize("fold", ["sum", "max"])
def test_no_window_computes_a_costly_function(fold):
    formula = f"{fold}(cos(u * v) * sigmoid(x[i + u, j + v]) for u in K, v in K)"
    steps = {
        step.op
        for each in folds_for_each_element(formula)
        for step in postorder([each.body], lambda node: isinstance(node, Apply))
        if isinstance(step, Apply) and step.free & {*each.over}
    }
    assert "mul" in steps
    assert not any(PRIMITIVES[op].is_costly for op in steps)


@pytest.mark.parametrize("width", [1.5, 0.01])
def test_a_gaussian_agrees_with_pytorch_however_narrow(width, backend):
    x = np.random.default_rng(0).standard_normal((20, 90), "f")
    leaf = torch.tensor(x).double().requires_grad_()
    g = (-((torch.arange(6.0).double() - 2.5) ** 2) / (2 * width**2)).softmax(0)
    value = F.conv2d(leaf[None], g.outer(g)[None, None]).square().mean()
    wanted = value.item(), torch.autograd.grad(value, leaf)[0].numpy()
    f = lossc.compile(SPEC.format(BLURS["gaussian"])).f
    assert_close(backend(f.value_and_grad, x, np.ones(6, "f"), s=width), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool"])
def test_neighbours_of_any_type_and_stride(dtype):
    f = lossc.compile("""
        op f(x: float[H, W], g: float[K]):
            m[i, j in W] = sum(g[u] * x[i, j - u + 3] for u if 0 <= j - u + 3 < W)
            return m[i, j]
    """).f
    random = np.random.default_rng(0)
    x, g = random.integers(3, size=(3, 602)).astype(dtype), np.float32(random.integers(9, size=70))
    for view in (x, x[:, ::-2]):
        wanted = [np.convolve(row, g)[3 : 3 + len(row)] for row in np.float32(view)]
        np.testing.assert_array_equal(f(view, g), wanted)


def test_a_window_over_its_own_corner_is_divided_last():
    f = lossc.compile(SPEC.format("sum(g[u] * x[i + u, j + v] / x[i, j] for u, v in K)")).f
    found = [f(np.full((5, 5), x, "f"), np.full(5, 8, "f")) for x in (0, 1e-38)]
    np.testing.assert_allclose(found, [np.nan, 200**2], rtol=1e-5)


def test_a_blur_may_overwrite_its_input():
    f = lossc.compile(SPEC.format(BLURS["outer product"])).f
    x, g = np.random.default_rng(0).standard_normal((40, 200), "f"), np.ones(5, "f")
    wanted = f.value_and_grad(x, g)
    assert_close(f.value_and_grad(x, g, out=x), wanted)


def test_division_by_a_power_of_two_floors(backend):
    f = lossc.compile("op f(y: int[N]):\n    return 1000 * (y[n] // 8) + y[n] % 4\n").f
    y = np.arange(-70, 70)
    np.testing.assert_array_equal(backend(f, y), 1000 * (y // 8) + y % 4)


def test_no_window_gathers():
    formula = "sum(x[i, j + u] - x[i, clamp(int(x[i, j + u]), 0, W - 1)] for u in K)"
    for fold in (each for each in folds_for_each_element(formula) if each.kind == "float"):
        parts = postorder([fold.body], lambda node: isinstance(node, Apply))
        places = [place for read in parts if isinstance(read, Load) for place in read.subscripts]
        assert places
        assert not any(isinstance(part, Load) for part in postorder(places))
