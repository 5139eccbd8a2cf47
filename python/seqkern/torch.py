"""Drop-in replacements for PyTorch's functions, with its signatures and conventions."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from seqkern import _torch
from seqkern._attention import attention
from seqkern._block_mask import register_with_torch
from seqkern._linear_cross_entropy import linear_cross_entropy as _linear_cross_entropy
from seqkern._packed.jagged import jagged_attention
from seqkern._packed.varlen import varlen_attn
from seqkern._tables import CTC_LOSS
from seqkern._torch.dropout import draw_dropout

__all__ = ["CTCLoss", "ctc_loss", "linear_cross_entropy", "scaled_dot_product_attention", "varlen_attn"]

# Loading these registers torch.ops.seqkern, which an exported program needs before any call has been made.
_REGISTERED = [getattr(_torch, name) for name in _torch.__all__]
register_with_torch()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `torch.nn.functional.scaled_dot_product_attention`.

    The inputs have any rank from 2, and their leading dimensions broadcast. `is_causal` aligns the first query with
    the first key, and may be combined with a mask. `attn_mask` may also be a `CausalBias`. Dropout draws its seed from
    PyTorch's generator for the device. Nested tensors must be jagged, and take no mask.
    """
    if query.is_nested or key.is_nested or value.is_nested:
        options = (attn_mask, dropout_p, is_causal, scale, enable_gqa)
        return jagged_attention(scaled_dot_product_attention, query, key, value, *options)
    shape, q_offset = None, 0
    # It holds no elements. It is known by its name, as importing its module takes a second.
    if type(attn_mask).__name__ == "CausalBias":
        attn_mask, is_causal, q_offset = None, True, _offset_of(attn_mask, query, key, is_causal)
    if not _is_native(query, key, value, enable_gqa):
        query, key, value, attn_mask, shape = _fold(query, key, value, attn_mask, enable_gqa)
    dropout = draw_dropout(dropout_p, query)
    out = attention(
        query, key, value, mask=attn_mask, scale=scale, causal=is_causal, q_offset=q_offset, dropout=dropout
    )
    return out if shape is None else out.reshape(shape)


