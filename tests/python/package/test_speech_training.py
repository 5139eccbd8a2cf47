"""The example that trains on five of the operators, beside its twin in plain PyTorch."""

import re
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import seqkern as sk
from support.checkout import load_script

EXAMPLE = "examples/speech_training.py"
STEPS = 100


def plain_attention(q, k, v, kv_lengths):
    visible = torch.arange(k.shape[2], device=k.device) < kv_lengths[:, None, None, None]
    return functional.scaled_dot_product_attention(q, k, v, visible)


def plain_longformer(q, k, v, window, is_global, mask):
    places = torch.arange(q.shape[2], device=q.device)
    near = (places[:, None] - places).abs() <= window
    visible = (near | is_global[:, :, None] | is_global[:, None]) & mask[:, None]
    return functional.scaled_dot_product_attention(q, k, v, visible[:, None]) * mask[:, None, :, None]


def plain_ctc_loss(logits, labels, lengths):
    blank, counts = logits.shape[2] - 1, (labels >= 0).sum(1)
    return functional.ctc_loss(logits.log_softmax(2), labels.clamp(min=0), lengths, counts, blank, "none")


PLAIN = SimpleNamespace(
    attention=plain_attention,
    longformer_attention=plain_longformer,
    softmax=lambda x: x.softmax(-1),
    matmul=torch.matmul,
    ctc_loss=plain_ctc_loss,
)


def train_with(operators, device):
    example = load_script(EXAMPLE)
    example.train.__globals__["sk"] = operators
    torch.manual_seed(0)
    model = example.Recogniser().to(device)
    return list(example.train(model, STEPS, device))


def test_it_learns_as_its_twin_does(device, native_calls):
    expected = train_with(PLAIN, device)
    assert not native_calls()
    losses = train_with(sk, device)
    differentiated = ["attention", "longformer_attention", "softmax", "matmul"]
    expected_calls = {"ctc_loss", *differentiated, *(f"{name}_backward" for name in differentiated)}
    assert {call.split()[0] for call in native_calls()} == expected_calls
    # Training amplifies rounding, so the two agree step by step at first, and later only on the whole.
    assert losses[:30] == pytest.approx(expected[:30], rel=1e-3)
    assert fmean(losses[-20:]) == pytest.approx(fmean(expected[-20:]), rel=0.1)
    assert fmean(losses[-20:]) < losses[0] / 20


def test_it_transcribes_new_utterances(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [EXAMPLE])
    load_script(EXAMPLE, "__main__")
    assert int(re.search(r"(\d+) of 100 utterances are right", capsys.readouterr().out)[1]) >= 90
