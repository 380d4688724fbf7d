"""Distances, and other sums over a function of two vectors, when there are many of each."""

import importlib

import ml_dtypes
import numpy as np
import pytest
import torch
from backends import assert_close

import lossc
from lossc.cli import main
from lossc.runtime import sized
from lossc.runtime.pairings import Pairings
from lossc.tools import variants
from lossc.tools.explain import explain
from lossc.tools.reference import Reference

TEXT = """
op distances(z: float[N, D]):
    return sqrt(sum((z[i, k] - z[j, k]) ** 2 for k))

loss nearest(x: float[N, D], codes: float[M, D], known: bool[M], power: float = 1.5):
    d[i, j] = sum(abs(x[i, k] - codes[j, k]) ** power / D for k)
    return min(d[i, j] for j if known[j])

loss centre(x: float[N, D], codes: float[M, D], y: int[N]):
    d[i, j] = sum((x[i, k] - codes[j, k]) ** 2 for k)
    return d[i, y[i]] + sum(d[i, j] for j in range(8)) + sum(d[i, i + w] for w in range(4))

op rank(x: float[N, D], codes: float[M, D], y: int[N]):
    own[i] = sum((x[i, k] - codes[y[i], k]) ** 2 for k)
    return sum(own[i] - sum((x[i, k] - codes[j, k]) ** 2 for k) > 0 for j)

loss mixture(x: float[N, D], codes: float[M, D]):
    return log(sum(exp(x[i, k] - codes[j, k]) for k))
"""
OWN = lossc.compile(TEXT)
RANDOM = np.random.default_rng(0)
X, CODES = RANDOM.normal(size=(130, 113)), RANDOM.normal(size=(600, 113))
LABELS = RANDOM.integers(600, size=130)


@pytest.fixture
def tiles(monkeypatch):
    shapes, tile = [], Pairings.tile
    monkeypatch.setattr(Pairings, "tile", lambda *a: shapes.append(a[4].shape) or tile(*a))
    return shapes


def test_near_points_far_from_the_origin_keep_their_digits(cpu, tiles, monkeypatch):
    # No second try in loops.
    monkeypatch.setattr("lossc.runtime.arrays.Library.if_finite", lambda _, x, then, *rest: then())
    z = (1000 + np.concatenate([CODES[:299], CODES[:1]]) / 10).astype("f")
    cotangent = RANDOM.normal(size=(300, 300)).astype("f")
    value, gradient = cpu.agrees(OWN.distances, z, cotangent=cotangent)
    assert value[0, -1] == value[7, 7] == 0
    assert np.isfinite(gradient).all()
    assert tiles == [(300, 300)]


def test_a_gpu_takes_them_in_squares(cuda, monkeypatch):
    monkeypatch.setattr(sized, "_LEAST_WORK_ON_GPU", 0)
    monkeypatch.setattr("lossc.runtime.pairings._DEVICE_CELLS", 200 * 37)
    f = lossc.compile(TEXT).distances
    z = np.concatenate([1000 + CODES[:269, :37] / 10, 1000 + CODES[:1, :37] / 10], dtype="f")
    value, gradient = cuda.agrees(f, z, cotangent=RANDOM.standard_normal((270, 270), "f"))
    assert value[0, -1] == value[7, 7] == 0
    assert np.isfinite(gradient).all()
    (call,) = f._calls.values()
    paired = call.built.kernels[len(call.built.stages.steps) :]
    assert [kernel.plan.kernels[0].square for kernel in paired] == [64, 64, 64]


def test_a_gpu_keeps_a_pairings_gradient_wide_beside_a_16_bit_product(cuda, monkeypatch):
    monkeypatch.setattr(sized, "_is_large", lambda *_: True)
    f = lossc.compile("""
        loss f(x: float[N, D], c: float[K, D]):
            z[n, k] = sum(x[n, d] * c[k, d] for d)
            return logsumexp(z[n, k] - sum(abs(x[n, d] - c[k, d]) for d) for k)
    """).f
    x, codes = (np.sign(each[:20, :9]).astype(ml_dtypes.bfloat16) for each in (X, CODES))
    _, found = cuda(f.value_and_grad, x, codes)
    np.testing.assert_allclose(
        np.float64(found), Reference.of(f).value_and_grad(x, codes)[1], atol=1e-3
    )


