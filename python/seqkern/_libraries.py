"""How each array library makes a new array and names its stream."""

import math
import sys
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import Any

import numpy as np

from seqkern._torch.compiler import fixed_when_traced
from seqkern._types import DTYPE_NAMES, NUMPY_DTYPES, Dims, Library, Role

_HOST_DEVICE_TYPES = (1, 3)  # DLPack's ordinary and pinned memory
_PAGE = 4096
_ALIGNING_PAYS_FROM = 1 << 20  # Bytes.


@fixed_when_traced  # The compiler would copy sys.modules, and fail if an import changed it meanwhile.
def _tensor_type() -> Any:
    torch = sys.modules.get("torch")
    return () if torch is None else torch.Tensor


def is_tensor(value: object) -> bool:
    """Tell whether `value` is a PyTorch tensor, without importing PyTorch."""
    return isinstance(value, _tensor_type())


def is_pyopencl(value: object) -> bool:
    """Tell whether `value` is a pyopencl array, without importing pyopencl."""
    module = sys.modules.get("pyopencl.array")
    return module is not None and isinstance(value, module.Array)


def builtin_library_of(array: Any) -> Library:
    """Return the library of an array that is neither PyTorch's nor pyopencl's, which have modules of their own."""
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return Library(_empty_cupy, _copy_cupy, _cupy_stream)
    if isinstance(array, np.ndarray):
        return Library(_empty_numpy, np.copyto)
    if (jax := sys.modules.get("jax")) and isinstance(array, jax.Array | jax.core.Tracer):
        role = Role.JAX_TRACER if isinstance(array, jax.core.Tracer) else Role.JAX_ARRAY
        return Library(_empty_standard, _copy_on_host, role=role)
    return Library(_empty_standard if hasattr(array, "__array_namespace__") else _empty_unknown, _copy_on_host)


def dtype_index(operator: str, dtype: Any) -> int:
    """Return the place in DTYPE_NAMES of a `dtype=` argument: a type of any array library, or its name."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        with suppress(TypeError, ValueError):
            name = np.dtype(dtype).name
    if name not in DTYPE_NAMES:
        raise TypeError(f"{operator}: dtype is {dtype!r}, expected one of the operator's result types, or its name")
    return DTYPE_NAMES.index(name)


def table_of(operator: str, name: str, rows: Any) -> Any:
    """Make an array of nested lists."""
    try:
        table = np.asarray(rows)
    except ValueError:
        raise ValueError(f"{operator}: {name} has rows of different lengths, expected equal ones") from None
    return table if table.size else table.astype(bool)


def aligned_bytes(count: int) -> Any:
    """Make a uint8 array that starts on a page."""
    memory = np.empty(count + _PAGE, np.uint8)
    return memory[-memory.ctypes.data % _PAGE :][:count]


@lru_cache  # This would take a tenth of a small call's time.
def _in_bytes(shape: Dims, strides: Dims, dtype_index: int) -> tuple[Any, Dims, int]:
    """Return the NumPy type, the strides and the size."""
    dtype = NUMPY_DTYPES[dtype_index]
    return dtype, tuple([stride * dtype.itemsize for stride in strides]), dtype.itemsize * math.prod(shape)


def _empty_numpy(_like: Any, shape: Dims, strides: Dims, dtype_index: int) -> Any:
    dtype, steps, total = _in_bytes(shape, strides, dtype_index)
    if total < _ALIGNING_PAYS_FROM:
        return np.ndarray(shape, dtype, None, 0, steps)
    # NumPy aligns to 16 bytes, so wide vectors would be stored across two cache lines. A result that starts
    # just after its input, within a page, is slow too: loads then wait for stores with the same low address bits.
    return np.ndarray(shape, dtype, aligned_bytes(total), 0, steps)


def _empty_cupy(like: Any, shape: Dims, strides: Dims, dtype_index: int) -> Any:
    cupy, (dtype, steps, _) = sys.modules["cupy"], _in_bytes(shape, strides, dtype_index)
    with _on_device_of(like):
        return cupy.ndarray(shape, dtype, cupy.empty(shape, dtype).data, steps)


def _copy_cupy(destination: Any, source: Any) -> None:
    """Copy bytes, as a GPU faults on a misaligned element."""
    cupy = sys.modules["cupy"]
    with _on_device_of(source):
        to, from_ = (cupy.ndarray((*x.shape, x.itemsize), "u1", x.data, (*x.strides, 1)) for x in (destination, source))
        cupy.copyto(to, from_)


def _on_device_of(array: Any) -> Any:
    """Switch devices only if need be: that replaces the caller's context by the device's primary one."""
    return nullcontext() if array.device.id == sys.modules["cupy"].cuda.runtime.getDevice() else array.device


def _cupy_stream(device: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)


def _empty_standard(like: Any, shape: Dims, strides: Dims, dtype_index: int) -> Any:
    """Serve JAX and any other library that follows the array API standard."""
    namespace = like.__array_namespace__()
    dtype = getattr(namespace, DTYPE_NAMES[dtype_index])
    axes = range(len(shape))
    order = sorted(axes, key=lambda axis: -strides[axis])
    array = namespace.empty(tuple(shape[axis] for axis in order), dtype=dtype, device=like.device)
    return array if order == list(axes) else namespace.permute_dims(array, tuple(map(order.index, axes)))


def _empty_unknown(like: Any, shape: Dims, strides: Dims, dtype_index: int) -> Any:
    """Serve a DLPack producer that has no standard way to make arrays."""
    if like.__dlpack_device__()[0] not in _HOST_DEVICE_TYPES:
        raise TypeError(f"seqkern cannot make a result of type {type(like).__name__}, expected __array_namespace__")
    return _empty_numpy(like, shape, strides, dtype_index)


def _copy_on_host(destination: Any, source: Any) -> None:
    to, from_ = (array if isinstance(array, np.ndarray) else np.from_dlpack(array) for array in (destination, source))
    np.copyto(to, from_)
