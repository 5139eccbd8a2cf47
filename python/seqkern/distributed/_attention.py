"""Attention across ranks: its arguments and their checks."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import seqkern as sk
from seqkern._torch.compiler import never_traced
from seqkern._torch.dispatch import autocast
from seqkern._torch.tensors import accumulator_of
from seqkern._types import Integers, Scale, Window
from seqkern.distributed._agreement import Agreement
from seqkern.distributed._checks import check_as, check_tensor, check_tokens, numbers, refuse, tensor_terms
from seqkern.distributed._group import Group
from seqkern.distributed._layouts import Layout, check_layout
from seqkern.distributed._ring import Ring, RingAttention
from seqkern.distributed._schedule import Visibility, schedule


@never_traced
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    layout: Layout = "contiguous",
    mask: None = None,
    scale: Scale | None = None,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Literal["last"] | None = None,
    kv_lengths: Integers | None = None,
    q_starts: None = None,
    kv_starts: None = None,
    pages: None = None,
    k_scale: None = None,
    v_scale: None = None,
    distance_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    batch_invariant: Literal[False] = False,
    dropout: None = None,
    return_lse: bool = False,
    out: None = None,
    backend: str | None = None,
) -> Any:
    """Compute this rank's slice of `seqkern.attention` over the whole sequence, with autograd.

    Every rank of the group must make the call, with the same options, and run its backward if one does.

    Args:
        q: This rank's queries, (B, Hq, Tq, D). The ranks' Tq may differ, and may be 0.
        k: This rank's keys, (B or 1, Hkv, Tk, D). So may their Tk.
        v: This rank's values, (B or 1, Hkv, Tk, Dv).
        group: The ranks that share the sequence. The default is all.
        layout: How the slices make up the sequence: "contiguous", in rank order, or "zigzag", as `shard` cuts it, which
            gives each rank the same causal work.
        mask: Not supported across ranks.
        scale: As in `seqkern.attention`. A vector must not require a gradient.
        softcap: As in `seqkern.attention`.
        causal: As in `seqkern.attention`, by positions in the whole sequence.
        window: Likewise.
        q_offset: Likewise, but only one number or "last".
        kv_lengths: (B). How many keys each item has in the whole sequence.
        q_starts: Not supported across ranks.
        kv_starts: Likewise.
        pages: Likewise.
        k_scale: Likewise, as are 8-bit keys.
        v_scale: Likewise.
        distance_bias: As in `seqkern.attention`, by positions in the whole sequence. Like a weight, it is whole on
            every rank, and gets the gradient of this rank's queries.
        sinks: Likewise. Each row's softmax has its sink once.
        batch_invariant: Not supported across ranks.
        dropout: Not supported across ranks.
        return_lse: Whether to return this rank's slice of `lse` too.
        out: Not supported across ranks.
        backend: As in `seqkern.attention`.

    Returns:
        The result (B, Hq, Tq, Dv) of this rank's queries, or (result, lse).
    """
    ranks = Group("attention", group)
    q, k, v = map(autocast, (q, k, v))
    with Agreement("attention", ranks) as agreement:
        refuse(mask=mask, q_starts=q_starts, kv_starts=kv_starts, pages=pages, k_scale=k_scale, v_scale=v_scale)
        refuse(batch_invariant=batch_invariant or None, dropout=dropout, out=out)
        check_layout(layout)
        tensors = {"q": q, "k": k, "v": v}
        hiding: dict[str, Any] = {"causal": causal, "window": window, "q_offset": q_offset}
        biases: dict[str, Any] = {"distance_bias": distance_bias, "sinks": sinks}
        check_as(sk.attention, tensors, scale=scale, softcap=softcap, backend=backend, **hiding, **biases)
        if k.dtype != q.dtype:
            raise NotImplementedError(f"k has type {k.dtype}, expected q's: 8 bits are not supported across ranks")
        for name, bias in biases.items():
            if bias is not None:
                check_tensor(name, bias)
                tensors[name] = bias
        check_tokens("v", v, "k", k)
        if getattr(scale, "requires_grad", False) and torch.is_grad_enabled():
            raise NotImplementedError("scale requires a gradient, expected none: it is not supported across ranks")
        scales = numbers(scale, torch.float64)  # A copy: the caller may change a tensor before the backward.
        if isinstance(scales, float) and not math.isfinite(scales):  # From an array, whose values went unchecked.
            raise ValueError(f"scale is {scales}, expected a finite number")
        offset = q_offset if isinstance(q_offset, str) else numbers(q_offset, torch.int64)
        if isinstance(offset, list):
            raise NotImplementedError(
                "q_offset has a value per item, expected one: more are not supported across ranks"
            )
        sides = window if isinstance(window, (list, tuple, range)) else (window, window)
        left, right = (None if side is None else int(side) for side in sides)
        lengths = _checked_lengths(kv_lengths, q.size(0))
        agreement.own_lengths = (q.size(2), k.size(2))
        agreement.terms |= tensor_terms(tensors) | {
            "layout": layout,
            "scale": scales,
            "softcap": float(softcap or 0),
            "causal": bool(causal),
            "window": (left, right),
            "q_offset": offset,
            "kv_lengths": lengths,
            "return_lse": bool(return_lse),
            "backend": backend or q.device.type,
        }

    queries, keys = sum(agreement.q_lengths), sum(agreement.k_lengths)
    for item, length in enumerate(lengths or ()):
        if not 0 <= length <= keys:
            raise ValueError(f"distributed.attention: kv_lengths[{item}] is {length}, expected 0 to all ranks' {keys}")
    right = 0 if causal else right
    position_matters = distance_bias is not None or left is not None or (queries > 1 and right is not None)
    if offset is None and lengths is not None and queries != keys and position_matters:
        raise ValueError(
            f"distributed.attention: q_offset is not given with kv_lengths, {queries} queries and {keys} keys, "
            f'expected q_offset="last" for queries that end at each item\'s length, or Tk - Tq = {keys - queries} '
            "for queries that end at the last key"
        )
    options: dict[str, Any] = {"scale": scales, "softcap": softcap, "backend": backend}
    if ranks.size == 1:
        return sk.attention(q, k, v, kv_lengths=kv_lengths, return_lse=return_lse, **hiding, **biases, **options)

    shifts = tuple(length - keys for length in lengths) if offset == "last" and lengths else (0,)
    offset = keys - queries if offset in (None, "last") else offset
    farthest = keys - min(shifts)
    lowest = -queries if left is None else max(offset - left, -queries)
    highest = farthest if right is None else min(offset + right, farthest)
    if distance_bias is None:
        visibility = Visibility(lowest, highest, lengths, shifts)
    else:  # From farther out, a query has all keys at the same end of the table.
        reach = farthest + queries + distance_bias.size(1)
        visibility = Visibility(lowest, highest, lengths, shifts, min(max(offset, -reach), reach))
    steps = schedule(ranks.rank, agreement.q_lengths, agreement.k_lengths, layout, visibility)
    ranks.connect(q)
    wide = (None if bias is None else bias.to(q.device, accumulator_of(q.dtype)) for bias in biases.values())
    results = RingAttention.apply(q, k, v, *wide, Ring(ranks, steps, options))
    return results if return_lse else results[0]


def _checked_lengths(kv_lengths: Any, batch: int) -> tuple[int, ...] | None:
    if kv_lengths is None:
        return None
    listed = kv_lengths.tolist() if hasattr(kv_lengths, "tolist") else kv_lengths
    if not isinstance(listed, (list, tuple, range)) or not all(hasattr(length, "__index__") for length in listed):
        raise TypeError(f"kv_lengths is {listed}, expected a list or an array of integers")
    if len(listed) != batch:
        raise ValueError(f"kv_lengths has {len(listed)} values, expected one for each of {batch} items")
    return tuple(map(int, listed))