@pytest.mark.parametrize(
    ("rows", "budget", "count"), [(12, None, 0), (130, None, 1), (130, 400_000, 2)]
)
def test_only_many_pairs_are_taken_in_tiles(cpu, tiles, rows, budget, count):
    codes, known = CODES[:150].copy(), np.arange(150) % 7 > 0
    codes[~known] = np.nan
    settings = {"wrt": ("x", "codes"), "power": 1.25, "memory_budget": budget}
    _, gradients = cpu.agrees(OWN.nearest, X[:rows], codes, known, **settings)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert len(tiles) == count


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_through_autograd_with_transposed_operands(tiles, dtype):
    def results(f, *arrays):
        leaves = [array.requires_grad_() for array in arrays]
        value = f(*leaves)
        return value, *torch.autograd.grad(value, leaves, torch.linspace(-1, 1, 130).to(value))

    arrays = [torch.tensor(np.asfortranarray(array)).to(dtype) for array in (X, CODES)]
    wide = [array.double() for array in arrays]
    wanted = results(lambda x, c: (torch.cdist(x, c, 1.5) ** 1.5 / 113).amin(1), *wide)
    known = torch.ones(600, dtype=bool)
    found = results(lambda *both: OWN.nearest(*both, known, reduction="none"), *arrays)
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours, theirs.to(ours))
    assert len(tiles) == 2


def test_labels_bands_and_a_few_columns_take_no_tile(cpu, tiles):
    cpu.agrees(OWN.centre, X, CODES, LABELS, wrt=("x", "codes"))
    assert not tiles


def test_a_distance_that_is_spelled_twice_does_not_outrank_itself():
    x = (CODES[LABELS] + X / 100).astype("f")
    assert not OWN.rank(x, CODES.astype("f"), LABELS).any()


def test_short_vectors_stay_in_loops_unless_they_pair_with_themselves(tiles):
    OWN.nearest(X[:, :64], CODES[:, :64], np.ones(600, bool))
    assert not tiles
    OWN.distances(CODES[:, :12])
    assert tiles


def test_few_centres_stay_in_loops_if_those_run_across_the_rows(tiles):
    x, known = np.resize(X, (4000, 113)), np.ones(10, bool)
    OWN.nearest(np.asfortranarray(x), CODES[:10], known)
    assert not tiles
    OWN.nearest(x, CODES[:10], known)
    assert tiles


def test_a_few_coordinates_join_the_sweep_of_a_larger_pairing(cpu, tiles):
    f = lossc.compile("""
        loss f(y: float[N, E], x: float[N, D]):
            far[i, j] = sum((x[i, d] - x[j, d]) ** 2 for d)
            return (sqrt(sum((y[i, e] - y[j, e]) ** 2 for e)) - sqrt(far[i, j])) ** 2
    """).f
    cpu.agrees(f, CODES[:200, :2], CODES[:200])
    assert tiles == 2 * [(200, 200)]


def test_a_size_may_be_an_option_at_its_default(cpu, tiles):
    f = lossc.compile("""
        loss f(x: float[N, D], support: float[M, D], y: int[M], ways: int = 50):
            centre[k in range(ways), d] = mean(support[m, d] for m if y[m] == k)
            return logsumexp(-sum((x[n, d] - centre[k, d]) ** 2 for d) for k)
    """).f
    cpu.agrees(f, CODES, X, np.arange(130) % 50, wrt=("x", "support"))
    assert tiles == [(600, 50)]


