"""Softmax, its post-ops and its backward in float64, on plain layouts."""

import math

import numpy as np

import seqkern as sk
from support.accuracy import F64
from support.philox import kept, numbers_of

BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
}


def logistic(v):
    return 1 / (1 + np.exp(-v))


ELTWISE = {
    "relu": lambda v, a=0: np.where(v > 0, v, a * v),
    "elu": lambda v, a=1: np.where(v > 0, v, a * np.expm1(v)),
    "linear": lambda v, a=1, b=0: a * v + b,
    "clip": np.clip,
    "pow": lambda v, a, b: a * np.power(v, np.full(v.shape, float(b))),
    "swish": lambda v, a=1: v * logistic(a * v),
    "soft_relu": lambda v, a=1: np.logaddexp(0, a * v) / a,
    "hardsigmoid": lambda v, a=1 / 6, b=0.5: np.clip(a * v + b, 0, 1),
    "hardswish": lambda v, a=1 / 6, b=0.5: v * np.clip(a * v + b, 0, 1),
    "mish": lambda v: v * np.tanh(np.logaddexp(0, v)),
    "gelu_tanh": lambda v: v / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))),
    "gelu_erf": lambda v: v / 2 * np.vectorize(math.erfc, otypes=[F64])(-v / math.sqrt(2)),
    "logistic": logistic,
    "tanh": np.tanh,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "square": np.square,
    "abs": np.abs,
    "round": np.rint,
}


def number(scale):
    return float(np.asarray(scale).astype(F64).item())


def kept_elements(dropout, shape):
    return kept(dropout, 0, math.prod(shape)).reshape(shape)


def dropped(values, dropout):
    if dropout is None:
        return values
    p = numbers_of(dropout)[0]
    return np.where(kept_elements(dropout, values.shape), values / (1 - p if p < 1 else 1), 0)


def apply_post_op(post_op, v, old):
    if isinstance(post_op, sk.Sum):
        return v + post_op.scale * old.astype(F64)
    if isinstance(post_op, sk.Binary):
        return BINARY[post_op.name](v, np.asarray(post_op.w).astype(F64)).astype(F64)
    return ELTWISE[post_op.name](v, *(value for value in (post_op.alpha, post_op.beta) if value is not None))


@np.errstate(all="ignore")
def softmax(
    x,
    axis=-1,
    *,
    log=False,
    logit_scale=1,
    inf_as_zero=False,
    src_scale=1,
    post_ops=(),
    dst_scale=1,
    dropout=None,
    old=None,
):
    z = x.astype(F64) * number(logit_scale)
    top = z.max(axis, keepdims=True, initial=-np.inf)
    v = z - top - np.log(np.exp(z - top).sum(axis, keepdims=True))
    if inf_as_zero:
        v = np.where(top == -np.inf, -np.inf, v)
    v = (v if log else np.exp(v)) * number(src_scale)
    for post_op in post_ops:
        v = apply_post_op(post_op, v, old)
    return dropped(v / number(dst_scale), dropout)


@np.errstate(all="ignore")
def softmax_backward(dy, y, axis=-1, *, log=False, logit_scale=1, src_scale=1, dst_scale=1, dropout=None):
    g, y = dropped(dy.astype(F64), dropout), y.astype(F64)
    dx = g - np.exp(y) * g.sum(axis, keepdims=True) if log else y * (g - (g * y).sum(axis, keepdims=True))
    return dx * (number(logit_scale) * number(src_scale) / number(dst_scale))


def to_blocked(values, blocks, padding):
    """The array that holds `values` with each (axis, size) of the blocks split off."""
    rank = values.ndim
    for axis, size in reversed(blocks):  # The last block is the least significant.
        axis %= rank
        widths = [(0, -length % size if other == axis else 0) for other, length in enumerate(values.shape)]
        padded = np.full([length + after for length, (_, after) in zip(values.shape, widths, strict=True)], padding)
        padded = padded.astype(values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        split = padded.reshape(*padded.shape[:axis], padded.shape[axis] // size, size, *padded.shape[axis + 1 :])
        values = np.moveaxis(split, axis + 1, rank)
    return values
