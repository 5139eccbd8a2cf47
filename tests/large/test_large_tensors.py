"""Tensors of more than 2^31 elements, which take up to 50 GiB. `make test-large` runs these, and CI does not.

Each problem repeats a few items along its batch. Every copy must give what those items give alone, which the usual
suite holds to float64.
"""

import math

import pytest
import torch

import seqkern as sk

PERIOD = 7  # No power of two is a multiple of it, so an offset that wraps around finds another item.
CHUNK = 2**27  # Elements compared at a time.


def attention(q, k, dout):
    out, lse = sk.attention(q, k, k, return_lse=True)
    return out, lse, sk.attention_backward(dout, q, k, k, out, lse, wanted=("q",)).q


def decode(q, k, dout):
    out, lse = sk.attention(q, k, k, return_lse=True)
    return out, sk.attention_backward(dout, q, k, k, out, lse, wanted=("k",)).k


def longformer(x):
    options = {"window": 4, "is_global": (torch.arange(x.shape[2], device=x.device) == 9).expand(len(x), -1)}
    out, lse = sk.longformer_attention(x, x, x, scale=0.02, return_lse=True, **options)
    return out, sk.longformer_attention_backward(x, x, x, x, out, lse, scale=0.02, wanted=("v",), **options).v


def softmax(x):
    y = sk.softmax(x)
    return y, sk.softmax_backward(x, y)


def inner_softmax(x):
    return (sk.softmax(x, axis=1),)


def matmul(x, y):
    out = sk.matmul(x, y)
    return out, sk.matmul_backward(out, x, y).y


def ctc(batch_first):
    logits = batch_first.transpose(0, 1)
    labels = torch.tensor([5, 900, 900], device=logits.device).expand(len(batch_first), -1)
    loss, grad = sk.ctc_loss(logits, labels, return_grad=True)
    return loss, grad.transpose(0, 1), *sk.ctc_align(logits, labels), *sk.ctc_greedy_decode(logits)


ITEM_SHAPES = {
    attention: [(4, 1024, 64), (4, 16, 64), (4, 1024, 64)],
    decode: [(4, 1, 64), (4, 1024, 64), (4, 1, 64)],
    longformer: [(4, 1024, 64)],
    softmax: [(256, 1000)],
    inner_softmax: [(256, 1000)],
    matmul: [(4096, 32), (32, 32)],
    ctc: [(64, 4000)],
}


@pytest.mark.parametrize("operator", ITEM_SHAPES, ids=lambda operator: operator.__name__)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_item_is_as_if_alone(device, operator):
    if device not in sk.backends():
        pytest.skip(f"there is no {device} back end")
    torch.manual_seed(0)
    few = [torch.randn(PERIOD, *shape).to(device, torch.bfloat16) for shape in ITEM_SHAPES[operator]]
    copies = 2**31 // max(tensor.numel() for tensor in few) + 2
    many = [tensor.expand(copies, *tensor.shape).flatten(0, 1) for tensor in few]
    assert max(tensor.untyped_storage().nbytes() for tensor in many) > 2**32

    for found, expected in zip(operator(*many), operator(*few), strict=True):
        bound = 1.6e-2 * expected.abs().max() if expected.is_floating_point() else 0
        for chunk in found.unflatten(0, (copies, PERIOD)).split(math.ceil(CHUNK / expected.numel())):
            for extreme in (chunk.amin(0), chunk.amax(0)):
                assert (extreme - expected).abs().max() <= bound


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pages_far_into_the_pool(device, queries):
    if device not in sk.backends():
        pytest.skip(f"there is no {device} back end")
    torch.manual_seed(0)
    q, few = (torch.randn(shape).to(device, torch.bfloat16) for shape in ((2, 16, queries, 128), (128, 16, 8, 128)))
    # Page 131,072 starts at element 2^31. An offset that wraps around finds the NaN of the first ones.
    pool = torch.empty((131_072 + 64, 16, 8, 128), dtype=torch.bfloat16, device=device)
    pool[:128], pool[-128:] = math.nan, few
    pages = torch.randperm(128, device=device).view(2, 64)
    found, expected = (
        sk.attention(q, keys, keys, pages=pages + len(keys) - 128, kv_lengths=[1024, 1000], causal=True)
        for keys in (pool.transpose(1, 2), few.transpose(1, 2))
    )
    assert (found - expected).abs().max() <= 1.6e-2 * expected.abs().max()