def test_explain_shows_the_pairings():
    variant = variants.variant(OWN.distances.signature, variants.Wish())
    variant = variants.with_sized_products(OWN.distances.signature, variant)
    text = explain(OWN.distances.provider.spec, OWN.distances.signature, variant, "kernels")
    assert "by pairing 0" in text
    assert "pairing 2, in place of a matrix product" in text


def test_exponentials_stay_stable(cpu):
    assert np.isfinite(cpu.agrees(OWN.mixture, X * 1000, CODES)[0])


def test_a_package_has_the_kernels(tmp_path, monkeypatch, tiles):
    spec = tmp_path / "spreads.loss"
    spec.write_text("loss spread(z: float[N, D]):\n    return sum(abs(z[i, k] - z[j, k]) for k)\n")
    assert main(["compile", str(spec), "-o", str(tmp_path), "--dtype", "float64"]) == 0
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "false")
    gaps = CODES[:, None] - CODES
    wanted = abs(gaps).sum(2).mean(), 2 * np.sign(gaps).sum(1) / 600**2
    assert_close(importlib.import_module("spreads").spread.value_and_grad(CODES), wanted)
    assert tiles


@pytest.mark.parametrize(("batch", "library"), [(1, np.asarray), (2, torch.from_numpy)])
def test_behind_a_minimum_only_the_nearest_pairs_are_pulled(batch, library, monkeypatch):
    """With ragged groups, tied and unknown codes, rows that are left out, and a dense stretch."""
    f = lossc.compile("""
        loss f(x: float[B, N, D], codes: float[B, M, D], known: bool[M], kept: bool[N]):
            d[b, i, j] = sum((x[b, i, k] - codes[b, j, k]) ** 2 for k)
            return min(d[b, i, j] for j if known[j]) where kept[i]
    """).f
    x, codes = RANDOM.normal(size=(batch, 1130, 65)), RANDOM.normal(size=(batch, 900, 65)) / 9
    known, kept = np.arange(900) % 50 > 0, np.arange(1130) // 100 != 3
    codes[:, 400:], x[:, 1030:1060], codes[:, ~known] = 9, 8, np.nan
    far_rows, pull = [], Pairings._pull
    monkeypatch.setattr(Pairings, "_pull", lambda *a: far_rows.append(a[4].shape[1]) or pull(*a))
    arrays = [library(array) for array in (x, codes, known, kept)]
    found = f.value_and_grad(*arrays, wrt=("x", "codes"))
    assert min(far_rows) <= 32 < 900 <= max(far_rows)
    monkeypatch.setattr("lossc.runtime.partners._LEAST_WORK", np.inf)
    assert_close(found, f.value_and_grad(*arrays, wrt=("x", "codes")))


@pytest.mark.parametrize("adopt", [np.asarray, torch.tensor])
def test_long_rows_go_a_stretch_at_a_time(adopt, tiles, monkeypatch):
    monkeypatch.setattr("lossc.runtime.pairings._STRETCH", 25)
    monkeypatch.setattr("lossc.runtime.pairings._BLOCK", 100)
    f = lossc.compile("""
        loss f(x: float[N, D], codes: float[M, D], scale: float[M, D]):
            return logsumexp(-sum(((x[i, k] - codes[j, k]) * scale[j, k]) ** 2 for k) for j)
    """).f
    given, wrt = (X, CODES[:157], CODES[200:357] / 9), ("x", "codes", "scale")
    found = f.value_and_grad(*map(adopt, given), wrt=wrt)
    assert_close(found, Reference.of(f).value_and_grad(*given, wrt=wrt))
    assert tiles


def test_many_small_sets_take_tiles(cpu, tiles):
    f = lossc.compile("""
        loss f(x: float[B, N, D], y: float[B, M, D]):
            return min(sum((x[b, i, k] - y[b, j, k]) ** 2 for k) for j)
    """).f
    x, y = (RANDOM.standard_normal((50, rows, 65), "f") for rows in (37, 39))
    cpu.agrees(f, x, y, wrt=("x", "y"))
    assert tiles