def _offset_of(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> int:
    """Return the first query's position under a `torch.nn.attention.bias.CausalBias`."""
    lengths, expected = (bias.seq_len_q, bias.seq_len_kv), (query.size(-2), key.size(-2))
    if is_causal:
        raise ValueError("scaled_dot_product_attention: attn_mask is a CausalBias, expected is_causal=False with it")
    if lengths != expected:
        raise ValueError(f"scaled_dot_product_attention: attn_mask is for lengths {lengths}, expected {expected}")
    return expected[1] - expected[0] if bias.variant.name == "LOWER_RIGHT" else 0


def _is_native(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    return len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _fold(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """Bring the inputs to rank 4, with all dimensions before the heads as the batch; also give the result's shape."""
    shapes = (query.shape, key.shape, value.shape)

    def refuse(expected: str) -> NoReturn:
        found = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"scaled_dot_product_attention: query, key and value have shapes {found}, expected {expected}")

    def broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
        if any(a != b and a != 1 and b != 1 for a, b in zip(first, second, strict=True)):
            refuse("leading dimensions that broadcast, or enable_gqa=True for grouped heads")
        return tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))

    if min(query.dim(), key.dim(), value.dim()) < 2:
        refuse("rank 2 or more")
    rank = max(query.dim(), key.dim(), value.dim())
    query, key, value = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))

    key_heads, value_heads = key.size(-3), value.size(-3)
    if enable_gqa and key_heads != value_heads and min(key_heads, value_heads) > 1:
        common = math.lcm(key_heads, value_heads)
        key, value = key.repeat_interleave(common // key_heads, -3), value.repeat_interleave(common // value_heads, -3)
    kv_leading = broadcast(key.shape[:-2], value.shape[:-2])
    kv_heads = kv_leading[-1]
    leading = broadcast(query.shape[:-2], (*kv_leading[:-1], 1 if enable_gqa else kv_heads))
    batch = leading[:-1]
    kv_batch = kv_leading[:-1] if math.prod(kv_leading[:-1]) == 1 else batch

    def folded(tensor: Tensor, sizes: tuple[int, ...], heads: int) -> Tensor:
        return tensor.expand(*sizes, heads, *tensor.shape[-2:]).flatten(0, -4)

    if mask is not None and len(batch) > 1:
        mask = _with_rank(mask, query.dim())
        if mask.dim() > query.dim() or any(
            size not in (1, full) for size, full in zip(mask.shape, batch, strict=False)
        ):
            refuse(f"an attn_mask that broadcasts to theirs, but it has shape {tuple(mask.shape)}")
        mask = folded(mask, mask.shape[:-3] if math.prod(mask.shape[:-3]) == 1 else batch, mask.size(-3))
    shape = (*leading, query.size(-2), value.size(-1))[-rank:]
    return (
        folded(query, batch, leading[-1]),
        folded(key, kv_batch, kv_heads),
        folded(value, kv_batch, kv_heads),
        mask,
        shape,
    )


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())]


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """Compute `torch.nn.functional.linear_cross_entropy`, for targets that are class indices.

    `input` may have any number of leading dimensions. 16-bit input gives a float32 loss, and a mean over nothing is 0,
    where PyTorch's is NaN. `options` may not set the size of the chunks.
    """
    chunks = (None, "auto") if options is None else (options.batch_chunk_size, options.chunking_method)
    wants_float64 = options is not None and options.acc_dtype == torch.float64
    for is_asked, found, expected in (
        (target.is_floating_point(), "target has probabilities", "class indices"),
        (linear_weight.dim() > 2, "linear_weight has more than two dimensions", "(classes, in_features)"),
        (weight is not None and label_smoothing != 0, "weight is given with label_smoothing", "one of them"),
        (chunks not in ((None, "auto"), (None, None)), "options sets the size of the chunks", "that to be left open"),
        (wants_float64 and input.dtype != torch.float64, "options has acc_dtype float64", "float32 at most"),
    ):
        if is_asked:
            raise NotImplementedError(f"linear_cross_entropy: {found}, expected {expected}")
    ignored = -100 if ignore_index is None else ignore_index
    shared: dict[str, Any] = {"bias": linear_bias, "label_smoothing": label_smoothing, "ignore_index": ignored}
    if weight is None or reduction not in ("none", "mean", "sum"):
        return _linear_cross_entropy(input, linear_weight, target, reduction=reduction, **shared)
    if weight.shape != linear_weight.shape[:1]:
        raise ValueError(f"linear_cross_entropy: weight has shape {tuple(weight.shape)}, expected one value per class")
    losses = _linear_cross_entropy(input, linear_weight, target, reduction="none", **shared)
    counts = target != ignored
    shares = torch.where(counts, weight.to(losses.dtype).take(target.where(counts, 0).long()), 0)
    if reduction == "mean":
        total = shares.sum()
        shares = shares / total.where(total != 0, 1)
    return losses * shares if reduction == "none" else (losses * shares).sum()


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    normalize: bool | None = None,
) -> Tensor:
    """Compute `torch.nn.functional.ctc_loss`.

    Frames whose probabilities do not sum to 1 are refused, which means waiting for a GPU. `normalize=True` takes them
    as logits, which is faster than a `log_softmax`, and `False` takes them as they are. 16-bit input gives a float32
    loss. An item whose loss is infinite has a zero gradient, where PyTorch's is NaN.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"ctc_loss: reduction is {reduction!r}, expected 'none', 'mean' or 'sum'")
    is_batched = log_probs.dim() != 2
    if not is_batched:
        log_probs, targets = log_probs.unsqueeze(1), torch.atleast_2d(targets)
    targets, input_lengths, target_lengths = (_in_reach(x, log_probs) for x in (targets, input_lengths, target_lengths))
    labels = targets.long() if targets.is_floating_point() else targets
    frames, counts = (x.reshape(-1) if isinstance(x, Tensor) else x for x in (input_lengths, target_lengths))
    options = CTC_LOSS.make(
        labels=labels,
        label_lengths=counts,
        input_lengths=frames,
        blank=blank,
        infeasible="zero" if zero_infinity else "inf",
        normalize=None if normalize is None else bool(normalize),
    )
    losses: Tensor = _torch.ctc.ctc_loss(log_probs, options)[0]
    if reduction == "mean":
        divisors = counts if isinstance(counts, Tensor) else torch.tensor(counts, device="cpu")
        return (losses / _torch.ctc.send(divisors.clamp(min=1), losses.device)).mean()
    return losses if is_batched and reduction == "none" else losses.sum()


def _in_reach(values: Any, log_probs: Tensor) -> Any:
    """PyTorch takes targets and lengths from any device, and our kernels from the host or their own."""
    return values.to(log_probs.device) if isinstance(values, Tensor) and not values.is_cpu else values


class CTCLoss(torch.nn.CTCLoss):
    """`torch.nn.CTCLoss`, computed by `ctc_loss`."""

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False, *, normalize: bool | None = None
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.normalize = normalize

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any) -> Tensor:
        """Return the loss."""
        options = (self.blank, self.reduction, self.zero_infinity)
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options, normalize=self.normalize)
