"""FlashAttention's conventions, which PyTorch's `varlen_attn` shares: tokens come before heads, and -1 is no limit."""

from typing import Any

import torch
from torch import Tensor

from seqkern._attention import attention, attention_backward

TOKENS = ("tokens", "heads", "channels")
BATCH = ("batch", *TOKENS)
POOL = ("pages", "page size", "heads", "channels")


def require_shape(caller: str, shape: tuple[int | str, ...], **tensors: Any) -> None:
    """Check tensors against a shape, in which a word stands for any size."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{caller}: {name} is of type {type(tensor).__name__}, expected a tensor")
        sizes = zip(shape, tensor.shape, strict=False)
        if tensor.dim() != len(shape) or not all(isinstance(size, str) or size == found for size, found in sizes):
            expected = ", ".join(map(str, shape))
            raise ValueError(f"{caller}: {name} has shape {tuple(tensor.shape)}, expected ({expected})")


def window_of(caller: str, window_size: tuple[int, int]) -> tuple[int | None, ...]:
    """Give `attention`'s window."""
    if len(window_size) != 2 or min(window_size) < -1:
        raise ValueError(f"{caller}: window_size is {window_size}, expected (left, right), with -1 for no limit")
    return tuple(None if side == -1 else side for side in window_size)


def is_batch_invariant(caller: str, num_splits: int | None) -> bool:
    """One split asks for bits that do not depend on the other sequences. The kernels take no other number."""
    if num_splits not in (None, 0, 1):
        raise ValueError(f"{caller}: num_splits is {num_splits}, expected 0, or 1 for the same bits in any batch")
    return num_splits == 1


def attend(q: Tensor, k: Tensor, v: Tensor, *, deterministic: bool = False, **options: Any) -> tuple[Tensor, Tensor]:
    """Return the (out, lse) of `attention` on (batch, tokens, heads, channels), or with no batch for packed tokens."""
    inputs = [(x if x.dim() == 4 else x.unsqueeze(0)).transpose(1, 2) for x in (q, k, v)]
    if deterministic and not q.is_cpu:  # The CPU's order of summation is always fixed.
        out, lse = FixedOrder.apply(*inputs, options)
    else:
        out, lse = attention(*inputs, return_lse=True, **options)
    out = out.transpose(1, 2).contiguous()
    return (out, lse) if q.dim() == 4 else (out.squeeze(0), lse.squeeze(0))


class FixedOrder(torch.autograd.Function):
    """Attention whose backward is deterministic, whatever PyTorch's global setting."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        out, lse = attention(q, k, v, return_lse=True, **options)
        ctx.options = options
        ctx.save_for_backward(*(x.to(out.dtype) for x in (q, k, v)), out, lse)  # Autocast may have narrowed them.
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        gradients = attention_backward(dout, *ctx.saved_tensors, dlse=dlse, deterministic=True, **ctx.options)
        return gradients.q, gradients.k, gradients.v, None
