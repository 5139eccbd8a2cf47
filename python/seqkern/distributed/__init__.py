"""Attention on sequences that are sharded over the ranks of a torch.distributed group. See docs/distributed.md."""

from seqkern.distributed._attention import attention
from seqkern.distributed._longformer import longformer_attention
from seqkern.distributed._sharding import gather, shard

__all__ = ["attention", "gather", "longformer_attention", "shard"]
