"""Tells which models transformers runs on "sdpa" by default, and so has tested with that one's conventions."""

import functools
from collections.abc import Iterator

from transformers import PreTrainedModel

from seqkern._torch.compiler import fixed_when_traced


@fixed_when_traced
def supports_sdpa(config_class: type) -> bool:
    """Answer for the models of a configuration, which is all that a mask function is given."""
    # Older compilers would trace past the decorator above if it stood on the cached function itself.
    return _inspect_models(config_class)


@functools.cache
def _inspect_models(config_class: type) -> bool:
    models = [model for model in _subclasses(PreTrainedModel) if model.config_class is config_class]
    return not models or any(model._supports_sdpa for model in models)


def _subclasses(base: type[PreTrainedModel]) -> Iterator[type[PreTrainedModel]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
