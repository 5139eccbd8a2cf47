"""PyTorch's attention on sequences of varying lengths."""

from typing import TYPE_CHECKING

from torch import Tensor

from seqkern._packed.attention import packed_attention

if TYPE_CHECKING:
    from torch.nn.attention.varlen import AuxRequest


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
    """
    if block_table is not None:
        raise ValueError("varlen_attn: block_table is given, expected None: paged keys are not supported")
    # One split asks for bits that do not depend on the other sequences, which the CPU always gives.
    if num_splits not in (None, 0) and not (num_splits == 1 and query.is_cpu):
        raise ValueError(f"varlen_attn: num_splits is {num_splits}, expected None, or 1 on the CPU")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() != 3:
            raise ValueError(f"varlen_attn: {name} has shape {tuple(tensor.shape)}, expected (tokens, heads, channels)")
    if not enable_gqa and query.size(1) != key.size(1):
        raise ValueError(
            f"varlen_attn: key has {key.size(1)} heads, expected query's {query.size(1)} or enable_gqa=True"
        )
    if cu_seq_k is None and key.size(0) != query.size(0):
        raise ValueError("varlen_attn: cu_seq_k is None, expected the keys' starts, as they are not the queries'")
    if scale is not None and not scale > 0:
        raise ValueError(f"varlen_attn: scale is {scale}, expected a positive number")
    if len(window_size) != 2 or min(window_size) < -1:
        raise ValueError(f"varlen_attn: window_size is {window_size}, expected (left, right), with -1 for no limit")

    out, lse = packed_attention(
        *(tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value)),
        q_starts=cu_seq_q,
        kv_starts=cu_seq_q if cu_seq_k is None else cu_seq_k,
        kv_lengths=seqused_k,
        scale=scale,
        window=tuple(None if side == -1 else side for side in window_size),
    )
    out = out.squeeze(0).transpose(0, 1)
    return (out, lse.squeeze(0)) if return_aux is not None and return_aux.lse else out
