"""Small random Longformer and LED models, patched against unpatched."""

import copy
import warnings

import pytest
import torch
import transformers as hf

from seqkern.transformers import patch
from support.tensors import LargestTensor, assert_within

SHARED = {"vocab_size": 50, "attention_window": [8, 16]}


def build(name, device="cpu"):
    torch.manual_seed(0)
    if name == "longformer":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = hf.LongformerConfig(**SHARED, **sizes, max_position_embeddings=1030, initializer_range=0.2)
        return hf.LongformerForMaskedLM(config).to(device).eval()
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{key}": size for key, size in sizes.items() for side in ("encoder", "decoder")}
    config = hf.LEDConfig(**SHARED, **sizes, d_model=32, max_encoder_position_embeddings=1024, init_std=0.2)
    config.attention_probs_dropout_prob = 0.1
    return hf.LEDForConditionalGeneration(config).to(device).eval()


@pytest.fixture(params=["longformer", "led"])
def name(request):
    return request.param


def batch(name, device="cpu", tokens=45, has_globals=True):
    """Padded items with three global tokens, one (and one in the padding), and none."""
    ids = torch.randint(5, 50, (3, tokens), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(tokens) < torch.tensor([[tokens], [30], [7]])).long()
    is_global = torch.zeros_like(mask)
    is_global[0, [0, 17, tokens - 1]] = is_global[1, [9, 40]] = int(has_globals)
    inputs = {"input_ids": ids, "attention_mask": mask, "global_attention_mask": is_global}
    inputs["labels"] = ids.masked_fill(mask == 0, -100) if name == "longformer" else ids[:, :6].contiguous()
    return {key: tensor.to(device) for key, tensor in inputs.items()}


def step(model, inputs):
    output = model(**inputs)
    output.loss.backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return output.logits, torch.cat(gradients)


@pytest.mark.parametrize("has_globals", [True, False])
def test_outputs_and_gradients(device, name, has_globals, native_calls):
    inputs = batch(name, device, has_globals=has_globals)
    for pair in zip(step(patch(build(name, device)), inputs), step(build(name, device), inputs), strict=True):
        assert_within(*pair, 1e-4)
    calls = native_calls()
    assert [call.split()[0] for call in calls] == ["longformer_attention"] * 2 + ["longformer_attention_backward"] * 2
    assert all((" global_q=float32(3, 2, 3, 16)" in call) == has_globals for call in calls)


def test_training_with_dropout_and_checkpointing(device, name):
    runs = []
    for checkpointing in (False, True):
        model = patch(build(name, device)).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        runs.append(step(model, batch(name, device) | {"use_cache": False}))
    for pair in zip(*runs, strict=True):
        assert_within(*pair, 1e-5)


@torch.no_grad()
def test_bfloat16_is_as_close_to_float32_as_without_the_patch(device, name):
    inputs, models = batch(name, device), (patch(build(name, device)), build(name, device))
    exact = models[1](**inputs).logits
    our_error, their_error = ((model.bfloat16()(**inputs).logits - exact).norm() for model in models)
    assert our_error < 1.5 * their_error


def test_led_generates_the_same_tokens(device):
    inputs = batch("led", device)
    del inputs["labels"]
    ours, theirs = (
        model.generate(**inputs, max_new_tokens=5) for model in (patch(build("led", device)), build("led", device))
    )
    assert torch.equal(ours, theirs)


def test_a_patched_model_is_saved_and_copied_as_before(name, tmp_path):
    model, inputs = patch(patch(build(name))), batch(name)
    torch.testing.assert_close(model.state_dict(), build(name).state_dict(), rtol=0, atol=0)
    assert torch.equal(copy.deepcopy(model)(**inputs).logits, model(**inputs).logits)
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(**inputs).logits, build(name)(**inputs).logits)


def test_a_bare_model_can_be_patched():
    model, inputs = build("longformer").longformer, batch("longformer")
    assert_within(patch(copy.deepcopy(model))(**inputs)[0], model(**inputs)[0], 2e-5)


def test_no_tensor_is_square_in_the_length(name):
    model = patch(build(name))
    with LargestTensor() as largest:
        model(**batch(name, tokens=1024))
    assert 1024 < largest.elements < 1024**2


def test_attention_weights_are_refused(name):
    with pytest.raises(RuntimeError, match="stores no weights: output_attentions is True"):
        patch(build(name))(**batch(name), output_attentions=True)


def test_a_compiled_layer(device):
    model, inputs = patch(build("longformer", device)), batch("longformer", device)
    expected = model(**inputs).logits
    model.longformer.encoder.layer[0].attention.compile(fullgraph=True, backend="aot_eager")
    assert_within(model(**inputs).logits, expected, 2e-5)


@pytest.mark.usefixtures("cuda")
def test_only_the_first_layer_waits_for_the_gpu():
    model, inputs = patch(build("longformer", "cuda")), batch("longformer", "cuda")
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer in model.longformer.encoder.layer:
            layer.register_forward_pre_hook(lambda *_: caught.clear())
            layer.register_forward_hook(lambda *_: waits.append(len(caught)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(**inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert waits == [1, 0]


def test_a_layer_sees_global_tokens_that_changed_in_place():
    layer = patch(build("longformer")).longformer.encoder.layer[0].attention.self
    states, is_global = torch.randn(1, 40, 32), torch.arange(40)[None] == 3
    layer(states, is_index_global_attn=is_global, is_global_attn=True)
    is_global.copy_(is_global.roll(20))
    (found,) = layer(states, is_index_global_attn=is_global, is_global_attn=True)
    (expected,) = layer(states, is_index_global_attn=is_global.clone(), is_global_attn=True)
    assert torch.equal(found, expected)
