"""transformers' continuous batching on our attention, against `generate` on "eager", one prompt at a time."""

import re
import subprocess
import sys

import pytest
import torch
import transformers as hf
from transformers.generation.continuous_batching import cache as batching_cache

from seqkern.transformers import patch
from support.architectures import tiny_model
from support.checkout import load_script

NEW_TOKENS = 10
PAGE_SIZE = "page_size" if hasattr(hf.ContinuousBatchingConfig, "page_size") else "block_size"
SETTINGS = {
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": 6},
    "mistral": {"sliding_window": 6},
}


@pytest.fixture(scope="module")
def prompts():
    """Some share pages with an earlier one, and some take several steps."""
    text = torch.randint(4, 40, (90,), generator=torch.Generator().manual_seed(0)).tolist()
    return [text[:19], text[20:21], text[30:72], text[:17] + text[80:83], text[73:80], text[:9]]


def expected_of(architecture, prompts, device):
    model = tiny_model(architecture, "eager", settings=SETTINGS.get(architecture)).to(device)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    outs = [model.generate(torch.tensor([ids], device=device), **options) for ids in prompts]
    return model, [out[0, -NEW_TOKENS:].tolist() for out in outs]


def served(model, prompts, **settings):
    settings = {PAGE_SIZE: 4, "num_blocks": 96, "max_batch_tokens": 24, "max_requests_per_batch": 4} | settings
    generation = hf.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, generation, hf.ContinuousBatchingConfig(**settings))
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss", "mistral"])
def test_the_tokens_are_those_of_generate(device, architecture, prompts):
    model, expected = expected_of(architecture, prompts, device)
    # In f32, PyTorch's grouped product for the experts copies to the host, which no graph can hold.
    settings = {"use_cuda_graph": False} if architecture == "gpt_oss" else {}
    assert served(patch(model), prompts, **settings) == expected
    assert model.config._attn_implementation == "seqkern"


@pytest.mark.skipif(not hasattr(batching_cache, "MLACacheAllocator"), reason="transformers cannot serve these yet")
@pytest.mark.parametrize("architecture", ["deepseek_v3", "diffllama"])
def test_a_model_that_reworks_its_cached_tensors_gathers_them(device, architecture, prompts):
    model, expected = expected_of(architecture, prompts, device)
    assert served(patch(model), prompts) == expected


@pytest.mark.parametrize("settings", [{}, {"max_blocks_per_request": 0}, {"max_blocks_per_request": 8}])
def test_the_cache_is_read_in_place(device, settings, prompts, native_calls):
    model, expected = expected_of("llama", prompts, device)
    model.set_attn_implementation("seqkern")
    assert served(model, prompts, use_cuda_graph=False, **settings) == expected
    calls = [call for call in native_calls() if re.search("q_starts=|pages=", call)]
    unpaged = [re.findall(r"\b[qk]=\w+\(1, \d+, (\d+)", call) for call in calls if "pages=" not in call]
    assert len(unpaged) < len(calls) / 4
    assert all(queries == keys for queries, keys in unpaged)
    assert any("q_starts=" not in call for call in calls) == (settings.get("max_blocks_per_request") != 0)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_the_padding_that_graphs_need_changes_nothing(architecture, prompts):
    model, expected = expected_of(architecture, prompts, "cpu")
    with torch.compiler.set_stance("force_eager"):  # Asking to compile is what pads a step on the CPU.
        assert served(patch(model), prompts, varlen_compile_config=hf.CompileConfig(backend="eager")) == expected


def test_graphs_are_on_by_default(cuda):
    model = patch(tiny_model("llama", "eager").cuda())
    with model.continuous_batching_context_manager(
        hf.GenerationConfig(), continuous_batching_config=hf.ContinuousBatchingConfig(num_blocks=8), warmup=False
    ) as manager:
        assert manager.continuous_batching_config.cuda_graph_booleans == (True, True)


@pytest.mark.parametrize(("given", "expected"), [(None, 8192), (9000, 9000)])
def test_a_step_is_no_larger_for_a_given_number_of_pages(given, expected):
    settings = hf.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=given)
    manager = tiny_model("llama", "seqkern").init_continuous_batching(hf.GenerationConfig(), settings)
    manager.warmup()
    assert manager.batch_processor.max_batch_tokens == expected


def test_a_model_that_masks_by_its_cached_values_is_refused(prompts):
    with pytest.raises(RuntimeError, match="DogeForCausalLM makes its mask from its cached values"):
        served(tiny_model("doge", "seqkern"), prompts)


def test_other_implementations_are_left_alone(prompts, native_calls):
    model, expected = expected_of("llama", prompts, "cpu")
    assert served(model, prompts) == expected
    assert not native_calls()


def test_the_example_continues_its_prompts_as_generate_does(tmp_path, monkeypatch, capsys):
    example, texts = load_script("examples/serve_prompts.py"), ["The capital of France is", "One, two, three,"]
    (file := tmp_path / "prompts.txt").write_text("\n\n".join(texts))
    arguments = ["--prompts", str(file), "--tokens", "4", "--device", "cpu", "--cache-pages", "8"]
    monkeypatch.setattr("sys.argv", ["serve_prompts.py", *arguments])
    example.main()
    printed = capsys.readouterr().out
    tokenizer = hf.AutoTokenizer.from_pretrained(example.MODEL)
    model = hf.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)
    for text in texts:
        ids = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=4, do_sample=False)
        assert repr(tokenizer.decode(ids[0])) in printed
    assert re.search(r"8 tokens in .* tokens a second", printed)


def test_the_server_patches_the_models_that_it_loads(tmp_path):
    tiny_model("llama", "eager").save_pretrained(tmp_path)
    code = (
        "import sys, seqkern.transformers.serve as serve\n"
        "for name in None, 'sdpa':\n"
        "    loader = serve._LOADER(device='cpu', attn_implementation=name)\n"
        "    print(loader._load_model(sys.argv[1] + '@main').config._attn_implementation)"
    )
    run = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=False)
    assert run.stdout.split() == ["seqkern", "sdpa"], run.stderr
