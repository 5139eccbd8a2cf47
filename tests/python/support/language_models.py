"""Tiny language models, patched and not, and their training steps."""

import copy

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from seqkern.transformers import patch, report
from support.architectures import inputs_for, tiny_model
from support.tensors import assert_within

MASKED = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
TEXT_MODELS = sorted(
    {
        *MASKED,
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
)


def language_model(architecture, **settings):
    kind = getattr(hf, MASKED[architecture]) if architecture in MASKED else None
    return tiny_model(architecture, "eager", kind, settings).train()


def pair(architecture="llama", device="cpu", **settings):
    """Ours and theirs. Products this small reach our matmul only when they are told to."""
    theirs = language_model(architecture, **settings).to(device)
    return patch(copy.deepcopy(theirs), linear=True), theirs


def labelled(model):
    inputs = inputs_for(model, "right")
    side = "decoder_" if "decoder_input_ids" in inputs else ""
    labels = inputs[f"{side}input_ids"].masked_fill(inputs[f"{side}attention_mask"] == 0, -100)
    return {name: tensor.to(model.device) for name, tensor in (inputs | {"labels": labels}).items()}


def gradients(model):
    """All of them as one vector, which leaves the model without any."""
    parts = [each.grad if each.grad is not None else torch.zeros_like(each) for each in model.parameters()]
    model.zero_grad()
    return torch.cat([part.flatten() for part in parts])


def step(model, objective=lambda output: output.loss, **options):
    """The objective and its gradients."""
    torch.manual_seed(0)
    value = objective(model(**labelled(model) | options))
    value.backward()
    return value.detach(), gradients(model)


def assert_same(found, expected, bound=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_within(ours, theirs, bound)


def loss_line(model):
    """The last, as an adapter's copy of a head comes after the head that it replaces."""
    return [layer for layer in report(model) if layer.kind == "loss"][-1]


def is_fused(model):
    """Whether the latest step's loss was ours, and nothing computed the logits."""
    return loss_line(model)[2:] == (True, "")
