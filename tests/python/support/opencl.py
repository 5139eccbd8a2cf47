"""NumPy arrays to pyopencl and back, with their strides and offsets."""

import functools

import numpy as np
import pytest

import seqkern as sk
from support.layouts import byte_offset


class BufferStandIn(np.ndarray):
    """Gives a huge buffer NumPy's views. Those with contiguous rows can be assigned to, and read by tolist."""

    def __array_finalize__(self, parent):
        self.memory = getattr(parent, "memory", None)

    def __setitem__(self, key, values):
        view = np.asarray(self)[key]
        values = np.broadcast_to(np.asarray(values, view.dtype), view.shape)
        for row in np.ndindex(view.shape[:-1]):
            source, offset = np.ascontiguousarray(values[row]), byte_offset(view[row])
            pyopencl_arrays().cl.enqueue_copy(self.memory.queue, self.memory.base_data, source, dst_offset=offset)

    def tolist(self):
        values = np.empty(self.shape, self.dtype)
        for row in np.ndindex(self.shape[:-1]):
            offset = byte_offset(np.asarray(self)[row])
            pyopencl_arrays().cl.enqueue_copy(self.memory.queue, values[row], self.memory.base_data, src_offset=offset)
        return values.tolist()


class PyopenclArrays:
    def __init__(self):
        self.cl = pytest.importorskip("pyopencl")
        self.array = pytest.importorskip("pyopencl.array").Array
        name = sk.opencl_devices()[0].name
        devices = [device for platform in self.cl.get_platforms() for device in platform.get_devices()]
        self.context = self.cl.Context([next(device for device in devices if device.name == name)])
        self.queue = self.cl.CommandQueue(self.context)

    def allocate(self, size):
        """A buffer in which an element that nobody writes shows as NaN."""
        buffer = self.cl.Buffer(self.context, self.cl.mem_flags.READ_WRITE, size)
        self.cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(0xFF), 0, size)
        return buffer

    def zeros(self, shape, dtype):
        array = np.zeros(shape, dtype).view(BufferStandIn)
        size, device, flags = array.nbytes, sk.opencl_devices()[0], self.cl.mem_flags
        if size > device.max_buffer:
            pytest.skip(f"{device.name} allows no buffer of {size} bytes")
        if device.is_gpu:  # NVIDIA's driver fails to fill a buffer this large.
            buffer, piece = self.cl.Buffer(self.context, flags.READ_WRITE, size), self.upload(np.zeros(2**26, np.uint8))
            for offset in range(0, size, piece.size):
                count = min(piece.size, size - offset)
                self.cl.enqueue_copy(self.queue, buffer, piece.base_data, byte_count=count, dst_offset=offset)
        else:  # Most of these pages are never touched.
            buffer = self.cl.Buffer(self.context, flags.USE_HOST_PTR, hostbuf=np.zeros(size, np.uint8))
        array.memory = self.array(self.queue, (size,), np.uint8, data=buffer)
        return array

    def upload(self, memory):
        flags = self.cl.mem_flags.READ_WRITE | self.cl.mem_flags.COPY_HOST_PTR
        buffer = self.cl.Buffer(self.context, flags, hostbuf=memory) if memory.size else None
        return self.array(self.queue, memory.shape, np.uint8, data=buffer)

    def view(self, memory, like):
        place = {"data": memory.base_data, "offset": byte_offset(like), "strides": like.strides} if like.size else {}
        return self.array(self.queue, like.shape, like.dtype, allocator=self.allocate, **place)

    def download(self, array):
        if array.size == 0:
            return np.empty(array.shape, array.dtype)
        memory = np.empty(array.base_data.size, np.uint8)
        self.cl.enqueue_copy(array.queue, memory, array.base_data)
        return np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)


pyopencl_arrays = functools.cache(PyopenclArrays)
