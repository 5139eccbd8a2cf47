"""Longformer attention across ranks: its arguments and their checks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import seqkern as sk
from seqkern._longformer import _PerToken
from seqkern._torch.compiler import never_traced
from seqkern._torch.dispatch import autocast
from seqkern._torch.tensors import listed_or_tensor
from seqkern.distributed._agreement import Agreement
from seqkern.distributed._checks import check_as, check_tokens, numbers, refuse, tensor_terms
from seqkern.distributed._global_tokens import GlobalTokens
from seqkern.distributed._group import Group
from seqkern.distributed._halo import Halo
from seqkern.distributed._sliced_longformer import Slice, SlicedLongformer


@never_traced
def longformer_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: int,
    group: ProcessGroup | None = None,
    is_global: _PerToken | None = None,
    mask: _PerToken | None = None,
    global_q: Tensor | None = None,
    global_k: Tensor | None = None,
    global_v: Tensor | None = None,
    compact_global_q: bool = False,
    scale: float | None = None,
    dropout: None = None,
    return_lse: bool = False,
    out: None = None,
    backend: str | None = None,
) -> Any:
    """Compute this rank's slice of `seqkern.longformer_attention` over the whole sequence, with autograd.

    The slices follow each other in rank order. Every rank of the group must make the call, with the same options, and
    run its backward if one does.

    Args:
        q: This rank's queries, (B, H, S, D). The ranks' S may differ, and may be below the window, or 0.
        k: Like q.
        v: Like q.
        window: How many keys an ordinary token sees on each side, on whichever ranks they lie.
        group: The ranks that share the sequence. The default is all.
        is_global: (B, S). Marks the global tokens of this rank's slice.
        mask: (B, S). Marks the padding of this rank's slice.
        global_q: Like q. The default is q.
        global_k: Like q. The default is k.
        global_v: Like q. The default is v.
        compact_global_q: Whether global_q is (B, H, G, D), with row g for the item's g-th global token in this slice.
        scale: Multiplies the scores. The default is 1 / sqrt(D).
        dropout: Not supported across ranks.
        return_lse: Whether to return this rank's slice of `lse` too.
        out: Not supported across ranks.
        backend: As in `seqkern.longformer_attention`.

    Returns:
        The result of this rank's queries, like q, or (result, lse).
    """
    ranks = Group("longformer_attention", group)
    inputs = {"q": q, "k": k, "v": v, "global_q": global_q, "global_k": global_k, "global_v": global_v}
    tensors = {name: autocast(value) for name, value in inputs.items() if value is not None or name in ("q", "k", "v")}
    options: dict[str, Any] = {"scale": scale, "backend": backend}
    all_options: dict[str, Any] = {"window": window, "compact_global_q": compact_global_q, **options}
    with Agreement("longformer_attention", ranks) as agreement:
        refuse(dropout=dropout, out=out)
        check_as(sk.longformer_attention, tensors, **all_options)
        for name, tensor in tensors.items():
            if not (compact_global_q and name == "global_q"):
                check_tokens(name, tensor, "q", q)
        is_present, marked = _roles(q, mask, is_global)
        if compact_global_q:
            _check_compact(tensors["global_q"], marked)
        agreement.own_lengths = (q.size(2), q.size(2))
        agreement.terms |= tensor_terms(tensors) | {
            "window": int(window),
            "compact_global_q": bool(compact_global_q),
            "scale": numbers(scale, torch.float64),
            "return_lse": bool(return_lse),
            "backend": backend or q.device.type,
        }

    if ranks.size == 1:
        roles: dict[str, Any] = {"is_global": is_global, "mask": mask}
        return sk.longformer_attention(**tensors, return_lse=return_lse, **roles, **all_options)

    ranks.connect(q)
    tokens = GlobalTokens(ranks, marked)
    halo = Halo(ranks, agreement.q_lengths, int(window), tokens.size)
    is_ordinary = ~marked if is_present is None else is_present & ~marked
    call = Slice(halo, tokens, window, is_ordinary, is_present, compact_global_q, options)
    results = SlicedLongformer.apply(call, *map(tensors.get, inputs))
    return results if return_lse else results[0]


def _roles(q: Tensor, mask: _PerToken | None, is_global: _PerToken | None) -> tuple[Tensor | None, Tensor]:
    """Tell which tokens are not padding (None for all), and which of those are global."""
    marked = q.new_zeros((q.size(0), q.size(2)), dtype=torch.bool)
    if is_global is not None:
        flags = _per_token("is_global", is_global, q)
        if flags.is_floating_point() and flags.numel():
            raise TypeError(f"is_global has type {flags.dtype}, expected a boolean or integer type")
        marked = (flags != 0).to(q.device)
    if mask is None:
        return None, marked
    flags = _per_token("mask", mask, q)
    if flags.is_floating_point() and not (flags <= 0).all():
        raise ValueError("mask is floating and has a positive value or NaN, expected 0, or below 0 for padding")
    if not flags.is_floating_point() and flags.is_signed() and (flags < 0).any():
        raise ValueError("mask is of integers and has a negative value, expected 0 for padding, or above 0")
    is_present = (flags == 0 if flags.is_floating_point() else flags != 0).to(q.device)
    return is_present, marked & is_present


def _per_token(name: str, value: _PerToken, q: Tensor) -> Tensor:
    flags = listed_or_tensor(value)
    if not isinstance(flags, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}, expected an array or a list")
    if flags.shape != (expected := (q.size(0), q.size(2))):
        raise ValueError(f"{name} has shape {tuple(flags.shape)}, expected {expected}: this rank's slice of each item")
    return flags


def _check_compact(global_q: Tensor, is_global: Tensor) -> None:
    for item, count in enumerate(is_global.sum(1).tolist()):
        if count > global_q.size(2):
            raise ValueError(f"global_q has {global_q.size(2)} rows, expected item {item}'s {count} global tokens")
