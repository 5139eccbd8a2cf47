"""The function that transformers calls, once per forward and kind of layer, to make the mask."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers import masking_utils
from transformers.utils.import_utils import is_jit_tracing, is_tracing

from seqkern.transformers._band_mask import BandMask, ExportedMask, Sides
from seqkern.transformers._documents import starts_from_numbers
from seqkern.transformers._sdpa_support import supports_sdpa

_OPEN: Sides = (None, None)
_CAUSAL: Sides = (None, 0)
# In the releases that run these on "sdpa", their own code takes any mask for a boolean one, and "eager" is wrong.
_READ_AS_BOOLEAN = ("gemma4_audio", "nemotron_asr_streaming_encoder")
# The first release whose compiler is known to look into a closure.
_COMPILER_READS_CLOSURES = torch.__version__ >= "2.16"


def make_mask(**arguments: Any) -> Tensor | None:
    """Make the mask that "eager" would, but as a BandMask.

    Boolean masks, and None for a causal one, are right only in the models that expect them, and some do so only under
    the name "sdpa".
    """
    config = arguments.get("config")
    if getattr(config, "model_type", None) in _READ_AS_BOOLEAN and supports_sdpa(type(config)):
        return masking_utils.sdpa_mask(**arguments)
    # An ONNX file holds all the scores anyway, and has no packed sequences.
    if is_jit_tracing() or (_is_run_by_export() and torch.onnx.is_in_onnx_export()):
        return masking_utils.eager_mask(**arguments)
    return _band_mask(arguments, **arguments)


def _is_run_by_export() -> bool:
    return torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()


def _band_mask(
    arguments: dict[str, Any],
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> BandMask | None:
    # The steps on a static cache must neither wait for the device nor change the mask's form, as they are compiled.
    is_static_step = q_length == 1 and not (allow_is_causal_skip or allow_is_bidirectional_skip)
    is_per_item = attention_mask is None or attention_mask.shape[:-1] == (batch_size,)
    pattern, numbers = _without_packing(mask_function)
    window = None
    if is_per_item and not is_static_step:
        window = _window_of(pattern, local_size) or _window_by_flags(**arguments)
    shape: tuple[int, ...] = (batch_size, 1, q_length, kv_length)
    is_real = None if window is None else _real_keys(attention_mask, kv_length, kv_offset)
    kv_lengths = visible = starts = None
    if window is not None and numbers is not None and q_length == kv_length:
        starts = starts_from_numbers(numbers, is_real)
    if window is None or (numbers is not None and starts is None):
        # A causal window or chunk, with nothing laid over it. If it holds all keys, it needs no mask.
        is_local = allow_is_causal_skip and local_size is not None and not allow_is_bidirectional_skip
        window = _CAUSAL if is_local else _OPEN
        # Documents have no entries for the rest of a static cache.
        known = kv_length if numbers is None else q_length
        visible = masking_utils.sdpa_mask(**{**arguments, "allow_is_causal_skip": is_local, "kv_length": known})
        if visible is not None:
            visible = visible if known == kv_length else torch.nn.functional.pad(visible, (0, kv_length - known))
            shape, visible = tuple(visible.shape), visible.bool()
        if numbers is not None and q_length == kv_length > 1:  # So that no layer makes a mask of its own for them.
            starts = starts_from_numbers(numbers, None)
    elif is_real is not None:
        kv_lengths, visible = _lengths_or_mask(is_real, q_length)
    is_unpadded = kv_lengths is None and visible is None
    holds_all_keys = local_size is None or statically_known_true(kv_length < local_size)
    if allow_is_bidirectional_skip and is_unpadded and holds_all_keys:
        return None

    offset: Any = None if window == _OPEN else q_offset - kv_offset  # A copy: a static cache advances its tensor.
    if offset is not None and not isinstance(offset, Tensor):
        offset = None if offset == kv_length - q_length else torch.full((), offset, dtype=torch.long, device=device)
    hidden_score = torch.full((), torch.finfo(dtype).min, dtype=dtype, device=device)
    kind = ExportedMask if _is_run_by_export() else BandMask
    return kind(shape, window, hidden_score, offset, kv_lengths, visible, starts)


def _real_keys(attention_mask: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is None:
        return None
    return (padding if padding.size(1) == kv_length else padding[:, kv_offset : kv_offset + kv_length]).bool()


def _without_packing(mask_function: Callable[..., Any]) -> tuple[Callable[..., Any], Tensor | None]:
    """Take apart the function that transformers makes for packed documents: a pattern, and each token's document."""
    if not (_can_read_closures() and _is_made_by(mask_function, "and_masks")):
        return mask_function, None
    (parts,) = _captured(mask_function)
    if len(parts) != 2 or not _is_made_by(parts[1], "packed_sequence_mask_function"):
        return mask_function, None
    # It counts each document's positions from its start, which changes none of the stock patterns.
    is_remapped = _is_made_by(parts[0], "remap_positions_for_packed_sequence")
    return _captured(parts[0])[0] if is_remapped else parts[0], _captured(parts[1])[0]


def _can_read_closures() -> bool:
    return _COMPILER_READS_CLOSURES or not torch.compiler.is_dynamo_compiling()


def _is_made_by(function: Any, maker: str) -> bool:
    is_theirs = isinstance(function, FunctionType) and function.__module__ == masking_utils.__name__
    return is_theirs and function.__qualname__.startswith(f"{maker}.")


def _captured(function: Any) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def _window_of(mask_function: Callable[..., Any], size: int | None) -> Sides | None:
    """Recognise the four stock patterns. Anything laid over one makes another function."""
    if mask_function is masking_utils.causal_mask_function:
        return _CAUSAL
    if mask_function is masking_utils.bidirectional_mask_function:
        return _OPEN
    if size is not None and size > 0 and _can_read_closures():
        if _is_same(mask_function, masking_utils.sliding_window_causal_mask_function(size)):
            return size - 1, 0
        if _is_same(mask_function, masking_utils.sliding_window_bidirectional_mask_function(size)):
            return size, size
    return None


def _window_by_flags(
    *,
    config: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> Sides | None:
    """Serve an older compiler. transformers allows a skip only if nothing is laid over its window or its chunks."""
    if _can_read_closures() or not local_size or local_size == getattr(config, "attention_chunk_size", None):
        return None
    if allow_is_causal_skip == allow_is_bidirectional_skip or local_size != getattr(config, "sliding_window", None):
        return None
    return (local_size - 1, 0) if allow_is_causal_skip else (local_size, local_size)


def _is_same(found: Any, stock: Any) -> bool:
    """Compare closures by their code and by what they have captured."""
    if type(found) is not type(stock):
        return False
    if isinstance(stock, FunctionType):
        return found.__code__ is stock.__code__ and _is_same(_captured(found), _captured(stock))
    if isinstance(stock, tuple):
        return len(found) == len(stock) and all(map(_is_same, found, stock))
    return bool(found == stock)


def _lengths_or_mask(is_real: Tensor, queries: int) -> tuple[Tensor | None, Tensor | None]:
    """Describe padding by lengths, which let the kernel skip keys, or else by a mask of keys, if there is any."""
    if not is_tracing(is_real):
        if is_real.all():
            return None, None
        # A step of decoding follows padding on the left, and is spared the second look.
        if queries > 1 and not (is_real[:, 1:] > is_real[:, :-1]).any():
            return is_real.sum(1), None
    return None, is_real[:, None, None, :].clone(memory_format=torch.contiguous_format)
