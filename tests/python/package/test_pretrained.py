"""The examples' pretrained models, on our attention and on PyTorch's. They are downloaded on first use."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForQuestionAnswering, AutoTokenizer

from support.checkout import load_script
from support.tensors import assert_within

example = load_script("examples/pretrained_models.py")
LAYERS = 6


def pair(auto_class, name):
    return [auto_class.from_pretrained(name, attn_implementation=kind) for kind in ("seqkern", "sdpa")]


@pytest.fixture(scope="module")
def writers():
    return pair(AutoModelForCausalLM, example.WRITER)


def test_the_example_answers_its_questions(capsys):
    example.main()
    printed = capsys.readouterr().out
    assert "    Four score and seven years ago\n" in printed
    assert "brave men" in printed


def test_the_answers_are_those_of_sdpa(native_calls):
    readers = pair(AutoModelForQuestionAnswering, example.READER)
    ours, theirs = (example.answer(model, example.QUESTIONS, example.TEXT) for model in readers)
    assert ours == theirs
    assert ["kv_lengths=" in call for call in native_calls()] == [True] * LAYERS


def test_greedy_tokens_are_those_of_sdpa(writers, native_calls):
    ours, theirs = (example.generate(model, example.PROMPTS, tokens=12) for model in writers)
    assert ours == theirs
    calls = native_calls()
    assert len(calls) == 12 * LAYERS
    assert all(" q=float32(2, 12, 1, 64)" in call for call in calls[LAYERS:])


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_training_step_has_the_gradients_of_sdpa(writers, side, native_calls):
    tokenizer = AutoTokenizer.from_pretrained(example.WRITER, padding_side=side)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer([example.TEXT[:175], example.TEXT[177:250]], padding=True, return_tensors="pt")
    is_target = (batch.attention_mask * batch.attention_mask.roll(1, 1)).bool()
    labels = batch.input_ids.masked_fill(~is_target, -100)
    runs = [torch.autograd.grad(model(**batch, labels=labels).loss, list(model.parameters())) for model in writers]
    for found, expected in zip(*runs, strict=True):
        assert_within(found, expected, 1e-4)
    assert sum(call.startswith("attention_backward") for call in native_calls()) == LAYERS


def test_the_long_document_is_filled_in_as_without_the_patch(monkeypatch, capfd):
    monkeypatch.setenv("SEQKERN_VERBOSE", "1")
    monkeypatch.setattr("sys.argv", ["long_document.py"])
    load_script("examples/long_document.py", "__main__")
    printed, traced = capfd.readouterr()
    assert int(re.search(r"(\d+) of 40 words are right", printed)[1]) >= 20
    assert "40 of 40 guesses are those of the unpatched model" in printed
    assert traced.count("seqkern: longformer_attention q=float32(1, 12, 4096, 64)") == 12


def test_the_long_document_is_read_as_utf8_or_refused_in_one_line(tmp_path, monkeypatch):
    example, file = load_script("examples/long_document.py"), tmp_path / "text.txt"
    monkeypatch.setattr("sys.argv", ["long_document.py", "--text", str(file)])
    with pytest.raises(SystemExit, match=r"^.*text.txt: No such file or directory$"):
        example.main()
    file.write_text("Café", "utf-16")
    with pytest.raises(SystemExit, match=r"^.*text.txt is not UTF-8 text.*$"):
        example.main()
    file.write_text("Café", "utf-8-sig")
    assert example.read_text(file) == "Café"
