"""Attention on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from seqkern import _native
from seqkern._torch.attention_like import AttentionLike, Flat
from seqkern._torch.dispatch import autocast
from seqkern._torch.dropout import DROPOUT_SCHEMA, flatten_dropout, unflatten_dropout
from seqkern._torch.tensors import accumulator_of, as_tensor, number_or_tensor
from seqkern._types import Options


class _Attention(AttentionLike):
    schema = (
        "Tensor? mask, Tensor? scales, float? scale, float? softcap, bool causal, SymInt? left, SymInt? right, "
        f"SymInt? q_offset, Tensor? q_offsets, Tensor? kv_lengths, str? backend, {DROPOUT_SCHEMA}, "
        "bool q_offset_last=False"
    )

    def flatten(self, options: Options) -> Flat:
        mask, scale, softcap, causal, window, q_offset, kv_lengths, dropout, backend = options
        scale, scales = number_or_tensor(scale, real=True)
        left, right = window if isinstance(window, (list, tuple, range)) else (window, window)
        length, lengths = number_or_tensor(kv_lengths)
        if length is not None:
            raise TypeError("attention: kv_lengths is a number, expected a list or an array")
        is_last = isinstance(q_offset, str)
        if is_last and q_offset != "last":
            raise ValueError(f"attention: q_offset is {q_offset!r}, expected 'last', a number or one per batch item")
        visibility = (bool(causal), left, right, *number_or_tensor(None if is_last else q_offset), lengths)
        dropout = flatten_dropout(self.name, dropout)
        return as_tensor(mask), scales, scale, softcap, *visibility, backend, *dropout, is_last

    def unflatten(self, flat: Flat) -> Options:
        mask, scales, scale, softcap, causal, left, right, q_offset, q_offsets, kv_lengths, backend = flat[:11]
        scale = scale if scales is None else scales
        # The dispatcher leaves out a last argument that has its default.
        q_offset = "last" if len(flat) > 17 and flat[17] else q_offset if q_offsets is None else q_offsets
        return mask, scale, softcap, causal, (left, right), q_offset, kv_lengths, unflatten_dropout(flat[11:]), backend

    def autocast_options(self, options: Options) -> Options:
        # A float32 mask is accepted with any type, and its lowest values would become infinite.
        return autocast(options[0], keep_float32=True), *options[1:]

    def input_gradients(self, tensors: Sequence[Any], flat: Flat, needed: Sequence[bool]) -> list[Any]:
        if not needed[4]:
            return self.gradients(tensors, flat, needed[:4])
        # dq = scales * g and dscales = sum(q * g), but g is lost where a scale is zero or tiny. So move a power of
        # two from each such scale into q, which leaves the scores as they were.
        (dout, q, *other_tensors), (mask, scales, *other_options) = tensors, flat
        wide = scales.to(q.device, accumulator_of(q.dtype))
        moved = wide.abs().log2().floor().add(4).clamp(max=0).exp2()
        kept = torch.where(moved > 0, wide / moved, 1 / 16)
        dq, dk, dv, dmask = self.gradients(
            (dout, (q * moved).to(q.dtype), *other_tensors), (mask, kept, *other_options), (True, *needed[1:4])
        )
        dscales = ((dq.to(wide.dtype) * q).sum((0, 1, 2)) / kept).sum_to_size(scales.shape).to(scales)
        return [(dq * moved).to(q.dtype), dk, dv, dmask, dscales]


OPERATOR = _Attention("attention", _native.attention, _native.attention_with_remainder, _native.attention_backward)
