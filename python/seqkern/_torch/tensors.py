"""Making and converting PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch.utils.dlpack import from_dlpack

from seqkern._libraries import DTYPE_NAMES, Dims

DTYPES = tuple(getattr(torch, name) for name in DTYPE_NAMES)


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """Caught by the handlers that PyTorch programs have, and as the MemoryError that seqkern promises."""


def empty(like: Tensor, shape: Dims, strides: Dims, dtype_index: int) -> Tensor:
    """Make a tensor on the device of `like`."""
    try:
        if like.is_cpu:
            # What compiled code allocates with: it skips the dispatcher, and a sixth of a small call's time.
            return _empty_strided_cpu(shape, strides, DTYPES[dtype_index])  # type: ignore[no-any-return]
        return like.new_empty_strided(shape, strides, dtype=DTYPES[dtype_index])
    except RuntimeError as error:
        # The host's allocator raises a bare RuntimeError.
        if isinstance(error, torch.OutOfMemoryError) or like.is_cpu:
            raise OutOfMemoryError(str(error)) from None
        raise


def empty_dense_like(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Make a tensor with the strides that the C++ Layout::dense_like gives, from sizes that may be symbolic."""
    places = [axis for axis in range(like.dim()) if like.size(axis) > 1 and like.stride(axis) != 0]
    by_stride = iter(sorted(places, key=lambda axis: -like.stride()[axis]))
    order = [next(by_stride) if axis in places else axis for axis in range(like.dim())]
    return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)


def result_type(like: Tensor, dtype_index: int | None) -> torch.dtype:
    """Return the type that was asked for, or else that of a floating input, or float32."""
    usual = like.dtype if like.is_floating_point() else torch.float32
    return usual if dtype_index is None else DTYPES[dtype_index]


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    """Return the type of sums over `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def as_tensor(value: Any) -> Any:
    """Share the memory of another library's array, where a tensor can. Anything else stays as it is."""
    if isinstance(value, Tensor) or not hasattr(value, "__dlpack__"):
        return value
    if torch.compiler.is_dynamo_compiling():  # It traces NumPy's arrays and scalars, but not DLPack.
        return torch.as_tensor(value)
    # A tensor cannot have negative strides, and NumPy cannot export bfloat16.
    if any(stride < 0 for stride in getattr(value, "strides", ())):
        value = value.copy()
    if isinstance(value, np.ndarray) and value.dtype == ml_dtypes.bfloat16:
        return from_dlpack(value.view(np.int16)).view(torch.bfloat16)
    return from_dlpack(value)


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
