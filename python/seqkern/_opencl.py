"""pyopencl arrays, for the native module, which imports this only once it has met one."""

import math
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from seqkern._types import DTYPE_INDICES, NUMPY_DTYPES, Dims, Library


def describe(array: Any) -> tuple[int | None, Dims, Dims, int | None, int, bool, bool]:
    """Return the type's index, shape, byte strides, cl_mem if any, offset, and if it is writable and on host memory."""
    data = array.base_data
    memory = 0 if data is None else data.int_ptr if isinstance(data, cl.MemoryObjectHolder) else None
    flags = data.get_info(cl.mem_info.FLAGS) if memory else 0
    access = not flags & cl.mem_flags.READ_ONLY, bool(flags & cl.mem_flags.USE_HOST_PTR)
    return DTYPE_INDICES.get(array.dtype), array.shape, array.strides, memory, int(array.offset), *access


def to_host(array: Any) -> Any:
    """Return a NumPy copy of an array with any strides. pyopencl's own `get` takes only C and Fortran order."""
    return array.get() if array.flags.forc else _in_host_buffer(array)


def _in_host_buffer(array: Any) -> Any:
    """Copy the array's whole buffer, which becomes the result's base."""
    memory = np.empty(array.base_data.size, np.uint8)
    cl.enqueue_copy(array.queue, memory, array.base_data, wait_for=array.events)
    return np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)


def join(array: Any, queue: Any) -> bool:
    """Wait for what other queues do to an array. Tell whether its own queue is such a one."""
    for event in array.events:
        if event.command_queue != queue:
            event.wait()
    is_foreign = array.queue is not None and array.queue != queue
    if is_foreign:
        array.queue.finish()
    return bool(is_foreign)


def mark(arrays: list[Any], queue: Any) -> None:
    """Record the work just queued in the arrays that it writes, as pyopencl's own operations do."""
    event = cl.enqueue_marker(queue)
    queue.flush()  # Another queue could otherwise wait for the event for ever.
    for array in arrays:
        array.events[:] = [event]  # It comes after all the earlier ones.


def _copy(destination: Any, source: Any) -> None:
    values = _in_host_buffer(destination)
    values[...] = to_host(source)
    cl.enqueue_copy(destination.queue, destination.base_data, values.base)


def _empty(like: Any, shape: Dims, strides: Dims, dtype_index: int) -> Any:
    """Make an array with the queue and the allocator of another."""
    dtype = NUMPY_DTYPES[dtype_index]
    size, device = math.prod(shape) * dtype.itemsize, like.queue.device
    # Some drivers accept any size, and fail only when the buffer is used.
    if size > device.max_mem_alloc_size:
        raise MemoryError(
            f"opencl: a {dtype} result of shape {shape} takes {size} bytes, but {device.name} allows "
            f"{device.max_mem_alloc_size} bytes in one buffer"
        )
    byte_strides = tuple(stride * dtype.itemsize for stride in strides)
    try:
        return Array(like.queue, shape, dtype, strides=byte_strides, allocator=like.allocator)
    except cl.MemoryError as error:
        raise MemoryError(f"opencl: cannot allocate a result of {size} bytes on {device.name}") from error


LIBRARY = Library(_empty, _copy)
