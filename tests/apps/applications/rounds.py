"""What the applications in Python share: each works in rounds, and a test can attach between two of them."""

import hashlib
import sys

import numpy as np


def run(one_round):
    """Runs one round, and another for each line of input. A round returns the GPU's result and the CPU's."""
    while True:
        result, expected = one_round()
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
        print(hashlib.sha256(result.tobytes()).hexdigest(), flush=True)
        if not sys.stdin.readline():
            return
