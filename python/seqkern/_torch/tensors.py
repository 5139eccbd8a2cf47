"""Making and converting PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from seqkern._libraries import builtin_library_of
from seqkern._torch.arguments import dense_order
from seqkern._torch.dispatch import snapshot
from seqkern._types import DTYPE_NAMES

DTYPES = tuple(getattr(torch, name) for name in DTYPE_NAMES)


def empty_dense_like(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Make a tensor that lies in memory as a native result would."""
    return torch.empty_permuted(shape, dense_order(like), dtype=dtype or like.dtype, device=like.device)


def result_type(like: Tensor, dtype_index: int | None) -> torch.dtype:
    """Return the type that was asked for, or else that of a floating input, or float32."""
    usual = like.dtype if like.is_floating_point() else torch.float32
    return usual if dtype_index is None else DTYPES[dtype_index]


def converted(values: Tensor, dtype: torch.dtype, zero_point: int = 0) -> Tensor:
    """Round and saturate as the kernels do for an 8-bit result. Values for a floating one stay as they are."""
    if dtype.is_floating_point:
        return values
    limits = torch.iinfo(dtype)
    return (values.nan_to_num(0).round() + zero_point).clamp(limits.min, limits.max).to(dtype)


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    """Return the type of sums over `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def products(a: Tensor, b: Tensor) -> Tensor:
    """Multiply, where 0 times anything is 0: the other side may be a masked -inf, or padding."""
    return a.where(a.isfinite() | (b != 0), 0) * b.where(b.isfinite() | (a != 0), 0)


def as_tensor(value: Any) -> Any:
    """Turn another library's array into a tensor. Anything else stays as it is.

    Where there may be a backward it is a copy, since autograd would not notice a change to the array.
    """
    if isinstance(value, Tensor) or not hasattr(value, "__dlpack__"):
        return value
    if torch.compiler.is_dynamo_compiling():  # It traces NumPy's arrays and scalars, but not DLPack.
        return snapshot(torch.as_tensor(value)) if torch.is_grad_enabled() else torch.as_tensor(value)
    tensor = _shared(value)
    if not torch.is_grad_enabled():
        return tensor
    unexpanded = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    copy = snapshot(unexpanded).expand(tensor.shape)
    if tensor.is_cuda and (stream_of := builtin_library_of(value).stream):
        stream = torch.cuda.current_stream(tensor.device)
        if stream.cuda_stream != stream_of(tensor.device.index):
            stream.synchronize()  # The array's own stream may be about to change it.
    return copy


def _shared(array: Any) -> Tensor:
    """Share the array's memory, unless a tensor cannot have its strides or its address."""
    is_numpy = isinstance(array, np.ndarray)
    if any(stride < 0 for stride in getattr(array, "strides", ())) or (is_numpy and not array.flags.aligned):
        array = array.copy()
    if is_numpy and array.dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):  # NumPy cannot export them.
        return from_dlpack(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return from_dlpack(array)


def required_tensor(operator: str, name: str, value: Any) -> Tensor:
    """As `as_tensor`, but raise for anything but an array."""
    tensor = as_tensor(value)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operator}: {name} is of type {type(value).__name__}, expected an array")
    return tensor


def listed_or_tensor(value: Any) -> Any:
    """As `as_tensor`, but also copy a list, which may be nested, into a tensor on the host."""
    return torch.tensor(value, device="cpu") if isinstance(value, (list, tuple, range)) else as_tensor(value)


def number_or_tensor(value: Any, *, real: bool = False) -> tuple[Any, Tensor | None]:
    """Sort a small argument into the one of two places that an operator's schema has for it."""
    if value is None or isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return value, None
    if isinstance(value, (list, tuple, range)):
        # A fraction among integers must not be rounded, but reach the operator's checks.
        dtype = torch.float64 if real or any(isinstance(item, float) for item in value) else torch.int64
        return None, torch.tensor(value, dtype=dtype, device="cpu")
    return (value.item(), None) if isinstance(value, np.generic) else (None, as_tensor(value))
