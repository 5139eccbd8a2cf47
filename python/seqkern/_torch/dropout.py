"""Dropout that follows PyTorch's random state, and as the arguments of a registered operator."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqkern._dropout import Dropout
from seqkern._torch.dispatch import snapshot
from seqkern._torch.private import compiler_keeps_nothing
from seqkern._torch.tensors import number_or_tensor

DROPOUT_SCHEMA = "float? p, Tensor? p_tensor, SymInt? seed, Tensor? seed_tensor, SymInt? offset, Tensor? offset_tensor"
_NO_DROPOUT = (None,) * 6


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
    return torch.randint(2**63 - 1, (), device=like.device)


def check_dropout(operator: str, dropout: Any) -> None:
    """Raise the native module's error where that has not seen the call yet."""
    if not (dropout is None or isinstance(dropout, Dropout)):
        raise TypeError(f"{operator}: dropout is of type {type(dropout).__name__}, expected a seqkern.Dropout or None")


def flatten_dropout(operator: str, dropout: Dropout | None) -> tuple[Any, ...]:
    """Return the arguments of DROPOUT_SCHEMA. Tensors are copied, so that the backward sees what the forward saw."""
    if dropout is None:
        return _NO_DROPOUT
    check_dropout(operator, dropout)
    if dropout.mask is not None:
        raise ValueError(f"{operator}: dropout has a mask, expected none: only softmax writes one")
    flat = []
    for value in (dropout.p, dropout.seed, dropout.offset):
        number, tensor = number_or_tensor(value)
        if isinstance(number, int) and 2**63 <= number < 2**64:
            number -= 2**64
        flat += [number, None if tensor is None else snapshot(tensor)]
    return tuple(flat)


def unflatten_dropout(flat: tuple[Any, ...]) -> Dropout | None:
    """Undo `flatten_dropout`."""
    p, seed, offset = (flat[index] if flat[index + 1] is None else flat[index + 1] for index in (0, 2, 4))
    return None if p is None else Dropout(p, seed, offset)
