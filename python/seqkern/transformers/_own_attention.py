"""Tells the layers that use transformers' attention interface from those with attention code of their own."""

import functools
import inspect
import warnings
from types import FunctionType

import torch
from transformers import AttentionInterface, PreTrainedModel


def uses_interface(model: torch.nn.Module) -> bool:
    """Tell whether any layer of a model looks up its attention function by name."""
    kinds: set[type] = {type(part) for part in model.modules()}
    return any(map(looks_up_attention, kinds))


def why_unused(model: torch.nn.Module) -> str:
    """Say why a model for which `uses_interface` is false cannot reach seqkern."""
    names = _own_attention_layers(model)
    found = f"has attention code of its own ({names})" if names else "has no layer that looks up an attention function"
    return f"{type(model).__name__} {found}, expected a model that uses transformers' attention interface"


def warn_of_own_attention(model: torch.nn.Module) -> None:
    """Name the model's kinds of attention layer that are certain not to reach seqkern."""
    if names := _own_attention_layers(model):
        warnings.warn(
            f"seqkern does not run the attention of {names}, which has code of its own in place of "
            "transformers' attention interface",
            stacklevel=3,
        )


def _own_attention_layers(model: torch.nn.Module) -> str:
    kinds: set[type] = {type(part) for part in model.modules()}
    return ", ".join(sorted(kind.__name__ for kind in kinds if has_own_attention(kind)))


@functools.cache
def looks_up_attention(kind: type) -> bool:
    """Tell whether a kind of layer finds its attention function by name."""
    for method in _methods(kind):
        if "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names:
            return True
        # Code from elsewhere may give the interface any name, and consult it in any function of its file.
        is_foreign = not method.__module__.startswith(("transformers.", "torch."))
        if is_foreign and any(isinstance(value, AttentionInterface) for value in method.__globals__.values()):
            return True
    return False


@functools.cache
def has_own_attention(kind: type) -> bool:
    """Tell whether a layer of transformers takes a softmax itself, and never looks up an attention function."""
    if not (kind.__module__.startswith("transformers.") and "Attention" in kind.__name__):
        return False
    used = {name.lower() for method in _methods(kind) for name in method.__code__.co_names}
    return not looks_up_attention(kind) and any("softmax" in name or "dot_product_attention" in name for name in used)


def _methods(kind: type) -> list[FunctionType]:
    """List the methods that a module has beyond those that all modules or all models have."""
    members = [member for base in kind.__mro__ if base not in PreTrainedModel.__mro__ for member in vars(base).values()]
    methods = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return [method for method in methods if isinstance(method, FunctionType) and method.__module__]
