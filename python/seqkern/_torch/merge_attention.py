"""merge_attention on PyTorch tensors, and torch.ops.seqkern.merge_attention."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._torch import vmap
from seqkern._torch.dispatch import DIRECT, route
from seqkern._torch.formulas.attend import merged
from seqkern._torch.formulas.pieces import one_piece
from seqkern._torch.registration import Derivative, Operator, Rules
from seqkern._torch.tensors import accumulator_of, empty_dense_like, required_tensor


def merge_attention(outs: tuple[Any, ...], lses: tuple[Any, ...], backend: str | None) -> tuple[Any, Any]:
    """Stand in for the native function of this name."""
    if route(outs + lses) == DIRECT:
        return _native.merge_attention(outs, lses, backend)
    out, lse = _operator(
        [required_tensor("merge_attention", "a part of outs", part) for part in outs],
        [required_tensor("merge_attention", "a part of lses", part) for part in lses],
        backend,
    )
    return out, lse


def _fake(outs: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    first = outs[0]
    return empty_dense_like(first, first.shape), first.new_empty(first.shape[:3], dtype=accumulator_of(first.dtype))


def _keep(arguments: Sequence[Any], results: Sequence[Tensor]) -> tuple[list[Tensor], int]:
    outs, lses, _backend = arguments
    return [results[0], *outs, *lses], len(outs)


def _differentiate(saved: Sequence[Tensor], count: int, _needed: Any, dout: Tensor, dlse: Tensor) -> tuple[Any, Any]:
    """Trust neither result: the lse may have lost the weights' sum, and the rounded out is only near their mean."""
    out, *parts = saved
    lses = torch.stack(parts[count:])
    is_empty = lses == -math.inf
    weights = torch.where(is_empty, 0, lses.softmax(0))
    wide_dout, wide_out = dout.to(lses.dtype), out.to(lses.dtype)
    gains = torch.stack([(wide_dout * (part - wide_out)).sum(-1) for part in parts[:count]]).masked_fill(is_empty, 0)
    dlses = torch.where(is_empty, 0, weights * (dlse + gains - (weights * gains).sum(0)))
    return [(weight.unsqueeze(-1) * wide_dout).to(dout.dtype) for weight in weights], list(dlses)


_operator = Operator(
    "merge_attention",
    lambda outs, lses, backend: _native.merge_attention(tuple(outs), tuple(lses), backend),
    _fake,
    schema="(Tensor[] outs, Tensor[] lses, str? backend) -> (Tensor, Tensor)",
    derivative=Derivative(_keep, _differentiate),
    rules=Rules(partial(one_piece, merged, results=2), merged, vmap.merge_attention),
)
