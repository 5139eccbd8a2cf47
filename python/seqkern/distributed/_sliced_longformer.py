"""Longformer's forward and backward on one rank's slice.

The ordinary rows are one call of the single-process operator on the widened slice. There the table's tokens are the
global ones, and their originals count as padding, so that a row sees each of them once. The global rows are plain
attention of the table's queries over each rank's own keys, merged across the ranks.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import seqkern as sk
from seqkern.distributed._first_order import FirstOrder
from seqkern.distributed._global_tokens import GlobalTokens
from seqkern.distributed._halo import Halo
from seqkern.distributed._layouts import take
from seqkern.distributed._sums import wide_result


class Slice(NamedTuple):
    """One call, but for its tensors that have gradients."""

    halo: Halo
    tokens: GlobalTokens
    window: int
    is_ordinary: Tensor
    is_present: Tensor | None
    compact_global_q: bool
    options: dict[str, Any]
    """Those that the ordinary and the global rows have in common."""

    @property
    def in_global_q(self) -> tuple[Tensor, slice, Tensor]:
        """The index of this rank's global tokens among their queries."""
        return self.tokens.in_compact if self.compact_global_q else self.tokens.in_slice

    def global_options(self) -> dict[str, Any]:
        """Return the options of `attention` for the global rows."""
        return {"mask": None if self.is_present is None else self.is_present[:, None, None], **self.options}

    def ordinary_options(self, is_key: Tensor) -> dict[str, Any]:
        """Return the options of `longformer_attention` for the widened slice, whose (B, 1, S) mask is `is_key`."""
        is_global = torch.zeros_like(is_key[:, 0])
        is_global[:, : self.tokens.size] = True
        return {"window": self.window, "mask": is_key[:, 0], "is_global": is_global, **self.options}


class SlicedLongformer(torch.autograd.Function):
    """Takes a `Slice`, then q, k, v and their global twins or None."""

    @staticmethod
    def forward(ctx: Any, call: Slice, *inputs: Any) -> tuple[Tensor, Tensor]:
        """Compute the global rows while the halo travels, then the ordinary rows."""
        halo, tokens = call.halo, call.tokens
        q, k, v = inputs[:3]
        global_q, global_k, global_v = _global_inputs(inputs)
        rows = [global_q[call.in_global_q], k[tokens.in_slice], v[tokens.in_slice]]
        table_q, table_k, table_v = (table.contiguous() for table in tokens.share(torch.stack(rows, 2)).unbind(3))

        # NCCL keeps a group's transfers in order, so the halo starts after the table that the global rows wait for.
        is_ordinary = call.is_ordinary[:, None]
        (k_border, v_border, is_key), transfer = halo.fetch([k, v, is_ordinary])
        own_out = wide_result(table_q, v.size(3))
        own_part = sk.attention(table_q, global_k, global_v, out=own_out, return_lse=True, **call.global_options())
        table_out, table_lse = tokens.merge(*own_part)

        transfer.wait()
        for border, table in ((k_border, table_k), (v_border, table_v), (is_key, tokens.is_filled[:, None])):
            take(border, halo.table).copy_(table)
        is_key = halo.widen(is_ordinary, is_key)
        wide_out, wide_lse = sk.longformer_attention(
            halo.widen(q),
            halo.widen(k, k_border),
            halo.widen(v, v_border),
            return_lse=True,
            **call.ordinary_options(is_key),
        )
        out, lse = halo.narrow(wide_out, q), take(wide_lse, halo.own).clone()
        out[tokens.in_slice], lse[tokens.in_slice] = table_out[tokens.in_table].to(q.dtype), table_lse[tokens.in_table]

        # The backward widens the slices again, which is cheap beside keeping a second copy for every layer.
        ctx.call = call
        ctx.save_for_backward(*inputs, out, wide_lse, k_border, v_border, is_key, table_q, table_out, table_lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return the gradients of all inputs."""
        find = partial(_gradients, ctx.call)
        return None, *FirstOrder.apply("longformer_attention", find, dout, dlse, *ctx.saved_tensors)


def _gradients(call: Slice, *tensors: Any) -> tuple[Tensor | None, ...]:
    """Find the gradients of the widened slice and of the global rows, and send each part to its owner."""
    halo, tokens = call.halo, call.tokens
    dout, dlse, *inputs, out, wide_lse, k_border, v_border, is_key, table_q, table_out, table_lse = tensors
    q, k, v = inputs[:3]
    dout = torch.zeros_like(out) if dout is None else dout
    dlse = wide_lse.new_zeros(out.shape[:3]) if dlse is None else dlse

    # The border's rows have no dout, and so add nothing.
    wide_dq, wide_dk, wide_dv = _present(
        sk.longformer_attention_backward(
            halo.widen(dout),
            halo.widen(q),
            halo.widen(k, k_border),
            halo.widen(v, v_border),
            halo.widen(out),
            wide_lse,
            dlse=halo.widen(dlse),
            **call.ordinary_options(is_key),
        )
    )

    seeds = tokens.share(torch.cat([dout[tokens.in_slice].to(dlse.dtype), dlse[tokens.in_slice][..., None]], -1))
    table_dout, table_dlse = seeds[..., :-1].to(q.dtype).contiguous(), seeds[..., -1]
    finish_folding = halo.fold([wide_dk, wide_dv])
    arguments = (table_dout, table_q, *_global_inputs(inputs)[1:], table_out, table_lse)
    table_dq, *key_shares = _present(sk.attention_backward(*arguments, dlse=table_dlse, **call.global_options()))

    gradients: list[Any] = [take(wide_dq, halo.own), *finish_folding(), None, None, None]
    for own, share in enumerate(key_shares, 1):
        if inputs[own + 3] is None:
            gradients[own].add_(share)
        else:
            gradients[own + 3] = share

    tables = torch.stack([table_dq, take(wide_dk, halo.table), take(wide_dv, halo.table)], 3)
    dq_rows, dk_rows, dv_rows = tokens.collect(tables.to(dlse.dtype)).to(q.dtype).unbind(2)
    if inputs[3] is not None:
        gradients[3] = torch.zeros_like(inputs[3])
    gradients[0 if inputs[3] is None else 3][call.in_global_q] = dq_rows
    gradients[1][tokens.in_slice] += dk_rows
    gradients[2][tokens.in_slice] += dv_rows
    return tuple(gradients)


def _global_inputs(inputs: Any) -> list[Tensor]:
    return [own if twin is None else twin for own, twin in zip(inputs[:3], inputs[3:], strict=True)]


def _present(gradients: tuple[Tensor | None, ...]) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]
