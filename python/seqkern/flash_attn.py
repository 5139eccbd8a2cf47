"""FlashAttention-2's functions on seqkern's kernels, for the CPU too. docs/migrating.md has the differences.

Tensors are (batch, tokens, heads, channels), without the batch in the varlen forms. `causal` and `window_size` line
each sequence's last query up with its last key. No result depends on a `max_seqlen`, which no kernel here needs.
"""

from typing import Any

import torch
from torch import Tensor

from seqkern._packed.alibi import attend_with_slopes, checked_slopes
from seqkern._packed.flash import BATCH, POOL, TOKENS, attend, is_batch_invariant, require_shape, window_of
from seqkern._packed.kvcache import Slots, rotated
from seqkern._torch.dropout import draw_dropout

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_CACHED = "flash_attn_with_kvcache"


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend within each item. `return_attn_probs` gives (out, lse, an empty tensor), and is refused with dropout."""
    caller = "flash_attn_func"
    require_shape(caller, BATCH, q=q, k=k, v=v)
    options = _score_options(caller, softmax_scale, causal, window_size, softcap)
    options["slopes"] = checked_slopes(caller, alibi_slopes, q, q.size(0))
    return _trainable(caller, q, k, v, dropout_p, return_attn_probs, deterministic=deterministic, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attend within sequences that lie end to end. With `block_table`, `k` and `v` are pools of pages."""
    caller = "flash_attn_varlen_func"
    require_shape(caller, TOKENS, q=q)
    require_shape(caller, TOKENS if block_table is None else POOL, k=k, v=v)
    require_shape(caller, ("sequences + 1",), cu_seqlens_q=cu_seqlens_q)
    require_shape(caller, cu_seqlens_q.shape, cu_seqlens_k=cu_seqlens_k)
    options = _score_options(caller, softmax_scale, causal, window_size, softcap)
    options["slopes"] = checked_slopes(caller, alibi_slopes, q, cu_seqlens_q.size(0) - 1)
    if block_table is None:
        options.update(kv_starts=cu_seqlens_k, deterministic=deterministic)
    else:
        require_shape(caller, (cu_seqlens_q.size(0) - 1, "pages"), block_table=block_table)
        options.update(pages=block_table, kv_lengths=cu_seqlens_k.diff())
    return _trainable(caller, q, k, v, dropout_p, return_attn_probs, q_starts=cu_seqlens_q, **options)


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **keywords: Any) -> Any:
    """Call `flash_attn_func` on the parts of (batch, tokens, 3, heads, channels)."""
    require_shape("flash_attn_qkvpacked_func", ("batch", "tokens", 3, "heads", "channels"), qkv=qkv)
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """Call `flash_attn_func` on `q` and the parts of (batch, tokens, 2, heads, channels)."""
    require_shape("flash_attn_kvpacked_func", ("batch", "tokens", 2, "heads", "channels"), kv=kv)
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **keywords: Any
) -> Any:
    """Call `flash_attn_varlen_func` on the parts of (tokens, 3, heads, channels)."""
    require_shape("flash_attn_varlen_qkvpacked_func", ("tokens", 3, "heads", "channels"), qkv=qkv)
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **keywords)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """Call `flash_attn_varlen_func` on `q` and the parts of (tokens, 2, heads, channels)."""
    require_shape("flash_attn_varlen_kvpacked_func", ("tokens", 2, "heads", "channels"), kv=kv)
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *options, **keywords)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches at `cache_seqlens`, and attend to what they then hold. There is no backward.

    The caches are (batch or more, capacity, heads, channels), or pools of pages with `block_table`. `rotary_cos` and
    `rotary_sin`, (positions, pairs of channels), rotate `k` and `q`. Only under `causal` or a window does each query
    have a position of its own; otherwise all have `cache_seqlens`.
    """
    require_shape(_CACHED, BATCH, q=q)
    require_shape(_CACHED, BATCH if block_table is None else POOL, k_cache=k_cache)
    require_shape(_CACHED, (*k_cache.shape[:3], "channels"), v_cache=v_cache)
    _refuse_gradients(q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    options = _score_options(_CACHED, softmax_scale, causal, window_size, softcap)
    options.update(q_offset="last", batch_invariant=is_batch_invariant(_CACHED, num_splits))
    slopes = checked_slopes(_CACHED, alibi_slopes, q, q.size(0))

    table = _page_table(q, k_cache, block_table, cache_batch_idx)
    if table is None:
        k_cache, v_cache = k_cache[: q.size(0)], v_cache[: q.size(0)]
    capacity = k_cache.size(1) * (1 if table is None else table.size(1))
    lengths = capacity if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.full(q.shape[:1], lengths, device=q.device)
    lengths = _integers("cache_seqlens", lengths, q)
    options.update(pages=table, kv_lengths=lengths)
    if cache_leftpad is not None:
        first = _integers("cache_leftpad", cache_leftpad, q)
        options["mask"] = torch.arange(capacity, device=q.device) >= first.view(-1, 1, 1, 1)

    if k is not None and v is not None and cache_seqlens is not None:
        _check_new_tokens(q, k=(k, k_cache), v=(v, v_cache))
        attend(q[:, :0], k_cache, v_cache, **options)  # Raises for a bad option before anything is written.
        positions = lengths.unsqueeze(1) + torch.arange(max(q.size(1), k.size(1)), device=q.device)
        k_positions, q_positions = positions[:, : k.size(1)], positions[:, : q.size(1)]
        if rotary_cos is not None or rotary_sin is not None:
            cos, sin = _rotary_tables(rotary_cos, rotary_sin, capacity, q.size(3))
            is_ordered = causal or options["window"] != (None, None)
            q = rotated(q, cos, sin, q_positions if is_ordered else q_positions[:, :1], rotary_interleaved)
            k = rotated(k, cos, sin, k_positions, rotary_interleaved)
        is_written = _append(k_cache, v_cache, k, v, table, k_positions)
        options["kv_lengths"] = torch.where(is_written, lengths + k.size(1), -1)  # A bad length gives NaN.
    elif any(x is not None for x in (k, v, rotary_cos, rotary_sin)):
        missing = "k" if k is None else "v" if v is None else "cache_seqlens"
        raise ValueError(f"{_CACHED}: {missing} is None, expected k, v and cache_seqlens to append or to rotate")

    out, lse = attend_with_slopes(q, k_cache, v_cache, slopes, **options)
    return (out, lse) if return_softmax_lse else out


def _score_options(
    caller: str, scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float
) -> dict[str, Any]:
    window = window_of(caller, window_size)
    return {"scale": scale, "causal": causal, "window": window, "softcap": None if softcap <= 0 else softcap}


def _trainable(caller: str, q: Tensor, k: Tensor, v: Tensor, p: float, return_attn_probs: bool, **options: Any) -> Any:
    if not 0 <= p < 1:
        raise ValueError(f"{caller}: dropout_p is {p}, expected at least 0 and less than 1")
    if return_attn_probs and p > 0:  # Without dropout, FlashAttention returns no weights either.
        raise ValueError(f"{caller}: return_attn_probs is set, expected False with dropout: no weights are stored")
    out, lse = attend_with_slopes(q, k, v, dropout=draw_dropout(p, q), **options)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


def _refuse_gradients(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{_CACHED}: {name} requires a gradient, expected torch.no_grad(): there is no backward")


def _integers(name: str, tensor: Tensor, q: Tensor, *row: str) -> Tensor:
    require_shape(_CACHED, (q.size(0), *row), **{name: tensor})
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{_CACHED}: {name} has type {tensor.dtype}, expected int32 or int64")
    return tensor.to(q.device)


def _page_table(q: Tensor, cache: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor | None:
    """An item's row of the cache is a single page. None stands for the first rows in order."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError(f"{_CACHED}: cache_batch_idx is given, expected None with a block_table")
        return _integers("block_table", block_table, q, "pages")
    if cache_batch_idx is not None:
        return _integers("cache_batch_idx", cache_batch_idx, q).unsqueeze(1)
    if cache.size(0) < q.size(0):
        raise ValueError(f"{_CACHED}: k_cache has {cache.size(0)} items, expected at least q's {q.size(0)}")
    return None


