"""A step of transformers' continuous batching, as attention on its paged cache.

transformers describes a step of pure decoding by a block table, and any other by the slots to write and to read. Each
is turned into the other once for all layers, on the device, so that a captured graph serves any lengths. The cache is
then asked only to write. Sliding layers keep a ring, which a step may overwrite, so they are still gathered.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqkern._attention import attention
from seqkern._torch.compiler import never_traced
from seqkern.transformers._packing import PREFIX

STEP = "seqkern_step"
_FULL = "full_attention"
# These compute their keys or values from what the cache returns, as do the models with latent attention.
_REWORKING = ("diffllama", "jetmoe")


def can_read_in_place(config: Any) -> bool:
    """Tell whether a model's layers attend to the very tensors that they have cached."""
    is_derived = getattr(config, "kv_lora_rank", None) or getattr(config, "num_kv_shared_layers", None)
    return not is_derived and config.model_type not in _REWORKING


class _Group(NamedTuple):
    """Layers that have the same slots."""

    window: int | None
    trash: int


class _CacheOfGroups:
    """The cache of transformers 5.17."""

    def __init__(self, cache: Any) -> None:
        self.cache, self.page_size = cache, cache.block_size
        windows = [getattr(each, "sliding_window", None) for each in cache.group_cache_managers]
        self.groups = [_Group(window, cache.write_trash_index) for window in windows]

    def group_of(self, layer: int) -> int:
        return int(self.cache.layer_index_to_group_indices[layer][0])

    def pools(self, layer: int) -> list[Tensor]:
        place = self.cache.layer_index_to_group_indices[layer][1]
        return [x[place].unflatten(0, (-1, self.page_size)) for x in (self.cache.key_cache, self.cache.value_cache)]


class _CacheOfAllocators:
    """The later cache."""

    def __init__(self, cache: Any) -> None:
        self.allocators, allocators = cache.layer_to_allocator, list(cache.cache_allocators.values())
        self.page_size = allocators[0].tokens_per_page
        self.groups = [_Group(getattr(each, "sliding_window", None), each.write_trash_index) for each in allocators]

    def group_of(self, layer: int) -> int:
        return int(self.allocators[layer].index)

    def pools(self, layer: int) -> list[Tensor]:
        return list(self.allocators[layer].get_cache_for_block_table(layer))


class Step:
    """Made from the keywords of one forward. `keywords` has those that the model is to be called with instead."""

    def __init__(self, batch: dict[str, Any]) -> None:
        cache = batch["cache"]
        self._cache = _CacheOfAllocators(cache) if hasattr(cache, "cache_allocators") else _CacheOfGroups(cache)
        self._q_starts, self._is_decoding = batch["cu_seq_lens_q"], batch["block_table"] is not None
        self._is_before_5_19 = "max_seqlen_k" in batch
        self._keys: list[dict[str, Any]] = []
        reads, writes, size = list(batch["read_index"]), list(batch["write_index"]), self._cache.page_size
        for index, group in enumerate(self._cache.groups):
            kind = _FULL if group.window is None else "sliding_attention"
            starts = _of_kind(batch["cu_seq_lens_k"], kind)
            if self._is_decoding:
                pages, lengths = batch["block_table"][index], starts.diff()
                writes[index] = _last_slots(pages, lengths, size, group.trash)
            elif kind == _FULL and reads[index].numel() and can_read_in_place(cache.config):
                longest = _of_kind(batch["max_seqlen_k" if self._is_before_5_19 else "max_length_k"], kind)
                pages, lengths = _pages_of(reads[index], starts, longest, size), starts.diff()
            else:  # The layer's own tensors are all its keys, or the cache gathers them.
                self._keys.append({"kv_starts": starts, "window": group.window and (group.window - 1, 0)})
                continue
            reads[index] = reads[index][:0]
            self._keys.append({"pages": pages, "kv_lengths": lengths})
        self.keywords = batch | {"read_index": reads, "write_index": writes, "block_table": None}
        # Any mask of rank 4 counts as ready, which keeps the model from making one.
        self.keywords["attention_mask"] = self._q_starts.new_empty((1, 1, 0, 0), dtype=torch.bool)

    @never_traced  # The compiler mishandles the many views of one cache.
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, cache: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Return (out, lse). A layer that passes its `cache` has not stored its tokens yet."""
        if cache is not None and self._is_before_5_19:
            stored = cache.update(key, value, layer, self.keywords["read_index"], self.keywords["write_index"])
            key, value = (x.transpose(0, 1).unsqueeze(0) for x in stored)
        elif cache is not None:
            key, value = cache.update(key, value, layer, dict(self.keywords))
        options.update(self._keys[self._cache.group_of(layer)], causal=True, return_lse=True)
        if "pages" in options:
            key, value = map(_instead_of, (key, value), self._cache.pools(layer))
        if self._is_decoding:  # As a batch, so that the host knows that each sequence has one query.
            out, lse = attention(query.transpose(0, 2), key, value, **options)
            return out.transpose(0, 2), lse.transpose(0, 2)
        out, lse = attention(query, key, value, q_starts=self._q_starts, **options)
        return out, lse


def _of_kind(values: Any, kind: str) -> Any:
    return values[kind] if isinstance(values, dict) else values


def _last_slots(pages: Tensor, lengths: Tensor, size: int, trash: int) -> Tensor:
    """Find each sequence's newest token. The sequences that pad a batch have none."""
    last = (lengths.long() - 1).clamp(min=0)
    slots = pages.gather(1, (last // size).unsqueeze(1)).squeeze(1).long() * size + last % size
    return torch.where(lengths > 0, slots, trash)


def _pages_of(slots: Tensor, starts: Tensor, longest: int, size: int) -> Tensor:
    """Make a table from the slots of all keys. Entries past a sequence's end are never read."""
    firsts = starts[:-1, None] + torch.arange(0, longest, size, device=slots.device)
    return (slots[firsts.clamp(max=slots.size(0) - 1)] // size).int()


def _instead_of(tokens: Tensor, pool: Tensor) -> Tensor:
    if (tokens.size(1), tokens.size(3)) != pool.shape[2:]:
        raise RuntimeError(
            f"{PREFIX}: the layer attends to {tokens.size(1)} heads of {tokens.size(3)} channels, expected the "
            f"{pool.size(2)} of {pool.size(3)} that it has cached"
        )
    return pool.transpose(1, 2)
