"""Tells whether a call holds packed documents: where a mask is prepared, and again in a layer, which may know more."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from seqkern._torch.private import assert_async
from seqkern.transformers._band_mask import BandMask
from seqkern.transformers._documents import numbers_from_positions, starts_from_numbers, starts_of_last_rows

# Inductor pastes an assertion's message into C++ as it is, so the name has no quotes here.
PREFIX = "attn_implementation=seqkern"
# The keyword by which a stack tells its layers each token's document.
NUMBERS = "seqkern_document_numbers"
# The keyword by which it tells them that it counts the positions itself, which traced code cannot see from them.
UNPACKED = "seqkern_is_unpacked"


def find_documents(
    position_ids: Any, is_real: Tensor | None, batch: int, queries: int, keys: int, q_offset: int | Tensor
) -> Tensor | None:
    """Number the documents of a forward, if it may have several. Tokens that follow a cache's continue its text."""
    is_per_token = isinstance(position_ids, Tensor) and position_ids.dim() == 2 and position_ids.size(1) == queries
    if not (is_per_token and queries > 1 and position_ids.size(0) in (1, batch)):
        return None
    if is_real is not None and (is_real.shape[:-1] != (batch,) or is_real.size(1) < queries):
        return None
    if not (isinstance(q_offset, Tensor) and is_tracing(q_offset)) and q_offset != 0:
        return None
    numbers = numbers_from_positions(position_ids.expand(batch, -1), None if is_real is None else is_real[:, :queries])
    if not is_tracing(numbers):
        return numbers if numbers.any() else None
    if is_real is None and keys == queries:
        return numbers
    # These documents may need a square mask, and every such call would pay for it, packed or not.
    assert_async(
        ((numbers == 0) | (q_offset != 0)).all(),
        f"{PREFIX}: position_ids restart in compiled code, expected no attention_mask and no static cache with them",
    )
    return None


def _may_see_another_text(layer: torch.nn.Module, options: dict[str, Any], queries: int, keys: int) -> bool:
    """Tell a layer whose keys the queries' positions may say nothing about."""
    if options.get("causal") or options.get("window", (None, None))[1] == 0:
        return False
    owners = layer, getattr(layer, "config", None)
    is_marked = any(getattr(owner, "is_decoder", False) for owner in owners)
    return (
        queries != keys or is_marked or getattr(layer, "is_cross_attention", False) or "Cross" in type(layer).__name__
    )


def with_documents(
    layer: torch.nn.Module,
    options: dict[str, Any],
    mask: Tensor | None,
    keywords: dict[str, Any],
    batch: int,
    queries: int,
    keys: int,
) -> dict[str, Any]:
    """Give a layer's options `q_starts` and `kv_starts`, if its mask or its keywords mark documents."""
    q_starts: Any = keywords.get("cu_seq_lens_q")
    kv_starts: Any = q_starts if keywords.get("cu_seq_lens_k") is None else keywords["cu_seq_lens_k"]
    has_boundaries = q_starts is not None and len(q_starts) > 2
    if keywords.get(UNPACKED) and not has_boundaries:
        return {**options, "kv_starts": None}
    if (starts := options.get("kv_starts")) is not None:
        if has_boundaries and batch > 1:
            _require_end("cu_seq_lens_k", kv_starts, batch * keys)
        if _is_square(options["mask"]) and (not has_boundaries or _are_among(kv_starts, starts)):
            return {**options, "kv_starts": None}  # The mask that all layers share has the documents.
        if has_boundaries:
            starts = torch.cat([starts, kv_starts.to(starts)]).sort().values
        q_starts = starts_of_last_rows(starts, queries, keys)
        if _is_square(options["mask"]):
            return {**options, "q_starts": q_starts, "kv_starts": starts}
        return _instead_of_padding(options, q_starts, starts)
    if has_boundaries:
        # Boundaries that stop short may be another layer's, or skip the padding. One row's mask leaves no such doubt.
        if not (batch == 1 and mask is not None and (queries == keys or _is_square(options["mask"]))):
            _require_end("cu_seq_lens_q", q_starts, batch * queries)
            _require_end("cu_seq_lens_k", kv_starts, batch * keys)
        return {**options, "q_starts": q_starts, "kv_starts": kv_starts}
    numbers, positions = keywords.get(NUMBERS), keywords.get("position_ids")
    if (numbers is None and positions is None) or _may_see_another_text(layer, options, queries, keys):
        return options
    if numbers is None and queries == keys and _may_lack_documents(mask, options):
        numbers = find_documents(positions, _real_tokens(options, keys), batch, queries, keys, 0)
    if numbers is None or (queries != keys and _is_square(options["mask"])):  # Such a mask was made for the documents.
        return options
    if queries != keys or numbers.shape != (batch, keys):
        assert_async(
            (numbers == 0).all(),
            f"{PREFIX}: position_ids restart, expected a layer with one key for each, and so no static cache",
        )
        return options
    is_only_padding = options["mask"] is None or ("window" in options and not _is_square(options["mask"]))
    if is_only_padding and (starts := starts_from_numbers(numbers, _real_tokens(options, keys))) is not None:
        return _instead_of_padding(options, starts, starts)
    starts = starts_from_numbers(numbers, None)
    return {**options, "q_starts": starts, "kv_starts": starts}


def _instead_of_padding(options: dict[str, Any], q_starts: Tensor, kv_starts: Tensor) -> dict[str, Any]:
    return {**options, "mask": None, "kv_lengths": None, "q_starts": q_starts, "kv_starts": kv_starts}


def _require_end(name: str, starts: Any, tokens: int) -> None:
    message = f"{PREFIX}: {name} does not end with the layer's last token, expected boundaries that cover the batch"
    assert_async(starts[-1] == tokens, message)


def _are_among(boundaries: Tensor, starts: Tensor) -> bool:
    return not is_tracing(starts) and bool((boundaries.to(starts).unsqueeze(1) == starts).any(1).all())


def _is_square(mask: Tensor | None) -> bool:
    return mask is not None and mask.size(-2) > 1


def _may_lack_documents(mask: Tensor | None, options: dict[str, Any]) -> bool:
    """Decoders make their masks from the positions, but image encoders only pass them on. A caller's mask is final."""
    if not isinstance(mask, BandMask):
        return mask is None
    if mask.window is None:  # A checkpoint has offloaded it.
        return True
    return "window" in options and mask.window[1] != 0 and not _is_square(options["mask"])


def _real_tokens(options: dict[str, Any], tokens: int) -> Tensor | None:
    visible, lengths = options["mask"], options.get("kv_lengths")
    if lengths is not None:
        return torch.arange(tokens, device=lengths.device) < lengths.unsqueeze(1)  # type: ignore[no-any-return]
    if visible is None:
        return None
    return visible[:, 0].diagonal(0, 1, 2) == 0 if _is_square(visible) else visible[:, 0, 0]  # type: ignore[no-any-return]
