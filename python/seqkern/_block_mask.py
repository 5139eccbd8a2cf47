"""A mask of attention with one element for each block of scores."""

from dataclasses import dataclass

from seqkern._types import Array


@dataclass(frozen=True, eq=False)
class BlockMask:
    """A boolean `mask` for `attention`, in which each element stands for `size` queries and keys.

    `size` is a positive number or a (queries, keys) pair. `visible` broadcasts to (B, Hq, ceil(Tq / queries),
    ceil(Tk / keys)), and the blocks start at the first query and the first key.
    """

    visible: Array
    size: int | tuple[int, int]

    def __post_init__(self) -> None:
        if self.size is None:
            raise TypeError("BlockMask: size is None, expected a number or (queries, keys)")
