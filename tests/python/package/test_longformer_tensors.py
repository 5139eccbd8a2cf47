"""Longformer attention under autograd, autocast and the compiler."""

import math

import numpy as np
import pytest
import torch

import seqkern as sk
from seqkern._torch.longformer import OPERATOR
from support.tensors import GRADIENT_BOUND, RESULT_BOUND, assert_within, plain_attention, randn, widened

NAMES = ("q", "k", "v", "global_q", "global_k", "global_v")


def six(tokens=9, channels=8, **keywords):
    return [randn(2, 2, tokens, channels, seed=seed, **keywords) for seed in range(6)]


def roles(tokens, device="cpu"):
    """Two global tokens in one item, and one in the other, which is padded."""
    is_global = torch.zeros(2, tokens, dtype=torch.bool)
    is_global[0, 0] = is_global[0, 3] = is_global[1, 2] = True
    mask = torch.arange(tokens) < torch.tensor([[tokens], [tokens - 1]])
    return {"is_global": is_global.to(device), "mask": mask.to(device)}


def call(*inputs, **options):
    return sk.longformer_attention(**dict(zip(NAMES, inputs, strict=False)), **options)


def dense(q, k, v, global_q, global_k, global_v, window, is_global, mask):
    tokens = torch.arange(q.size(2))
    is_key = mask[:, None, None]
    is_near = ((tokens[:, None] - tokens).abs() <= window) | is_global[:, None, None]
    ordinary = plain_attention(q, k, v, torch.where(is_near & is_key, 0, -math.inf))[0]
    everything = plain_attention(global_q, global_k, global_v, torch.where(is_key, 0, -math.inf))[0]
    return torch.where(is_global[:, None, :, None], everything, ordinary) * mask[:, None, :, None]


@pytest.mark.parametrize("form", ["shared", "full", "compact"])
def test_gradcheck(form):
    inputs = six(5, 2, dtype=torch.float64, grad=True)[: 3 if form == "shared" else 6]
    if form == "compact":
        inputs[3] = inputs[3].detach()[:, :, :3].requires_grad_()
    options = {"window": 1, "compact_global_q": form == "compact", "dropout": sk.Dropout(0.2, 3), **roles(5)}

    def function(*inputs):
        out, lse = call(*inputs, return_lse=True, **options)
        return out, lse[:, :, :4]

    assert torch.autograd.gradcheck(function, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_all_six_gradients(device, dtype):
    inputs = six(150, 64, device=device, dtype=dtype, grad=True)
    wide, dout = widened(*inputs), randn(2, 2, 150, 64, device=device, dtype=dtype, seed=9)
    out, expected = call(*inputs, window=20, **roles(150, device)), dense(*wide, 20, **roles(150))
    assert_within(out, expected, RESULT_BOUND[dtype])
    found, wanted = torch.autograd.grad(out, inputs, dout), torch.autograd.grad(expected, wide, widened(dout))
    for pair in zip(found, wanted, strict=True):
        assert_within(*pair, GRADIENT_BOUND[dtype])


def test_a_floating_mask_has_a_zero_gradient():
    mask = torch.tensor([[0.0] * 8 + [-1.0]] * 2, requires_grad=True)
    assert not torch.autograd.grad(call(*six(), window=1, mask=mask).sum(), mask)[0].any()


def test_autocast(device):
    inputs, options = six(device=device), {"window": 2, **roles(9, device)}
    with torch.autocast(device, torch.bfloat16):
        out = call(*inputs, **options)
    assert torch.equal(out, call(*(tensor.bfloat16() for tensor in inputs), **options))


def test_lists_mark_tokens():
    q = six()[0]
    expected = call(q, q, q, window=1, **roles(9))
    lists = {name: tensor.tolist() for name, tensor in roles(9).items()}
    np.testing.assert_array_equal(call(q.numpy(), q, q, window=1, **lists), expected)
    assert torch.equal(call(q.requires_grad_(), q, q, window=1, **lists), expected)
    with pytest.raises(ValueError, match="longformer_attention: is_global has rows of different lengths"):
        call(q, q, q, window=1, is_global=[[1], [0, 1]])


def test_opcheck(device):
    q, k, v, global_q, global_k, _ = six(device=device, grad=True)
    is_global, mask = roles(9, device).values()
    options = (global_q, global_k, None, mask, is_global, 2, False, 0.3, None, sk.Dropout(0.1, 1))
    flat = OPERATOR.forward_op.flatten(q, k, v, options)[3:]
    torch.library.opcheck(torch.ops.seqkern.longformer_attention, (q, k, v, *flat))
    results = torch.ops.seqkern.longformer_attention(q, k, v, *flat)
    arguments = [value.detach() if torch.is_tensor(value) else value for value in (q, q, k, v, *results, None, *flat)]
    wanted = [True, False, True, True, True, False]
    torch.library.opcheck(torch.ops.seqkern.longformer_attention_backward, (wanted, True, *arguments))


def test_one_compiled_graph_serves_all_lengths(device):
    def function(q, k, v, global_q, is_global, mask):
        options = {"is_global": is_global, "mask": mask, "global_q": global_q[:, :, :2], "compact_global_q": True}
        return sk.longformer_attention(q, k, v, window=2, **options)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in [("default", 9), ("fail_on_recompile", 14)]:
        inputs, marks = six(tokens, device=device, grad=True)[:4], roles(tokens, device)
        with torch.compiler.set_stance(stance):
            found = compiled(*inputs, **marks)
        runs = [(out, *torch.autograd.grad(out.square().sum(), inputs)) for out in (found, function(*inputs, **marks))]
        for pair in zip(*runs, strict=True):
            assert_within(*pair, 1e-5)
