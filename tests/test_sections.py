"""Inputs that pack several tensors are read, and their gradients written, in sections."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from backends import assert_close, schedule_of
from random_sections import sections_case

import lossc
from lossc import compiler
from lossc.cli import main
from lossc.ir.nodes import Reduce, postorder
from lossc.ir.printer import show
from lossc.runtime import binding
from lossc.runtime.package import open_package
from lossc.schedule.loops import Loop, walk
from lossc.tools import variants
from lossc.tools.reference import Reference

TEXT = """
from cross_entropy import cross_entropy

loss mixture(x: float[*N, K * (2 * D + 1)], y: float[*N, D]):
    mu[n, k in K, d in D] = x[n, K + k * D + d]
    scale[n, k in K, d in D] = x[n, K + K * D + k * D + d]
    q[n, k] = sum(scale[n, k, d] + ((y[n, d] - mu[n, k, d]) / exp(scale[n, k, d])) ** 2 for d)
    output mu
    return logsumexp(x[n, k] for k in K) - logsumexp(x[n, k] - q[n, k] for k in K)

loss heads(x: float[N, C], y: int[N, G]):
    z[n, g in G, k in range(C // G)] = x[n, g * (C // G) + k]
    return cross_entropy(z, y)

loss picked(x: float[N, G * K], y: int[N, G]):
    e[n, g in G] = logsumexp(x[n, g * K + k] for k in K) - x[n, g * K + y[n, g]]
    return e[n, g] + mean(x[n, c] ** 2 for c)

loss points(x: float[N, 5 + 3 * K], y: float[N, K]):
    seen[n] = sum(x[n, 7 + 3 * k] * (x[n, 5 + 3 * k] - x[n, 6 + 3 * k] - y[n, k]) ** 2 for k in K)
    return seen[n] + sum(x[n, j] ** 2 for j in range(5))

loss stacked(x: float[2 * B, C], y: int[2 * B]):
    s[n] = x[n, y[n]] - logsumexp(x[n, c] for c)
    e[b in B] = softplus(s[B + b] - s[b])
    return e[b]

loss switched(x: float[N, C], y: float[N], D: int = 3, both: bool = true):
    second[n] = sum(x[n, D + d] ** 2 for d in range(D))
    return y[n] * sum(sin(x[n, d]) for d in range(D)) + (second[n] if both else 0)

loss positive(x: float[*N, 2 * D]):
    scale[n, d in D] = x[n, D + d]
    require scale[n, d] > 0, "a scale must be positive"
    return mean(x[n, d] / scale[n, d] for d in D)
"""
RANDOM = np.random.default_rng(0)
CALLS = {
    "mixture": (RANDOM.normal(size=(2, 3, 4 * 7)), RANDOM.normal(size=(2, 3, 3))),
    "heads": (RANDOM.normal(size=(5, 3 * 40)), RANDOM.integers(40, size=(5, 3))),
    # A label may reach into its neighbours' classes.
    "picked": (RANDOM.normal(size=(2, 3 * 4)), np.array([[11, -4, 3], [0, 5, -8]])),
    "points": (RANDOM.normal(size=(70, 5 + 3 * 2)), RANDOM.normal(size=(70, 2))),
    "stacked": (RANDOM.normal(size=(6, 50)), RANDOM.integers(50, size=6)),
    "switched": (RANDOM.normal(size=(4, 6)), RANDOM.normal(size=4)),
}


def fresh(name):
    return getattr(lossc.compile(TEXT), name)


def unpacks(f):
    return [call.built.variant.unpacks for call in f._calls.values()]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--specs")))


@pytest.mark.in_turns
def test_a_random_packing(seed, backend, monkeypatch):
    text, arguments = sections_case(seed)
    print(text, {name: getattr(x, "shape", x) for name, x in arguments.items()})
    f, choose = lossc.compile(text).f, binding.choose_layout

    def any_layout(signature, *rest):
        every = [choose(signature, *rest), *variants.layouts(signature)]
        return every[seed % len(every)]

    monkeypatch.setattr(binding, "choose_layout", any_layout)
    backend.agrees(f, **arguments)


@pytest.mark.in_turns
@pytest.mark.parametrize("name", CALLS)
def test_sections_give_what_subscripts_give(name, backend):
    backend.agrees(f := fresh(name), *CALLS[name])
    assert unpacks(f) == [True]


@pytest.mark.parametrize("name", ["mixture", "heads", "points"])
def test_no_gradient_is_scattered(name):
    (f := fresh(name)).value_and_grad(*CALLS[name])
    kernels = schedule_of(f).kernels
    assert not any(b.is_scattered for k in kernels for b in k.written("partial", "table", "bins"))


@pytest.mark.parametrize(
    ("options", "is_unpacked"), [({"both": False}, True), ({"D": 2}, False), ({"D": 0}, False)]
)
def test_unread_elements_have_no_gradient(options, is_unpacked, cpu):
    gradient = cpu.agrees(f := fresh("switched"), *CALLS["switched"], **options)[1]
    assert unpacks(f) == [is_unpacked]
    assert not gradient[:, 4:].any()


def test_a_section_beyond_its_input_is_an_error():
    with pytest.raises(lossc.InputError, match=r"a subscript of 'x' .* is out of range for C"):
        fresh("switched")(*CALLS["switched"], D=4)


@pytest.mark.parametrize(
    "formula",
    [
        "sum(x[n, t] * x[n, t + L] for t in range(T - L))",
        "sum(x[n, 2 * t + u] * u for t in range(T // 2 - 1), u in range(3))",
        "sum(x[n, L + t] for t in range(T - L))",
        "sum(x[n, 2 * t] * x[n, 2 * t + 1] for t in range(T // 2)) + sum(x[n, t] for t if t < L)",
        "sum(x[n, 2 * t] * x[n, 2 * t + 1] for t in range(T // 2)) + max(x[n, t] for t if w[t] > 0)",
        "max(x[n, 2 * t] * x[n, 2 * t + 1] for t in range(T // 2)) * sum(x[n, t] > x[n, u] for t, u)",
    ],
)
def test_lags_windows_scans_and_sorts_keep_their_own_schedules(formula):
    f = lossc.compile(f"loss f(x: float[N, T], w: float[T], L: int):\n    return {formula}").f
    assert f.signature.unpacked is None


@pytest.mark.parametrize(
    "place", ["g * K + (y[n, g] if labelled else g)", "g * y[n, g]", "0 if y[n, g] > 1 else g"]
)
def test_a_label_that_a_call_leaves_out(place, cpu):
    f = lossc.compile(
        f"""
        loss f(x: float[N, G * K], w: float[G], y: int[N, G] = 1, labelled: bool = false):
            return logsumexp(x[n, g * K + k] for k in K) - w[g] * x[n, {place}]
    """.replace("return", "e[n, g in G] =")
        + "        return e[n, g]"
    ).f
    cpu.agrees(f, RANDOM.normal(size=(2, 12)), RANDOM.normal(size=3))
    assert unpacks(f) == [True]


def test_many_slices_fit_a_launch(cuda):
    terms = " + ".join(f"sin({i + 1} * x[n, {i} * D + d])" for i in range(20))
    f = lossc.compile(f"loss f(x: float[*N, 20 * D]):\n    return sum({terms} for d in D)").f
    cuda.agrees(f, RANDOM.normal(size=(2, 60)))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_sort_beside_sections_may_overwrite_its_input(is_packed):
    f = lossc.compile(f"""
        loss f(x: float[{"2 * " * is_packed}N], y: float[2 * N]):
            r[i in N] = {"x[2 * i] - x[2 * i + 1]" if is_packed else "x[i]"}
            e[i in N] = y[2 * i + 1] * sin(r[i]) * sum(y[2 * j] >= y[2 * i] for j in N)
            return e[i]
    """).f
    x, y = RANDOM.normal(size=300 + 300 * is_packed), RANDOM.normal(size=600)
    wanted = Reference.of(f).value_and_grad(x, y)
    assert_close(f.value_and_grad(x, y, out=x), wanted)
    (call,) = f._calls.values()
    assert (call._early if is_packed else call).built.variant.layout.sorted_dims


def test_a_plain_fold_with_a_target_keeps_the_sections(cpu):
    f = lossc.compile("""
        loss f(x: float[N, G * K], t: float[N, G * K], w: float[G]):
            norm[n, g in G] = sqrt(sum(x[n, g * K + k] ** 2 for k in K))
            return sum((x[n, c] - t[n, c]) ** 2 for c) + sum(w[g] * norm[n, g] for g)
    """).f
    cpu.agrees(f, *RANDOM.normal(size=(2, 5, 12)), RANDOM.normal(size=3), wrt=("x", "t"))
    assert all(unpacks(f))


def test_of_too_many_sections_the_first_inputs_stay():
    terms = " + ".join(f"{i} * x[{i} * D + d] * y[{i} * D + d] + x[{i} * D + d]" for i in range(5))
    f = lossc.compile(
        f"loss f(x: float[5 * D], y: float[5 * D]):\n    return sum({terms} for d in D)"
    ).f
    assert {section.of for section in f.signature.unpacked.sections} == {"x"}


BESIDE = {  # another input is tested or multiplied along the whole dimension, so there are no sections
    "columns": """
        loss f(x: float[N, G * K], t: float[N, G * K], w: float[G]):
            top[n, g in G] = logsumexp(x[n, g * K + k] for k in K)
            return sum(t[n, c] * x[n, c] for c if t[n, c] < 9) + sum(w[g] * sin(top[n, g]) for g if K > 0)
    """,
    "rows": """
        loss f(x: float[G * K, N], t: float[G * K, N], w: float[G]):
            centre[g in G, n] = mean(x[g * K + k, n] ** 2 for k in K)
            return sum(t[c, n] * x[c, n] for c if t[c, n] < 9) + sum(w[g] * sin(centre[g, n]) for g)
    """,
    "head": """
        loss f(x: float[G * K, N], t: float[G * K, N], w: float[G]):
            z[i, c] = sum(t[i, n] * x[c, n] for n)
            return sum(w[g] * logsumexp(z[i, g * K + k] for k in K) for g)
    """,
}


@pytest.mark.in_turns
@pytest.mark.parametrize("width", [0, 5])
@pytest.mark.parametrize("name", BESIDE)
def test_a_reshape_without_sections(name, width, backend):
    x, t = RANDOM.normal(size=(2, 3 * width, 40))
    x, t = (x.T.copy(), t.T.copy()) if name == "columns" else (x, t)
    backend.agrees(f := lossc.compile(BESIDE[name]).f, x, t, RANDOM.normal(size=3))
    assert not any(unpacks(f))


@pytest.mark.parametrize("groups", ["G", "32"])
@pytest.mark.parametrize("name", BESIDE)
def test_no_element_visits_every_group(name, groups):
    text = BESIDE[name].replace("in G", f"in range({groups})").replace("G", groups)
    f = lossc.compile(text).f
    wanted = variants.variant(f.signature, variants.Wish())
    gradient = compiler.assemble(f.provider.spec, f.signature, wanted).program.results["$grad1:x"]
    folds = (n for n in postorder([gradient.node]) if isinstance(n, Reduce))
    nests = [{show(index.size) for index in (*fold.over, *fold.free)} for fold in folds]
    whole = str(next(dim for dim in f.signature.by_name["x"].dims if "K" in dim.text))
    assert not any({groups, whole} <= nest and "K" not in nest for nest in nests)


def test_dilated_taps_leave_the_lanes_to_the_signal(cpu):
    f = lossc.compile("""
        loss f(x: float[N, T + d * (K - 1)], w: float[K], d: int):
            y[n, t in T] = sum(w[u] * x[n, t + d * u] for u)
            return y[n, t] ** 2
    """).f
    cpu.agrees(f, RANDOM.normal(size=(3, 300)), RANDOM.normal(size=5), 3)
    loops = (s for s in walk(schedule_of(f).kernels[0].body) if isinstance(s, Loop))
    assert {show(loop.counter.size) for loop in loops if loop.counter.is_lanes} == {"T"}


def test_a_group_is_not_taken_apart(cpu):
    f = lossc.compile(
        "loss f(x: float[*N]):\n    return sum(x[2 * k] * x[2 * k + 1] for k in range(2))"
    )
    cpu.agrees(f.f, RANDOM.normal(size=(4, 3)))


def test_a_fault_names_the_element_that_the_caller_knows(backend):
    x = np.ones((2, 3, 8))
    x[1, 2, 6] = -1
    with pytest.raises(lossc.InputError, match=r"x\[1, 2, 6\] is -1.0: a scale must be positive"):
        backend(f := fresh("positive"), x)
    logits, labels = CALLS["stacked"][0], np.array([0, 1, 2, 3, 50, 5])
    with pytest.raises(lossc.InputError, match=r"y\[4\] is 50: the label is out of range"):
        backend(g := fresh("stacked"), logits, labels)
    assert unpacks(f) == unpacks(g) == [True]


def test_a_gradient_into_a_view_or_over_its_input():
    f, (x, y) = fresh("switched"), CALLS["switched"]
    wanted, wide, own = Reference.of(f).value_and_grad(x, y)[1], np.zeros((12, 4)), x.copy()
    f.value_and_grad(x, y, out=wide[::-2].T)
    assert_close(wide[::-2].T, wanted)
    assert not wide[::2].any()
    assert_close(f.value_and_grad(own, y, out=own)[1], wanted)


def test_second_derivatives(cpu):
    f, (x, y) = fresh("switched"), CALLS["switched"]
    cpu.agrees(f, x, y, method="grad_and_hessian")
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, y)]
    assert torch.autograd.gradgradcheck(f, leaves)
    assert all(unpacks(f))


def test_under_jit_each_shape_has_its_own_offsets():
    f = fresh("positive")
    for width in (4, 6):
        x = RANDOM.uniform(1, 2, (3, width)).astype("f")
        assert_close(jax.jit(jax.value_and_grad(f))(x), Reference.of(f).value_and_grad(x))
    with pytest.raises(Exception, match="bad 'x': a scale must be positive"):
        jax.jit(f)(-jnp.ones((3, 4))).block_until_ready()


def test_a_package_has_kernels_for_sections(tmp_path):
    (tmp_path / "mine.loss").write_text(TEXT[TEXT.index("loss positive") :])
    assert (
        main(["compile", str(tmp_path / "mine.loss"), "-o", str(tmp_path), "--dtype", "float32"])
        == 0
    )
    f = open_package(tmp_path / "mine", lambda *_: None)["positive"]
    # Integers are converted for its float32 kernel, whose sections lie in that copy.
    for x in (RANDOM.uniform(1, 2, (3, 8)).astype("f"), np.arange(1, 25).reshape(3, 8)):
        assert_close(f.value_and_grad(x), Reference.of(f).value_and_grad(x))
    assert unpacks(f) == [True, True]
