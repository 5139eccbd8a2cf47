"""Small random models on our attention, against the same models on transformers' own."""

import copy
import warnings

import pytest
import torch
import transformers as hf
from transformers import masking_utils
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from seqkern.transformers import patch
from seqkern.transformers._registration import CHUNKS_FOLLOW_DOCUMENTS
from support.architectures import inputs_for, padding_mask, tiny_config, tiny_model
from support.tensors import LargestTensor, assert_within, qkv

attention_forward = hf.AttentionInterface()["seqkern"]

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
    return patch(copy.deepcopy(model), linear=False), model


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


@torch.no_grad()
@pytest.mark.skipif(not CHUNKS_FOLLOW_DOCUMENTS, reason="this release counts chunks along the row")
def test_chunks_start_with_each_document():
    model = tiny_model("llama4_text", "seqkern")  # Its chunks take a full mask, too.
    inputs = {"position_ids": torch.arange(12)[None] % 7, "cu_seq_lens_q": torch.tensor([0, 7, 12])}
    ids = batch("none", "cpu")["input_ids"][:1]
    model.model.layers = model.model.layers[:1]
    expected = torch.cat([model(document).logits for document in ids.split(7, 1)], 1)
    for use_cache in (False, True):
        assert_within(model(ids, **inputs, use_cache=use_cache).logits, expected, 1e-4)


@pytest.mark.parametrize(
    ("padding", "argument"), [("none", ""), ("right", "kv_lengths=int64(3)"), ("left", "mask=bool(3, 1, 1, 12)")]
)
@pytest.mark.parametrize("name", ["llama", "gemma2", "bert", "modernbert"])
def test_no_square_mask_is_made(name, padding, argument, native_calls):
    pair(name, "cpu")[0](**batch(padding, "cpu"))
    assert [argument in call and "12, 12)" not in call for call in native_calls()] == [True, True]


def masks(padding):
    """Ours and eager's, for four queries that are not the last of nine keys."""
    arguments = {"batch_size": 3, "q_length": 4, "kv_length": 9, "q_offset": 7, "kv_offset": 3, "local_size": 5}
    arguments["mask_function"] = masking_utils.sliding_window_causal_mask_function(5)
    arguments["attention_mask"] = batch(padding, "cpu")["attention_mask"].bool()
    return [hf.AttentionMaskInterface()[name](**arguments) for name in ("seqkern", "eager")]


def attend(mask, function=attention_forward, **keywords):
    return function(None, *qkv(mask.size(2), 9, batch=3), mask, **keywords)[0]


@pytest.mark.parametrize("padding", ["none", "right", "left"])
@pytest.mark.parametrize(
    "change",
    [lambda mask: mask, torch.detach, torch.Tensor.double, lambda mask: mask[:, :, -2:], lambda mask: mask[:, :, 1:9]],
    ids=["same", "detached", "converted", "last rows", "later rows"],
)
def test_a_mask_stays_a_description_when_it_is_read_or_passed_on(padding, change, native_calls):
    ours, theirs = map(change, masks(padding))
    assert torch.equal(ours, theirs)
    found = attend(ours)
    assert f"{ours.size(2)}, 9)" not in native_calls()[0]
    assert_within(found, attend(theirs == 0), 1e-6)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_an_edit_of_a_mask_counts_in_all_its_views(inference, compiled):
    results = []
    with torch.inference_mode(inference):
        for mask in masks("left"):
            last_rows, earlier_view = mask[:, :, -3:], mask[:, :, -2:]
            last_rows[..., 0] = 0
            mask[:, :, 0, 0] = 0
            function = torch.compile(attention_forward, fullgraph=True, backend="aot_eager", disable=not compiled)
            results.append(torch.cat([attend(mask, function), attend(earlier_view)], 1))
    assert_within(*results, 1e-6)


@pytest.mark.parametrize(("part", "padding"), [("model", "right"), ("layers", "right"), ("layers", "none")])
def test_compiled(device, part, padding):
    ours, theirs = pair("gemma2", device)
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    for length in (12, 9):
        ids, mask = (tensor[:, :length].contiguous() for tensor in batch(padding, device).values())
        assert_within(*(model(ids, mask, use_cache=False).logits[mask.bool()] for model in (ours, theirs)), 1e-4)


@pytest.mark.parametrize("name", ["gemma2", "modernbert"])
@torch.no_grad()
def test_a_compiled_model_makes_no_square_mask(name, native_calls):
    ours, theirs = pair(name, "cpu")
    ours.compile(fullgraph=True, backend="aot_eager")
    ids, mask = batch("left", "cpu").values()
    assert_within(*(model(ids, mask).logits[mask.bool()] for model in (ours, theirs)), 1e-4)
    assert ["mask=bool(3, 1, 1, 12)" in call for call in native_calls()] == [True, True]


