"""Inputs: NumPy arrays on the CPU, where PyTorch is optional, and tensors on CUDA.

An OpenCL row makes the inputs of its peers, and its meter copies them for seqkern.
"""

from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

import seqkern as sk
from seqkern import _torch
from seqkern._libraries import aligned_bytes
from seqkern.cli._accuracy import DTYPES

_random = np.random.default_rng(0)


@cache
def _cuda_names() -> list[str]:
    if not find_spec("torch"):
        return []
    import torch

    return [torch.cuda.get_device_name()] if torch.cuda.is_available() else []


def peer_backend(backend: str) -> str:
    """Return where a row's inputs are made. For OpenCL that is CUDA if PyTorch reaches the same GPU, else the CPU."""
    if backend != "opencl":
        return backend
    return "cuda" if sk.opencl_devices()[sk.get_opencl_device()].name in _cuda_names() else "cpu"


def aligned_array(shape: tuple[int, ...], dtype: Any) -> Any:
    """Return an empty array that is aligned as our own results are, so that a peer's loads and stores are as fast."""
    return aligned_bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def aligned_copy(array: Any) -> Any:
    """Return the values in C order, aligned in that way."""
    copy = aligned_array(array.shape, array.dtype)
    copy[...] = array
    return copy


def random_array(shape: tuple[int, ...], dtype: str, backend: str) -> Any:
    """Return unit-normal values."""
    if peer_backend(backend) == "cuda":
        import torch

        return torch.randn(shape, dtype=getattr(torch, DTYPES[dtype].name), device="cuda")
    array = aligned_array(shape, DTYPES[dtype])
    array[...] = _random.standard_normal(shape, np.float32)
    return array


def as_tensor(array: Any) -> Any:
    """Return a tensor on the same memory. PyTorch is imported only now."""
    return _torch.tensors.as_tensor(array)
