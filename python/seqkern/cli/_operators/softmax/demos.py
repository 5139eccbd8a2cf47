"""Softmax's built-in problems, and their answers from plain NumPy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import seqkern as sk
from seqkern.cli._accuracy import DTYPES, GRADIENT_TOLERANCE, RESULT_TOLERANCE
from seqkern.cli._problems import Demo


def _softmax(x: Any, axis: int) -> Any:
    powers = np.exp(x.astype(np.float64))
    return powers / powers.sum(axis, keepdims=True)


def demos() -> Iterator[Demo]:
    """Yield the forward and the backward in two types, and a blocked log-softmax with a post-op."""
    rng = np.random.default_rng(0)
    for dtype in ("f32", "bf16"):
        x, dy = rng.standard_normal((2, 512, 1000)).astype(DTYPES[dtype])
        y = _softmax(x, -1)
        yield Demo("softmax", "512 rows of 1000", dtype, partial(sk.softmax, x), y, RESULT_TOLERANCE[dtype])
        dx = y * (dy - (dy * y).sum(-1, keepdims=True))
        backward = partial(sk.softmax_backward, dy, y.astype(x.dtype))
        yield Demo("softmax_backward", "512 rows of 1000", dtype, backward, dx, GRADIENT_TOLERANCE[dtype])

    def to_blocks(array: Any) -> Any:
        return np.ascontiguousarray(array.reshape(4, 4, 16, 28, 28).transpose(0, 1, 3, 4, 2))

    x, bias = rng.standard_normal((4, 64, 28, 28), np.float32), rng.standard_normal((64, 1, 1), np.float32)
    blocked, post_ops = sk.Blocked(x.shape, [(1, 16)]), [sk.Binary("add", bias)]
    call = partial(sk.log_softmax, to_blocks(x), 1, blocked=blocked, post_ops=post_ops)
    expected = to_blocks(np.log(_softmax(x, 1)) + bias)
    yield Demo("log_softmax", "64 channels in nChw16c, plus a bias", "f32", call, expected, RESULT_TOLERANCE["f32"])
