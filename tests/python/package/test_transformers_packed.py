"""Packed documents in tiny random models, against each document alone under "eager"."""

import copy
import functools
import inspect
import itertools
import subprocess
import sys

import pytest
import torch
import transformers as hf

from seqkern.transformers import patch
from seqkern.transformers._packing import find_documents
from support.architectures import inputs_for, tiny_model
from support.checkout import load_script
from support.tensors import LargestTensor, assert_within

ROWS = [[9, 1, 3], [2, 11], [13]]
TOKENS = 13


@functools.cache
def _built(architecture, implementation):
    return tiny_model(architecture, implementation)


def model_of(architecture, implementation="seqkern", device="cpu"):
    return copy.deepcopy(_built(architecture, implementation)).to(device)


def packed(rows, device="cpu", boundaries=False):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    ids = torch.randint(4, 60, positions.shape, generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids.to(device), "position_ids": positions.to(device)}
    if boundaries:
        starts = torch.tensor([0, *itertools.accumulate(itertools.chain(*rows))], dtype=torch.int32, device=device)
        inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts.clone()}
    return inputs


def run(model, *arguments, **inputs):
    return model(*arguments, **inputs)[0].flatten(0, 1)


def with_gradients(model, out):
    """The result, a loss on it, and that loss's gradients."""
    loss = torch.nn.functional.cross_entropy(out, torch.arange(len(out), device=out.device) % out.size(1))
    loss.backward()
    return out, loss, torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


@functools.cache
def each_alone(architecture, rows):
    model, ids = model_of(architecture, "eager"), packed(ROWS[:rows])["input_ids"].flatten()
    documents = ids.split(list(itertools.chain(*ROWS[:rows])))
    return with_gradients(model, torch.cat([run(model, document[None]) for document in documents]))


def assert_apart(architecture, model, out, rows):
    for found, expected in zip(with_gradients(model, out), each_alone(architecture, rows), strict=True):
        assert_within(found, expected, 2e-4)


def are_packed(calls):
    return {"q_starts=" in call and "mask=" not in call for call in calls} == {True}


# Causal; a window and a cap; sinks; positions that reach only the mask; an encoder; only layers; and neither.
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss", "persimmon", "bert", "eurobert", "modernbert"])
@pytest.mark.parametrize(
    ("rows", "form"), [(1, "cache"), (3, "cache"), (3, "no cache"), (3, "ones"), (1, "boundaries"), (3, "boundaries")]
)
def test_documents_stay_apart(device, architecture, rows, form, native_calls):
    model, inputs = model_of(architecture, device=device), packed(ROWS[:rows], device, form == "boundaries")
    if form == "ones":
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    assert_apart(architecture, model, run(model, **inputs, use_cache=form != "no cache"), rows)
    assert are_packed(native_calls())


def test_boundaries_may_divide_what_the_positions_join():
    model, inputs = model_of("llama"), packed(ROWS, boundaries=True)
    inputs["position_ids"][1] = torch.arange(TOKENS)
    assert_apart("llama", model, run(model, **inputs), 3)


def test_a_decoders_positions_do_not_divide_an_encoders_text_of_the_same_length():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.BertConfig(**sizes, num_hidden_layers=1, is_decoder=True, add_cross_attention=True)
    torch.manual_seed(0)
    model, is_real = hf.BertModel(config).eval(), torch.arange(TOKENS) >= 3
    inputs = packed([[1, 1, 1, 10]]) | {"encoder_hidden_states": torch.randn(1, TOKENS, 32)}
    expected = run(model, **inputs, attention_mask=is_real[None])[is_real]
    assert_within(run(patch(model), **inputs, attention_mask=is_real[None])[is_real], expected, 2e-5)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("architecture", ["mistral", "modernbert"])
def test_boundaries_need_no_positions(device, architecture, rows):
    """Rotary positions count only by their differences."""
    model, inputs = model_of(architecture, device=device), packed(ROWS[:rows], device, boundaries=True)
    del inputs["position_ids"]
    assert_apart(architecture, model, run(model, **inputs), rows)


