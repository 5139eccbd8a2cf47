"""The dropout of docs/operators.md."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from seqkern._dropout import Dropout

_LOW = 2**32 - 1
_ROW = 2**22  # The step from one query's weights to the next one's.
_DRAWS = 2**16  # The values that a weight's draw can have.


def dropout_factors(dropout: Dropout, starts: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    """Return softmax's factors for the elements `starts + columns`: multiples of 4, (..., 1), and a vector."""
    p, seed, offset = _numbers(dropout, starts.device)
    groups, group_of_column = (columns // 4).unique_consecutive(return_inverse=True)
    words = _philox(seed, offset, starts + 4 * groups, rounds=10)
    is_kept = torch.stack([word > (p.double() * _LOW).long() for word in words], -1) | (p == 0)
    factors = torch.where(is_kept, 1 / (1 - p.to(dtype)), 0)
    return factors.flatten(-2)[..., 4 * group_of_column + columns % 4]


def weight_factors(dropout: Dropout | None, q: Tensor, rows: Tensor, keys: Tensor, item: int = 0) -> Tensor | None:
    """Return the factors of some attention weights, where q's first item is `item` of the call."""
    if dropout is None:
        return None
    batch, heads = q.shape[:2]
    head = item * heads + torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1)
    p, seed, offset = _numbers(dropout, q.device)
    groups, group_of_key = (keys // 16).unique_consecutive(return_inverse=True)
    blocks = (head * _ROW + rows.unsqueeze(1)) * _ROW + 16 * groups
    draws = 256 * _drawn_bytes(seed, offset, blocks) + _drawn_bytes(seed, offset, blocks + 1)
    rate = _weight_rate(p.double())
    factors = torch.where(draws >= rate, (_DRAWS / (_DRAWS - rate)).to(q.dtype), 0)
    return factors.flatten(-2)[..., 16 * group_of_key + keys % 16]


def _numbers(dropout: Dropout, device: torch.device) -> tuple[Tensor, ...]:
    kinds = (dropout.p, torch.float32), (dropout.seed, torch.long), (dropout.offset, torch.long)
    return tuple(torch.as_tensor(value, dtype=kind, device=device).reshape(()) for value, kind in kinds)


def _weight_rate(p: Tensor) -> Tensor:
    """Return how many of the draws drop a weight."""
    fine = (p * _DRAWS + 0.5).floor().clamp((p > 0).double(), _DRAWS - (p < 1).double())
    return torch.where((p >= 1 / 32) & (p <= 31 / 32), 256 * (p * 256 + 0.5).floor(), fine)


def _drawn_bytes(seed: Tensor, offset: Tensor, blocks: Tensor) -> Tensor:
    """Return the 16 bytes of each block, along a new last axis."""
    halves = [(word >> shift).short().unsqueeze(-1) for word in _philox(seed, offset, blocks, 7) for shift in (0, 16)]
    keys = torch.arange(16, dtype=torch.short, device=blocks.device)
    return reduce(torch.bitwise_or, (((half >> keys) & 1) << place for place, half in enumerate(halves))).int()


def _halves(value: Any) -> tuple[Any, Any]:
    return value & _LOW, (value >> 32) & _LOW


def _philox(seed: Tensor, offset: Tensor, index: Tensor, rounds: int) -> tuple[Tensor, ...]:
    """A product may wrap into the sign, which leaves its 64 bits as they would be without one."""
    (key_low, key_high), (a, b), (c, d) = _halves(seed), _halves(offset), _halves(index)
    for _ in range(rounds):
        (low_a, high_a), (low_c, high_c) = _halves(a * 0xD2511F53), _halves(c * 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ key_low, low_c, high_a ^ d ^ key_high, low_a
        key_low, key_high = (key_low + 0x9E3779B9) & _LOW, (key_high + 0xBB67AE85) & _LOW
    return a, b, c, d
