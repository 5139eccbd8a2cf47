"""The architectures of transformers, tiny and random, on our attention against "eager".

A varied few run by default, and all under SEQKERN_TEST_ARCHITECTURES=all. One that cannot be made tiny, or that "eager"
cannot run on the inputs that we know how to make, is skipped. One that we refuse by name is an expected failure.
"""

import copy
import functools
import inspect
import os
from unittest import mock

import pytest
import torch

from seqkern.transformers import _attention, patch
from support.architectures import ARCHITECTURES, inputs_for, tiny_model
from support.tensors import assert_within

FEW = ["bert", "deepseek_v32", "gemma4_text", "gpt_oss", "mistral", "t5", "vit", "whisper"]
CHOSEN = os.environ.get("SEQKERN_TEST_ARCHITECTURES", ",".join(FEW))
# These give their text encoder a boolean mask, which "eager" would add to the scores.
REFERENCES = {name: {"": "eager", "text_config": "sdpa"} for name in ("grounding-dino", "mm-grounding-dino")}
# These take eager's additive mask for a boolean one.
REFERENCES |= dict.fromkeys(["nemotron3_5_asr", "nemotron_asr_streaming", "nemotron_asr_streaming_encoder"], "sdpa")
pytestmark = pytest.mark.filterwarnings("ignore")


def forward(model, padding, **options):
    """The first result, without its rows of padding, which have no agreed value."""
    inputs = inputs_for(model, padding)
    output = model(**inputs, **options)
    values = (output.get("logits"), *output.values())
    result = next(value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point())
    mask = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    return result[mask.bool()] if mask is not None and result.shape[:2] == mask.shape else result


def gradients(model, padding):
    with torch.enable_grad():
        result = forward(model, padding)
        result.backward(torch.randn(result.shape, generator=torch.Generator().manual_seed(0)))
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def last_logits(model, padding):
    assert "logits_to_keep" in inspect.signature(model.forward).parameters
    return forward(model, padding, logits_to_keep=5)


def generation(model, padding, cache):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1, "disable_compile": True}
    options |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs_for(model, padding), **options).logits)


def checkpointed(model, padding):
    model.train().gradient_checkpointing_enable()
    return gradients(model, padding)


def compiled_layers(model, padding):
    """Tracing is where a mask can fail, so no code is generated, and only the attention layers are traced."""
    if model.config._attn_implementation == "seqkern":
        for part in model.modules():
            if "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(part).forward).__code__.co_names:
                part.compile(backend="eager")
    return forward(model, padding)


CHECKS = {
    "forward": functools.partial(forward, padding="none"),
    "right padding": functools.partial(forward, padding="right"),
    "left padding": functools.partial(forward, padding="left"),
    "gradients": functools.partial(gradients, padding="left"),
    "logits_to_keep": functools.partial(last_logits, padding="none"),
    "dynamic cache": functools.partial(generation, padding="none", cache="dynamic"),
    "static cache": functools.partial(generation, padding="none", cache="static"),
    "padded static cache": functools.partial(generation, padding="left", cache="static"),
    "checkpointing": functools.partial(checkpointed, padding="right"),
    "compiled layers": functools.partial(compiled_layers, padding="none"),
}


def on_eager(check, model):
    """None where the check does not apply to the model, or transformers itself fails it."""
    try:
        result = check(copy.deepcopy(model))
    except Exception:
        return None
    return result if result.isfinite().all() else None


@pytest.mark.parametrize("architecture", ARCHITECTURES if CHOSEN == "all" else CHOSEN.split(","))
@torch.no_grad()
def test_architecture(architecture):
    try:
        theirs = tiny_model(architecture, REFERENCES.get(architecture, "eager"))
    except Exception as error:
        assert architecture not in FEW
        pytest.skip(f"cannot be built: {error!r:.200}")
    try:
        ours = tiny_model(architecture, "seqkern")
        try:
            expected = forward(copy.deepcopy(theirs), "none")
        except Exception as error:
            assert architecture not in FEW
            pytest.skip(f"eager cannot run: {error!r:.200}")
        with mock.patch.object(_attention, "attention", wraps=_attention.attention) as attention:
            assert_within(forward(patch(copy.deepcopy(theirs)), "none"), expected, 2e-4)
        assert attention.called
    except RuntimeError as error:
        if architecture in FEW or not str(error).startswith('attn_implementation="seqkern"'):
            raise
        pytest.xfail(f"refused: {error}")
    for name, check in CHECKS.items():
        if (expected := on_eager(check, theirs)) is not None:
            print(f"checking {name}")
            assert_within(check(copy.deepcopy(ours)), expected, 2e-4)
