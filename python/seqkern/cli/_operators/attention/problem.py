"""An attention problem of the benchmark: its inputs and its amount of work."""

import math
from dataclasses import dataclass
from typing import Any

from seqkern.cli._accuracy import DTYPES
from seqkern.cli._bench.arrays import as_tensor, random_array
from seqkern.cli._operators.attention.patterns import dense_mask
from seqkern.cli._problems import Inputs


@dataclass(frozen=True)
class Shape:
    """Sizes and layout. `kv_heads`, `queries` and `value_channels` default to `heads`, `keys` and `channels`."""

    batch: int
    heads: int
    keys: int
    channels: int
    kv_heads: int = 0
    queries: int = 0
    value_channels: int = 0
    latent: bool = False  # v is the first channels of k.
    packed: bool = False  # q, k and v are views of one (B, T, 3, H, D) projection.
    tensors: bool = False  # PyTorch tensors even on the CPU.

    @property
    def q(self) -> tuple[int, ...]:
        """The shape of q."""
        return self.batch, self.heads, self.queries or self.keys, self.channels

    @property
    def k(self) -> tuple[int, ...]:
        """The shape of k."""
        return self.batch, self.kv_heads or self.heads, self.keys, self.channels

    @property
    def v(self) -> tuple[int, ...]:
        """The shape of v."""
        return *self.k[:3], self.value_channels or self.channels

    @property
    def out(self) -> tuple[int, ...]:
        """The shape of the result."""
        return *self.q[:3], self.v[3]

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        tokens = f"{self.queries}:{self.keys}" if self.queries else self.keys
        channels = f"{self.channels}/{self.value_channels}" if self.value_channels else self.channels
        layout = "-latent" * self.latent + "-packed" * self.packed + "-torch" * self.tensors
        return f"{self.batch}x{heads}x{tokens}x{channels}{layout}"


def flops_of(pairs: int, shape: Shape, train: bool) -> int:
    """Count 2 (D + Dv) for each visible pair of a query and a key, and 3.5 times that with the backward."""
    return pairs * (shape.k[3] + shape.v[3]) * (7 if train else 2)


@dataclass(frozen=True)
class Problem:
    """`window` counts a query's own key, and `train` adds the backward.

    `mask` adds random values to the scores, and `pattern` names a boolean mask. Either is (Tq, Tk).
    """

    backend: str
    shape: Shape
    dtype: str
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    mask: bool = False
    pattern: str | None = None
    dropout: float = 0
    train: bool = False
    deterministic: bool = False

    @property
    def flops(self) -> int:
        """The operations on the pairs that `causal` and `window` leave visible."""
        batch, heads, queries, _ = self.shape.q
        keys = self.shape.keys
        ends = range(keys - queries + 1, keys + 1)
        pairs = sum(min(end, self.window or keys) for end in ends) if self.causal else queries * keys
        return flops_of(batch * heads * pairs, self.shape, self.train)

    @property
    def traffic(self) -> int:
        """The bytes of q, k, v and the result."""
        shapes = [self.shape.q, self.shape.k, self.shape.out] + [self.shape.v] * (not self.shape.latent)
        return sum(map(math.prod, shapes)) * DTYPES[self.dtype].itemsize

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
            inputs = {"q": random(*self.shape.q), "k": random(*self.shape.k)}
            inputs["v"] = inputs["k"][..., : self.shape.value_channels] if self.shape.latent else random(*self.shape.v)
        if self.mask:
            inputs["mask"] = random(queries, self.shape.keys)
        if self.pattern:
            inputs["mask"] = dense_mask(self.pattern, queries, inputs["q"])
        if self.train:
            inputs["dout"] = random(*self.shape.out)
        return inputs
