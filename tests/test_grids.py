"""A heatmap's axes run as one row, and so do the few coordinates of its mean point."""

import jax
import numpy as np
import pytest
from backends import assert_close, schedule_of

import lossc
from lossc.schedule.loops import Let, Loop, walk
from lossc.tools.reference import Reference

HEAD = """
loss f(x: float[B, H, W], t: float[B, 2], r: int[B], s: int[B], xs: float[W], w: float[H, W] = 1):
    p[b, i, j] = exp(x[b, i, j]) / sum(exp(x[b, u, v]) for u, v)
    column[b, j] = sum(p[b, i, j] for i)
    return """
RANDOM = np.random.default_rng(0)
X, T, XS = (RANDOM.normal(size=shape) for shape in [(33, 5, 7), (33, 2), 7])
R, S = RANDOM.integers(5, size=33), RANDOM.integers(7, size=33)
LABELLED = "-log(p[b, r[b], s[b]])"
GAUSSIAN = "w[i, j] * (x[b, i, j] - exp(-(i - t[b, 0]) ** 2 - (j - s[b]) ** 2)) ** 2"
MARGINAL = "abs(sum(column[b, j] * xs[j] / W for j) - t[b, 0])"
MEAN_POINT = "abs(sum(p[b, i, j] * (i if a == 0 else j) for i, j) - t[b, a])"


def compiled(body):
    return lossc.compile(HEAD + body).f


def are_flat(f):
    return [call.built.variant.unpacks for call in f._calls.values()]


@pytest.mark.in_turns
@pytest.mark.parametrize(
    "body",
    [
        LABELLED,
        GAUSSIAN + " per j + 1 where i != r[b]",
        MARGINAL,
        MEAN_POINT,
        # A column beyond the last must not be taken from the next row.
        "sum(p[b, i, j] for i, j if i == r[b] and j == s[b] + 3)",
        # With no `w`, this is a fold over one axis.
        "x[b, r[b], s[b]] * sum(w[i, j] * j for i, j) + argmax(x[b, i, j] for i, j)",
    ],
)
def test_a_flat_grid_gives_what_its_axes_give(body, backend):
    backend.agrees(f := compiled(body), X, T, R, S, XS, wrt=("x", "t"))
    assert are_flat(f) == [True]


@pytest.mark.parametrize("body", [LABELLED, MARGINAL, MEAN_POINT])
def test_a_row_takes_one_exponential_and_divides_no_index(body):
    (f := compiled(body)).value_and_grad(np.zeros((33, 16, 20)), T, R, S, np.zeros(20))
    (kernel,) = [k for k in schedule_of(f).kernels if "$grad1:x" in str(k.written("argument"))]
    loops = [step for step in walk(kernel.body) if isinstance(step, Loop) and step.counter.is_lanes]
    ops = [step.op for loop in loops for step in walk(loop.body) if isinstance(step, Let)]
    assert [op for op in ops if op.startswith(("exp", "floordiv", "mod"))] == ["exp_nonpositive"]


def test_a_square_and_a_volume(cpu):
    f = lossc.compile("""
        loss f(x: float[*N, 3, S, S]):
            return logsumexp(x[n, d, i, j] * (i - 2 * j + d) for j, d, i)
    """).f
    cpu.agrees(f, RANDOM.normal(size=(2, 4, 3, 4, 4)))
    assert are_flat(f) == [True]


@pytest.mark.parametrize(
    ("x", "more", "is_flat"),
    [
        (X[:, ::-1, ::-1], {}, True),
        (np.moveaxis(np.moveaxis(X, 0, 2).copy(), 2, 0), {}, True),
        (X[:, ::-1], {}, False),
        (X, {"w": XS}, False),
        (X, {"out": np.empty((33, 5, 8))[..., :7]}, False),
    ],
)
def test_it_is_flat_only_where_every_array_allows(x, more, is_flat):
    f, inputs = compiled(GAUSSIAN), {name: more[name] for name in more.keys() - {"out"}}
    wanted = Reference.of(f).value_and_grad(x, T, R, S, XS, reduction="none", **inputs)
    assert_close(f.value_and_grad(x, T, R, S, XS, reduction="none", **more), wanted)
    assert are_flat(f) == [is_flat]


