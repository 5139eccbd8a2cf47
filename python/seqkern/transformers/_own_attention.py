"""Warns of the layers that keep their own attention in a patched model."""

import functools
import inspect
import warnings
from types import FunctionType

import torch


def warn_of_own_attention(model: torch.nn.Module) -> None:
    """Name the model's kinds of attention layer that are certain not to reach seqkern."""
    kinds: set[type] = {type(part) for part in model.modules()}
    names = sorted(kind.__name__ for kind in kinds if _has_own_attention(kind))
    if names:
        warnings.warn(
            f"seqkern does not run the attention of {', '.join(names)}, which has code of its own in place of "
            "transformers' attention interface",
            stacklevel=3,
        )


@functools.cache
def _has_own_attention(kind: type) -> bool:
    """Tell whether a layer of transformers takes a softmax itself, and never looks up an attention function."""
    if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith("Attention")):
        return False
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    methods = [inspect.unwrap(member) for member in vars(owner).values() if isinstance(member, FunctionType)]
    used = {name.lower() for method in methods for name in method.__code__.co_names}
    return "all_attention_functions" not in used and not used.isdisjoint({"softmax", "scaled_dot_product_attention"})
