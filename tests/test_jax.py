import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lossc
from lossc import losses
from lossc.jax import arrays, ffi

RANDOM = np.random.default_rng(0)
X, Y = (
    jnp.asarray(RANDOM.normal(size=(3, 6, 5)), "float32"),
    jnp.asarray(RANDOM.integers(5, size=(3, 6))),
)


def native(x, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(x), y[..., None], -1).mean()


def close(found, wanted, rtol=2e-5):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        assert isinstance(ours, jax.Array)
        np.testing.assert_allclose(ours.astype("float32"), theirs.astype("float32"), rtol, 1e-6)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jit,
        jax.value_and_grad,
        lambda f: jax.jit(jax.vmap(jax.value_and_grad(f))),
        lambda f: jax.grad(lambda x, y: jax.vmap(f, (0, None))(x, y[0]).sum()),
        lambda f: jax.grad(lambda x, y: (jax.grad(jax.jit(f))(x, y) ** 2).sum()),
        lambda f: jax.grad(jax.checkpoint(f)),
    ],
)
def test_transformations(transform):
    close(transform(losses.cross_entropy)(X, Y), transform(native)(X, Y))


def test_outputs_broadcast_inputs_and_narrow_types():
    def ours(x, w):
        value, outputs = losses.cross_entropy(x, Y, w, reduction="sum", outputs=("lse", "accuracy"))
        return value + outputs["lse"][0].sum()

    def theirs(x, w):
        return 18 * w * native(x, Y) + jax.nn.logsumexp(x, -1)[0].sum()

    close(*(jax.jit(jax.grad(f, (0, 1)))(X, 2.0) for f in (ours, theirs)))
    close(*(jax.grad(f, 1)(X, 2.0) for f in (ours, theirs)))  # it stays a Python number
    value, gradient = losses.cross_entropy.value_and_grad(X.astype("bfloat16"), Y)
    assert (value.dtype, gradient.dtype) == ("float32", "bfloat16")
    close(gradient, jax.grad(native)(X, Y), rtol=0.03)


@pytest.mark.parametrize("cotangent", [np.float64(3), 3.0, np.arange(18.0).reshape(3, 6)])
def test_a_cotangent_that_is_no_jax_array(cotangent):
    reduction = "none" if np.ndim(cotangent) else "mean"
    pull = jax.vjp(lambda x: losses.cross_entropy(x, Y, reduction=reduction), X)[1]
    wanted = losses.cross_entropy.value_and_grad(X, Y, reduction=reduction, cotangent=cotangent)
    close(pull(cotangent), wanted[1])


def test_a_traced_number_does_not_widen_the_arithmetic():
    with jax.enable_x64(True):
        step = jax.jit(jax.value_and_grad(lambda w, x: losses.cross_entropy(x, Y, w)))
        assert [step(2.0, x)[0].dtype for x in (X, X.astype("float64"))] == ["float32", "float64"]


def test_a_program_holds_nothing_of_its_process():
    twins = [lossc.load("cross_entropy").cross_entropy for _ in range(2)]
    assert len({jax.jit(f).lower(X, Y).as_text() for f in twins}) == 1


def test_integer_results_are_64_bits_wide():
    for f in (losses.cumsum, jax.jit(losses.cumsum)):
        assert np.asarray(f(jnp.full(3, 2**30))).tolist() == [2**30, 2**31, 3 * 2**30]