@pytest.mark.parametrize(
    ("name", "is_padded", "strict"),
    [("gemma2", True, True), ("gemma2", True, False), ("gemma2", False, False), ("modernbert", False, False)],
)
@torch.no_grad()
def test_an_exported_model_takes_any_length_in_linear_memory(name, is_padded, strict, native_calls):
    def inputs(length):
        ids = torch.randint(5, 50, (3, length))
        return {"input_ids": ids} | ({"attention_mask": padding_mask("left", length)} if is_padded else {})

    (ours, theirs), length = pair(name, "cpu"), torch.export.Dim("length", max=1000)
    ours.config.use_cache, sizes = False, {key: {1: length} for key in inputs(12)}
    module = torch.export.export(ours, (), inputs(12), dynamic_shapes=sizes, strict=strict).module()
    long = inputs(300)
    with LargestTensor() as largest:
        logits = module(**long).logits
    assert_within(logits[:, 150:], theirs(**long).logits[:, 150:], 1e-4)
    assert largest.elements < 3 * 300 * 300
    assert ["q_starts" in call for call in native_calls()] == [False, False]


@torch.no_grad()
def test_an_exported_model_keeps_documents_apart():
    ours, theirs = pair("gemma2", "cpu")
    inputs = {"input_ids": batch("none", "cpu")["input_ids"], "use_cache": False}
    program = torch.export.export(ours, (), inputs | {"position_ids": torch.arange(12)[None]}).module()
    inputs["position_ids"] = torch.arange(12)[None] % 7
    assert_within(program(**inputs).logits, theirs(**inputs).logits, 1e-4)


def test_an_edit_of_a_mask_counts_in_an_export():
    class Editor(torch.nn.Module):
        def forward(self, is_real, q, k, v):
            mask = hf.AttentionMaskInterface()["seqkern"](batch_size=2, q_length=5, kv_length=7, attention_mask=is_real)
            mask[:, :, 1:, 4] = 0
            return attention_forward(None, q, k, v, mask)[0]

    inputs = (torch.ones(2, 7, dtype=torch.bool), *qkv())
    assert_within(torch.export.export(Editor(), inputs).module()(*inputs), Editor()(*inputs), 1e-6)


@torch.no_grad()
def test_an_exported_static_cache_needs_no_square_mask(native_calls):
    (ours, theirs), ids = pair("llama", "cpu"), batch("none", "cpu")["input_ids"][:1]
    ours.generation_config.update(cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 40})
    inputs = {"input_ids": ids[:, :4], "cache_position": torch.arange(4)}
    program = torch.export.export(TorchExportableModuleWithStaticCache(ours), (), inputs).module()
    parts = [program(input_ids=ids[:, n : n + 4], cache_position=torch.arange(n, n + 4)) for n in (0, 4, 8)]
    assert_within(torch.cat(parts, 1), theirs(ids).logits, 1e-4)
    assert ["mask" in call for call in native_calls()] == [False] * 6


def test_compiled_steps_on_a_static_cache(device):
    ours, theirs = pair("llama", device)
    config = hf.CompileConfig(fullgraph=True, **({"backend": "aot_eager", "mode": None} if device == "cpu" else {}))
    config._compile_all_devices = True
    options = batch("left", device) | {"max_new_tokens": 6, "do_sample": False}
    found = ours.generate(**options, cache_implementation="static", compile_config=config)
    assert torch.equal(found, theirs.generate(**options))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_checkpointing_with_a_layer_that_moves_and_reads_the_mask(device, name, reentrant, native_calls):
    def moved(value):
        if not (isinstance(value, torch.Tensor) and value.dim() == 4):
            return value
        assert value.any()
        return value.to("cpu", copy=True).to(device)

    gradients = []
    for model in pair(name, device):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        layers = model.model.layers if name == "llama" else model.bert.encoder.layer
        layers[1].register_forward_pre_hook(
            lambda _, args, kwargs: (tuple(map(moved, args)), {key: moved(value) for key, value in kwargs.items()}),
            with_kwargs=True,
        )
        for dropout in model.modules():
            if isinstance(dropout, torch.nn.Dropout):
                dropout.p = 0.0
        model(**batch("right", device)).logits.square().mean().backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_within(*gradients, 1e-4)
    assert ["kv_lengths" in call for call in native_calls()] == [True] * 6


@pytest.mark.parametrize("padding", ["none", "right"])
def test_checkpointing_that_offloads_the_mask(device, padding):
    gradients = []
    for implementation in ("seqkern", "eager"):
        model = tiny_model("gpt2", implementation).to(device).train()
        model.gradient_checkpointing_enable()
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            logits = model(**batch(padding, device)).logits
        logits.square().mean().backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_within(*gradients, 1e-4)


@torch.no_grad()
def test_layers_that_share_keys_and_keep_only_the_last_queries(native_calls):
    ours, theirs = (tiny_model("gemma4_text", name) for name in ("seqkern", "eager"))
    ids = inputs_for(ours, "none")["input_ids"]
    assert_within(*(model(ids, logits_to_keep=5).logits for model in (ours, theirs)), 1e-4)
    assert ["mask" in call for call in native_calls()] == [False] * 4
    options = {"max_new_tokens": 8, "do_sample": False}
    prompt = ids[:1, :4].repeat(1, 3)
    assert torch.equal(ours.generate(prompt, prompt_lookup_num_tokens=3, **options), theirs.generate(prompt, **options))


