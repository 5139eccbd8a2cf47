"""NumPy arrays to a CUDA device and back, with their strides and offsets."""

import pytest

from support.accuracy import BF16
from support.layouts import byte_offset


class TorchArrays:
    def __init__(self):
        self.torch = pytest.importorskip("torch")

    def upload(self, memory):
        return self.torch.tensor(memory, device="cuda")

    def view(self, memory, like):
        dtype = getattr(self.torch, like.dtype.name)
        if like.size == 0:
            return self.torch.empty(like.shape, dtype=dtype, device="cuda")
        strides = [stride // like.itemsize for stride in like.strides]
        return memory.view(dtype).as_strided(like.shape, strides, byte_offset(like) // like.itemsize)

    def download(self, array):
        assert array.is_cuda
        if array.dtype == self.torch.bfloat16:
            return array.cpu().view(self.torch.int16).numpy().view(BF16)
        return array.cpu().numpy()


class CupyArrays:
    """For negative strides, which PyTorch lacks."""

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")

    def upload(self, memory):
        return self.cupy.asarray(memory)

    def view(self, memory, like):
        return self.cupy.ndarray(like.shape, like.dtype, memory.data + byte_offset(like), like.strides)

    def download(self, array):
        return array.get()
