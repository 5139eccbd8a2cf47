"""The description of dropout that all operators share."""

from dataclasses import dataclass

from seqkern._types import Array


@dataclass(frozen=True, eq=False)
class Dropout:
    """Drops each element with probability `p`, and multiplies the others by 1 / (1 - p).

    Attention and Longformer first round `p`, by at most 0.002.

    What is dropped follows from `p`, `seed` and `offset` alone, and is the same on every back end. Each of the three
    is a number or a one-element array (float32, int64, int64). An array on the device is read when the kernel runs, so
    that a captured graph can advance it.

    `mask` is a uint8 array of the result's shape that receives 1 for kept and 0 for dropped. Only softmax takes one.
    """

    p: float | Array
    seed: int | Array
    offset: int | Array = 0
    mask: Array | None = None