# Chunks; a mask that the model edits; keys that an indexer chooses, which knows only the boundaries.
@pytest.mark.parametrize(("architecture", "rows"), [("llama4_text", 3), ("doge", 3), ("deepseek_v32", 1)])
def test_patterns_that_take_a_square_mask_keep_documents_apart(architecture, rows):
    model, inputs = model_of(architecture), packed(ROWS[:rows], boundaries=architecture == "deepseek_v32")
    # Without a cache "eager" keeps them apart too, and breaks the ties among chosen keys as in this packed run.
    expected = run(model_of(architecture, "eager"), **inputs, use_cache=False)
    assert_within(run(model, **inputs, use_cache=True), expected, 2e-4)


@pytest.mark.parametrize("architecture", ["llama", "eurobert", "distilbert"])
@pytest.mark.parametrize("places", [[13, 13], [0, 0], [0, 13], [4, 9]], ids=["right", "left", "both", "inside"])
def test_packed_rows_with_padding(device, architecture, places, native_calls):
    is_real = torch.ones(3, TOKENS + 2, dtype=torch.bool, device=device)
    is_real[:, [places[0], places[1] + 1]] = False
    inputs = {
        name: torch.zeros_like(is_real).long().masked_scatter(is_real, x) for name, x in packed(ROWS, device).items()
    }
    model = model_of(architecture, device=device)
    assert_apart(architecture, model, run(model, **inputs, attention_mask=is_real.long())[is_real.flatten()], 3)
    assert are_packed(native_calls()) == (places[0] != 4)


@torch.no_grad()
def test_padding_does_not_move_the_chunks_of_documents():
    model, inputs = model_of("llama4_text"), packed(ROWS)
    padded = {name: torch.nn.functional.pad(x, (2, 0)) for name, x in inputs.items()}
    found = model(**padded, attention_mask=(torch.arange(TOKENS + 2) >= 2).expand(3, -1)).logits
    assert_within(found[:, 2:], model(**inputs).logits, 2e-4)


# Learned positions; a mask of its own making; positions that become three.
@pytest.mark.parametrize("architecture", ["distilbert", "layoutlm", "qwen2_vl"])
@pytest.mark.parametrize("patched", [False, True])
def test_models_that_keep_the_positions_to_themselves(architecture, patched):
    model = patch(model_of(architecture, "eager"), linear=False) if patched else model_of(architecture)
    assert_apart(architecture, model, run(model, **packed(ROWS)), 3)


def with_a_forward_from_before_the_switch(architecture, wrap):
    """A new class, as one that was watched earlier would already have its wrapper."""
    kind = type(_built(architecture, "eager"))
    model = tiny_model(architecture, "eager", type("Unseen", (kind,), {"forward": inspect.unwrap(kind.forward)}))
    wrap(model)
    return patch(model, linear=False)


@pytest.mark.parametrize("way", ["forward", "replica", "compiled", "compiled first", "device_map", "device_map undone"])
def test_documents_stay_apart_however_the_model_is_called(way):
    model, (ids, positions) = model_of("distilbert"), packed(ROWS).values()
    if way == "compiled first":
        model = with_a_forward_from_before_the_switch(
            "distilbert", lambda model: setattr(model, "forward", torch.compile(model.forward, backend="eager"))
        )
    elif way.startswith("device_map"):
        hooks = pytest.importorskip("accelerate.hooks")
        add_hook = functools.partial(hooks.add_hook_to_module, hook=hooks.ModelHook())
        model = copy.deepcopy(with_a_forward_from_before_the_switch("distilbert", add_hook))
        if way.endswith("undone"):
            hooks.remove_hook_from_module(model)
    forward = (model._replicate_for_data_parallel() if way == "replica" else model).forward
    forward = torch.compile(forward, backend="eager", fullgraph=True) if way == "compiled" else forward
    assert_apart("distilbert", model, run(forward, ids, None, None, positions), 3)


