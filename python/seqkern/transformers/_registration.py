"""Registers our name with transformers, and has a model that is given it say at once whether it will be used.

transformers accepts a registered name for any model and has no hook to check it, so three of its methods are wrapped.
So is the function that prepares a mask, which alone sees every model's positions. They do nothing more for other names.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from seqkern.transformers._attention import attention_forward
from seqkern.transformers._batching import allow_batching
from seqkern.transformers._masks import make_mask
from seqkern.transformers._own_attention import uses_interface, warn_of_own_attention, why_unused
from seqkern.transformers._packing import find_documents
from seqkern.transformers._stacks import watch_stacks
from seqkern.transformers._vision import pack_images

NAME = "seqkern"
_prepare_stock_mask: Any = masking_utils._preprocess_mask_arguments
# In transformers 5.17 they count from the row's first real token.
CHUNKS_FOLLOW_DOCUMENTS = hasattr(masking_utils, "remap_positions_for_packed_sequence")


def register() -> None:
    """Make `attn_implementation=NAME` known."""
    AttentionInterface.register(NAME, attention_forward)
    # Without a mask function of its own, an implementation is given no mask at all.
    AttentionMaskInterface.register(NAME, make_mask)
    _run_before("get_correct_attn_implementation", _extend_layer_tables)
    _run_before("post_init", _check_new_model)
    _run_before("set_attn_implementation", _check_switch)
    masking_utils._preprocess_mask_arguments = _prepare_mask
    allow_batching(NAME)


def _prepare_mask(*arguments: Any, **keywords: Any) -> Any:
    """Look for packed documents also beside a cache or an attention_mask, where transformers does not."""
    results = _prepare_stock_mask(*arguments, **keywords)
    is_ready, is_real, numbers, queries, keys, q_offset, _ = results
    if keywords or is_ready or numbers is not None:  # The models that call it by keyword want only the sizes.
        return results
    config, inputs_embeds, _, cache, position_ids = arguments[:5]
    # Without a cache, keys that are not the queries' are another text's or a learned prefix.
    if config._attn_implementation != NAME or (cache is None and (is_real is None or keys != queries)):
        return results
    numbers = find_documents(position_ids, is_real, inputs_embeds.size(0), queries, keys, q_offset)
    if numbers is not None and is_real is not None and CHUNKS_FOLLOW_DOCUMENTS:
        # Leading padding becomes a document. Chunks, which count from each document's start, would be moved by it.
        has_begun = is_real.cumsum(1) > 0
        numbers, is_real = numbers + (has_begun[:, :queries] & ~is_real[:, :1]), is_real | ~has_begun
    return is_ready, is_real, numbers, *results[3:]


def _run_before(name: str, hook: Callable[..., None]) -> None:
    method = getattr(PreTrainedModel, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(PreTrainedModel, name, wrapper)


def _extend_layer_tables(model: PreTrainedModel, requested_attention: str | None, *_: Any, **__: Any) -> None:
    """Let a model be built that picks some layers, such as SAM's image encoder, from a table of classes by name."""
    if requested_attention != NAME:
        return
    for kind in type(model).__mro__:
        if kind.__module__.startswith("transformers.models."):
            for name, table in vars(sys.modules[kind.__module__]).items():
                if name.endswith("ATTENTION_CLASSES") and "eager" in table:
                    table.setdefault(NAME, table.get("sdpa", table["eager"]))


def _check_new_model(model: PreTrainedModel) -> None:
    models = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    _check(model, [part for part in models if part.config._attn_implementation == NAME])


def _check_switch(model: PreTrainedModel, attn_implementation: Any, *_: Any, **__: Any) -> None:
    names = attn_implementation.values() if isinstance(attn_implementation, dict) else [attn_implementation]
    _check(model, [model] if NAME in names else [])


def _check(model: PreTrainedModel, named: list[PreTrainedModel]) -> None:
    """Refuse a model if no part that has our name would call us, or else warn of the layers that will not."""
    if not named or _is_being_built_as_a_part(model):
        return
    if not any(map(uses_interface, named)):
        raise RuntimeError(
            f'attn_implementation="{NAME}": {why_unused(named[0])} (for Longformer, LED or a CTC loss, load the model '
            "without it and call seqkern.transformers.patch)"
        )
    warn_of_own_attention(model)
    pack_images(model, NAME)
    watch_stacks(model, NAME)


def _is_being_built_as_a_part(model: PreTrainedModel) -> bool:
    """A part, such as a convolutional backbone, inherits the name. The whole answers for it."""
    owners = (
        frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__"
    )
    return any(isinstance(owner, PreTrainedModel) and owner is not model for owner in owners)
