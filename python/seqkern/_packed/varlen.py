"""PyTorch's attention on sequences of varying lengths."""

from typing import TYPE_CHECKING

from torch import Tensor

from seqkern._packed.flash import POOL, TOKENS, attend, is_batch_invariant, require_shape, window_of

if TYPE_CHECKING:
    from torch.nn.attention.varlen import AuxRequest

_NAME = "varlen_attn"


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: "AuxRequest | None" = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `torch.nn.attention.varlen.varlen_attn`, on the CPU too.

    The inputs and the result are (tokens, heads, channels), and lse is (heads, tokens). A window lines each sequence's
    last query up with its last key. The result does not depend on `max_q` and `max_k`, which no kernel here needs.
    With `block_table`, `key` and `value` are (pages, page size, heads, channels), and there is no backward.
    """
    require_shape(_NAME, TOKENS, query=query)
    require_shape(_NAME, TOKENS if block_table is None else POOL, key=key, value=value)
    if not enable_gqa and query.size(1) != key.size(-2):
        raise ValueError(f"{_NAME}: key has {key.size(-2)} heads, expected query's {query.size(1)} or enable_gqa=True")
    if block_table is not None and seqused_k is None:
        raise ValueError(f"{_NAME}: seqused_k is None, expected each sequence's number of keys with a block_table")
    if block_table is None and cu_seq_k is None and key.size(0) != query.size(0):
        raise ValueError(f"{_NAME}: cu_seq_k is None, expected the keys' starts, as they are not the queries'")
    if scale is not None and not scale > 0:
        raise ValueError(f"{_NAME}: scale is {scale}, expected a positive number")

    out, lse = attend(
        query,
        key,
        value,
        q_starts=cu_seq_q,
        kv_starts=cu_seq_k if block_table is None else None,
        pages=block_table,
        kv_lengths=seqused_k,
        scale=scale,
        window=window_of(_NAME, window_size),
        batch_invariant=is_batch_invariant(_NAME, num_splits),
    )
    return (out, lse) if return_aux is not None and return_aux.lse else out