def test_documents_stay_apart_when_other_code_replaces_the_forward():
    model = model_of("distilbert")
    model.forward = inspect.unwrap(type(model).forward).__get__(model)  # As accelerate's unwrap_model may.
    assert_apart("distilbert", model, run(model, **packed(ROWS)), 3)


def test_a_hybrid_without_its_head_refuses_documents_also_in_a_new_process(tmp_path):
    model, inputs = model_of("jamba").model, packed(ROWS)
    with pytest.raises(RuntimeError, match="position_ids restart"):
        model.forward(**inputs)
    torch.save((model, inputs), tmp_path / "saved")
    code = "import sys, torch; model, inputs = torch.load(sys.argv[1], weights_only=False); model.forward(**inputs)"
    result = subprocess.run([sys.executable, "-c", code, tmp_path / "saved"], capture_output=True, check=False)
    assert b"position_ids restart" in result.stderr


@torch.no_grad()
def test_an_indexer_learns_of_the_documents_in_one_row():
    model, inputs = model_of("deepseek_v32"), packed(ROWS[:1])
    expected = run(model_of("deepseek_v32", "eager"), **packed(ROWS[:1], boundaries=True), use_cache=False)
    assert_within(run(model, **inputs), expected, 2e-4)


@pytest.mark.skipif(not hasattr(hf.masking_utils, "create_compression_mask"), reason="its indexers read the mask")
@torch.no_grad()
def test_an_indexer_refuses_documents_that_it_cannot_tell_apart():
    model, inputs = model_of("deepseek_v32"), packed(ROWS[:1])
    with pytest.raises(RuntimeError, match="padding inside one"):
        model(**inputs, attention_mask=(torch.arange(TOKENS) != 4)[None])
    with pytest.raises(RuntimeError, match="expected a batch of 1"):
        model(**packed(ROWS))


# A convolution; a recurrence without one; neighbours in the embedding; pooled keys; a model around the stack.
@pytest.mark.parametrize("architecture", ["jamba", "minimax", "mobilebert", "deepseek_v4", "inkling_mm_model"])
@pytest.mark.parametrize("marker", ["position_ids", "cu_seq_lens_q"])
@torch.no_grad()
def test_models_that_mix_tokens_outside_attention_refuse_documents(architecture, marker):
    model, inputs = model_of(architecture), packed(ROWS, boundaries=True)
    with pytest.raises(RuntimeError, match=f"{marker} .*packed documents, which .* would let see each other"):
        model(input_ids=inputs["input_ids"], **{marker: inputs[marker]})


@torch.no_grad()
def test_a_hybrid_refuses_only_documents_and_only_on_seqkern():
    model, (ids, positions) = model_of("qwen3_5_text"), packed(ROWS).values()
    with pytest.raises(RuntimeError, match="position_ids restart"):
        model(ids, position_ids=positions.expand(4, -1, -1))
    model(**packed([[TOKENS]] * 3) | {"position_ids": torch.arange(TOKENS).expand(4, 3, -1)})
    options = inputs_for(model, "left") | {"max_new_tokens": 3, "do_sample": False}
    found = model.generate(**options)
    model.set_attn_implementation("eager")
    assert torch.equal(found, model.generate(**options))
    model(ids, position_ids=positions)


@torch.no_grad()
def test_a_compiled_hybrid_refuses_documents():
    model = model_of("lfm2_moe")
    model.compile(backend="aot_eager")
    inputs = packed([[TOKENS]]) | {"use_cache": False}
    assert_within(run(model, **inputs), run(model_of("lfm2_moe", "eager"), **inputs), 2e-4)
    with pytest.raises(RuntimeError, match="position_ids restart"):
        model(**inputs | packed(ROWS[:1]))


@torch.no_grad()
def test_a_static_cache_refuses_documents_that_its_mask_lacks():
    model, (ids, positions) = model_of("qwen2_vl"), packed(ROWS).values()
    with pytest.raises(RuntimeError, match=r"position_ids restart, expected .* no static cache"):
        model(ids, None, positions, hf.StaticCache(model.config, 20))


