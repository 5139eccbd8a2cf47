"""Which layers of a model run on seqkern, which do not, and why."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers import PreTrainedConfig

from seqkern.transformers._ctc import ctc_heads, is_patched_ctc_head
from seqkern.transformers._deferred import Fate
from seqkern.transformers._head import HeadForward, language_heads, why_unfused
from seqkern.transformers._linear import forward_of, is_linear, is_plain, product_type, why_foreign
from seqkern.transformers._longformer import is_patched_longformer_layer
from seqkern.transformers._own_attention import has_own_attention, looks_up_attention
from seqkern.transformers._registration import NAME


class Layer(NamedTuple):
    """One job of one module. `on_seqkern` is None for a loss that has yet to run."""

    name: str
    kind: Literal["attention", "linear", "loss"]
    on_seqkern: bool | None
    reason: str


class Report(tuple[Layer, ...]):
    """The layers of a model. It prints as a table, in which layers that differ only in their number share a line."""

    def __repr__(self) -> str:
        places = {True: "seqkern", False: "PyTorch", None: "not known"}
        counts = Counter(layer._replace(name=re.sub(r"\b\d+\b", "*", layer.name) or "(model)") for layer in self)
        lines = [("Layers", "Count", "Kind", "Runs on", "Why")]
        lines += [(name, str(count), kind, places[on], why) for (name, kind, on, why), count in counts.items()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def layers_of(model: nn.Module) -> Iterator[Layer]:
    """Describe each attention layer, linear layer and loss, in the order of the model's modules."""
    heads, ctc = language_heads(model), ctc_heads(model)
    implementations: dict[str, str | None] = {}
    for name, module in model.named_modules():
        config = getattr(module, "config", None)
        inherited = implementations.get(name.rpartition(".")[0])
        implementations[name] = config._attn_implementation if isinstance(config, PreTrainedConfig) else inherited
        kind: type = type(module)
        if is_patched_longformer_layer(module):
            yield Layer(name, "attention", True, "")
        elif has_own_attention(kind):
            yield Layer(name, "attention", False, "it has attention code of its own")
        elif looks_up_attention(kind):
            is_ours = implementations[name] == NAME
            yield Layer(
                name, "attention", is_ours, "" if is_ours else f'its implementation is "{implementations[name]}"'
            )
        if is_linear(module):
            reason = _why_not_linear(module)
            yield Layer(name, "linear", reason is None, reason or "")
        if module in heads:
            yield Layer(name, "loss", *_loss(module))
        if module in ctc:
            is_ours = is_patched_ctc_head(module)
            yield Layer(name, "loss", is_ours, "" if is_ours else "it was not patched")


def _why_not_linear(layer: Any) -> str | None:
    forward = forward_of(layer)
    if forward is None or why_foreign(layer):
        return why_foreign(layer) or "it was not patched: linear=False, or it was added later"
    weight = layer.weight
    rows, dtype = forward.latest or (None, product_type(weight))
    if not (forward.latest or is_plain(weight)):
        return "its weight is not a plain tensor"
    return forward.why_not(weight, rows, dtype)


def _loss(head: nn.Module) -> tuple[bool | None, str]:
    forward = forward_of(head)
    if not isinstance(forward, HeadForward):
        return False, why_foreign(head) or "it was not patched: loss=False, or it was added later"
    if forward.outcome is None:
        return None, "it has had no training step with labels, or only under fullgraph=True"
    if reason := why_unfused(forward.outcome):
        return False, reason
    was_read = isinstance(forward.outcome, Fate) and forward.outcome.first_reader
    return True, "its logits were read, and so computed too" if was_read else ""
