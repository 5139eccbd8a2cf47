"""Looks for packed documents where a stack of layers is called, as many tell neither their masks nor their layers.

Attention keeps the documents apart. A stack in which anything else would join them refuses them.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.utils.import_utils import is_tracing

from seqkern._torch.private import assert_async
from seqkern.transformers._documents import starts_from_numbers
from seqkern.transformers._interception import intercept
from seqkern.transformers._own_attention import looks_up_attention
from seqkern.transformers._packing import NUMBERS, PREFIX, UNPACKED, find_documents


def watch_stacks(model: nn.Module, implementation: str) -> None:
    """Watch the innermost models that take tokens and their positions, for as long as they have that implementation."""
    for part in filter(_takes_positions, model.modules()):
        stacks = list(filter(_is_stack, part.modules()))
        texts = [stack for stack in stacks if "input_ids" in _parameters(stack)]
        # A model around a stack that refuses may hand it ready masks, which hide the padding, and so is watched too.
        stack = part if stacks == [part] else next((stack for stack in texts if _mixers_of(stack)), None)
        if stack is not None:
            intercept(part, _Watch(part, stack, implementation).keywords_for)


class _Watch:
    def __init__(self, model: nn.Module, stack: Any, implementation: str) -> None:
        self.implementation, self.config = implementation, stack.config
        self.mixers = " and ".join(_mixers_of(stack))
        # Where it is given no positions, a stack of another author's may derive some that restart.
        self.counts_positions = model is stack and type(stack).forward.__module__.startswith("transformers.models.")
        # An indexer chooses its keys before attention is called, and knows documents only by `cu_seq_lens_q`.
        self.has_indexer = any(type(layer).__name__.endswith("Indexer") for layer in _own_layers(stack)) and hasattr(
            sys.modules[type(stack).__module__], "create_compression_mask"
        )

    def keywords_for(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return what tells the layers of the documents in a call with these arguments, or raise."""
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if self.config._attn_implementation != self.implementation or not isinstance(tokens, Tensor):
            return {}
        if (boundaries := given.get("cu_seq_lens_q")) is not None and len(boundaries) > 2:
            if len(boundaries) > len(tokens) + 1 and (why := self._why_not(tokens)):
                raise RuntimeError(f"{PREFIX}: cu_seq_lens_q marks packed documents, {why}")
            return {}
        positions: Any = given.get("position_ids")
        if positions is None:
            return {UNPACKED: True} if self.counts_positions and torch.compiler.is_compiling() else {}
        # The text's positions may come before the three of a multimodal rotary model, which tells only its masks.
        has_four = isinstance(positions, Tensor) and positions.dim() == 3 and len(positions) == 4
        if has_four and (self.mixers or self.has_indexer):
            positions = positions[0]
        numbers, is_real = _documents_of(positions, given, tokens)
        if numbers is None:
            return {}
        why = self._why_not(tokens)
        if self.has_indexer and not why:
            if is_tracing(numbers):
                why = "which compiled code cannot show to an indexer, expected cu_seq_lens_q with them"
            elif (starts := starts_from_numbers(numbers, is_real)) is None:
                why = "with padding inside one, which an indexer cannot skip, expected padding around them"
            else:
                return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
        if not why:
            return {NUMBERS: numbers}
        message = f"{PREFIX}: position_ids restart, and so mark packed documents, {why}"
        if not is_tracing(numbers):  # On a GPU, a failed assertion would end the process's use of it.
            raise RuntimeError(message)
        assert_async((numbers == 0).all(), message)
        return {}

    def _why_not(self, tokens: Tensor) -> str | None:
        if self.mixers:
            return f"which {self.mixers} would let see each other, expected one document in each row"
        if self.has_indexer and len(tokens) > 1:
            return "which an indexer keeps apart only in one row, expected a batch of 1"
        return None


def _documents_of(positions: Any, given: dict[str, Any], tokens: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return each token's document, if there may be several, and whether it is real, if there is a mask."""
    mask = given.get("attention_mask")
    # A mask that is ready is final, and does not tell which positions are those of padding.
    is_ready = mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)
    if is_ready or not isinstance(positions, Tensor) or tokens.dim() < 2 or tokens.size(1) < 2:
        return None, None
    cache = next((value for value in given.values() if isinstance(value, Cache)), None)
    batch, count = tokens.shape[:2]
    is_real = None if mask is None else mask.to(positions.device, torch.bool)
    numbers = find_documents(positions, is_real, batch, count, count, 0 if cache is None else cache.get_seq_length())
    return numbers, None if is_real is None else is_real[:, :count]


def _parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def _takes_positions(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and "position_ids" in _parameters(module)


def _is_stack(module: nn.Module) -> bool:
    if not (_takes_positions(module) and any(each.kind == each.VAR_KEYWORD for each in _parameters(module).values())):
        return False
    kinds: set[type] = {type(layer) for layer in _own_layers(module)}
    return any(map(looks_up_attention, kinds))


def _mixers_of(stack: nn.Module) -> list[str]:
    return sorted({type(layer).__name__ for layer in _own_layers(stack) if _mixes_tokens(layer)})


def _own_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Leave out the models within, such as an encoder of sounds, whose tokens are others."""
    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_layers(child)


def _mixes_tokens(layer: nn.Module) -> bool:
    """Tell a convolution or a recurrence along the tokens. Nearly every recurrence has a convolution before it."""
    if any(isinstance(child, nn.Conv1d) and child.kernel_size != (1,) for child in layer.children()):
        return True
    is_named = type(layer).__name__.endswith(("LightningAttention", "Compressor"))
    return is_named or isinstance(layer, nn.RNNBase) or bool(getattr(layer, "trigram_input", False))
