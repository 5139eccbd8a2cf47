"""A matmul with its reference in float64 or int64, and seeded random ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import seqkern as sk
from support.accuracy import BF16, F16, F32, F64, GRADIENT_TOLERANCE, RESULT_TOLERANCE, assert_all, assert_close, normal
from support.layouts import ALIGNED, LAYOUTS, blank, describe, lay_out

I8, U8, I32 = map(np.dtype, (np.int8, np.uint8, np.int32))
QUANTISED_RESULTS = (F32, BF16, F16, I8, U8, I32)


def random_operand(rng, shape, dtype):
    if dtype in (I8, U8):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return normal(rng, shape, dtype)


def oriented(array, swap):
    return array.swapaxes(-1, -2) if swap and array.ndim > 1 else array


def summed_to(array, shape):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


@dataclass
class Problem:
    x: np.ndarray
    y: np.ndarray
    trans_x: bool = False
    trans_y: bool = False
    scale: Any = 1.0
    dtype: Any = None
    out_layout: str | None = None
    dout_layout: str = "dense"

    @classmethod
    def of(cls, x_shape, y_shape, operands, **options):
        rng = np.random.default_rng(0)
        x, y = random_operand(rng, x_shape, operands), random_operand(rng, y_shape, I8 if operands == U8 else operands)
        return cls(lay_out(x, "dense"), lay_out(y, "dense"), **options)

    def __str__(self):
        return "\n".join(f"{name}: {describe(value)}" for name, value in vars(self).items())

    @property
    def is_quantised(self):
        return self.y.dtype == I8

    @property
    def result_type(self):
        return self.dtype or (F32 if self.is_quantised else self.x.dtype)

    @property
    def options(self):
        return {"trans_x": self.trans_x, "trans_y": self.trans_y, "scale": self.scale}

    def operands(self):
        return oriented(self.x, self.trans_x).astype(F64), oriented(self.y, self.trans_y).astype(F64)

    def reference(self):
        """Sums of 8-bit products stay far below 2^53, so float64 gives those of int64, and much sooner."""
        product = np.asarray(np.matmul(*self.operands()))
        return (product * np.asarray(self.scale).astype(F64)).reshape(product.shape)

    def reference_gradients(self, dout):
        x, y = self.operands()
        scaled = (dout.astype(F64) * np.asarray(self.scale).astype(F64)).reshape(dout.shape)
        if y.ndim == 1:
            y, scaled = y[:, None], scaled[..., None]
        if x.ndim == 1:
            x, scaled = x[None], scaled[..., None, :]
        dx, dy = summed_to(scaled @ y.mT, x.shape), summed_to(x.mT @ scaled, y.shape)
        return (
            oriented(dx, self.trans_x).reshape(self.x.shape),
            oriented(dy, self.trans_y).reshape(self.y.shape),
        )

    def forward(self, target, shape=None):
        if self.out_layout is None:
            return target.call(sk.matmul, self.x, self.y, dtype=self.dtype, **self.options)
        out = blank(shape, self.result_type, self.out_layout)
        assert target.call(sk.matmul, self.x, self.y, out=out, **self.options) is out
        return out

    def backward(self, target, shape):
        dout = lay_out(normal(np.random.default_rng(1), shape, self.x.dtype), self.dout_layout)
        return dout, target.call(sk.matmul_backward, dout, self.x, self.y, **self.options)

    def check(self, target):
        print(self)
        expected = self.reference()
        found = self.forward(target, expected.shape)
        assert (found.dtype, found.shape) == (self.result_type, expected.shape)
        if found.dtype.kind in "iu":
            limits = np.iinfo(found.dtype)
            slack = 0 if np.all(np.asarray(self.scale) == 1) else 1
            assert_all("out", abs(found - np.rint(expected).clip(limits.min, limits.max)) <= slack)
        else:
            assert_close("out", found, expected, RESULT_TOLERANCE[found.dtype])
        if self.is_quantised:
            return
        dout, gradients = self.backward(target, expected.shape)
        for name, gradient, truth in zip(("dx", "dy"), gradients, self.reference_gradients(dout), strict=True):
            assert gradient.dtype == self.x.dtype
            assert_close(name, gradient, truth, GRADIENT_TOLERANCE[gradient.dtype])


def _sizes(family, rng):
    """The batch shape and (M, K, N)."""

    def between(low, high, count=3):
        return [int(size) for size in rng.integers(low, high, count, endpoint=True)]

    if family == "ranks":
        return between(1, 3, rng.integers(7)), between(1, 9)
    if family == "empty":
        return between(0, 2, rng.integers(4)), between(0, 3)
    if family == "tiny":
        return [*between(1, 3, rng.integers(2)), *between(2, 90, 1)], rng.choice([1, 2, 3, 4, 7, 8, 16, 17, 24, 32], 3)
    if family == "aligned":
        return between(1, 4, rng.integers(4)), [16 * size for size in between(1, 9)]
    if family == "skinny":
        sizes = between(1, 4)
        for axis in rng.permutation(3)[: rng.integers(1, 3)]:
            sizes[axis] = between(100, 700, 1)[0]
        return between(1, 3, rng.integers(3)), sizes
    return between(1, 3, rng.integers(3)), between(20, 200)


def random_problem(family, seed, floats):
    rng = np.random.default_rng([seed, *family.encode()])

    def choose(*choices):
        return choices[rng.integers(len(choices))]

    def layout():
        return choose(*ALIGNED) if family == "aligned" or rng.random() < 0.5 else choose(*LAYOUTS)

    batch, (rows, depth, columns) = _sizes(family, rng)
    dtype = choose(F32, F32, BF16, BF16, F16, F64, I8, U8)
    if dtype == F64 and F64 not in floats:
        dtype = F32

    def operand(matrix, operand_type, swap):
        shape = [1 if rng.random() < 0.3 else size for size in batch[choose(0, 0, rng.integers(len(batch) + 1)) :]]
        shape = (
            [depth] if family != "aligned" and rng.random() < 0.12 else [*shape, *(matrix[::-1] if swap else matrix)]
        )
        # Some operands have been expanded by the caller.
        stored = [1 if rng.random() < 0.04 and size else size for size in shape]
        return np.broadcast_to(lay_out(random_operand(rng, stored, operand_type), layout()), shape)

    trans_x, trans_y = choose(False, True), choose(False, True)
    problem = Problem(
        operand((rows, depth), dtype, trans_x),
        operand((depth, columns), I8 if dtype == U8 else dtype, trans_y),
        trans_x,
        trans_y,
        out_layout=choose(None, layout()),
        dout_layout=layout(),
    )
    if problem.is_quantised:
        problem.dtype = choose(None, *QUANTISED_RESULTS)
    elif dtype.itemsize == 2:
        problem.dtype = choose(None, None, F32)
    if problem.dtype == I32:
        return problem

    # A quantised sum is scaled to a few times the range of 8 bits.
    size = 0.02 / max(depth, 1) ** 0.5 if problem.is_quantised else 1
    last = problem.reference().shape[-1:] or (1,)
    vector = lay_out((size * rng.uniform(0.5, 2, last) * rng.choice([-1, 1], last)).astype(choose(F32, F64)), layout())
    single = np.full(choose((), (1,)), size * 0.75, F32)
    problem.scale = choose(size, size, -0.375 * size, vector, vector, vector.tolist(), single)
    return problem
