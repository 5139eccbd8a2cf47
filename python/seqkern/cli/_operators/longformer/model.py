"""A whole model of longformer-base-4096's shape, with random weights, patched and as it comes."""

import copy
from functools import partial
from typing import Any

from seqkern.cli._accuracy import DTYPES
from seqkern.cli._bench.arrays import as_tensor
from seqkern.cli._bench.contenders import TRANSFORMERS
from seqkern.cli._operators.longformer.problem import Problem
from seqkern.cli._operators.models.models import SPECIAL_TOKENS
from seqkern.cli._problems import Call, Contender, Inputs

LAYERS = 12
_VOCABULARY = 50265


def make_inputs(problem: Problem) -> Inputs:
    """Return the model, its arguments, and dout if the problem has one. Dropout is off, so that results compare."""
    import torch
    from transformers import LongformerConfig, LongformerModel

    batch, heads, tokens, channels = problem.shape.q
    settings: dict[str, Any] = {
        "vocab_size": _VOCABULARY,
        "hidden_size": heads * channels,
        "intermediate_size": 4 * heads * channels,
        "num_attention_heads": heads,
        "num_hidden_layers": LAYERS,
        "attention_window": 2 * problem.window,
        "max_position_embeddings": tokens + 2,  # Positions are counted from after the id of padding.
    }
    dtype = getattr(torch, DTYPES[problem.dtype].name)
    with torch.device(problem.backend):
        model: Any = LongformerModel(LongformerConfig(**settings), add_pooling_layer=False)
        arguments = {
            "input_ids": torch.randint(SPECIAL_TOKENS, _VOCABULARY, (batch, tokens)),
            "global_attention_mask": as_tensor(problem.is_global).to(problem.backend, torch.int64),
        }
        dout = {"dout": torch.randn(batch, tokens, heads * channels, dtype=dtype)} if problem.train else {}
    return {"model": model.to(dtype).eval().requires_grad_(problem.train), "arguments": arguments, **dout}


def _step(inputs: Inputs) -> Any:
    import torch

    model = inputs["model"]
    out = model(**inputs["arguments"]).last_hidden_state
    if "dout" not in inputs:
        return out
    parameters = dict(model.named_parameters())
    gradients = dict(zip(parameters, torch.autograd.grad(out, [*parameters.values()], inputs["dout"]), strict=True))
    # One that has come through every layer. Some of the others are zero but for rounding, and cannot be compared.
    return out.detach(), gradients["embeddings.position_embeddings.weight"]


def _bind_patched(inputs: Inputs) -> Call:
    from seqkern.transformers import patch

    return partial(_step, inputs | {"model": patch(copy.deepcopy(inputs["model"]))})


PATCHED = Contender("seqkern", _bind_patched, TRANSFORMERS)
UNPATCHED = Contender("transformers, unpatched", lambda inputs: partial(_step, inputs), TRANSFORMERS)
