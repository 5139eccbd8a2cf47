"""What the contenders of several operators have in common."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from seqkern.cli._bench.arrays import as_tensor
from seqkern.cli._problems import Call, Contender, Inputs

TORCH = ("torch",)
TRANSFORMERS = (*TORCH, "transformers")
FLASH_ATTENTION_4 = (*TORCH, "flash_attn.cute")
_SDPA_KERNELS = {
    "cuDNN": "CUDNN_ATTENTION",
    "FlashAttention-2": "FLASH_ATTENTION",
    "mem-efficient": "EFFICIENT_ATTENTION",
}


def bind_torch(forward: Callable[..., Any], inputs: Inputs, names: Sequence[str] = "qkv") -> Call:
    """Bind `forward` to the named inputs, followed by autograd's backward if the inputs have a dout."""
    import torch

    tensors = [as_tensor(inputs[name]) for name in names]
    if "dout" not in inputs:
        return partial(forward, *tensors)
    dout = as_tensor(inputs["dout"])

    def step() -> tuple[Any, ...]:
        # New leaves belong to the current stream, which capture in a CUDA graph needs.
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        out = forward(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, dout)

    return step


def bind_compiled(forward: Callable[..., Any], inputs: Inputs, names: Sequence[str] = "qkv") -> Call:
    """Bind `forward` under torch.compile, and compile it now so that this does not count as the memory of a call."""
    import torch

    torch.compiler.reset()  # It compiles only so many shapes of one function.
    call = bind_torch(torch.compile(forward, dynamic=False, fullgraph=True), inputs, names)
    call()
    return call


def only_sdpa_kernel(name: str) -> AbstractContextManager[Any]:
    """Hold scaled_dot_product_attention to one of its CUDA kernels."""
    from torch.nn import attention

    return attention.sdpa_kernel(getattr(attention.SDPBackend, _SDPA_KERNELS[name]))


def bind_flash_window(inputs: Inputs, left: int, right: int) -> Call:
    """Bind PyTorch's FlashAttention-2 with a sliding window, for which scaled_dot_product_attention has no argument."""
    import torch

    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    arguments = (q, k, v, None, None, q.size(1), k.size(1), 0.0, False, False)
    run = partial(torch.ops.aten._flash_attention_forward, *arguments, window_size_left=left, window_size_right=right)
    return lambda: run()[0].transpose(1, 2)


def widened(peer: Contender) -> Contender:
    """Give the peer f32 copies of the inputs, made outside the timing."""

    def bind(inputs: Inputs) -> Call:
        return peer.bind({name: array.astype(np.float32) for name, array in inputs.items()})

    return replace(peer, name=f"{peer.name}, in f32", bind=bind)
