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


def random_array(shape: tuple[int, ...], dtype: str, backend: str) -> Any:
    """Return unit-normal values that start on a cache line, as a framework's tensors do."""
    if peer_backend(backend) == "cuda":
        import torch

        return torch.randn(shape, dtype=getattr(torch, DTYPES[dtype].name), device="cuda")
    size = int(np.prod(shape)) * DTYPES[dtype].itemsize
    array = aligned_bytes(size).view(DTYPES[dtype]).reshape(shape)
    array[...] = _random.standard_normal(shape, np.float32)
    return array


def as_tensor(array: Any) -> Any:
    """Return a tensor on the same memory. PyTorch is imported only now."""
    return _torch.tensors.as_tensor(array)
