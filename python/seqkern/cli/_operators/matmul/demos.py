"""Matmul's built-in problems, and their answers from plain NumPy."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import seqkern as sk
from seqkern.cli._accuracy import DTYPES, GRADIENT_TOLERANCE, RESULT_TOLERANCE
from seqkern.cli._problems import Demo


def demos() -> Iterator[Demo]:
    """Yield a broadcast product and its gradients in two types, and an exact one of bytes."""
    rng = np.random.default_rng(0)
    x_shape, y_shape = (8, 4, 64, 128), (1, 4, 128, 128)
    problem = f"{x_shape} @ {y_shape}"
    for dtype in ("f32", "bf16"):
        x, y, dout = (rng.standard_normal(shape).astype(DTYPES[dtype]) for shape in (x_shape, y_shape, x_shape))
        wide_x, wide_y, wide_dout = (array.astype(np.float64) for array in (x, y, dout))
        yield Demo("matmul", problem, dtype, partial(sk.matmul, x, y), wide_x @ wide_y, RESULT_TOLERANCE[dtype])

        gradients = (wide_dout @ wide_y.mT, (wide_x.mT @ wide_dout).sum(0, keepdims=True))
        backward = partial(sk.matmul_backward, dout, x, y)
        yield Demo("matmul_backward", problem, dtype, backward, gradients, GRADIENT_TOLERANCE[dtype])

    x, y = rng.integers(0, 256, x_shape, np.uint8), rng.integers(-128, 128, y_shape, np.int8)
    yield Demo("matmul", problem, "int8", partial(sk.matmul, x, y, dtype="int32"), x.astype(np.float64) @ y, 0)
