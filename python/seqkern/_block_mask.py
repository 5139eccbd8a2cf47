"""A mask of attention with one element for each block of scores."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

from seqkern._libraries import is_tensor
from seqkern._torch.compiler import fixed_when_traced
from seqkern._types import Array


@dataclass(frozen=True, eq=False)
class BlockMask:
    """A boolean `mask` for `attention`, in which each element stands for `size` queries and keys.

    `size` is a positive number or a (queries, keys) pair. `visible` broadcasts to (B, Hq, ceil(Tq / queries),
    ceil(Tk / keys)), and the blocks start at the first query and the first key.

    It is a pytree of PyTorch and of JAX, whose one leaf is `visible`.
    """

    visible: Array
    size: int | tuple[int, int]

    def __post_init__(self) -> None:
        if self.size is None:
            raise TypeError("BlockMask: size is None, expected a number or (queries, keys)")
        if isinstance(given := self.size, list):  # A pytree's constants are hashed.
            object.__setattr__(self, "size", tuple(given))
        _become_pytree(is_tensor(self.visible))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _become_pytree(is_tensor(self.visible))  # A pickle may be loaded in a new process.


@fixed_when_traced
def _become_pytree(of_torch: bool) -> None:
    """Register when a mask is made, as `import seqkern` imports no framework."""
    if of_torch:
        register_with_torch()
    elif "jax" in sys.modules:
        _register_with_jax()


@functools.cache
def register_with_torch() -> None:
    """Make `BlockMask` a pytree, under a name by which exported programs find it."""
    from seqkern._torch.private import register_pytree

    register_pytree(BlockMask, "seqkern.BlockMask", leaf="visible", constant="size")


@functools.cache
def _register_with_jax() -> None:
    sys.modules["jax"].tree_util.register_dataclass(BlockMask, data_fields=["visible"], meta_fields=["size"])
