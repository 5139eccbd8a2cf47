"""Has the encoders that pack their images for "flash_attention_2", such as Qwen2-VL's, do so for us too.

They ask a function whether that implementation is in use, and otherwise call attention once for each image or make a
square mask. The function is replaced in their files, where it decides nothing else.
"""

import functools
import inspect
import sys
from types import FunctionType
from typing import Any

import torch
from transformers.utils.generic import is_flash_attention_requested

_QUESTION = is_flash_attention_requested.__name__
_packing_configs: set[tuple[type, str]] = set()


def pack_images(model: torch.nn.Module, implementation: str) -> None:
    """Answer yes for the layers of a model that then pass `cu_seq_lens_q`, while they have that implementation."""
    for layer in model.modules():
        if type(layer) in _packing_layers(type(layer).__module__):
            _packing_configs.add((type(layer.config), implementation))
            setattr(sys.modules[type(layer).__module__], _QUESTION, _is_packing_requested)


def _is_packing_requested(config: Any = None, *others: Any, **keywords: Any) -> bool:
    is_ours = config is not None and (type(config), config._attn_implementation) in _packing_configs
    return is_ours or is_flash_attention_requested(config, *others, **keywords)


@functools.cache
def _packing_layers(file: str) -> tuple[type, ...]:
    """List the layers of a file that ask in order to pack, or none if any code but a constructor asks for more."""
    if not file.startswith("transformers.models.") or not hasattr(sys.modules[file], _QUESTION):
        return ()
    own = [value for value in vars(sys.modules[file]).values() if getattr(value, "__module__", None) == file]
    functions: list[tuple[type | None, Any]] = [(None, value) for value in own]
    functions += [(kind, value) for kind in own if isinstance(kind, type) for value in vars(kind).values()]
    codes = [(kind, inspect.unwrap(value).__code__) for kind, value in functions if isinstance(value, FunctionType)]
    askers = [(kind, code) for kind, code in codes if _QUESTION in code.co_names and code.co_name != "__init__"]
    layers = tuple(kind for kind, code in askers if kind is not None and "cu_seq_lens_q" in repr(code.co_consts))
    return layers if len(layers) == len(askers) else ()
