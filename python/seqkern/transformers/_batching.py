"""Lets transformers' continuous batching run on our name, which it would refuse or replace with its own.

It has no hook for that, so some of its functions are wrapped. They do nothing more for other names.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import ContinuousBatchingManager, cache, initialization
from transformers.generation.continuous_batching.model_runner import ModelRunner

from seqkern.transformers._packing import PREFIX
from seqkern.transformers._paged import STEP, Step, can_read_in_place

_MASKING_BY_VALUES = ("doge",)
_MEMORY_HANDLER = getattr(cache, "PagedAttentionMemoryHandler", None)
_STEP_TOKENS = 8192  # The default of later releases.


def allow_batching(name: str) -> None:
    """Make `generate_batch` keep the implementation of that name, and treat it as one that needs no mask."""

    def is_ours(config: Any) -> bool:
        return config is not None and config.get_text_config()._attn_implementation == name

    @_around(ContinuousBatchingManager, "switch_to_cb_friendly_attn")
    def _keep(stock: Any, manager: Any, model: Any, *others: Any) -> None:
        if not is_ours(model.config):
            stock(manager, model, *others)
        elif model.config.get_text_config().model_type in _MASKING_BY_VALUES:
            raise RuntimeError(
                f"{PREFIX}: {type(model).__name__} makes its mask from its cached values, which continuous batching "
                "on seqkern cannot take, expected generate"
            )

    # The answer turns on CUDA graphs and asynchronous batching, and gives the memory for masks to the cache.
    @_around(initialization, "is_flash_attention_requested")
    @_around(cache, "is_flash_attention_requested")
    def _needs_no_mask(stock: Any, config: Any = None, **others: Any) -> bool:
        return bool(stock(config, **others) or (is_ours(config) and "version" not in others))

    @_around(initialization, "ensure_block_table_is_available")
    @_around(initialization, "ensure_decode_fast_path_is_available")
    def _allow_table(stock: Any, config: Any, *others: Any) -> None:
        if not (is_ours(config) and can_read_in_place(config)):
            stock(config, *others)

    # Given only `num_blocks`, early releases let a step have all the tokens that fit, which on a GPU can be 100,000.
    # The warm-up then attends to them as one text, for longer than most batches take.
    @_around(_MEMORY_HANDLER, "infer_max_batch_tokens_and_num_blocks")
    @_around(_MEMORY_HANDLER, "infer_max_batch_tokens_and_num_sectors")
    def _limit_steps(stock: Any, handler: Any) -> tuple[int, int]:
        tokens, blocks = stock(handler)
        is_limited = is_ours(handler.config) and handler.cb_config.max_batch_tokens is None
        return min(tokens, _STEP_TOKENS) if is_limited else tokens, blocks

    # 5.17 would attend to the whole cache, which takes seconds, to reserve the memory of a copy that we do not make.
    @_around(ModelRunner, "run_one_warmup")
    def _warm_up(stock: Any, runner: Any, model: Any, num_q_tokens: int, max_kv_read: int | None) -> Any:
        if is_ours(model.config) and max_kv_read:
            max_kv_read = min(max_kv_read, num_q_tokens)
        return stock(runner, model, num_q_tokens, max_kv_read)

    # A step's first kernels read its lengths, which transformers may still be copying on another stream.
    @_around(ModelRunner, "compute_batch")
    def _compute(stock: Any, runner: Any, model: Any, *others: Any, **keywords: Any) -> None:
        if is_ours(model.config) and (stream := runner.inputs_and_outputs.compute_stream) is not None:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        stock(runner, model, *others, **keywords)

    @_around(ModelRunner, "_forward_process_and_sample")
    def _forward(stock: Any, runner: Any, model: Any, batch: dict[str, Any], *others: Any) -> None:
        if is_ours(model.config):
            step = Step(batch)
            batch = step.keywords | {STEP: step}
        stock(runner, model, batch, *others)


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Put a function in the place of another, which becomes its first argument. Each release has only some of them."""

    def install(function: Callable[..., Any]) -> Callable[..., Any]:
        if stock := getattr(owner, name, None):
            setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: function(stock, *args, **kwargs)))
        return function

    return install
