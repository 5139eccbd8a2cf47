"""Longformer attention. docs/longformer.md defines what is computed."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, Literal, NamedTuple, Required, TypeAlias, TypedDict, Unpack, overload

from seqkern import _native, _torch
from seqkern._dropout import Dropout
from seqkern._libraries import is_tensor
from seqkern._types import Array, ArrayT
from seqkern._wanted import wanted_flags

_PerToken: TypeAlias = Array | Sequence[Sequence[float]]


class LongformerGradients(NamedTuple, Generic[ArrayT]):
    """The result of `longformer_attention_backward`. A gradient that was not wanted, or has no input, is None."""

    q: ArrayT | None
    k: ArrayT | None
    v: ArrayT | None
    global_q: ArrayT | None
    global_k: ArrayT | None
    global_v: ArrayT | None


class _Keywords(TypedDict, total=False):
    window: Required[int]
    is_global: _PerToken | None
    mask: _PerToken | None
    global_q: Array | None
    global_k: Array | None
    global_v: Array | None
    compact_global_q: bool
    scale: float | None
    dropout: Dropout | None
    out: Array | None
    backend: str | None


@overload
def longformer_attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[False] = False, **_: Unpack[_Keywords]
) -> ArrayT: ...
@overload
def longformer_attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[True], **_: Unpack[_Keywords]
) -> tuple[ArrayT, ArrayT]: ...
@overload
def longformer_attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: bool, **_: Unpack[_Keywords]
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
def longformer_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    window: int,
    is_global: _PerToken | None = None,
    mask: _PerToken | None = None,
    global_q: Array | None = None,
    global_k: Array | None = None,
    global_v: Array | None = None,
    compact_global_q: bool = False,
    scale: float | None = None,
    dropout: Dropout | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    backend: str | None = None,
) -> Any:
    """Compute attention in a sliding window, with global tokens that see and are seen by all.

    Args:
        q: (B, H, S, D), in float64, float32, float16 or bfloat16.
        k: Like q.
        v: Like q.
        window: How many keys an ordinary token sees on each side: half of a Hugging Face `attention_window`.
        is_global: (B, S), boolean or integer. Marks the global tokens, anywhere and in any number.
        mask: (B, S). Marks padding by False or 0, or by a negative value in a floating mask.
        global_q: The queries of the global rows. The default is q.
        global_k: The keys that the global rows see. The default is k.
        global_v: The values that the global rows see. The default is v.
        compact_global_q: Whether global_q is (B, H, G, D), with row g for the item's g-th global token.
        scale: Multiplies the scores. The default is 1 / sqrt(D).
        dropout: Applies to the weights, after the softmax.
        return_lse: Whether to return the logarithm of each softmax's sum too: (B, H, S), float32 or float64.
        out: An array to write the result into.
        backend: One of `backends()`. The default is where the data lives.

    Returns:
        The result, of q's shape, kind, device and order in memory, or (result, lse). Rows of padding are zero.
    """
    options = (global_q, global_k, global_v, mask, is_global, window, compact_global_q, scale, backend, dropout)
    if not is_tensor(q):
        try:
            return _native.longformer_attention(q, k, v, options, bool(return_lse), out)
        except _native.NeedsPyTorchError:
            q = _torch.tensors.required_tensor("longformer_attention", "q", q)
    return _torch.longformer.OPERATOR.forward(q, k, v, options, bool(return_lse), out)


def longformer_attention_backward(
    dout: ArrayT,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    window: int,
    dlse: Array | None = None,
    wanted: Iterable[str] = ("q", "k", "v", "global_q", "global_k", "global_v"),
    deterministic: bool = False,
    is_global: _PerToken | None = None,
    mask: _PerToken | None = None,
    global_q: Array | None = None,
    global_k: Array | None = None,
    global_v: Array | None = None,
    compact_global_q: bool = False,
    scale: float | None = None,
    dropout: Dropout | None = None,
    backend: str | None = None,
) -> LongformerGradients[ArrayT]:
    """Compute the gradients of `longformer_attention`, as `attention_backward` does for `attention`.

    The share of a global input that is not passed goes to its ordinary twin.
    """
    options = (global_q, global_k, global_v, mask, is_global, window, compact_global_q, scale, backend, dropout)
    flags = wanted_flags("longformer_attention_backward", wanted, LongformerGradients._fields)
    flags[3:] = [
        flag and array is not None for flag, array in zip(flags[3:], (global_q, global_k, global_v), strict=True)
    ]
    compute = _torch.longformer.OPERATOR.backward if is_tensor(dout) else _native.longformer_attention_backward
    return LongformerGradients(*compute(dout, q, k, v, out, lse, dlse, None, options, flags, bool(deterministic)))
