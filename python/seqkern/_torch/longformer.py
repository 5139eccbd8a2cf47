"""Longformer attention on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from seqkern import _native
from seqkern._tables import LONGFORMER
from seqkern._torch.attention_like import AttentionLike
from seqkern._torch.formulas import longformer as formula
from seqkern._torch.known import LONGFORMER_AXES
from seqkern._types import Options


class _Longformer(AttentionLike):
    def input_gradients(self, tensors: Sequence[Any], options: Options, needed: Sequence[bool]) -> list[Any]:
        # Only the signs of a floating mask count.
        dmask = torch.zeros_like(LONGFORMER.get(options, "mask")) if needed[6] else None
        return [*self.gradients(tensors, options, needed[:6]), dmask]


OPERATOR = _Longformer(
    LONGFORMER_AXES,
    formula,
    _native.longformer_attention,
    _native.longformer_attention_with_remainder,
    _native.longformer_attention_backward,
)
