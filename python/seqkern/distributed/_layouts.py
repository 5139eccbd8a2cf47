"""Which tokens of the sequence each rank holds."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, TypeAlias, get_args

from torch import Tensor

Layout: TypeAlias = Literal["contiguous", "zigzag"]


class Chunk(NamedTuple):
    """Consecutive tokens of the sequence that lie on one rank."""

    positions: range
    """In the sequence."""
    start: int
    """In the rank's slice."""

    def local(self, positions: range) -> range:
        """Return where some of its tokens lie in the rank's slice."""
        return shifted(positions, self.start - self.positions.start)


def check_layout(layout: object, prefix: str = "") -> None:
    """Raise for an unknown layout."""
    if layout not in get_args(Layout):
        raise ValueError(f"{prefix}layout is {layout!r}, expected 'contiguous' or 'zigzag'")


def chunks_by_rank(lengths: Sequence[int], layout: Layout) -> list[list[Chunk]]:
    """Place slices of these lengths in the sequence.

    In a zigzag the slices' first halves, with any odd token, come in rank order, and their second halves in reverse.
    """
    if layout == "contiguous":
        return [[Chunk(positions, 0)] for positions in _end_to_end(lengths)]
    runs = _end_to_end([(length + 1) // 2 for length in lengths] + [length // 2 for length in reversed(lengths)])
    return [[Chunk(runs[rank], 0), Chunk(runs[-1 - rank], len(runs[rank]))] for rank in range(len(lengths))]


def _end_to_end(lengths: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def shifted(tokens: range, distance: int) -> range:
    """Add a distance to every index."""
    return range(tokens.start + distance, tokens.stop + distance)


def overlap(first: range, second: range) -> range:
    """Return the indices that are in both."""
    return range(max(first.start, second.start), min(first.stop, second.stop))


def take(tensor: Tensor, tokens: range, dim: int = 2) -> Tensor:
    """Return a view of some tokens."""
    return tensor.narrow(dim, tokens.start, len(tokens))
