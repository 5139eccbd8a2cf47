"""PyTorch as one of the native module's array libraries."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Parameter

from seqkern import _native
from seqkern._torch.dispatch import DIRECT, DISPATCHED, route
from seqkern._torch.private import current_gpu, empty_strided_cpu, empty_strided_cuda
from seqkern._torch.tensors import DTYPES
from seqkern._types import Allocators, Dims, Library

# What compiled code allocates with. They skip the dispatcher, and a sixth of a small call's time.
_ALLOCATORS = Allocators(empty_strided_cpu, empty_strided_cuda, current_gpu, DTYPES)


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """Caught by the handlers that PyTorch programs have, and as the MemoryError that seqkern promises."""


def library_of_tensor(tensor: Tensor) -> Library:
    """Describe the tensors of this one's type."""
    is_subclass = type(tensor) not in (Tensor, Parameter)
    return Library(_empty, _copy, admit=_admit, is_subclass=is_subclass, allocators=_ALLOCATORS)


def _empty(like: Tensor, shape: Dims, strides: Dims, dtype_index: int) -> Tensor:
    try:
        return like.new_empty_strided(shape, strides, dtype=DTYPES[dtype_index])
    except RuntimeError as error:
        # The host's allocator raises a bare RuntimeError.
        if isinstance(error, torch.OutOfMemoryError) or like.is_cpu:
            raise OutOfMemoryError(str(error)) from None
        raise


def _copy(destination: Tensor, source: Tensor) -> None:
    if _native.way_of(destination) != DISPATCHED and (destination.data_ptr() | source.data_ptr()) % source.itemsize:
        _bytes(destination).copy_(_bytes(source))  # A GPU faults on a misaligned element.
    elif destination is not source:
        destination.detach().copy_(source.detach())
    increment_version(destination)


def _bytes(tensor: Tensor) -> Tensor:
    size = tensor.element_size()
    shape, strides = (*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1)
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(tensor.untyped_storage(), tensor.storage_offset() * size, shape, strides)


def _admit(tensor: Tensor, has_derivative: bool) -> Tensor | None:
    if has_derivative and tensor.requires_grad and torch.is_grad_enabled():
        return None
    with torch.no_grad():
        if route((tensor,)) == DIRECT:
            return tensor
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        return plain if route((plain,)) == DIRECT else None
