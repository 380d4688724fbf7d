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
    value, gradient = losses.cross_entropy.value_and_grad(X.astype("bfloat16"), Y)
    assert (value.dtype, gradient.dtype) == ("float32", "bfloat16")
    close(gradient, jax.grad(native)(X, Y), rtol=0.03)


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
    monkeypatch.setattr(ffi, "platform_of", lambda bound: "cpu")
    monkeypatch.setattr(ffi, "CURRENT_CONTEXT", 0)
    close(jax.jit(jax.value_and_grad(losses.cross_entropy))(X, Y), jax.value_and_grad(native)(X, Y))
    assert np.isnan(losses.cross_entropy(X, Y.at[0, 0].set(9)))


@pytest.mark.parametrize(
    "transform", [jax.grad, jax.value_and_grad, lambda f: jax.jit(jax.grad(f))]
)
def test_a_transformation_of_numpy_arguments(transform):
    x, y = np.asarray(X), np.asarray(Y)
    close(transform(losses.cross_entropy)(x, y), transform(native)(X, Y))
