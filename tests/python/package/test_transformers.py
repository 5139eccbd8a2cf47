"""Small random models on our attention, against the same models on transformers' own."""

import copy

import pytest
import torch
import transformers as hf
from transformers import masking_utils

from seqkern.transformers import patch
from support.tensors import assert_within, qkv

SMALL = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 16}
T5 = {"vocab_size": 50, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}

# "sdpa" has no cap and no sinks, so those models are compared with "eager".
MODELS = {
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED)), "sdpa"),
    "gemma2": lambda: (
        hf.Gemma2ForCausalLM(hf.Gemma2Config(**GROUPED, sliding_window=5, attn_logit_softcapping=1.0)),
        "eager",
    ),
    "gpt_oss": lambda: (
        hf.GptOssForCausalLM(hf.GptOssConfig(**GROUPED, sliding_window=5, num_local_experts=2, num_experts_per_tok=2)),
        "eager",
    ),
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**SMALL)), "sdpa"),
    "modernbert": lambda: (
        hf.ModernBertForMaskedLM(hf.ModernBertConfig(**SMALL, local_attention=6, cls_token_id=3, sep_token_id=4)),
        "sdpa",
    ),
    "t5": lambda: (hf.T5ForConditionalGeneration(hf.T5Config(**T5, decoder_start_token_id=0)), "eager"),
}


def pair(name, device):
    torch.manual_seed(0)
    model, implementation = MODELS[name]()
    model.to(device).eval().set_attn_implementation(implementation)
    return patch(copy.deepcopy(model)), model