def test_second_derivatives_jit_and_a_gradient_over_its_input(cpu):
    f, arguments = compiled(MEAN_POINT + " ** 3"), (T, R, S, XS)
    cpu.agrees(f, X, *arguments, method="grad_and_hessian")
    wanted, own = Reference.of(f).value_and_grad(X, *arguments), X.copy()
    assert_close(f.value_and_grad(own, *arguments, out=own), wanted)
    assert_close(jax.jit(jax.value_and_grad(f))(X.astype("f"), *arguments), wanted)
    assert all(are_flat(f))


def test_a_fault_names_the_axis_and_the_element(cpu):
    with pytest.raises(lossc.InputError, match=r"s\[0\] is 7: .* out of range for W"):
        compiled(LABELLED)(X, T, 0 * R, 0 * S + 7, XS)
    f = lossc.compile("""
        loss f(x: float[B, H, W]):
            require x[b, i, j] < 9, "too large"
            return x[b, i, j] * i * j
    """).f
    x = X.copy()
    x[3, 4, 2] = 10
    with pytest.raises(lossc.InputError, match=r"x\[3, 4, 2\] is 10.0: too large"):
        f(x)
    assert are_flat(f) == [True]


@pytest.mark.parametrize(
    "body",
    [
        "sum(column[b, j] * log(column[b, j]) for j)",
        "x[b, i, j] * j where i < r[b]",
        "j * i * (x[b, i, j] - x[b, i, (j + 1) % W])",
        "sum(x[b, i, j] * x[b, u, v] * abs(j - v + i) for i, j, u, v)",
        "(x[b, i, j] - w[i, j]) ** 2",
    ],
)
def test_marginals_limits_shifts_and_pairs_keep_their_axes(body):
    assert compiled(body).signature.unpacked is None


MIXED = """
loss f(x: float[N, C], g: float[C, 3], y: int[N]):
    p[n, c] = exp(x[n, c]) / sum(exp(x[n, k]) for k)
    q[n, a] = sum(p[n, c] * g[c, a] for c)
    return """


@pytest.mark.in_turns
@pytest.mark.parametrize(
    "body",
    [
        "-sum((y[n] == a) * log(q[n, a]) + q[n, a] ** 2 for a)",
        "sum(q[n, a] >= q[n, y[n]] for a) * log(sum(q[n, a] for a if a != 1))",
    ],
)
def test_a_mean_point_needs_no_product_and_keeps_its_logarithm(body, backend):
    x, g = RANDOM.normal(size=(6, 150)), RANDOM.random((150, 3))
    x[0, 0], g[0] = 200, [0, 1, 0]
    f = lossc.compile(MIXED + body).f
    value, _ = backend.agrees(
        f, x.astype("f"), g.astype("f"), np.arange(1, 7) % 3, reduction="none"
    )
    assert np.isfinite(value).all()
    assert not f.signature.has_products


def test_a_transposed_square_and_a_head_with_a_few_parts_keep_their_schedules():
    both = lossc.compile("""
        loss square(x: float[N, S, S]):
            return abs(i - j) * x[n, i, j] * x[n, j, i]

        loss heads(x: float[N, D], w: float[3, V, D]):
            unit[n, d] = x[n, d] / sqrt(sum(x[n, e] ** 2 for e))
            return logsumexp(sum(unit[n, d] * w[a, v, d] for d) for v)
    """)
    assert both.square.signature.unpacked is None
    assert both.heads.signature.has_products


def test_a_soft_match_takes_the_three_products_of_its_scores(cpu, products):
    f = lossc.compile("""
        loss f(a: float[I, D], b: float[J, D], g: float[J, 2]):
            s[i, j] = sum(a[i, d] * b[j, d] for d)
            p[i, j] = exp(s[i, j]) / sum(exp(s[i, k]) for k)
            return sum(p[i, j] * g[j, c] for j) ** 2
    """).f
    cpu.agrees(
        f, *(RANDOM.normal(size=n) for n in [(20, 8), (30, 8), (30, 2)]), wrt=("a", "b", "g")
    )
    assert sum(products) == 3 * 20 * 30 * 8


def test_of_two_grids_the_normalised_one_is_taken(cpu):
    f = lossc.compile("""
        loss f(x: float[B, H, W, U, V]):
            p[b, h, w, u, v] = exp(x[b, h, w, u, v]) / sum(exp(x[b, h, w, i, j]) for i, j)
            return abs(sum(p[b, h, w, u, v] * (u + v) for u, v) - h - w)
    """).f
    cpu.agrees(f, RANDOM.normal(size=(2, 3, 4, 5, 7)))
    assert [dim.text for dim in f.signature.unpacked.tensors[0].dims][:3] == ["B", "H", "W"]
