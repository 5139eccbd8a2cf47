"""A matmul problem of the benchmark: its inputs and its amount of work."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqkern.cli._accuracy import DTYPES
from seqkern.cli._bench.arrays import random_array
from seqkern.cli._problems import Inputs

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Problem:
    """With `trans_y`, y lies in memory as its transpose, like a linear layer's weight. `train` adds the backward."""

    backend: str
    x: Dims
    y: Dims
    dtype: str
    trans_y: bool = False
    train: bool = False

    def __str__(self) -> str:
        return "@".join("x".join(map(str, shape)) for shape in (self.x, self.y)) + "-T" * self.trans_y

    @property
    def out(self) -> Dims:
        """The shape of the result."""
        return *np.broadcast_shapes(self.x[:-2], self.y[:-2]), self.x[-2], self.y[-1]

    @property
    def flops(self) -> int:
        """Two for each term of each sum, and three times that with the backward."""
        return math.prod(self.out) * self.x[-1] * (6 if self.train else 2)

    @property
    def traffic(self) -> int:
        """The bytes of all inputs and results."""
        elements = sum(map(math.prod, (self.x, self.y, self.out)))
        return elements * DTYPES[self.dtype].itemsize * (2 if self.train else 1)

    def make_inputs(self) -> Inputs:
        """Return x and y, and dout if the problem has it."""
        y = (
            self._random((*self.y[:-2], self.y[-1], self.y[-2])).swapaxes(-1, -2)
            if self.trans_y
            else self._random(self.y)
        )
        return {"x": self._random(self.x), "y": y} | ({"dout": self._random(self.out)} if self.train else {})

    def _random(self, shape: Dims) -> Any:
        if self.dtype != "int8":
            return random_array(shape, self.dtype, self.backend)
        if self.backend == "cpu":
            return np.random.default_rng().integers(-128, 128, shape, np.int8)
        import torch

        return torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda")