def batch(padding, device):
    ids = torch.randint(5, 50, (3, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(12) < torch.tensor([[12], [7], [3]])
    mask = {"none": torch.ones_like(mask), "right": mask, "left": mask.flip(1)}[padding]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(device, name, padding, native_calls):
    inputs = batch(padding, device)
    is_real = inputs["attention_mask"].bool()
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    runs = []
    for model in pair(name, device):
        logits = model(**inputs).logits[is_real]
        torch.nn.functional.cross_entropy(logits, inputs["input_ids"][is_real].roll(1)).backward()
        runs.append((logits, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])))
    for found, expected in zip(*runs, strict=True):
        assert_within(found, expected, 1e-4)
    layers = 6 if name == "t5" else 2
    assert [call.split()[0] for call in native_calls()] == ["attention"] * layers + ["attention_backward"] * layers


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("name", ["splinter", "pegasus_x"])
@torch.no_grad()
def test_layers_that_omit_or_misset_is_causal(name, padding):
    torch.manual_seed(0)
    inputs = batch(padding, "cpu")
    if name == "splinter":
        theirs = hf.SplinterModel(hf.SplinterConfig(**SMALL))
    else:
        sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
        theirs = hf.PegasusXModel(hf.PegasusXConfig(vocab_size=50, d_model=64, block_size=4, init_std=0.2, **sizes))
        inputs["decoder_input_ids"] = inputs["input_ids"]
    theirs.eval().set_attn_implementation("eager")
    assert_within(*(model(**inputs).last_hidden_state for model in (patch(copy.deepcopy(theirs)), theirs)), 1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generation(device, name, padding, cache):
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (model.generate(**batch(padding, device), **options) for model in pair(name, device))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_within(torch.stack(ours.logits), torch.stack(theirs.logits), 1e-4)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_a_prompt_in_two_pieces(device, name, padding):
    ours, theirs = pair(name, device)
    ids, mask = batch(padding, device).values()
    cache = hf.DynamicCache(config=ours.config)
    ours(ids[:, :9], mask[:, :9], None, cache)
    assert_within(ours(ids[:, 9:], mask, None, cache).logits, theirs(ids, mask).logits[:, 9:], 1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_sequences_stay_apart(device, name):
    inputs = {"input_ids": batch("none", device)["input_ids"], "use_cache": False}
    inputs["position_ids"] = (torch.arange(12, device=device) % 7).expand(3, -1)
    assert_within(*(model(**inputs).logits for model in pair(name, device)), 1e-4)


@pytest.mark.parametrize(
    ("padding", "argument"), [("none", ""), ("right", "kv_lengths=int64(3)"), ("left", "mask=bool(3, 1, 1, 12)")]
)
@pytest.mark.parametrize("name", ["llama", "gemma2", "bert", "modernbert"])
def test_no_square_mask_is_made(name, padding, argument, native_calls):
    pair(name, "cpu")[0](**batch(padding, "cpu"))
    assert [argument in call and "12, 12)" not in call for call in native_calls()] == [True, True]


@pytest.mark.parametrize("padding", ["right", "left"])
def test_a_model_that_reads_or_edits_its_mask_gets_the_elements(padding):
    padding_mask = batch(padding, "cpu")["attention_mask"].bool()
    arguments = {"batch_size": 3, "q_length": 4, "kv_length": 9, "q_offset": 8, "kv_offset": 3, "local_size": 5}
    arguments |= {"mask_function": masking_utils.sliding_window_causal_mask_function(5), "attention_mask": padding_mask}
    ours, theirs = (hf.AttentionMaskInterface()[name](**arguments) for name in ("seqkern", "sdpa"))
    assert torch.equal(ours, theirs)
    ours[..., 0] = theirs[..., 0] = True
    found, expected = (hf.AttentionInterface()["seqkern"](None, *qkv(4, 9, batch=3), mask) for mask in (ours, theirs))
    assert torch.equal(found[0], expected[0])


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
def test_compiled(device, whole):
    ours, theirs = pair("gemma2", device)
    for module in [ours] if whole else ours.model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    for length in (12, 9):
        ids, mask = (tensor[:, :length].contiguous() for tensor in batch("right", device).values())
        assert_within(*(model(ids, mask, use_cache=False).logits[mask.bool()] for model in (ours, theirs)), 1e-4)


def test_training_with_dropout_and_checkpointing(device):
    gradients = []
    for checkpointing in (False, True):
        model = pair("bert", device)[0].train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        model(**batch("right", device)).logits.square().mean().backward()
        gradients.append(model.bert.embeddings.word_embeddings.weight.grad)
    assert_within(*gradients, 1e-5)


def test_bfloat16_is_as_close_to_float32_as_sdpa_is(device):
    ours, theirs = pair("llama", device)
    inputs = batch("none", device)
    exact = theirs(**inputs).logits
    with torch.autocast(device, torch.bfloat16):
        our_error, their_error = ((model(**inputs).logits - exact).norm() for model in (ours, theirs))
    assert our_error < 1.5 * their_error


def test_patch_keeps_the_model_and_its_state():
    model = MODELS["llama"]()[0]
    state = copy.deepcopy(model.state_dict())
    assert patch(model) is model
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_model_with_attention_of_its_own_is_refused():
    sizes = {"vocab_size": 50, "hidden_size": 16, "n_layer": 1, "n_head": 2}
    with pytest.raises(RuntimeError, match="BloomModel has attention code of its own"):
        patch(hf.BloomModel(hf.BloomConfig(**sizes)))
    with pytest.raises(RuntimeError, match="attention code of their own"):
        hf.BloomModel(hf.BloomConfig(**sizes, attn_implementation="seqkern"))(**batch("left", "cpu"))


def test_patch_refuses_a_model_that_would_never_call_us():
    with pytest.raises(RuntimeError, match="DebertaV2Model has attention code of its own"):
        patch(hf.DebertaV2Model(hf.DebertaV2Config(**SMALL)))


@torch.no_grad()
def test_layers_that_patch_leaves_are_named(native_calls):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    theirs = hf.GitModel(hf.GitConfig(**SMALL, vision_config=vision | {"image_size": 32})).eval()
    with pytest.warns(UserWarning, match="does not run the attention of GitSelfAttention,"):
        ours = patch(copy.deepcopy(theirs))
    inputs = batch("right", "cpu") | {"pixel_values": torch.randn(3, 3, 32, 32)}
    assert_within(*(model(**inputs).last_hidden_state for model in (ours, theirs)), 1e-4)
    assert len(native_calls()) == 1


@pytest.mark.filterwarnings("error:seqkern does not run")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_is_all_ours_gets_no_warning(name):
    model = patch(MODELS[name]()[0])
    assert model.config._attn_implementation == "seqkern"


@pytest.mark.filterwarnings("error:seqkern does not run")
def test_an_led_gets_no_warning_for_its_decoder():
    sizes = {f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    model = hf.LEDModel(hf.LEDConfig(vocab_size=50, d_model=16, attention_window=8, **sizes))
    assert patch(model) is model


@pytest.mark.parametrize("keyword", ["indices", "block_indices", "head_mask", "cu_seq_lens_q"])
def test_keywords_that_cannot_be_honoured_are_refused(keyword):
    with pytest.raises(RuntimeError, match=keyword):
        hf.AttentionInterface()["seqkern"](None, *qkv(), None, **{keyword: torch.arange(3)})
