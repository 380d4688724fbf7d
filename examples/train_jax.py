"""Trains one small network twice: with a cross-entropy written in JAX, and with lossc's."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

from lossc import losses

images, labels = map(jnp.asarray, load_digits(return_X_y=True))


def native(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def train(criterion):
    @jax.jit
    @jax.value_and_grad
    def step(layers, images, labels):
        return criterion(jnp.tanh(images / 16 @ layers[0]) @ layers[1], labels)

    shapes, curve = [(64, 32), (32, 10)], []
    layers = [jax.random.normal(jax.random.key(i), shape) / 8 for i, shape in enumerate(shapes)]
    for _ in range(60):
        loss, gradients = step(layers, images, labels)
        layers = [layer - 0.5 * g for layer, g in zip(layers, gradients, strict=True)]
        curve.append(loss)
    return jnp.array(curve)


ours, theirs = train(losses.cross_entropy), train(native)
print(f"loss {ours[0]:.4f} -> {ours[-1]:.4f}; largest gap {jnp.abs(ours - theirs).max():.1e}")
