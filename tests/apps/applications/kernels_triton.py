"""Triton's kernels on CuPy's arrays: a product of matrices, and a softmax in the variants that an autotuner tries."""

import cupy as cp
import numpy as np
import rounds
import triton
import triton.language as tl
from triton.backends.amd import driver as amd

SIZE = 32


class Driver(amd.HIPDriver):
    """Triton's own asks PyTorch for the device and the stream."""

    def __init__(self):
        self.utils = amd.HIPUtils()
        self.launcher_cls = amd.HIPLauncher
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: cp.cuda.get_current_stream().ptr


class Tensor:
    def __init__(self, array):
        self.array = cp.asarray(array)
        self.dtype = str(array.dtype)

    def data_ptr(self):
        return self.array.data.ptr


@triton.jit
def add_product(a, b, sums, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(sums + at, tl.dot(tl.load(a + at), tl.load(b + at), tl.load(sums + at)))


@triton.jit
def softmax(rows, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    row = tl.load(rows + at)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(rows + at, powers / tl.sum(powers, 0))


def one_round():
    expected = np.zeros((SIZE, SIZE), np.float32)
    result = Tensor(expected)
    for dtype, warps in (np.float32, 1), (np.float32, 4), (np.float16, 1), (np.float16, 4):
        a, b = (random.standard_normal((2, SIZE, SIZE)) / 2).astype(dtype)
        add_product[(1,)](Tensor(a), Tensor(b), result, SIZE, num_warps=warps)
        softmax[(SIZE,)](result, SIZE, num_warps=warps)
        powers = np.exp(expected + a.astype(np.float32) @ b.astype(np.float32))
        expected = powers / powers.sum(axis=1, keepdims=True)
    return result.array.get(), expected


random = np.random.default_rng(0)
cp.cuda.Device(0).use()
triton.runtime.driver.set_active(Driver())
rounds.run(one_round)
