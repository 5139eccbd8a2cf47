"""A softmax problem of the benchmark: its inputs and its amount of work."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import seqkern as sk
from seqkern.cli._accuracy import DTYPES
from seqkern.cli._bench.arrays import random_array
from seqkern.cli._problems import Inputs

DROPOUT_P = 0.1


@dataclass(frozen=True)
class Shape:
    """Logical sizes and the axis. With `block`, that axis is 1 and is blocked as in nChw16c."""

    sizes: tuple[int, ...]
    axis: int = -1
    block: int = 0

    @property
    def stored(self) -> tuple[int, ...]:
        """The shape of the arrays."""
        if not self.block:
            return self.sizes
        return self.sizes[0], self.sizes[1] // self.block, *self.sizes[2:], self.block

    def __str__(self) -> str:
        sizes = "x".join(map(str, self.sizes))
        return f"{sizes}-{self.block}c" if self.block else sizes if self.axis == -1 else f"{sizes}-axis{self.axis}"


@dataclass(frozen=True)
class Problem:
    """`backward` is the backward alone."""

    backend: str
    shape: Shape
    dtype: str
    backward: bool = False
    log: bool = False
    dropout: bool = False

    @property
    def traffic(self) -> int:
        """The bytes of the inputs and the result."""
        return (3 if self.backward else 2) * math.prod(self.shape.sizes) * DTYPES[self.dtype].itemsize

    def make_inputs(self) -> Inputs:
        """Return x, or dy and y."""
        x: Any = random_array(self.shape.stored, self.dtype, self.backend)
        if not self.backward:
            return {"x": x}
        if isinstance(x, np.ndarray):
            y = sk.softmax(x, self.shape.axis, log=self.log, out=x)
        else:
            y = (x.log_softmax if self.log else x.softmax)(self.shape.axis)
        return {"dy": random_array(self.shape.stored, self.dtype, self.backend), "y": y}
