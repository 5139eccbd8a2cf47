"""Softmax's post-ops and blocked layouts. The operator checks them when it is called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from seqkern._types import Array


@dataclass(frozen=True)
class Sum:
    """A post-op that adds `scale` times the old contents of `out`."""

    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Binary:
    """A post-op of the value and `w`, which is a number or an array that broadcasts to the logical shape.

    `name` is add, sub, mul, div, max or min, or one of ge, gt, le, lt, eq and ne, which give 1 or 0.
    """

    name: str
    w: Array | float


@dataclass(frozen=True)
class Eltwise:
    """A post-op that applies a function to the value. `alpha` and `beta` default to its usual form.

    `name` is relu, elu, swish or soft_relu, which take `alpha`; linear, clip, pow, hardsigmoid or hardswish, which take
    both; or mish, gelu_tanh, gelu_erf, logistic, tanh, exp, log, sqrt, square, abs or round.
    """

    name: str
    alpha: float | None = None
    beta: float | None = None


PostOp: TypeAlias = Sum | Binary | Eltwise


@dataclass(frozen=True)
class Blocked:
    """Says that arrays hold a tensor of logical `shape`, with each (axis, size) of `blocks` split off as a dimension.

    nChw16c is `Blocked((N, C, H, W), [(1, 16)])`, over arrays of shape (N, ceil(C / 16), H, W, 16). Padding is ignored
    on input, and is zero in the result.
    """

    shape: Sequence[int]
    blocks: Sequence[tuple[int, int]]
