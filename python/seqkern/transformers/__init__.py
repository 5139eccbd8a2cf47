"""Importing this registers `attn_implementation="seqkern"` with Hugging Face transformers."""

from typing import TypeVar

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from seqkern.transformers._ctc import ctc_heads, patch_ctc_head
from seqkern.transformers._head import HeadForward, language_heads
from seqkern.transformers._linear import LinearForward, is_linear, remove_forward, why_foreign
from seqkern.transformers._longformer import has_longformer, patch_longformer
from seqkern.transformers._own_attention import uses_interface, warn_of_own_attention, why_unused
from seqkern.transformers._registration import NAME, register
from seqkern.transformers._report import Layer, Report, layers_of
from seqkern.transformers._stacks import watch_stacks
from seqkern.transformers._vision import pack_images

__all__ = ["Layer", "Report", "patch", "report"]

_Model = TypeVar("_Model", bound=torch.nn.Module)

register()


def patch(model: _Model, *, linear: bool | None = None, loss: bool = True) -> _Model:
    """Switch a loaded model to seqkern, in place, and return it. Its state dict is kept.

    Attention and a CTC loss are always switched. `report` shows the outcome. If this raises, nothing has changed.

    Args:
        model: A model of transformers, which may be wrapped, as by PEFT.
        linear: Whether linear layers use `seqkern.matmul`. None means on the CPU, where that is faster.
        loss: Whether, in training, a language model's head and loss become `seqkern.linear_cross_entropy`.
            Its logits are then computed only if they are read.
    """
    _check_model("patch", model)
    if not (linear is None or isinstance(linear, bool)):
        raise TypeError(f"patch: linear is {linear!r}, expected True, False or None")
    if not isinstance(loss, bool):
        raise TypeError(f"patch: loss is {loss!r}, expected True or False")
    is_longformer, heads = has_longformer(model), ctc_heads(model)
    if not (linear or is_longformer or heads or uses_interface(model)):
        raise RuntimeError(
            f"patch: {why_unused(model)}, a Longformer, an LED or a model with a CTC head (with linear=True, its "
            "linear layers and loss are switched all the same)"
        )
    if is_longformer:
        patch_longformer(model)
    else:  # An LED's decoder is meant to keep its own.
        warn_of_own_attention(model)
    for head in heads:
        patch_ctc_head(head)
    # set_attn_implementation would miss parts with a copy of the configuration, and those of a model that it refuses.
    for part in model.modules():
        config = getattr(part, "config", None)
        if isinstance(config, PreTrainedConfig) and uses_interface(part):
            config._attn_implementation_internal = NAME
    _patch_linear_layers(model, linear, language_heads(model) if loss else set())
    pack_images(model, NAME)
    watch_stacks(model, NAME)
    return model


def report(model: torch.nn.Module) -> Report:
    """Tell which attention layers, linear layers and losses of a model run on seqkern, which do not, and why.

    A linear layer is judged by its latest call, or else for many tokens, and a loss by its latest training step.
    """
    _check_model("report", model)
    return Report(layers_of(model))


def _check_model(caller: str, model: object) -> None:
    if not (isinstance(model, torch.nn.Module) and any(isinstance(part, PreTrainedModel) for part in model.modules())):
        raise TypeError(
            f"{caller}: model is of type {type(model).__name__}, expected a transformers PreTrainedModel or a module "
            "that holds one"
        )


def _patch_linear_layers(model: torch.nn.Module, linear: bool | None, heads: set[torch.nn.Module]) -> None:
    for layer in filter(is_linear, model.modules()):
        remove_forward(layer)
        if (layer in heads or linear is not False) and not why_foreign(layer):
            (HeadForward if layer in heads else LinearForward)(layer, linear).install()
