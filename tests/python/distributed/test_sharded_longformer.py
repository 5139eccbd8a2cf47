"""Longformer across ranks against the float64 reference, and what it sends."""

import numpy as np
import pytest
import torch

import seqkern as sk
import seqkern.distributed as skd
from support.accuracy import BF16, F16, F32, F64, normal
from support.longformer_reference import TWINS, Longformer
from support.sharded import check_slices, positions, random_lengths, traffic
from support.tensors import GRADIENT_BOUND, RESULT_BOUND, assert_within, randn


def inputs(tokens, dtype=F32, twins=TWINS, globals_share=0.1, padding_share=0.1, batch=2, channels=8, seed=0):
    rng = np.random.default_rng(seed)
    arrays = {name: normal(rng, (batch, 2, tokens, channels), dtype) for name in ("q", "k", "v", *twins)}
    if globals_share:
        arrays["is_global"] = rng.random((batch, tokens)) < globals_share
    if padding_share:
        arrays["mask"] = rng.random((batch, tokens)) >= padding_share
    return arrays


def check(ranks, device, arrays, lengths, seeds=("dout", "dlse"), **options):
    places = positions(lengths)
    reference = Longformer(**arrays, **options)
    check_slices(ranks, "longformer_attention", arrays, reference, places, places, device, options, seeds)


@pytest.mark.parametrize("lengths", [[70], [64, 64], [45, 0, 86], [33, 1, 5, 70]], ids=len)
@pytest.mark.parametrize("window", [0, 4, 40, 2**63 - 1])
@pytest.mark.parametrize("twins", [(), TWINS], ids=["shared", "twins"])
def test_results_and_gradients(ranks, device, lengths, window, twins):
    check(ranks, device, inputs(sum(lengths), twins=twins), lengths, window=window)


@pytest.mark.parametrize("dtype", [F64, F16, BF16], ids=str)
@pytest.mark.parametrize("window", [32, 300])
def test_types(ranks, device, dtype, window):
    if (device, dtype) == ("cuda", F64):
        pytest.skip("CUDA has no float64")
    check(ranks, device, inputs(543, dtype, globals_share=0.02, channels=64), [150, 129, 64, 200], window=window)


@pytest.mark.parametrize("seed", range(50))
def test_random_problems(ranks, device, seed):
    rng = np.random.default_rng(seed)
    tokens, twins = int(rng.integers(0, 50)), [name for name in TWINS if rng.random() < 0.5]
    shares = rng.choice([0, 0.05, 0.3, 1]), rng.choice([0, 0.2, 0.9])
    arrays = inputs(tokens, F64 if device == "cpu" else F32, twins, *shares, channels=7 + seed % 3, seed=seed)
    if "mask" in arrays:
        arrays["mask"] = [arrays["mask"].astype(np.int64), np.where(arrays["mask"], 0, -1e4)][seed % 2]
    lengths = random_lengths(rng, tokens, rng.integers(2, 5))
    check(ranks, device, arrays, lengths, window=int(rng.integers(0, 20)), scale=rng.choice([None, 0.7]))


@pytest.mark.parametrize("seed", ["dout", "dlse"])
def test_only_one_result_has_a_gradient(ranks, device, seed):
    check(ranks, device, inputs(30), [10] * 3, (seed,), window=3)


def test_an_item_of_only_padding_and_an_empty_batch(ranks, device):
    arrays = inputs(30, globals_share=0.3)
    arrays["mask"][1] = False
    check(ranks, device, arrays, [10] * 3, window=3)
    check(ranks, device, inputs(30, batch=0), [10] * 3, window=3)


def compare_compact_queries(group, device):
    q, k, v, global_q = (randn(2, 2, 6, 8, device=device, grad=True, seed=4 * group.rank() + n) for n in range(4))
    # Rank 1 has no global tokens, and says so by leaving is_global out.
    places = [[1, 4], [], [5]][group.rank()]
    is_global = [[place in places for place in range(6)], [place in places[:1] for place in range(6)]]
    options = {"window": 2, "group": group, "is_global": is_global if places else None}
    full = skd.longformer_attention(q, k, v, global_q=global_q, **options)
    compact = skd.longformer_attention(q, k, v, global_q=global_q[:, :, places], compact_global_q=True, **options)
    torch.testing.assert_close(compact, full)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), (k, global_q)) for out in (compact, full)))


def test_compact_queries_are_those_of_the_slice(ranks, device):
    ranks.run(3, compare_compact_queries, device)


def bytes_sent(group, length):
    q, k, v = (torch.ones(1, 1, length, 8, requires_grad=True) for _ in range(3))
    with traffic() as sizes:
        skd.longformer_attention(
            q, k, v, window=16, is_global=torch.arange(length)[None] < 2, group=group
        ).sum().backward()
    return sum(sizes)


def test_traffic_does_not_grow_with_the_sequence(ranks):
    sent = ranks.run(4, bytes_sent, 16)
    assert sent == ranks.run(4, bytes_sent, 5000)
    # An inner rank has one more neighbour: its keys, values, flags and two gradients.
    assert sent[1] - sent[0] == 16 * (4 * 8 * 4 + 1)


def compare_a_million_tokens(group, device):
    tokens = 2**20
    dtype, channels = (torch.float32, 4) if device == "cpu" else (torch.bfloat16, 64)
    generator = torch.Generator(device).manual_seed(0)
    *whole, dout = torch.randn(4, 1, 1, tokens, channels, generator=generator, device=device, dtype=dtype)
    is_global = torch.arange(tokens)[None] % 400_000 == 0
    own = [skd.shard(tensor, group=group).requires_grad_() for tensor in whole]
    out = skd.longformer_attention(*own, window=8, is_global=skd.shard(is_global, dim=1, group=group), group=group)
    gradients = torch.autograd.grad(out, own, skd.shard(dout, group=group))
    out, *gradients = (skd.gather(tensor, group=group) for tensor in (out, *gradients))
    if group.rank() == 0:
        expected, lse = sk.longformer_attention(*whole, window=8, is_global=is_global, return_lse=True)
        assert_within(out, expected, RESULT_BOUND[dtype])
        singles = sk.longformer_attention_backward(dout, *whole, expected, lse, window=8, is_global=is_global)
        for gradient, single in zip(gradients, singles[:3], strict=True):
            assert_within(gradient, single, GRADIENT_BOUND[dtype])


def test_a_million_tokens_equal_the_single_process(ranks, device):
    ranks.run(4, compare_a_million_tokens, device)
