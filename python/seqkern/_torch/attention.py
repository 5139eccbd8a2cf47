"""Attention on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from seqkern import _native
from seqkern._tables import ATTENTION
from seqkern._torch.attention_like import AttentionLike
from seqkern._torch.formulas import attention as formula
from seqkern._torch.known import ATTENTION_AXES
from seqkern._torch.tensors import accumulator_of, products
from seqkern._types import Options

_SINKS = ATTENTION.places["sinks"]


class _Attention(AttentionLike):
    def typed_like(self, q: torch.Tensor, options: Options) -> Options:
        if not isinstance(options[_SINKS], (list, tuple, range)):
            return options
        sinks = torch.tensor(options[_SINKS], dtype=accumulator_of(q.dtype), device="cpu")
        return (*options[:_SINKS], sinks, *options[_SINKS + 1 :])

    def input_gradients(self, tensors: Sequence[Any], options: Options, needed: Sequence[bool]) -> list[Any]:
        wanted, dscales = [*needed[:4], *needed[5:]], None
        if needed[4]:
            found, dscales = self._with_scales(tensors, options, wanted)
        else:
            found = self.gradients(tensors, options, wanted)
        if wanted[5]:  # The sinks may be on the host.
            found[5] = found[5].to(options[_SINKS].device)
        return [*found[:4], dscales, *found[4:]]

    def _with_scales(self, tensors: Sequence[Any], options: Options, wanted: Sequence[bool]) -> tuple[list[Any], Any]:
        # dq = scales * g and dscales = sum(q * g), but g is lost where a scale is zero or tiny. So move a power of
        # two from each such scale into q, which leaves the scores as they were.
        (dout, q, *other_tensors), scales = tensors, ATTENTION.get(options, "scale")
        wide = scales.to(q.device, accumulator_of(q.dtype))
        power = wide.detach().abs().log2().floor().add(4).clamp(max=0).exp2()
        kept = torch.where(power > 0, wide.detach() / power, 1 / 16)
        moved = wide / kept  # That power, with the derivative that a second backward needs.
        dq, *others = self.gradients(
            (dout, (q * moved).to(q.dtype), *other_tensors),
            ATTENTION.replace(options, scale=kept),
            (True, *wanted[1:]),
        )
        terms = products(dq.to(wide.dtype), q)  # A query that sees nothing may hold NaN.
        dscales = (terms.sum((0, 1, 2)) / kept).sum_to_size(scales.shape).to(scales)
        return [(dq * moved).to(q.dtype), *others], dscales


OPERATOR = _Attention(
    ATTENTION_AXES, formula, _native.attention, _native.attention_with_remainder, _native.attention_backward
)
