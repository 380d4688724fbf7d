"""On the CPU, a tile skips a costly branch that none of its lanes takes."""

import numpy as np
import pytest

import lossc
from lossc import compiler, losses
from lossc.ir.primitives import PRIMITIVES
from lossc.schedule.loops import Let, walk
from lossc.tools import variants

SPECS = lossc.compile("""
def dear(a):
    return lgamma(2 + a * a) * log(1 + abs(a)) + atan(a) * exp(-a * a)

loss forked(x: float[N, C], y: float[N, C]):
    return dear(x[n, c]) if y[n, c] > 0 else x[n, c] ** 2

loss by_row(x: float[N, C], y: float[N, C]):
    return sum(dear(x[n, c]) if y[n, 0] > 0 else x[n, c] ** 2 for c)

loss nested(x: float[N, C], y: float[N, C]):
    inner[n, c] = dear(x[n, c] + 1) if dear(x[n, c]) > 1 else dear(x[n, c] - 1)
    return inner[n, c] if y[n, c] > 0 else x[n, c] ** 2

loss in_two_passes(x: float[N, C], y: float[N, C]):
    z[n, c] = dear(x[n, c]) if y[n, c] > 0 else x[n, c]
    return logsumexp(z[n, c] for c) - z[n, 0]

loss also_outside(x: float[N, C], y: float[N, C]):
    return (dear(x[n, c]) if y[n, c] > 0 else x[n, c]) * sum(dear(x[n, k]) for k)

loss cheap(x: float[N, C], y: float[N, C]):
    return exp(x[n, c]) if y[n, c] > 0 else x[n, c]
""")


def skipped(f, target="c"):
    variant = variants.variant(f.signature, variants.Wish(target))
    (schedule,), _ = compiler.lower(f.provider.spec, f.signature, variant)
    lets = [s for kernel in schedule.kernels for s in walk(kernel.body) if isinstance(s, Let)]
    by_lanes = [let.op for let in lets if let.when and let.when.is_varying]
    return sorted(op for op in by_lanes if PRIMITIVES[op].is_costly)


def test_only_what_a_costly_branch_has_to_itself_is_skipped():
    assert skipped(SPECS.forked) == ["atan", "digamma", "exp", "lgamma", "log1p"]
    assert skipped(losses.negative_binomial_loss) == ["log", "log1p"]
    assert skipped(SPECS.cheap) == skipped(losses.binary_cross_entropy_with_logits) == []
    assert skipped(SPECS.forked, "cuda") == []


def inputs(shape):
    """The branch is taken by no lane of some tiles, by one of others, and by all of the rest."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    y = np.zeros(x.size, np.float32)
    y[::101] = y[-x.size // 4 :] = 1
    return x, y.reshape(shape)


@pytest.mark.parametrize("shape", [(5, 301), (301, 5)])
@pytest.mark.parametrize("name", ["forked", "by_row", "nested", "in_two_passes", "also_outside"])
def test_each_lane_gets_its_own_branch(name, shape, cpu):
    cpu.agrees(getattr(SPECS, name), *inputs(shape), reduction="none")


def test_a_lane_keeps_its_bits_whatever_its_neighbours_take():
    x, y = inputs((5, 301))
    x[0, :3], y[0, 0] = [np.inf, np.nan, -np.inf], 1
    mixed, never, always = (
        SPECS.forked.value_and_grad(x, own, reduction="none") for own in (y, 0 * y, 0 * y + 1)
    )
    np.testing.assert_array_equal(mixed, np.where(y > 0, always, never))
