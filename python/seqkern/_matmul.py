"""Matrix multiplication. docs/matmul.md defines what is computed."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple

from seqkern import _native, _torch
from seqkern._libraries import dtype_index, is_tensor
from seqkern._types import Array, ArrayT, Scale
from seqkern._wanted import wanted_flags


class MatmulGradients(NamedTuple, Generic[ArrayT]):
    """The result of `matmul_backward`. A gradient that was not wanted is None."""

    x: ArrayT | None
    y: ArrayT | None


class MatmulBiasGradients(NamedTuple, Generic[ArrayT]):
    """The result of `matmul_backward` where the bias's gradient is wanted."""

    x: ArrayT | None
    y: ArrayT | None
    bias: ArrayT


def matmul(
    x: ArrayT,
    y: Array,
    *,
    trans_x: bool = False,
    trans_y: bool = False,
    scale: Scale = 1.0,
    bias: Array | Sequence[float] | None = None,
    x_zero_point: int | Array = 0,
    y_zero_point: int | Array | Sequence[int] = 0,
    out_zero_point: int | Array = 0,
    dtype: Any = None,
    out: Array | None = None,
    backend: str | None = None,
) -> ArrayT:
    """Compute scale * x @ y + bias under NumPy's rules, without expanding an operand that broadcasts.

    Args:
        x: (..., M, K) or (K). Floating, int8 or uint8.
        y: (..., K, N) or (K). Of x's floating type, or else int8 or uint8.
        trans_x: Whether x is (..., K, M) instead. Ignored for a vector.
        trans_y: Whether y is (..., N, K) instead. Ignored for a vector.
        scale: A number, or one for each index of the result's last dimension.
        bias: Floating values, one for each index of the result's last dimension.
        x_zero_point: What is subtracted from an integer x.
        y_zero_point: What is subtracted from an integer y, or one such value for each of its columns.
        out_zero_point: What is added to an integer result, after rounding and before saturation.
        dtype: The result's type; by default that of out, or else x's, or float32 for integers. 16-bit floats may give
            float32, and integers float32, bfloat16, float16, int8, uint8 or, unscaled, int32.
        out: An array to write the result into.
        backend: One of `backends()`. The default is where the data lives.

    Returns:
        The result (..., M, N), less the dimension of each operand that is a vector, of x's kind and device.
    """
    index = None if dtype is None else dtype_index("matmul", dtype)
    options = (scale, trans_x, trans_y, backend, index, bias, x_zero_point, y_zero_point, out_zero_point)
    first: Any = x
    if not is_tensor(x):
        try:
            return _native.matmul(x, y, options, out)
        except _native.NeedsPyTorchError:
            first = _torch.tensors.required_tensor("matmul", "x", x)
    result: ArrayT = _torch.matmul.matmul(first, y, options, out)
    return result


def matmul_backward(
    dout: ArrayT,
    x: Array,
    y: Array,
    *,
    trans_x: bool = False,
    trans_y: bool = False,
    scale: Scale = 1.0,
    wanted: Iterable[str] = ("x", "y"),
    backend: str | None = None,
) -> MatmulGradients[ArrayT] | MatmulBiasGradients[ArrayT]:
    """Compute the gradients of `matmul` from `dout`, that of its result.

    x and y have one floating type, and `dout` any that their result can have.

    `wanted` names the gradients to compute. Each has the shape of its operand, and is summed inside the product over
    the dimensions along which that operand broadcasts. With "bias" among them the result has a third field, of `dout`'s
    type and last size.
    """
    flags = wanted_flags("matmul_backward", wanted, MatmulBiasGradients._fields)
    compute = _torch.matmul.matmul_backward if is_tensor(dout) else _native.matmul_backward
    dx, dy, dbias = compute(dout, x, y, (scale, trans_x, trans_y, backend), flags)
    return MatmulBiasGradients(dx, dy, dbias) if flags[2] else MatmulGradients(dx, dy)
