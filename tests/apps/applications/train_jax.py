"""Trains a small network with JAX, on the GPU and on the CPU."""

import jax
import numpy as np
import rounds

random = np.random.default_rng(0)
start = random.standard_normal((3, 32, 32), np.float32)
# Asking for the GPU by name keeps JAX from falling back to the CPU.
weights = [jax.device_put(start, jax.devices(platform)[0]) for platform in ("rocm", "cpu")]


def loss(layers, x, y):
    for layer in layers:
        x = jax.nn.softmax(x @ layer)
    return ((x - y) ** 2).sum()


@jax.jit
def step(layers, x, y):
    return layers - 0.1 * jax.grad(loss)(layers, x, y)


def one_round():
    for _ in range(3):
        x = random.standard_normal((32, 32), np.float32)
        weights[:] = [step(layers, x, np.tanh(x)) for layers in weights]
    return [np.asarray(layers) for layers in weights]


rounds.run(one_round)
