"""An attention problem of the benchmark: its inputs and its amount of work."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from seqkern.cli._accuracy import DTYPES
from seqkern.cli._bench.arrays import as_tensor, random_array
from seqkern.cli._problems import Inputs


def flops_of(pairs: int, channels: int, train: bool) -> int:
    """Count 4 D for each visible pair of a query and a key, and 3.5 times that with the backward."""
    return pairs * channels * (14 if train else 4)


@dataclass(frozen=True)
class Shape:
    """Sizes and layout. `kv_heads` and `queries` default to `heads` and `keys`."""

    batch: int
    heads: int
    keys: int
    channels: int
    kv_heads: int = 0
    queries: int = 0
    packed: bool = False  # q, k and v are views of one (B, T, 3, H, D) projection.
    tensors: bool = False  # PyTorch tensors even on the CPU.

    @property
    def q(self) -> tuple[int, ...]:
        """The shape of q and of the result."""
        return self.batch, self.heads, self.queries or self.keys, self.channels

    @property
    def kv(self) -> tuple[int, ...]:
        """The shape of k and of v."""
        return self.batch, self.kv_heads or self.heads, self.keys, self.channels

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        tokens = f"{self.queries}:{self.keys}" if self.queries else self.keys
        return f"{self.batch}x{heads}x{tokens}x{self.channels}" + "-packed" * self.packed + "-torch" * self.tensors


@dataclass(frozen=True)
class Problem:
    """`mask` is an additive (Tq, Tk) one, `window` counts a query's own key, and `train` adds the backward."""

    backend: str
    shape: Shape
    dtype: str
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    mask: bool = False
    train: bool = False

    @property
    def flops(self) -> int:
        """The operations on the visible pairs."""
        batch, heads, queries, channels = self.shape.q
        keys = self.shape.keys
        ends = range(keys - queries + 1, keys + 1)
        pairs = sum(min(end, self.window or keys) for end in ends) if self.causal else queries * keys
        return flops_of(batch * heads * pairs, channels, self.train)

    @property
    def traffic(self) -> int:
        """The bytes of q, k, v and the result."""
        return 2 * int(np.prod(self.shape.q) + np.prod(self.shape.kv)) * DTYPES[self.dtype].itemsize

    def make_inputs(self) -> Inputs:
        """Return q, k and v, and mask and dout if the problem has them."""

        def random(*shape: int) -> Any:
            array = random_array(shape, self.dtype, self.backend)
            return as_tensor(array) if self.shape.tensors else array

        batch, heads, queries, channels = self.shape.q
        if self.shape.packed:
            projection = random(batch, queries, 3, heads, channels)
            inputs = {name: projection[:, :, part].swapaxes(1, 2) for part, name in enumerate("qkv")}
        else:
            inputs = {"q": random(*self.shape.q), "k": random(*self.shape.kv), "v": random(*self.shape.kv)}
        if self.mask:
            inputs["mask"] = random(queries, self.shape.keys)
        if self.train:
            inputs["dout"] = random(*self.shape.q)
        return inputs
