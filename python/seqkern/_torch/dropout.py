"""Dropout that follows PyTorch's random state."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqkern._dropout import Dropout
from seqkern._torch.arguments import is_dtensor
from seqkern._torch.private import compiler_keeps_nothing


def draw_dropout(p: float, like: Tensor) -> Dropout | None:
    """Seed a dropout from the generator of `like`'s device.

    The seed stays on the device, so that nothing waits and each replay of a CUDA graph draws another.
    """
    if p == 0:
        return None
    # A checkpoint makes the compiler replay the generator's state.
    return Dropout(
        p, checkpoint(_draw_seed, like, use_reentrant=False) if compiler_keeps_nothing() else _draw_seed(like)
    )


def _draw_seed(like: Tensor) -> Tensor:
    seed = torch.randint(2**63 - 1, (), device=like.device)
    if not is_dtensor(like):
        return seed
    from seqkern._torch.dtensor import agreed

    return agreed(seed, like)
