"""A matmul with its reference in float64 or int64."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from support.accuracy import (
    BF16,
    F16,
    F32,
    F64,
    GRADIENT_TOLERANCE,
    I8,
    I32,
    RESULT_TOLERANCE,
    U8,
    assert_all,
    assert_close,
    normal,
    random_operand,
    sum_to,
)
from support.layouts import blank, describe, lay_out

QUANTISED_RESULTS = (F32, BF16, F16, I8, U8, I32)


def oriented(array, swap):
    return array.swapaxes(-1, -2) if swap and array.ndim > 1 else array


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
    bias: Any = None
    x_zero_point: int = 0
    y_zero_point: Any = 0
    out_zero_point: int = 0

    @classmethod
    def of(cls, x_shape, y_shape, operands, y_type=None, **options):
        rng = np.random.default_rng(0)
        y_type = y_type or (I8 if operands == U8 else operands)
        x, y = random_operand(rng, x_shape, operands), random_operand(rng, y_shape, y_type)
        return cls(lay_out(x, "dense"), lay_out(y, "dense"), **options)

    def __str__(self):
        return "\n".join(f"{name}: {describe(value)}" for name, value in vars(self).items())

    @property
    def is_quantised(self):
        return self.y.dtype in (I8, U8)

    @property
    def result_type(self):
        return self.dtype or (F32 if self.is_quantised else self.x.dtype)

    @property
    def options(self):
        return {"trans_x": self.trans_x, "trans_y": self.trans_y, "scale": self.scale}

    @property
    def shifts(self):
        return {name: getattr(self, name) for name in ("bias", "x_zero_point", "y_zero_point", "out_zero_point")}

    def operands(self):
        return oriented(self.x, self.trans_x).astype(F64), oriented(self.y, self.trans_y).astype(F64)

    def reference(self):
        """Sums of 8-bit products stay far below 2^53, so float64 gives those of int64, and much sooner."""
        x, y = self.operands()
        product = np.asarray(np.matmul(x - self.x_zero_point, y - np.asarray(self.y_zero_point)))
        bias = np.asarray(0 if self.bias is None else self.bias).astype(F64)
        return (product * np.asarray(self.scale).astype(F64) + bias).reshape(product.shape)

    def reference_gradients(self, dout):
        x, y = self.operands()
        scaled = (dout.astype(F64) * np.asarray(self.scale).astype(F64)).reshape(dout.shape)
        if y.ndim == 1:
            y, scaled = y[:, None], scaled[..., None]
        if x.ndim == 1:
            x, scaled = x[None], scaled[..., None, :]
        dx, dy = sum_to(x.shape, scaled @ y.mT), sum_to(y.shape, x.mT @ scaled)
        return (
            oriented(dx, self.trans_x).reshape(self.x.shape),
            oriented(dy, self.trans_y).reshape(self.y.shape),
        )

    def forward(self, target, shape=None):
        if self.out_layout is None:
            return target.matmul(self.x, self.y, dtype=self.dtype, **self.options, **self.shifts)
        out = blank(shape, self.result_type, self.out_layout)
        assert target.matmul(self.x, self.y, out=out, **self.options, **self.shifts) is out
        return out

    def backward(self, target, shape):
        dout = lay_out(normal(np.random.default_rng(1), shape, self.result_type), self.dout_layout)
        wanted = ("x", "y") if self.bias is None else ("x", "y", "bias")
        return dout, target.matmul_backward(dout, self.x, self.y, wanted=wanted, **self.options)

    def check(self, target):
        print(self)
        expected = self.reference()
        found = self.forward(target, expected.shape)
        assert (found.dtype, found.shape) == (self.result_type, expected.shape)
        if found.dtype.kind in "iu":
            limits = np.iinfo(found.dtype)
            slack = 0 if np.all(np.asarray(self.scale) == 1) and self.bias is None else 1
            assert_all(
                "out", abs(found - (np.rint(expected) + self.out_zero_point).clip(limits.min, limits.max)) <= slack
            )
        else:
            assert_close("out", found, expected, RESULT_TOLERANCE[found.dtype])
        if self.is_quantised:
            return
        dout, gradients = self.backward(target, expected.shape)
        for name, gradient, truth in zip(("dx", "dy"), gradients[:2], self.reference_gradients(dout), strict=True):
            assert gradient.dtype == self.x.dtype
            assert_close(name, gradient, truth, GRADIENT_TOLERANCE[gradient.dtype])
        if self.bias is not None:
            assert gradients.bias.dtype == dout.dtype
            truth = sum_to(dout.shape[-1:] or (1,), np.atleast_1d(dout).astype(F64))
            assert_close("dbias", gradients.bias, truth, GRADIENT_TOLERANCE[dout.dtype])
