"""A Longformer problem of the benchmark: its inputs and its amount of work."""

from dataclasses import dataclass

import numpy as np

from seqkern.cli._bench.arrays import random_array
from seqkern.cli._operators.attention import problem as attention
from seqkern.cli._problems import Inputs

WINDOW = 256
GLOBALS = 16  # The first tokens, as a question before its document. That is the cheapest place for the peers.
ARRAYS = ("q", "k", "v", "global_q", "global_k", "global_v")


@dataclass(frozen=True)
class Problem:
    """`train` adds the backward to the forward."""

    backend: str
    shape: attention.Shape
    dtype: str
    train: bool = False

    @property
    def pairs(self) -> int:
        """The visible pairs of a query and a key."""
        batch, heads, tokens, _ = self.shape.q
        rows = np.arange(GLOBALS, tokens)
        band = np.minimum(rows + WINDOW + 1, tokens) - np.maximum(rows - WINDOW, GLOBALS)
        return batch * heads * (int((band + GLOBALS).sum()) + GLOBALS * tokens)

    @property
    def flops(self) -> int:
        """4 D for each visible pair, and 3.5 times that with the backward."""
        return self.pairs * self.shape.channels * (14 if self.train else 4)

    @property
    def is_global(self) -> np.ndarray:
        """The (B, S) flags."""
        return np.tile(np.arange(self.shape.keys) < GLOBALS, (self.shape.batch, 1))

    def make_inputs(self) -> Inputs:
        """Return the six `ARRAYS`, with a compact global_q, and dout if the problem has one."""
        batch, heads, tokens, channels = self.shape.q
        inputs = attention.Problem(self.backend, self.shape, self.dtype, train=self.train).make_inputs()
        for name, rows in (("global_q", GLOBALS), ("global_k", tokens), ("global_v", tokens)):
            inputs[name] = random_array((batch, heads, rows, channels), self.dtype, self.backend)
        return inputs
