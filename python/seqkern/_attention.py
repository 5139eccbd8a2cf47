"""Attention. docs/attention.md defines what is computed."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypedDict, Unpack, overload

from seqkern import _native, _torch
from seqkern._block_mask import BlockMask
from seqkern._dropout import Dropout
from seqkern._libraries import is_tensor
from seqkern._tables import ATTENTION
from seqkern._types import Array, ArrayT, Integers, Scale, Window
from seqkern._wanted import wanted_flags

_Offset: TypeAlias = int | Integers | Literal["last"]
_Pages: TypeAlias = Array | Sequence[Sequence[int]]


class AttentionGradients(NamedTuple, Generic[ArrayT]):
    """The result of `attention_backward`. A gradient that was not wanted is None."""

    q: ArrayT | None
    k: ArrayT | None
    v: ArrayT | None
    mask: ArrayT | None

    @property
    def distance_bias(self) -> None:
        """Was not wanted."""

    @property
    def sinks(self) -> None:
        """Was not wanted."""


class AttentionBiasGradients(NamedTuple, Generic[ArrayT]):
    """The result of `attention_backward` where the gradient of `distance_bias` or of `sinks` is wanted."""

    q: ArrayT | None
    k: ArrayT | None
    v: ArrayT | None
    mask: ArrayT | None
    distance_bias: ArrayT | None
    sinks: ArrayT | None


class _Options(TypedDict, total=False):
    mask: Array | BlockMask | None
    scale: Scale | None
    softcap: float | None
    causal: bool
    window: Window | None
    q_offset: _Offset | None
    kv_lengths: Integers | None
    q_starts: Integers | None
    kv_starts: Integers | None
    pages: _Pages | None
    k_scale: float | Array | None
    v_scale: float | Array | None
    distance_bias: Array | None
    sinks: Array | Sequence[float] | None
    batch_invariant: bool
    dropout: Dropout | None
    backend: str | None


class _Keywords(_Options, total=False):
    out: Array | None


_OPTION_NAMES = _Options.__optional_keys__


@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[False] = False, **_: Unpack[_Keywords]
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[True], **_: Unpack[_Keywords]
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: bool, **_: Unpack[_Keywords]
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | BlockMask | None = None,
    scale: Scale | None = None,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: _Offset | None = None,
    kv_lengths: Integers | None = None,
    q_starts: Integers | None = None,
    kv_starts: Integers | None = None,
    pages: _Pages | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    distance_bias: Array | None = None,
    sinks: Array | Sequence[float] | None = None,
    batch_invariant: bool = False,
    dropout: Dropout | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    backend: str | None = None,
) -> Any:
    """Compute softmax(q k^T * scale) v without storing the scores.

    Args:
        q: (B, Hq, Tq, D), in float64, float32, float16 or bfloat16.
        k: (B or 1, Hkv, Tk, D), where Hkv divides Hq. Of q's type, or else int8 or float8_e4m3fn, without a backward.
        v: (B or 1, Hkv, Tk, Dv), of k's type.
        mask: Broadcasts to (B, Hq, Tq, Tk). Boolean, with True for visible, or floating and added to the scores.
            A `BlockMask` has one element for each block of scores.
        scale: A number, by default 1 / sqrt(D), or one per channel.
        softcap: Scores become softcap * tanh(score / softcap), before the mask.
        causal: Hides the keys after a query's position.
        window: Hides the keys more than (left, right) from a query's position. None on a side is no limit, and one
            number means both sides.
        q_offset: The first query's position among the keys, as a number or one per item, or "last" for
            kv_lengths - Tq. The default is Tk - Tq, and is refused where "last" could be meant.
        kv_lengths: (B). Hides each item's keys from that index on.
        q_starts: (S + 1), for a batch of 1 that holds S sequences end to end: where each one's queries start, and then
            where the last one's end. `q_offset` and `kv_lengths` are then (S), and `q_offset` defaults to "last".
        kv_starts: The same for the keys. The default is `q_starts`.
        pages: (S, N) integers, for S items or packed sequences. k and v are then a pool, (P, Hkv, page size, D or Dv),
            and key j of sequence s is row j % size of page pages[s, j // size]. `kv_lengths` is required, `q_offset`
            defaults to "last", and there is no backward.
        k_scale: 8-bit keys stand for k * k_scale. A number, by default 1, or a float32 array that broadcasts to
            k.shape[:3].
        v_scale: The same for the values.
        distance_bias: (Hq or 1, 2R + 1), in float32 or q's type. After the cap, the score of key j for a query at
            position p gains column R + clip(j - p, -R, R).
        sinks: (Hq), in float32 or q's type. One more score in each row's softmax, which has no value.
        batch_invariant: Asks a GPU for the same bits for a sequence in any batch. The CPU always gives them.
        dropout: Applies to the weights, after the softmax.
        return_lse: Whether to return the logarithm of each softmax's sum too: (B, Hq, Tq), float32 or float64.
        out: An array to write the result into.
        backend: One of `backends()`. The default is where the data lives.

    Returns:
        The result (B, Hq, Tq, Dv), of q's kind, device and order in memory, or (result, lse). A query that sees
        nothing gives zeros and an lse of -inf, or of its sink.
    """
    mask_block = None
    if mask is not None and isinstance(mask, BlockMask):
        mask_block, mask = mask.size, mask.visible
    options = (
        mask,
        scale,
        softcap,
        causal,
        window,
        q_offset,
        kv_lengths,
        backend,
        dropout,
        q_starts,
        kv_starts,
        pages,
        batch_invariant,
        mask_block,
        k_scale,
        v_scale,
        distance_bias,
        sinks,
    )
    if not is_tensor(q):
        try:
            return _native.attention(q, k, v, options, bool(return_lse), out)
        except _native.NeedsPyTorchError:
            q = _torch.tensors.required_tensor("attention", "q", q)
    return _torch.attention.OPERATOR.forward(q, k, v, options, bool(return_lse), out)


def attention_backward(
    dout: ArrayT,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    dlse: Array | None = None,
    wanted: Iterable[str] = ("q", "k", "v"),
    deterministic: bool = False,
    **options: Unpack[_Options],
) -> AttentionGradients[ArrayT] | AttentionBiasGradients[ArrayT]:
    """Compute the gradients of `attention` from its arguments and its results `out` and `lse`.

    `dout` and `dlse` are the gradients of those results, and the options must be the forward's. `wanted` names the
    gradients to compute, among "q", "k", "v", "mask", "distance_bias" and "sinks"; each has the shape of its input. The
    result unpacks into the first four, or into all six if one of the last two is wanted. `deterministic` asks CUDA for
    the same bits on every run, which the CPU always gives. `pages` and 8-bit keys are refused, and `batch_invariant`
    has no effect.
    """
    for name in options:
        if name not in _OPTION_NAMES:
            raise TypeError(f"attention_backward() got an unexpected keyword argument {name!r}")
    ordered = ATTENTION.make(**options)
    if isinstance(mask := options.get("mask"), BlockMask):
        ordered = ATTENTION.replace(ordered, mask=mask.visible, mask_block=mask.size)
    flags = wanted_flags("attention_backward", wanted, AttentionBiasGradients._fields)
    compute = _torch.attention.OPERATOR.backward if is_tensor(dout) else _native.attention_backward
    found = compute(dout, q, k, v, out, lse, dlse, None, ordered, flags, bool(deterministic))
    return AttentionBiasGradients(*found) if flags[4] or flags[5] else AttentionGradients(*found[:4])


def merge_attention(
    outs: Iterable[ArrayT], lses: Iterable[Array], *, backend: str | None = None
) -> tuple[ArrayT, ArrayT]:
    """Combine results of `attention` over disjoint sets of keys into the (out, lse) over their union."""
    out_parts, lse_parts = _parts("outs", outs), _parts("lses", lses)
    if not (out_parts and is_tensor(out_parts[0])):
        try:
            return _native.merge_attention(out_parts, lse_parts, backend)
        except _native.NeedsPyTorchError:
            out_parts = (
                _torch.tensors.required_tensor("merge_attention", "a part of outs", out_parts[0]),
                *out_parts[1:],
            )
    return _torch.merge_attention.merge_attention(out_parts, lse_parts, backend)


def _parts(name: str, parts: Iterable[Array]) -> tuple[Array, ...]:
    if not isinstance(parts, Iterable) or getattr(parts, "ndim", 1) == 0:
        raise TypeError(f"merge_attention: {name} is of type {type(parts).__name__}, expected a sequence of arrays")
    return tuple(parts)
