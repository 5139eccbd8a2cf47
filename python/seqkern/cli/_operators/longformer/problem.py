"""A Longformer problem of the benchmark: its inputs and its amount of work."""

from dataclasses import dataclass

import numpy as np

from seqkern.cli._bench.arrays import random_array
from seqkern.cli._operators.attention import problem as attention
from seqkern.cli._problems import Inputs

WINDOW = 256
GLOBALS = 16


@dataclass(frozen=True)
class Problem:
    """`train` adds the backward to the forward, and with `padded` the items shrink to half of the length.

    The global tokens are the first ones, as a question before its document. That is the cheapest place for the peers.
    """

    backend: str
    shape: attention.Shape
    dtype: str
    train: bool = False
    window: int = WINDOW
    globals: int = GLOBALS
    padded: bool = False

    def __str__(self) -> str:
        is_usual = (self.window, self.globals) == (WINDOW, GLOBALS)
        return str(self.shape) + f"-w{self.window}-g{self.globals}" * (not is_usual) + "-padded" * self.padded

    @property
    def arrays(self) -> tuple[str, ...]:
        """The names of the floating inputs."""
        return ("q", "k", "v", "global_q", "global_k", "global_v")[: 6 if self.globals else 3]

    @property
    def lengths(self) -> np.ndarray:
        """Each item's tokens before its padding."""
        tokens = self.shape.keys
        return np.linspace(tokens, tokens // 2 if self.padded else tokens, self.shape.batch, dtype=int)

    @property
    def pairs(self) -> int:
        """The visible pairs of a query and a key."""
        total = 0
        for tokens in self.lengths:
            rows = np.arange(self.globals, tokens)
            band = np.minimum(rows + self.window + 1, tokens) - np.maximum(rows - self.window, self.globals)
            total += (band + self.globals).sum() + self.globals * tokens
        return self.shape.heads * int(total)

    @property
    def flops(self) -> int:
        """The operations, counted as attention's are."""
        return attention.flops_of(self.pairs, self.shape, self.train)

    @property
    def is_global(self) -> np.ndarray:
        """The (B, S) flags."""
        return np.tile(np.arange(self.shape.keys) < self.globals, (self.shape.batch, 1))

    @property
    def mask(self) -> np.ndarray:
        """The (B, S) flags of the tokens that are not padding."""
        return np.arange(self.shape.keys) < self.lengths[:, None]

    def make_inputs(self) -> Inputs:
        """Return the `arrays`, with a compact global_q, and dout if the problem has one."""
        batch, heads, tokens, channels = self.shape.q
        inputs = attention.Problem(self.backend, self.shape, self.dtype, train=self.train).make_inputs()
        for name in self.arrays[3:]:
            rows = self.globals if name == "global_q" else tokens
            inputs[name] = random_array((batch, heads, rows, channels), self.dtype, self.backend)
        return inputs
