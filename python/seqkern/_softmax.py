"""Softmax. docs/softmax.md defines what is computed."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

from seqkern import _native, _torch
from seqkern._dropout import Dropout
from seqkern._libraries import dtype_index, is_tensor
from seqkern._softmax_options import Blocked, PostOp
from seqkern._types import Array, ArrayT


class _Keywords(TypedDict, total=False):
    logit_scale: float | Array
    inf_as_zero: bool
    src_scale: float | Array
    post_ops: Sequence[PostOp]
    dst_scale: float | Array
    dropout: Dropout | None
    dtype: Any
    blocked: Blocked | None
    out: Array | None
    backend: str | None


def softmax(
    x: ArrayT,
    axis: int = -1,
    *,
    log: bool = False,
    logit_scale: float | Array = 1.0,
    inf_as_zero: bool = False,
    src_scale: float | Array = 1.0,
    post_ops: Sequence[PostOp] = (),
    dst_scale: float | Array = 1.0,
    dropout: Dropout | None = None,
    dtype: Any = None,
    blocked: Blocked | None = None,
    out: Array | None = None,
    backend: str | None = None,
) -> ArrayT:
    """Compute dropout(post_ops(softmax(x * logit_scale) * src_scale) / dst_scale) in one pass.

    Args:
        x: In float64, float32, float16, bfloat16, int8 or uint8.
        axis: The logical axis along which the values are normalised.
        log: Whether to take the softmax's logarithm.
        logit_scale: For a temperature, or to dequantise x. Each scale is a number or a one-element array.
        inf_as_zero: Makes a row of only -inf give zeros (-inf with `log`) and not NaN.
        src_scale: Multiplies the softmax.
        post_ops: Up to 32 of `Sum`, `Binary` and `Eltwise`, which apply in order.
        dst_scale: Divides their result.
        dropout: Applies last, and may fill a mask.
        dtype: The result's type, any of x's six. The default is `out`'s, else x's, or float32 for an integer x.
        blocked: The logical shape of arrays in a blocked layout.
        out: An array to write the result into. It may be x itself.
        backend: One of `backends()`. The default is where the data lives.

    Returns:
        The result, of x's shape, kind, device and order in memory.
    """
    index = None if dtype is None else dtype_index("softmax", dtype)
    options = (logit_scale, src_scale, dst_scale, post_ops, axis, log, inf_as_zero, index, blocked, backend, dropout)
    first: Any = x
    if not is_tensor(x):
        try:
            return _native.softmax(x, options, out)
        except _native.NeedsPyTorchError:
            first = _torch.tensors.required_tensor("softmax", "x", x)
    result: ArrayT = _torch.softmax.softmax(first, options, out)
    return result


def log_softmax(x: ArrayT, axis: int = -1, **options: Unpack[_Keywords]) -> ArrayT:
    """Compute `softmax` with `log=True`."""
    return softmax(x, axis, log=True, **options)


def softmax_backward(
    dy: ArrayT,
    y: Array,
    axis: int = -1,
    *,
    log: bool = False,
    logit_scale: float | Array = 1.0,
    src_scale: float | Array = 1.0,
    dst_scale: float | Array = 1.0,
    dropout: Dropout | None = None,
    dtype: Any = None,
    blocked: Blocked | None = None,
    out: Array | None = None,
    backend: str | None = None,
) -> ArrayT:
    """Compute the gradient of `softmax`'s x from its result `y` and that result's gradient `dy`.

    That is y * (dy - sum(dy * y)), or dy - exp(y) * sum(dy) with `log`. The three arrays may each have any floating
    type; `dtype` defaults to `out`'s, else dy's. `out` may be `dy` or `y` itself.

    To follow a forward's scales and dropout, pass them again. `y` is then the softmax, or its logarithm, from before
    `src_scale`, `dst_scale` and dropout.
    """
    index = None if dtype is None else dtype_index("softmax_backward", dtype)
    options = (logit_scale, src_scale, dst_scale, (), axis, log, False, index, blocked, backend, dropout)
    compute = _torch.softmax.softmax_backward if is_tensor(dy) else _native.softmax_backward
    result: ArrayT = compute(dy, y, options, out)
    return result
