"""The types of the operators' arguments, and of what the native module asks of an array library."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

# In the order of the C++ enum DType.
DTYPE_NAMES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn"),
)
NUMPY_DTYPES = tuple(np.dtype(getattr(ml_dtypes, name, name)) for name in DTYPE_NAMES)
DTYPE_INDICES = {dtype: index for index, dtype in enumerate(NUMPY_DTYPES)}


class Array(Protocol):
    """A NumPy array, a PyTorch tensor, or any other DLPack producer."""

    def __dlpack__(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)

Scale: TypeAlias = float | Sequence[float] | Array
Integers: TypeAlias = Sequence[int] | Array
Window: TypeAlias = int | tuple[int | None, int | None]

# An operator's other arguments as the caller gave them, in the order of its table in `_tables`.
# A plain tuple, because building a named one would add a tenth to the time of a small call.
Options: TypeAlias = tuple[Any, ...]

# (q, k, v, options, return_lse, out) -> out or (out, lse)
Forward: TypeAlias = Callable[[Any, Any, Any, Options, bool, Any], Any]
# (q, k, v, options) -> (out, lse, what rounding to 16 bits took from out)
ForwardWithRemainder: TypeAlias = Callable[[Any, Any, Any, Options], tuple[Any, Any, Any]]
# (dout, q, k, v, out, lse, dlse, remainder, options, wanted, deterministic) -> a gradient or None for each flag
Backward: TypeAlias = Callable[[Any, Any, Any, Any, Any, Any, Any, Any, Options, Sequence[bool], bool], list[Any]]

Dims: TypeAlias = tuple[int, ...]


class Role(IntEnum):
    """What an array is to JAX."""

    PLAIN = 0
    JAX_ARRAY = 1
    JAX_TRACER = 2  # It has no values yet, so `_jax` takes the call.
    SLOT = 3  # A buffer of a program that XLA is running.
    OUTLINE = 4  # The shape and type of such a buffer, for a rehearsal.


class Allocators(NamedTuple):
    """Built-in functions that do a library's `empty` without running Python, from a shape, strides and a type."""

    on_host: Callable[[Dims, Dims, Any], Any]
    on_current_gpu: Callable[[Dims, Dims, Any], Any]
    current_gpu: Callable[[], int] | None
    dtypes: tuple[Any, ...]  # In the order of DTYPE_NAMES.


class Library(NamedTuple):
    """An array library."""

    empty: Callable[[Any, Dims, Dims, int], Any]
    """Makes an array on the device of another, from a shape, strides without gaps, and an index into DTYPE_NAMES."""

    copy: Callable[[Any, Any], None]
    """Writes the second array's values into the first. Either may be misaligned, and they may be the same."""

    stream: Callable[[int], int] | None = None
    """Gives the current CUDA stream of a device, for a library that tells it but not through DLPack."""

    admit: Callable[[Any, bool], Any] | None = None
    """PyTorch's, for a tensor in a call that starts with another kind of array, and that may have a derivative.

    Gives the tensor or a copy that DLPack describes in full, or None if PyTorch has to see the operator.
    """

    is_subclass: bool = False
    """Whether the type is one of PyTorch's that may want to see the operator."""

    role: Role = Role.PLAIN

    allocators: Allocators | None = None
