"""Operators on DTensors, against the same call on whole tensors."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import seqkern as sk
from seqkern.torch import scaled_dot_product_attention
from support.tensors import assert_within, randn

BATCH, HEADS, WHOLE = Shard(0), Shard(1), Replicate()


@functools.cache
def mesh_of(rank):
    return init_device_mesh("cpu", {1: (4,), 2: (2, 2)}[rank])


def spread(tensor, placements):
    return (
        tensor
        if placements is None
        else distribute_tensor(tensor, mesh_of(len(placements)), placements, src_data_rank=None)
    )


def attention(q, k, v, mask, scale):
    lengths = list(range(7, 7 - q.size(0), -1))
    out, lse = sk.attention(q, k, v, mask=mask, scale=scale, kv_lengths=lengths, batch_invariant=True, return_lse=True)
    return out * lse.unsqueeze(-1)


def biased(q, k, v, bias, sinks):
    visible = randn(q.size(0), q.size(1), 3, 2) > -0.5
    return sk.attention(q, k, v, mask=sk.BlockMask(visible, (2, 4)), distance_bias=bias, sinks=sinks)


def drop_in(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def longformer(q, k, twin):
    return sk.longformer_attention(q, k, k, window=1, global_k=twin, is_global=torch.eye(3, 6, dtype=torch.bool))


def linear(x, weight, bias):
    return sk.matmul(x, weight, trans_y=True, bias=bias)


def softmax(x):
    return sk.softmax(x, 1)


def inputs_of(placements, batch, heads, kv_heads, kv_batch=None, kv_placements=None):
    keys = ((kv_batch or batch, kv_heads, 7, 4), kv_placements or placements)
    return [((batch, heads, 5, 4), placements), keys, keys]


def with_mask(*layout, **keywords):
    return attention, [*inputs_of(*layout, **keywords), ((layout[2], 1, 7), None), ((4,), None)]


# A function, the shape and placements of each input (None for a plain tensor), and the result's placements.
CASES = {
    "batch": (*with_mask([BATCH], 4, 2, 1), [BATCH]),
    "uneven batch with an empty shard": (*with_mask([BATCH], 3, 2, 2), [BATCH]),
    "shared keys": (*with_mask([BATCH], 4, 2, 2, kv_batch=1, kv_placements=[WHOLE]), [BATCH]),
    "grouped heads": (*with_mask([HEADS], 2, 8, 4), [HEADS]),
    "uneven heads": (*with_mask([HEADS], 2, 6, 6), [HEADS]),
    "fewer key heads than ranks": (*with_mask([HEADS], 2, 8, 2), [HEADS]),
    "one key head": (*with_mask([HEADS], 2, 4, 1, kv_placements=[WHOLE]), [HEADS]),
    "both": (*with_mask([BATCH, HEADS], 2, 4, 2), [BATCH, HEADS]),
    "tokens are gathered": (*with_mask([Shard(2), HEADS], 2, 4, 2), [WHOLE, HEADS]),
    "biases and sinks": (
        biased,
        [*inputs_of([BATCH, HEADS], 2, 4, 2), ((4, 5), None), ((4,), [WHOLE, Shard(0)])],
        [BATCH, HEADS],
    ),
    "one bias for all heads": (biased, [*inputs_of([HEADS], 2, 8, 2), ((1, 5), None), ((8,), None)], [HEADS]),
    "drop-in": (drop_in, inputs_of([BATCH, HEADS], 2, 4, 2), [BATCH, HEADS]),
    "drop-in of rank 3": (drop_in, [((4, 5, 4), [BATCH])] * 3, [BATCH]),
    "longformer": (longformer, [((3, 2, 6, 4), [HEADS, BATCH])] * 3, [HEADS, BATCH]),
    "softmax": (softmax, [((3, 4, 5), [Shard(2), Shard(1)])], [Shard(2), WHOLE]),
    "linear": (linear, [((2, 3, 4), [BATCH, WHOLE]), ((5, 4), [WHOLE, Shard(0)]), ((5,), None)], [BATCH, Shard(2)]),
}


def compare(_group, name):
    function, inputs, placements = CASES[name]
    wholes = [randn(*shape, dtype=torch.float64, seed=seed, grad=True) for seed, (shape, _) in enumerate(inputs)]
    shards = [spread(x.detach(), own).requires_grad_() for x, (_, own) in zip(wholes, inputs, strict=True)]
    found, expected = function(*shards), function(*wholes)
    assert list(found.placements) == placements
    assert_within(found := found.full_tensor(), expected, 1e-12)
    gradients = (torch.autograd.grad(out.square().sum(), x) for out, x in ((found, shards), (expected, wholes)))
    for ours, theirs in zip(*gradients, strict=True):
        assert_within(ours.full_tensor() if hasattr(ours, "placements") else ours, theirs, 1e-11)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(ranks, name):
    ranks.run(4, compare, name)


def train_without_talking(_group):
    q = spread(randn(2, 4, 5, 4), [BATCH, HEADS]).requires_grad_()
    with CommDebugMode() as talk:
        out = drop_in(q, q, q)
        out.backward(out.detach())
    assert talk.get_total_counts() == 0
    assert q.grad.placements == q.placements


def test_shards_of_batch_and_heads_need_no_communication(ranks):
    ranks.run(4, train_without_talking)


def drop(_group):
    torch.manual_seed(dist.get_rank())
    x = spread(randn(1, 1, 8, 4).repeat(1, 2, 1, 1), [WHOLE, HEADS])
    return scaled_dot_product_attention(x, x, x, dropout_p=0.5).to_local().tolist()


def test_shards_drop_other_weights_and_replicas_the_same(ranks):
    first, second, *replicas = ranks.run(4, drop)
    assert first != second
    assert replicas == [first, second]


def misuse(_group):
    x = spread(randn(4, 1, 4, 4), [BATCH])
    with pytest.raises(NotImplementedError, match="attention: q_starts is given, expected none for DTensors"):
        sk.attention(x, x, x, q_starts=[0, 4])
    with pytest.raises(ValueError, match="attention: kv_lengths has size 3 in dimension 0, expected to match 4"):
        sk.attention(x, x, x, kv_lengths=[1, 2, 3])
    with pytest.raises(NotImplementedError, match="attention: pages is given, expected none for DTensors"):
        sk.attention(x, x, x, pages=[[0]] * 4, kv_lengths=[1] * 4)
    with pytest.raises(NotImplementedError, match="attention: k_scale is given, expected none for DTensors"):
        sk.attention(x, x.char(), x.char(), k_scale=0.5)
    with pytest.raises(ValueError, match="matmul: y has size 4 in dimension 0, expected to match 8"):
        sk.matmul(spread(randn(8, 1, 4, 4), [BATCH]), x)  # Each rank's y would broadcast.


def test_every_rank_refuses_alike(ranks):
    ranks.run(4, misuse)