def _check_new_tokens(q: Tensor, **pairs: tuple[Tensor, Tensor]) -> None:
    count: int | str = "tokens"
    for name, (tokens, cache) in pairs.items():
        require_shape(_CACHED, (q.size(0), count, *cache.shape[2:]), **{name: tokens})
        if (tokens.dtype, tokens.device) != (cache.dtype, cache.device):
            raise TypeError(
                f"{_CACHED}: {name} is {tokens.dtype} on {tokens.device}, expected {cache.dtype} on {cache.device}"
            )
        count = tokens.size(1)


def _rotary_tables(cos: Any, sin: Any, capacity: int, channels: int) -> tuple[Tensor, Tensor]:
    require_shape(_CACHED, ("positions", "pairs"), rotary_cos=cos)
    require_shape(_CACHED, cos.shape, rotary_sin=sin)
    if cos.size(0) < capacity or 2 * cos.size(1) > channels:
        raise ValueError(
            f"{_CACHED}: rotary_cos has shape {tuple(cos.shape)}, expected at least the cache's {capacity} positions, "
            f"and at most {channels // 2} pairs"
        )
    return cos, sin


def _append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, table: Tensor | None, positions: Tensor) -> Tensor:
    """Return which items had room for their tokens. Only on the host is it an error if one has none."""
    if table is None:
        table = torch.arange(k.size(0), device=k.device).unsqueeze(1)
    if 0 in (*k_cache.shape[:2], *table.shape):
        raise ValueError(f"{_CACHED}: k_cache or its table is empty, expected room for k")
    slots = Slots(k_cache, table, positions)
    if k.is_cpu and not torch.compiler.is_compiling() and not slots.is_valid.all():
        item = int(slots.is_valid.byte().argmin())
        raise ValueError(
            f"{_CACHED}: cache_seqlens[{item}] is {int(positions[item, 0])}, expected room for {k.size(1)} more tokens "
            "in the item's row of the cache, which block_table or cache_batch_idx must place inside k_cache"
        )
    slots.write((k_cache, k), (v_cache, v))
    return slots.is_valid
