"""A rank's slice, widened by the tokens of other ranks that its ordinary Longformer rows see."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from seqkern._torch.tensors import accumulator_of, empty_dense_like
from seqkern.distributed._group import Group, Transfer
from seqkern.distributed._layouts import chunks_by_rank, overlap, shifted, take


class Halo:
    """The widened slice is: a table of all global tokens, up to W tokens before the rank's own, its own, up to W after.

    A *border* is a widened slice without the rank's own tokens.
    """

    def __init__(self, group: Group, lengths: Sequence[int], window: int, table_size: int) -> None:
        self._group = group
        slices = [chunk.positions for (chunk,) in chunks_by_rank(lengths, "contiguous")]
        sequence, own = range(sum(lengths)), slices[group.rank]

        def reach(tokens: range) -> range:
            return overlap(range(tokens.start - window, tokens.stop + window), sequence) if tokens else tokens

        seen = reach(own)
        self.table = range(table_size)
        self.own = shifted(own, table_size - seen.start)
        self.border_size = table_size + len(seen) - len(own)
        # For each neighbour: its tokens' place in the border, and the tokens of this rank's slice that it sees.
        self._borrowed: list[tuple[int, range]] = []
        self._lent: list[tuple[int, range]] = []
        for peer, tokens in enumerate(slices):
            if peer != group.rank and (borrowed := overlap(tokens, seen)):
                place = table_size - seen.start - (len(own) if peer > group.rank else 0)
                self._borrowed.append((peer, shifted(borrowed, place)))
                self._lent.append((peer, shifted(overlap(own, reach(tokens)), -own.start)))

    def fetch(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Transfer]:
        """Start to fill a border for each tensor. Their tables are left to the caller."""
        borders = [tensor.new_empty((*tensor.shape[:2], self.border_size, *tensor.shape[3:])) for tensor in tensors]
        return borders, self._group.exchange(
            [(peer, take(tensor, tokens)) for peer, tokens in self._lent for tensor in tensors],
            [(peer, take(border, tokens)) for peer, tokens in self._borrowed for border in borders],
        )

    def widen(self, tensor: Tensor, border: Tensor | None = None) -> Tensor:
        """Copy a slice into its border, which is zero by default."""
        wide = tensor.new_empty((*tensor.shape[:2], len(self.own) + self.border_size, *tensor.shape[3:]))
        _copy(take(wide, self.own), tensor)
        start = self.own.start
        wide[:, :, :start] = 0 if border is None else border[:, :, :start]
        wide[:, :, self.own.stop :] = 0 if border is None else border[:, :, start:]
        return wide

    def narrow(self, wide: Tensor, like: Tensor) -> Tensor:
        """Copy the rank's own tokens out of a widened slice, into the order that `like` has in memory."""
        tensor = empty_dense_like(like, like.shape)
        _copy(tensor, take(wide, self.own))
        return tensor

    def fold(self, gradients: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Start to send the neighbours their parts of widened gradients.

        The function returned waits for what they have found, and gives this rank's gradients with it added.
        """
        sends = [
            (peer, take(gradient, shifted(tokens, len(self.own) if peer > self._group.rank else 0)))
            for peer, tokens in self._borrowed
            for gradient in gradients
        ]
        totals = [take(gradient, self.own) for gradient in gradients]
        if len(self._lent) > 2:  # Slices shorter than the window: many parts meet in one token.
            totals = [total.to(accumulator_of(total.dtype)) for total in totals]
        places = [(peer, take(total, tokens)) for peer, tokens in self._lent for total in totals]
        receives = [(peer, gradients[0].new_empty(place.shape)) for peer, place in places]
        transfer = self._group.exchange(sends, receives)

        def finish() -> list[Tensor]:
            transfer.wait()
            for (_, place), (_, part) in zip(places, receives, strict=True):
                place.add_(part)
            return [total.to(gradients[0].dtype) for total in totals]

        return finish


def _copy(destination: Tensor, source: Tensor) -> None:
    """Copy in words of 8 bytes where the rows allow. PyTorch's strided copy on a GPU moves one element at a time."""
    if _has_rows_of_words(destination) and _has_rows_of_words(source):
        destination, source = destination.view(torch.int64), source.view(torch.int64)
    destination.copy_(source)


def _has_rows_of_words(tensor: Tensor) -> bool:
    counts = (tensor.size(-1), int(tensor.storage_offset()), *tensor.stride()[:-1])
    is_aligned = tensor.data_ptr() % 8 == 0 and all(count * tensor.itemsize % 8 == 0 for count in counts)
    return is_aligned and tensor.stride(-1) == 1 and not tensor.is_neg()