def test_an_empty_static_cache():
    model, (ids, positions) = model_of("gemma2"), packed(ROWS).values()
    with torch.no_grad():
        out = run(model, ids, None, positions, hf.StaticCache(model.config, 20))
    assert_within(out, each_alone("gemma2", 3)[0], 2e-4)


@pytest.mark.parametrize("boundaries", [False, True])
def test_layers_that_keep_only_the_last_queries(boundaries):
    found = model_of("gemma4_text")(**packed(ROWS, boundaries=boundaries), logits_to_keep=5).logits
    assert_within(found, each_alone("gemma4_text", 3)[0].view(3, TOKENS, -1)[:, -5:], 2e-4)


@pytest.mark.parametrize("architecture", ["gemma2", "eurobert", "modernbert"])
@pytest.mark.parametrize("way", ["reentrant", "plain", "offloaded"])
def test_checkpointing(device, architecture, way):
    model = model_of(architecture, device=device).train()
    model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if way == "offloaded" else torch.enable_grad():
        out = run(model, **packed(ROWS, device))
    assert_apart(architecture, model, out, 3)


@pytest.mark.parametrize(
    ("architecture", "part", "keywords"),
    [
        ("llama", "model", {"use_cache": False}),
        ("gemma2", "model", {"use_cache": True}),
        ("llama", "layers", {"use_cache": False}),
        ("eurobert", "model", {}),
        ("modernbert", "model", {}),
    ],
)
def test_compiled(device, architecture, part, keywords, native_calls):
    model = model_of(architecture, device=device)
    for module in [model] if part == "model" else model.model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    inputs = packed(ROWS, device, boundaries=keywords.get("use_cache", False))
    assert_apart(architecture, model, run(model, **inputs, **keywords), 3)
    assert are_packed(native_calls()) or (part == "model" and torch.__version__ < "2.16")


@torch.no_grad()
def test_compiled_code_refuses_documents_beside_an_attention_mask():
    model, inputs = model_of("llama"), packed(ROWS) | {"attention_mask": torch.ones(3, TOKENS)}
    model.compile(fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="position_ids restart in compiled code, expected no attention_mask"):
        model(**inputs)


def test_the_refusal_survives_code_generation():
    find = torch.compile(
        lambda positions, is_real: find_documents(positions, is_real, 8, 4096, 4096, 0), fullgraph=True
    )
    positions, is_real = torch.arange(4096)[None], torch.ones(8, 4096, dtype=torch.bool)
    assert find(positions, is_real) is None
    with pytest.raises(RuntimeError, match="position_ids restart"):
        find(positions % 100, is_real)


@pytest.mark.parametrize("starts", [[0, 9, 13], [0, 9, 13, 40]])
def test_boundaries_that_do_not_cover_the_batch_are_refused(starts):
    with pytest.raises(RuntimeError, match="cu_seq_lens_q does not end with the layer's last token"):
        model_of("llama")(packed(ROWS)["input_ids"], cu_seq_lens_q=torch.tensor(starts))


