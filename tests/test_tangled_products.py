"""Products that are read in several ways at once, and their second derivatives."""

import importlib

import ml_dtypes
import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.cli import main
from lossc.runtime import budget, choice, sized
from lossc.runtime.arrays import library_of
from lossc.runtime.variant import VALUE, Request, gradient_name, seed_name
from lossc.tools.reference import Reference

HEADER = """\
loss f(x: float[N, D], y: float[N, D], a: int[K], b: int[K], on: bool[N]):
    z[i, j] = sum(x[i, d] * y[j, d] for d)
    lse[i] = logsumexp(z[i, j] for j)
"""
IN_CHUNKS = {
    "transposed": "sum(exp(z[i, j] - lse[i]) * z[j, i] for j)",
    "two picks": "lse[a[k]] - z[a[k], b[k]] + logsumexp(z[b[k], j] for j) - z[b[k], a[k]]",
    "shifted": "sin(z[i, j] * z[(i + 1) % N, (j + 2) % N])",
    "a pairing": "sum(abs(x[i, d] - 2 * y[j, d]) for d) * sin(sum(abs(x[j, d] - 2 * y[i, d]) for d))",
}
WHOLE = {
    "compared": "z[i, j] where z[i, j] - z[j, i] > 0",
    "its sign": "z[i, j] * sign(z[i, j] - z[j, i])",
}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(choice, "are_slight", lambda *_: False)


def loss_of(result):
    return lossc.compile(f"{HEADER}    return {result}\n").f


def arrays(n=150):
    random = np.random.default_rng(0)
    return *random.normal(size=(2, n, 4)), *random.integers(n, size=(2, 40)), np.arange(n) % 5 > 0


def stages_of(f):
    return list(f._calls.values())[-1].built.stages


@pytest.mark.parametrize("name", IN_CHUNKS)
def test_each_way_of_reading_gets_chunks_of_its_own(cpu, name, monkeypatch):
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)
    monkeypatch.setattr(budget, "_FEWEST_GOOD_ROWS", 1)
    f = loss_of(IN_CHUNKS[name])
    cpu.agrees(f, *arrays(), wrt=("x", "y"), memory_budget=90_000)  # half of the product
    assert stages_of(f)


@pytest.mark.parametrize("name", WHOLE)
def test_a_product_that_is_compared_with_itself_is_kept_whole(cpu, name):
    f = loss_of(WHOLE[name])
    cpu.agrees(f, *arrays(), wrt=("x", "y"))
    assert sum(len(step.tiles) for step in stages_of(f).steps) == 1
    with pytest.raises(lossc.InputError, match="even one row at a time needs"):
        f.value_and_grad(*arrays(), wrt=("x", "y"), memory_budget=90_000)


@pytest.mark.parametrize(
    ("n", "terms", "is_staged"), [(900, 4, False), (9, 64, False), (200, 64, True)]
)
def test_a_thin_or_small_one_takes_loops(n, terms, is_staged, monkeypatch):
    monkeypatch.setattr(choice, "are_slight", sized.are_slight)
    f, x = loss_of("z[i, j] * z[j, i]"), np.ones((n, terms))
    assert f(x, x, *arrays(n)[2:]) == terms**2
    assert bool(stages_of(f)) == is_staged


def test_one_that_is_too_large_to_keep_takes_loops(cpu, monkeypatch):
    monkeypatch.setattr(choice, "MOST_BYTES_UNASKED", 0)
    monkeypatch.setattr(budget, "_DEFAULT_ON_CPU", 90_000)
    f = loss_of(WHOLE["compared"])
    cpu.agrees(f, *arrays())
    assert not stages_of(f)


@pytest.mark.parametrize("result", ["(z[i, j] - z[j, i]) ** 2", WHOLE["its sign"]])
def test_rows_that_are_left_out_may_hold_nan(backend, result):
    x, y, *rest = arrays(12)
    x[5], y[10] = np.nan, np.nan
    f = loss_of(f"{result} where on[i] and on[j]")
    _, gradients = backend.agrees(f, x, y, *rest, wrt=("x", "y"))
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_a_package_lets_zero_win_without_a_compiler(tmp_path, monkeypatch):
    spec = tmp_path / "cyclic.loss"
    spec.write_text("""
op skew(x: float[N, D], y: float[N, D]):
    z[i, j] = sum(x[i, d] * y[j, d] for d)
    return sum((z[i, j] - z[j, i]) ** 2 for i, j)
""")
    assert main(["compile", str(spec), "-o", str(tmp_path), "--dtype", "float64"]) == 0
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "false")
    skew, (x, y, *_) = importlib.import_module("cyclic").skew, arrays(9)
    x[:, 0] = 0
    wanted = np.sum((x @ y.T - y @ x.T) ** 2)
    assert_close(skew(x, y), wanted)
    y[:, 0] = np.inf
    assert_close(skew(x, y), wanted)


def penalty_gradients(f, floats, *rest, **options):
    leaves = [torch.tensor(x).requires_grad_() for x in floats]
    slopes = torch.autograd.grad(f(*leaves, *rest, **options), leaves, create_graph=True)
    return torch.autograd.grad(sum(slope.sin().sum() for slope in slopes), leaves)


def test_a_second_derivative_keeps_the_budget_and_drops_ignored_rows():
    f = loss_of("lse[i] - z[i, i] where on[i]")
    x, y, *rest = arrays()
    rest = list(map(torch.tensor, rest))
    wanted = penalty_gradients(
        lambda x, y: -(x @ y.T).log_softmax(1).diag()[rest[2]].mean(), (x, y)
    )
    x[5] = np.nan
    found = penalty_gradients(f, (x, y), *rest, memory_budget=90_000)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16])
def test_a_second_derivative_on_a_device(cuda, dtype):
    x, y, *rest = arrays(12)
    x[5] = np.nan
    seeds = {seed_name(2, gradient_name(1, name)): np.cos(y) for name in "xy"}
    floats = {name: (array / 2).astype(dtype) for name, array in {"x": x, "y": y, **seeds}.items()}
    given = floats | dict(zip(("a", "b", "on"), rest, strict=True))
    first = Request("mean").pulled_back((VALUE,), ("x", "y"))
    request, f = first.pulled_back(first.results, ("x", "y")), loss_of("lse[i] where on[i]")

    def evaluate(f, **arrays):
        return tuple(library_of(arrays["x"]).evaluate(f, request, arrays, {}, {}))

    found, wanted = cuda(evaluate, f, **given), evaluate(Reference.of(f), **given)
    assert stages_of(f)
    assert_close(found, wanted)