@jax.default_matmul_precision("highest")  # a GPU would use fewer digits
def test_a_matrix_product_runs_in_chunks():
    weight = X[0]

    def ours(hidden, weight):
        return losses.linear_cross_entropy(hidden, weight, Y, memory_budget=1200)

    close(
        *(
            jax.jit(jax.value_and_grad(f, (0, 1)))(X, weight)
            for f in (ours, lambda h, w: native(h @ w.T, Y))
        )
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a device gives NaN instead")
def test_bad_labels_raise():
    bad = Y.at[1, 2].set(7)
    with pytest.raises(lossc.InputError, match=r"target\[1, 2\] is 7"):
        losses.cross_entropy(X, bad)
    with pytest.raises(Exception, match="bad 'target'"):
        jax.jit(losses.cross_entropy)(X, bad).block_until_ready()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the other tests run on the device")
def test_the_handler_launches_cuda_kernels(emulated, monkeypatch):
    on_host = arrays.Jax.view
    monkeypatch.setattr(arrays.Jax, "view", lambda self, x: on_host(self, x)._replace(device=0))
    monkeypatch.setattr(ffi, "platform_of", lambda device: "cpu")
    monkeypatch.setattr(ffi, "CURRENT_CONTEXT", 0)
    close(jax.jit(jax.value_and_grad(losses.cross_entropy))(X, Y), jax.value_and_grad(native)(X, Y))
    assert np.isnan(losses.cross_entropy(X, Y.at[0, 0].set(9)))


@pytest.mark.parametrize(
    "transform", [jax.grad, jax.value_and_grad, lambda f: jax.jit(jax.grad(f))]
)
def test_a_transformation_of_numpy_arguments(transform):
    x, y = np.asarray(X), np.asarray(Y)
    close(transform(losses.cross_entropy)(x, y), transform(native)(X, Y))


BUDGET = 2**24
HEAD = functools.partial(losses.linear_cross_entropy, memory_budget=BUDGET)


def in_steps(hidden, weight, target):
    steps = hidden.reshape(32, -1, 16), target.reshape(32, -1)
    return jax.lax.map(lambda own: HEAD(own[0], weight, own[1]), steps).sum()


@pytest.mark.parametrize(
    "step",
    [
        HEAD,
        jax.grad(lambda *given: HEAD(*given, reduction="none").sum(), (0, 1)),
        functools.partial(HEAD.func.value_and_grad, wrt=("hidden", "weight"), **HEAD.keywords),
        jax.grad(in_steps, (0, 1)),
    ],
)
def test_xla_keeps_a_call_to_its_budget(step):
    shape = jax.ShapeDtypeStruct  # the logits would take eight times as much
    given = shape((2048, 16), "float32"), shape((16384, 16), "float32"), shape((2048,), "int32")
    assert jax.jit(step).lower(*given).compile().memory_analysis().temp_size_in_bytes <= BUDGET


@pytest.mark.parametrize(
    "logit",
    [
        "z[n, v in range(V - 3)] = sum(h[n, d] * w[v, d] for d)",
        "z[n, v] = sum(h[n, d] * w[v, d] for d) / sqrt(sum(w[v, d] ** 2 for d))",
    ],
)
def test_xla_holds_no_copy_of_a_padded_or_normalised_weight(logit):
    f = lossc.compile(f"""
        loss f(h: float[N, H], w: float[V, H]):
            {logit}
            return logsumexp(z[n, v] for v)
    """).f
    random = np.random.default_rng(0)
    h, w = random.standard_normal((100, 512), "f") / 20, random.standard_normal((4096, 512), "f")
    call = functools.partial(f.value_and_grad, wrt=("h", "w"), memory_budget=w.nbytes // 2)
    built = jax.jit(call).lower(h, w).compile()
    assert built.memory_analysis().temp_size_in_bytes <= w.nbytes // 2
    close(built(h, w), call(h, w))


@pytest.mark.filterwarnings("error")
def test_an_empty_batch_whose_mask_reads_the_product():
    f = lossc.compile("""
        loss f(h: float[N, H], w: float[V, H]):
            top[n] = logsumexp(sum(h[n, d] * w[v, d] for d) for v)
            return top[n] where top[n] > 0
    """).f
    assert not jax.grad(f, 1)(X[0, :0], X[0]).any()


ON_TWO_DEVICES = """
import jax, numpy as np
from lossc import losses

random = np.random.default_rng(0)
given = [random.standard_normal(shape, "f") for shape in [(8, 4), (5, 4)]] + [np.arange(8) % 5]
specs = jax.P("d"), jax.P(), jax.P("d")

def by_hand(f, wrap=jax.jit):
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    mean = lambda *a: jax.lax.pmean(f(*a), "d")
    whole = jax.shard_map(mean, mesh=mesh, in_specs=specs, out_specs=jax.P())
    return wrap(jax.value_and_grad(whole, (0, 1)))(*given)

def explicitly(f):
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        return jax.jit(jax.value_and_grad(f, (0, 1)))(*map(jax.device_put, given, specs))

for f in (
    lambda h, w, y: losses.linear_cross_entropy(h, w, y, memory_budget=400),
    lambda h, w, y: losses.cross_entropy(h @ w.T, y, w[:, 0] ** 2, reduction="none").mean(),
):
    wanted = jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1)))(*given))
    for way in (by_hand, explicitly):
        for ours, theirs in zip(jax.tree.leaves(way(f)), wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, 2e-5, 1e-6)
np.testing.assert_allclose(by_hand(f, lambda step: step)[1][1], wanted[2], 2e-5, 1e-6)
"""


def test_a_batch_that_devices_share():
    two = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], env=os.environ | two, check=True)
