"""Longformer's global tokens, which every rank keeps in a table."""

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from seqkern.distributed._group import Group
from seqkern.distributed._sums import finite_below


class GlobalTokens:
    """A table is (B, H, G, ...), with each item's global tokens in order, and zeros after them.

    Each rank fills in its own tokens, and a sum over the ranks completes it.
    """

    def __init__(self, group: Group, is_global: Tensor) -> None:
        self._group = group
        device = is_global.device
        counts = group.all_gather(is_global.sum(1).cpu())
        own, totals = counts[group.rank], counts.sum(0)
        self.size = max(totals.tolist(), default=0)
        self.is_filled = (torch.arange(self.size, device="cpu") < totals[:, None]).to(device)

        items, places = is_global.nonzero(as_tuple=True)
        ordinals = torch.arange(len(items), device=device) - (own.cumsum(0) - own).to(device)[items]
        # Three indices of this rank's global tokens, each of which selects (N, H, ...).
        self.in_slice = (items, slice(None), places)
        self.in_compact = (items, slice(None), ordinals)
        self.in_table = (items, slice(None), ordinals + counts[: group.rank].sum(0).to(device)[items])

    def share(self, rows: Tensor) -> Tensor:
        """Make the whole table from each rank's (N, H, ...)."""
        table = rows.new_zeros((len(self.is_filled), rows.size(1), self.size, *rows.shape[2:]))
        table[self.in_table] = rows
        return self._group.all_reduce(table)

    def collect(self, table: Tensor) -> Tensor:
        """Sum every rank's table, and return this rank's (N, H, ...)."""
        return self._group.all_reduce(table)[self.in_table]

    def merge(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Merge the global rows' results over each rank's keys, in two reductions whose size is that of one result."""
        shift = finite_below(self._group.all_reduce(lse.clone(), ReduceOp.MAX))
        weight = (lse - shift).exp().unsqueeze(-1)
        sums = self._group.all_reduce(torch.cat([out * weight, weight], -1))
        total = sums[..., -1:]  # At least 1, or 0 for a row that sees nothing.
        return sums[..., :-1] / total.clamp(min=1), shift + total.squeeze(-1).log()
