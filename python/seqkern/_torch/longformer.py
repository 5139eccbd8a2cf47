"""Longformer attention on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from seqkern import _native
from seqkern._torch.attention_like import AttentionLike, Flat
from seqkern._torch.dispatch import autocast
from seqkern._torch.dropout import DROPOUT_SCHEMA, flatten_dropout, unflatten_dropout
from seqkern._torch.tensors import as_tensor, listed_or_tensor
from seqkern._types import Options


class _Longformer(AttentionLike):
    schema = (
        "Tensor? global_q, Tensor? global_k, Tensor? global_v, Tensor? mask, Tensor? is_global, SymInt window, "
        f"bool compact_global_q, float? scale, str? backend, {DROPOUT_SCHEMA}"
    )

    def flatten(self, options: Options) -> Flat:
        *twins, mask, is_global, window, compact, scale, dropout, backend = options
        tensors = *map(as_tensor, twins), listed_or_tensor(mask), listed_or_tensor(is_global)
        return *tensors, window, bool(compact), scale, backend, *flatten_dropout(self.name, dropout)

    def unflatten(self, flat: Flat) -> Options:
        return *flat[:8], unflatten_dropout(flat[9:]), flat[8]

    def autocast_options(self, options: Options) -> Options:
        return *map(autocast, options[:3]), *options[3:]

    def input_gradients(self, tensors: Sequence[Any], flat: Flat, needed: Sequence[bool]) -> list[Any]:
        # Only the signs of a floating mask count.
        return [*self.gradients(tensors, flat, needed[:6]), torch.zeros_like(flat[3]) if needed[6] else None]


OPERATOR = _Longformer(
    "longformer_attention",
    _native.longformer_attention,
    _native.longformer_attention_with_remainder,
    _native.longformer_attention_backward,
)