@pytest.mark.parametrize(
    ("architecture", "positions", "is_real"),
    [
        ("llama", [0, 0, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ("llama", [1, 1, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ("llama", [0, 1, 2, 3, 0, 0], [1, 1, 1, 1, 0, 0]),
        ("llama", [0, 1, 0, 2, 3, 4], [1, 1, 0, 1, 1, 1]),
        ("llama", [0, 1, 2, 2, 2, 7], [1] * 6),
        ("eurobert", [0, 0, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ("eurobert", [0, 1, 2, 3, 0, 0], [1, 1, 1, 1, 0, 0]),
        ("modernbert", [0, 0, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ("jamba", [1, 1, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ("qwen3_5_text", [[[0] * 6], [[0, 0, 0, 1, 1, 1]], [[0, 1, 2, 0, 1, 2]]], [1] * 6),
        ("qwen2_vl", [[[0] * 6], [[0, 0, 0, 1, 1, 1]], [[0, 1, 2, 0, 1, 2]]], [1] * 6),
    ],
)
@torch.no_grad()
def test_other_positions_are_not_taken_for_documents(architecture, positions, is_real, native_calls):
    is_real = torch.tensor(is_real).bool()
    inputs = {"position_ids": torch.atleast_2d(torch.tensor(positions)), "attention_mask": is_real[None].long()}
    outs = [run(model_of(architecture, name), torch.arange(5, 11)[None], **inputs) for name in ("seqkern", "eager")]
    assert_within(*(out[is_real] for out in outs), 2e-4)
    assert {"q_starts" in call for call in native_calls()} == {False}


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_tokens_after_a_cache_continue_its_text(static):
    outs = []
    for model in (model_of("gemma2"), model_of("gemma2", "eager")):
        cache = hf.StaticCache(model.config, 20) if static else hf.DynamicCache(config=model.config)
        model(torch.arange(5, 9)[None], None, None, cache)
        outs.append(run(model, torch.arange(9, 13)[None], None, torch.tensor([[4, 5, 4, 5]]), cache))
    assert_within(*outs, 2e-4)


@pytest.mark.parametrize("use_cache", [False, True])
def test_memory_is_linear(use_cache):
    model, inputs = model_of("gemma2"), packed([[100] * 20])
    with LargestTensor() as largest:
        run(model, **inputs, use_cache=use_cache).sum().backward()
    assert largest.elements == 2000 * model.config.vocab_size


@pytest.mark.parametrize("architecture", ["qwen3_vl_vision", "pixtral"])
@pytest.mark.parametrize("patched", [False, True])
def test_vision_encoders_pack_their_images(architecture, patched, native_calls):
    theirs = model_of(architecture, "eager")
    ours = patch(copy.deepcopy(theirs)) if patched else model_of(architecture)
    inputs = inputs_for(theirs, "none")
    runs = [with_gradients(model, model(**inputs).last_hidden_state.flatten(0, -2)) for model in (ours, theirs)]
    for pair in zip(*runs, strict=True):
        assert_within(*pair, 2e-4)
    # In transformers 5.17 Pixtral marks its images by a mask only.
    assert are_packed(native_calls()) == ("cu_seq_lens_q" in inspect.getsource(inspect.getmodule(theirs)))


example = load_script("examples/packed_finetuning.py")


def test_the_example_trains_and_saves(tmp_path, monkeypatch, capfd):
    tokenizer = hf.ByT5Tokenizer(extra_ids=0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    for part in (tokenizer, hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(tokenizer), **sizes))):
        part.save_pretrained(tmp_path)
    options = ["--model", str(tmp_path), "--learning-rate", "0.02", "--output", str(tmp_path / "tuned")]
    monkeypatch.setattr("sys.argv", ["packed_finetuning.py", *options])
    monkeypatch.setenv("SEQKERN_VERBOSE", "1")
    example.main()
    printed, traced = capfd.readouterr()
    words = printed.splitlines()[-1].split()
    assert float(words[6]) < 0.8 * float(words[1])
    assert traced.count("q_starts=") == 20
    before, after = (hf.AutoModel.from_pretrained(folder).norm.weight for folder in (tmp_path, tmp_path / "tuned"))
    assert not torch.equal(before, after)


def test_the_example_reads_paragraphs_or_ends_in_one_line(tmp_path):
    file = tmp_path / "text.txt"
    for content, message in [(None, "No such file"), ("é".encode("utf-16"), "is not UTF-8"), (b" \n", "has no text")]:
        if content:
            file.write_bytes(content)
        with pytest.raises(SystemExit, match=f"^.*text.txt.* {message}.*$"):
            example.read_paragraphs(file)
    file.write_bytes("\r\nCafé \r\nau lait\r\n \r\n\r\nTea".encode("utf-8-sig"))
    assert example.read_paragraphs(file) == ["Café\nau lait", "Tea"]
