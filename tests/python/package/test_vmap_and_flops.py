"""`torch.vmap` against a loop over its samples, and what `FlopCounterMode` counts."""

import pytest
import torch
from torch import func
from torch.utils.flop_counter import FlopCounterMode

import seqkern as sk
from support.tensors import GRADIENT_BOUND, assert_within, qkv, randn

FLAGS = torch.tensor([[1, 0, 0, 1, 0], [0, 0, 1, 0, 0]])


def attention(q, k, v, mask, lengths):
    out, lse = sk.attention(q, k, v, mask=mask, kv_lengths=lengths, causal=True, q_offset="last", return_lse=True)
    return out * lse.unsqueeze(-1)


def longformer(q, k, twin, is_global):
    return sk.longformer_attention(q, k, k, window=1, global_v=twin, is_global=is_global, mask=[[1] * 5, [1] * 4 + [0]])


def product(**options):
    return lambda x, y: sk.matmul(x, y, scale=0.5, **options)


# A function, and its arguments or their shapes.
FOLDED = {
    "attention": (attention, (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3), (4, 1, 7), torch.tensor([7, 6])),
    "shared keys": (attention, (2, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8), (2, 1, 5, 7), torch.tensor([5, 7])),
    "blocks": (
        lambda q, k, visible: sk.attention(q, k, k, mask=sk.BlockMask(visible, (5, 2)), sinks=[0, 1]),
        (2, 2, 5, 8),
        (2, 1, 9, 8),
        FLAGS.bool().view(2, 1, 5),
    ),
    "longformer": (longformer, (2, 2, 5, 4), (2, 2, 5, 4), (2, 2, 5, 4), FLAGS),
    "softmax": (lambda x, w: sk.softmax(x, 0) * w, (3, 4), (3, 4)),
    "log_softmax": (lambda x: sk.log_softmax(x, logit_scale=2.0), (5,)),
    "matrices": (product(trans_x=True), (4, 3), (2, 1, 4, 5)),
    "row": (product(trans_x=True, trans_y=True, bias=[1.0] * 5), (4,), (2, 5, 4)),
    "column": (product(), (2, 3, 4), (4,)),
    "vectors": (product(), (4,), (4,)),
    "merge": (lambda x, lse: sk.merge_attention([x, x * x], [lse, -lse])[0], (2, 1, 3, 4), (2, 1, 3)),
}


def samples_of(argument, seed, device):
    if torch.is_tensor(argument):
        return torch.stack([argument, argument.flip(0), argument], -1).to(device)
    return randn(*argument, 3, seed=seed, device=device)


@pytest.mark.parametrize("name", FOLDED)
def test_vmap_makes_the_calls_of_one_sample_whichever_arguments_have_samples(device, name, native_calls):
    function, *arguments = FOLDED[name]
    stacked = [samples_of(argument, seed, device) for seed, argument in enumerate(arguments)]
    floating = tuple(place for place, x in enumerate(stacked) if x.is_floating_point())

    def with_gradients(*inputs):
        gradients, out = func.grad(lambda *x: ((out := function(*x)).square().sum(), out), floating, True)(*inputs)
        return out, *gradients

    for mapped in [range(len(stacked)), *([place] for place in range(len(stacked)))]:
        dims = tuple(-1 if place in mapped else None for place in range(len(stacked)))
        native_calls()
        found = func.vmap(with_gradients, dims)(
            *(x if dim else x[..., 0] for x, dim in zip(stacked, dims, strict=True))
        )
        calls = len(native_calls())
        for index in range(3):
            expected = with_gradients(*(x[..., index if dim else 0] for x, dim in zip(stacked, dims, strict=True)))
            assert calls == len(native_calls())
            for ours, theirs in zip(found, expected, strict=True):
                assert_within(ours[index], theirs, 1e-5)


def test_vmap_in_16_bits_under_autograd(device, native_calls):
    q, k, v = qkv(device=device, dtype=torch.bfloat16, grad=True)
    found = func.vmap(lambda q: sk.attention(q, k, v))(torch.stack([q, -q]))
    assert len(native_calls()) == 1
    expected = torch.stack([sk.attention(q, k, v), sk.attention(-q, k, v)])
    for pair in zip(*(torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (found, expected)), strict=True):
        assert_within(*pair, GRADIENT_BOUND[torch.bfloat16])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sk.attention(x, x, x, dropout=sk.Dropout(0.5, 1)),
        lambda x: sk.attention(x, x, x, scale=x[0, 0, 0]),
        lambda x: sk.attention(x, x, x, sinks=x[0, :, 0, 0], distance_bias=x[0, :, 0, :3]),
        lambda x: sk.attention(x, *[(x * 9).to(torch.int8)] * 2, k_scale=x[..., 0], v_scale=0.5),
        lambda x: sk.attention(x, x, x, q_starts=[0, 1, 4]),
        lambda x: sk.softmax(x, dropout=sk.Dropout(0.5, 1)),
        lambda x: sk.softmax(x[0, 0, 0, 0]),
        lambda x: sk.matmul(x, x, bias=x[0, 0, 0]),
        lambda x: sk.matmul(x, x[0, 0, 0], scale=[1.0, 2, 3, 4]),
    ],
)
def test_what_cannot_be_folded_is_looped_over(function):
    samples = randn(3, 1, 2, 4, 4)
    assert torch.equal(func.vmap(function)(samples), torch.stack([function(x) for x in samples]))


def test_vmap_keeps_the_errors_of_one_sample():
    samples = randn(3, 2, 1, 4, 4)
    with pytest.raises(ValueError, match="axis"):
        func.vmap(lambda x: sk.softmax(x, -5))(samples)
    with pytest.raises(ValueError, match="kv_lengths has shape"):
        func.vmap(lambda x: sk.attention(x, x, x, kv_lengths=[2]))(samples)


def flops(function, *inputs):
    """Gives the forward's and the backward's."""
    with FlopCounterMode(display=False) as forward:
        out = function(*inputs)
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_flops_of_attention(place, dtype):
    q, k, v = qkv(device=place, dtype=dtype, grad=True)
    scores = 2 * 4 * 5 * 7
    assert flops(sk.attention, q, k, v[..., :3]) == (2 * scores * (8 + 3), 2 * scores * (3 * 8 + 2 * 3))


def test_flops_follow_packed_sequences_and_longformers_pattern():
    x = randn(1, 2, 10, 4, grad=True)
    per_score = torch.tensor([4, 10]) * 2 * 4
    assert flops(lambda: sk.attention(x, x, x, q_starts=[0, 3, 10])) == tuple(per_score * (9 + 49))
    is_global = [[1] + [0] * 9]
    assert flops(lambda: sk.longformer_attention(x, x, x, window=1, is_global=is_global)) == tuple(
        per_score * (30 + 20)
    )


def test_flops_of_products_are_pytorchs():
    x, weight, labels = randn(2, 6, 4, grad=True), randn(5, 4, grad=True), torch.arange(12).view(2, 6) % 5
    expected = flops(torch.nn.functional.linear, x, weight)
    assert flops(lambda: sk.matmul(x.mT, weight, trans_x=True, trans_y=True)) == expected
    assert flops(sk.linear_cross_entropy, x, weight, labels) == (sum(expected), 0)
    assert flops(lambda: sk.linear_cross_entropy(x, weight, labels, reduction="none")) == (expected[0], sum(expected))
