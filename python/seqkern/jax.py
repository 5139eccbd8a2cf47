"""Attention with the arguments and conventions of Flax and `jax.nn`. docs/jax.md lists the differences."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from seqkern._block_mask import BlockMask
from seqkern._dropout import Dropout
from seqkern._jax.attention import attention
from seqkern._tables import ATTENTION

__all__ = ["dot_product_attention"]

_NAME = "dot_product_attention"
_attention = replace(attention, tokens_first=True)


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | BlockMask | None = None,
    *,
    is_causal: bool = False,
    dropout_rate: float = 0.0,
    dropout_rng: Any = None,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> jax.Array:
    """Compute attention on arrays that have their tokens before their heads, as the `attention_fn` of a Flax layer.

    Args:
        query: (..., Tq, Hq, D).
        key: (..., Tk, Hkv, D), where Hkv divides Hq.
        value: (..., Tk, Hkv, Dv).
        bias: Broadcasts to (..., Hq, Tq, Tk), and is added to the scores.
        mask: Broadcasts likewise, and hides the keys where it is zero or False. Without a bias it may be a BlockMask.
        is_causal: Query i sees the keys up to key i, unless `q_offset` says otherwise.
        dropout_rate: Applies to the weights.
        dropout_rng: A random key.
        broadcast_dropout: Must be False for a dropout, as each item and head gets a mask of its own.
        deterministic: Turns dropout off.
        dtype: What the three inputs are converted to. The default is their common type.
        precision: Has no effect, as products always have full precision.
        module: Must be None, as there are no weights to sow.
        qk_attn_weights_einsum: Must be None.
        attn_weights_value_einsum: Must be None.
        **options: Those of `seqkern.attention`, such as `scale`, `window`, `softcap` and `kv_lengths`.

    Returns:
        The result, (..., Tq, Hq, Dv).
    """
    if module is not None or qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError(f"{_NAME}: sow_weights or an einsum is given, expected neither: the weights never exist")
    if unknown := options.keys() - set(ATTENTION.names):
        raise TypeError(f"{_NAME}: {min(unknown)} is unknown, expected an option among {ATTENTION.names}")
    batch = query.shape[:-3]
    for name, array in (("query", query), ("key", key), ("value", value)):
        if array.ndim < 3 or array.shape[:-3] != batch:
            raise ValueError(f"{_NAME}: {name} has shape {array.shape}, expected {batch} + (tokens, heads, channels)")
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    q, k, v = (x.astype(dtype).reshape(math.prod(batch), *x.shape[-3:]).swapaxes(1, 2) for x in (query, key, value))
    if is_causal:
        options = {"causal": True, "q_offset": 0, **options}
    if dropout_rate and not deterministic:
        if broadcast_dropout:
            raise ValueError(f"{_NAME}: broadcast_dropout is True, expected False: each item and head has its own mask")
        if dropout_rng is None:
            raise ValueError(f"{_NAME}: dropout_rng is None, expected a random key, or deterministic=True")
        options["dropout"] = Dropout(dropout_rate, dropout_rng)
    if isinstance(mask, BlockMask):
        if bias is not None:
            raise ValueError(f"{_NAME}: bias is given with a BlockMask, expected one of them, or a distance_bias")
        options |= {"mask": _one_mask(None, mask.visible, batch, q.dtype), "mask_block": mask.size}
    else:
        options["mask"] = _one_mask(bias, mask, batch, q.dtype)
    out: jax.Array = _attention(q, k, v, ATTENTION.make(**options), False, None)
    return out.swapaxes(1, 2).reshape(*query.shape[:-1], value.shape[-1])


def _one_mask(bias: Any, mask: Any, batch: tuple[int, ...], dtype: Any) -> Any:
    """Combine the two, with at most one batch axis."""
    if bias is not None:
        bias = bias if bias.dtype == dtype else bias.astype(jnp.promote_types(dtype, jnp.float32))
        mask = bias if mask is None else jnp.where(mask, bias, -jnp.inf)
    elif mask is not None:
        mask = mask.astype(bool)
    if mask is None or mask.ndim <= 3:
        return mask
    if math.prod(mask.shape[:-3]) != 1:
        mask = jnp.broadcast_to(mask, (*batch, *mask.shape[-3:]))
    return jax.lax.collapse(mask, 0, mask.ndim - 3)
