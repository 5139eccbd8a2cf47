"""Finds an array's library. Only the native module imports this, and asks once for each type of array."""

from typing import Any

from seqkern._jax.slots import Slot
from seqkern._libraries import builtin_library_of, is_pyopencl, is_tensor
from seqkern._types import Library


def library_of(array: Any) -> Library:
    """Return the library that `array` belongs to. A framework is imported only once one of its arrays has come."""
    if isinstance(array, Slot):
        return array.library()
    if is_pyopencl(array):
        from seqkern._opencl import LIBRARY

        return LIBRARY
    if is_tensor(array):
        from seqkern._torch.library import library_of_tensor

        return library_of_tensor(array)
    return builtin_library_of(array)
