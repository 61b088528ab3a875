"""Fits a linear model with CuPy, which compiles each kernel at its first use."""

import cupy as cp
import numpy as np
import rounds

random = np.random.default_rng(0)
weights = random.standard_normal((32, 32), np.float32) / 6
on_gpu = cp.asarray(weights)
stream = cp.cuda.Stream()


def matmul(a, b):
    """This needs no rocBLAS, which would take CI long to install."""
    return (a[:, :, None] * b[None, :, :]).sum(axis=1)


def step(weights, x, y):
    return weights - matmul(x.T, matmul(x, weights) - y)


def one_round():
    global weights, on_gpu
    for _ in range(3):
        x = random.standard_normal((32, 32), np.float32) / 16
        weights = step(weights, x, np.tanh(x))
        with stream:
            on_gpu = step(on_gpu, cp.asarray(x), cp.asarray(np.tanh(x)))
    return on_gpu.get(), weights


rounds.run(one_round)
