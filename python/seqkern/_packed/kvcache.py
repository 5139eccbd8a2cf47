"""Rotates new tokens and appends them to a cache, with PyTorch's operators and without waiting for a device."""

import torch
from torch import Tensor


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, is_interleaved: bool) -> Tensor:
    """Rotate the first channels of (batch, tokens, heads, channels), as neighbouring pairs or as two halves."""
    pairs, wide = cos.size(1), torch.promote_types(x.dtype, torch.float32)
    rows = positions.clamp(0, cos.size(0) - 1)
    cos, sin = (table[rows].unsqueeze(2).to(wide) for table in (cos, sin))
    shape, axis = ((pairs, 2), -1) if is_interleaved else ((2, pairs), -2)
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.size(3) else torch.cat([turned, x[..., 2 * pairs :]], -1)


class Slots:
    """Where the tokens at (batch, tokens) positions lie in a pool of (pages, page size, heads, channels)."""

    def __init__(self, pool: Tensor, table: Tensor, positions: Tensor) -> None:
        count, size = pool.shape[:2]
        inside = positions.clamp(0, table.size(1) * size - 1)
        pages = table.gather(1, inside // size)
        self._pages, self._rows = pages.clamp(0, count - 1), inside % size
        self.is_valid = ((inside == positions) & (self._pages == pages)).all(1)

    def write(self, *pools_and_tokens: tuple[Tensor, Tensor]) -> None:
        """Store the tokens of the valid items.

        Leaving out the others would wait for the device. So they repeat a valid item's write, or if there is none,
        put back what they find.
        """
        items = torch.arange(self.is_valid.size(0), device=self.is_valid.device)
        items = torch.where(self.is_valid, items, self.is_valid.byte().argmax())
        pages, rows, is_any = self._pages[items], self._rows[items], self.is_valid.any()
        for pool, tokens in pools_and_tokens:
            pool[pages, rows] = torch.where(is_any, tokens[items], pool[pages, rows])