@torch.no_grad()
def test_a_decoder_that_passes_a_window_and_no_mask():
    ours, theirs = (tiny_model("diffusion_gemma", name) for name in ("seqkern", "eager"))
    ids = inputs_for(ours, "none")["input_ids"]
    assert_within(*(model(ids, decoder_input_ids=ids).logits for model in (ours, theirs)), 1e-4)


@pytest.mark.parametrize("architecture", ["gemma4_audio", "nemotron_asr_streaming_encoder"])
@torch.no_grad()
def test_audio_encoders_that_can_read_only_one_kind_of_mask(architecture):
    model = tiny_model(architecture, None)
    features = torch.randn(3, 96, getattr(model.config, "num_mel_bins", 128))
    inputs = {"input_features": features, "attention_mask": padding_mask("right", 96).bool()}
    expected = model(**inputs).last_hidden_state
    model.config._attn_implementation = "seqkern"  # As a part of a larger model is given it.
    assert_within(model(**inputs).last_hidden_state, expected, 1e-4)


@pytest.mark.parametrize("described", [True, False])
def test_chosen_keys_are_laid_over_the_mask(described):
    ours, theirs = masks("none")
    indices = torch.tensor([4, -1, 8, 3], dtype=torch.int32).expand(3, 4, 4)
    is_chosen = torch.isin(torch.arange(9), indices)
    assert_within(attend(ours if described else theirs, indices=indices), attend((theirs == 0) & is_chosen), 1e-6)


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


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("bloom", r"attention code of its own \(BloomAttention\)"),
        ("deberta-v2", r"attention code of its own \(DisentangledSelfAttention\)"),
        ("gpt_neo", r"attention code of its own \(GPTNeoSelfAttention\)"),
        ("wavlm", "attention"),
        ("mamba", "no layer that looks up an attention function"),
    ],
)
def test_a_model_that_would_never_call_us_is_refused_at_once(architecture, reason):
    with pytest.raises(RuntimeError, match=f'^attn_implementation="seqkern": .*{reason}'):
        tiny_model(architecture, "seqkern")
    model = tiny_model(architecture, "eager")
    for switch in (patch, lambda model: model.set_attn_implementation("seqkern")):
        with pytest.raises(RuntimeError, match=reason):
            switch(model)
    assert model.config._attn_implementation == "eager"


def test_a_part_that_would_never_call_us_is_refused_only_if_it_alone_is_named():
    def build(implementation):
        config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(tiny_config("deberta-v2"), tiny_config("bert"))
        config._attn_implementation = implementation
        return hf.EncoderDecoderModel(config)

    with pytest.warns(UserWarning, match="does not run the attention of DisentangledSelfAttention,"):
        build("seqkern")
    with pytest.raises(RuntimeError, match="DebertaV2Model has attention code of its own"):
        build({"encoder": "seqkern"})


def test_a_model_from_elsewhere_may_give_the_interface_another_name():
    scope = {"__name__": "notebook", "functions": hf.AttentionInterface()}
    exec("def forward(self, *inputs): return functions[self.config._attn_implementation](self, *inputs)", scope)
    kind = type("Custom", (hf.PreTrainedModel,), {"forward": scope["forward"]})
    assert patch(kind(hf.PreTrainedConfig()))(*qkv(), None)[0].shape == (2, 5, 4, 8)


@torch.no_grad()
def test_a_model_whose_image_encoder_has_its_own_attention(native_calls):
    theirs = tiny_model("got_ocr2", "eager")
    with pytest.warns(UserWarning, match="does not run the attention of GotOcr2VisionAttention,") as caught:
        models = [patch(copy.deepcopy(theirs)), tiny_model("got_ocr2", "seqkern")]
    assert len(caught) >= 2
    for ours in models:
        assert_within(*(model(**inputs_for(model, "right")).logits for model in (ours, theirs)), 1e-4)
        assert len(native_calls()) == 2


def test_a_patch_that_raises_has_changed_nothing():
    model = tiny_model("got_ocr2", "eager")
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        patch(model)
    assert {part.config._attn_implementation for part in model.modules() if hasattr(part, "config")} == {"eager"}


def test_patch_takes_a_peft_model(native_calls):
    peft = pytest.importorskip("peft")
    theirs = peft.get_peft_model(pair("llama", "cpu")[1], peft.LoraConfig(init_lora_weights=False))
    ours = copy.deepcopy(theirs)
    assert patch(ours) is ours
    assert_within(*(model(**batch("right", "cpu")).logits for model in (ours, theirs)), 1e-4)
    assert len(native_calls()) == 2
    with pytest.raises(TypeError, match="model is of type Linear"):
        patch(torch.nn.Linear(1, 1))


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


@pytest.mark.parametrize("keyword", ["block_indices", "head_mask", "cu_seq_lens_q"])
def test_keywords_that_cannot_be_honoured_are_refused(keyword):
    with pytest.raises(RuntimeError, match=keyword):
        attention_forward(None, *qkv(), None, **{keyword: torch.arange(3)})
