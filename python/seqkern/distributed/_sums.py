"""Running totals of the blocks' results, in f32 or wider, so that their error does not grow with the ranks."""

import math

import torch
from torch import Tensor

from seqkern._torch.tensors import accumulator_of, empty_dense_like
from seqkern.distributed._layouts import take


def wide_result(q: Tensor, channels: int) -> Tensor:
    """Make room for attention's result in the type of its sums. A backward over some of the keys needs that."""
    return empty_dense_like(q, (*q.shape[:3], channels), accumulator_of(q.dtype))


class Merge:
    """The result over the keys so far. Unlike `merge_attention` it works in place."""

    def __init__(self, q: Tensor, channels: int, sinks: Tensor | None = None) -> None:
        wide = accumulator_of(q.dtype)
        self.out = wide_result(q, channels).zero_()
        self.lse = q.new_full(q.shape[:3], -math.inf, dtype=wide)
        self._untouched = 0  # The rows from here on have no part yet.
        if sinks is not None:  # They are a first part, whose result is zero.
            self.lse.copy_(sinks.unsqueeze(1))
            self._untouched = q.size(2)

    def add(self, rows: range, part: Tensor, part_lse: Tensor) -> None:
        """Include some rows' result over further keys."""
        out, lse = take(self.out, rows), take(self.lse, rows)
        if rows.start >= self._untouched:
            out.copy_(part)
            lse.copy_(part_lse)
        else:
            share = (part_lse - finite_below(lse)).sigmoid_()
            out.lerp_(part, share.unsqueeze(-1))
            torch.logaddexp(lse, part_lse, out=lse)
        self._untouched = max(self._untouched, rows.stop)


def finite_below(lse: Tensor) -> Tensor:
    """Replace the -inf of a row that sees nothing, so that subtracting it from another -inf gives no NaN."""
    return lse.clamp(min=torch.finfo(lse.dtype).min)


class Sum:
    """The gradient of a tensor, from parts that each cover some of its tokens."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None

    def add(self, tokens: range, part: Tensor) -> None:
        """Add a part, which may be overwritten later."""
        wide = accumulator_of(part.dtype)
        if self._total is None and len(tokens) == self._like.size(2):
            self._total = part  # It may stay the only one, and is then never widened.
            return
        self._total = torch.zeros_like(self._like, dtype=wide) if self._total is None else self._total.to(wide)
        take(self._total, tokens).add_(part)

    def add_whole(self, part: Tensor) -> None:
        """Add a part for a tensor that has no tokens, and is of a wide type already."""
        self._total = part if self._total is None else self._total.add_(part)

    def result(self) -> Tensor:
        """Return the total, in the tensor's type."""
        return torch.zeros_like(self._like) if self._total is None else self._total.to(self._like.dtype)
