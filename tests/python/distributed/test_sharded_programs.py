"""The helpers, PyTorch's features, NCCL, the example and the benchmark."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint

import seqkern as sk
import seqkern.distributed as skd
from seqkern.distributed._group import Group
from support.checkout import load_script
from support.ranks import Ranks
from support.sharded import positions
from support.tensors import randn


def shard_and_gather(group, length, layout, device):
    whole = torch.arange(length, dtype=torch.float32, device=device).expand(2, length).requires_grad_()
    own = skd.shard(whole, dim=-1, layout=layout, group=group)
    gathered = skd.gather(own, dim=-1, layout=layout, group=group)
    assert torch.equal(gathered, whole)
    assert torch.equal(*torch.autograd.grad(gathered.square().sum(), own), 2 * own)
    loss = skd.gather(own, dim=-1, layout=layout, group=group).mul_(2 * group.rank() + 1).sum()
    assert (torch.autograd.grad(loss, own)[0] == group.size()).all()  # The mean of the first odd numbers.
    return own[0].tolist()


@pytest.mark.parametrize(
    ("length", "layout", "expected"),
    [
        (7, "contiguous", [[0, 1, 2], [3, 4], [5, 6]]),
        (2, "zigzag", [[0], [1], []]),
        (8, "zigzag", [[0, 7], [1, 6], [2, 5], [3, 4]]),
        (11, "zigzag", [[0, 1, 9, 10], [2, 3, 7, 8], [4, 5, 6]]),
        (3, "zigzag", [[0, 1, 2]]),
    ],
)
def test_shard_and_gather(ranks, device, length, layout, expected):
    assert ranks.run(len(expected), shard_and_gather, length, layout, device) == expected


def gather_own(group, slices, **options):
    return skd.gather(torch.as_tensor(slices[group.rank()]), group=group, **options).tolist()


def test_gather_takes_any_lengths_but_checks_the_rest(ranks):
    assert ranks.run(3, gather_own, positions([5, 0, 2], "zigzag"), dim=0, layout="zigzag") == [list(range(7))] * 3
    for error in ranks.errors(2, gather_own, [np.ones((2, 3)), np.ones((2, 4))], dim=0):
        assert "the shape of tensor is (*, 4) on rank 1 and (*, 3) on rank 0" in str(error)
    for error in ranks.errors(2, gather_own, [np.ones(3)] * 2):
        assert "dim is 2, expected a dimension of the shape (3,)" in str(error)


def call_from_outside(_):
    with pytest.raises(ValueError, match="group does not include this process"):
        skd.attention(*torch.ones(3, 1, 1, 1, 1), group=dist.GroupMember.NON_GROUP_MEMBER)


def test_a_process_outside_the_group(ranks):
    ranks.run(1, call_from_outside)


def pass_bad_arguments(group):
    with pytest.raises(ValueError, match=r"distributed.shard: dim is 2, expected a dimension of the shape \(2, 8\)"):
        skd.shard(torch.ones(2, 8), group=group)
    with pytest.raises(TypeError, match=r"distributed\.attention: group is of type list"):
        skd.attention(*torch.ones(3, 1, 1, 1, 1), group=[0])


def test_a_bad_dimension_or_group_is_named(ranks):
    ranks.run(1, pass_bad_arguments)


def ask_for_another_gradient_on_each_rank(group, operator):
    inputs = [randn(1, 2, 5, 8, grad=True, seed=3 * group.rank() + index) for index in range(3)]
    loss = getattr(skd, operator)(*inputs, window=9, group=group).square().sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)[group.rank()]
    assert torch.equal(*torch.autograd.grad(loss, inputs[group.rank()]), expected)


@pytest.mark.parametrize("operator", ["attention", "longformer_attention"])
def test_ranks_may_ask_for_different_gradients(ranks, operator):
    ranks.run(3, ask_for_another_gradient_on_each_rank, operator)


def use_in_a_layer(group, operator, device):
    packed = randn(2, 9, 3, 4, 8, device=device, grad=True, seed=group.rank())

    def layer(packed):
        return 2 * getattr(skd, operator)(*packed.permute(2, 0, 3, 1, 4), window=5, group=group).transpose(1, 2)

    def differentiated(function, packed):
        out = function(packed)
        return out, *torch.autograd.grad(out.sum(), packed)

    expected = differentiated(layer, packed)
    assert expected[0].is_contiguous()  # Joining the heads is free.
    torch.testing.assert_close(differentiated(torch.compile(layer, backend="eager"), packed), expected)
    recomputed = differentiated(lambda x: torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False), packed)
    torch.testing.assert_close(recomputed, expected)
    with torch.inference_mode():
        torch.testing.assert_close(layer(packed), expected[0])
    with torch.autocast(device, torch.bfloat16):
        narrow = layer(packed)
    torch.testing.assert_close(narrow, layer(packed.bfloat16()))


@pytest.mark.parametrize("operator", ["attention", "longformer_attention"])
def test_views_compilation_checkpoints_and_autocast(ranks, device, operator):
    ranks.run(2, use_in_a_layer, operator, device)


def train_in_float16(group, operator, device):
    whole = randn(1, 2, 12, 8, device=device, dtype=torch.float16, grad=True)
    options = {"is_global": [[1, 0, 0, 0, 0, 0]]} if operator == "longformer_attention" else {}

    def step(is_autocast):
        with torch.autocast(device, torch.bfloat16, is_autocast):
            own = skd.shard(whole, group=group)
        out = getattr(skd, operator)(own, own, own, window=2, group=group, **options)
        with torch.autocast(device, torch.bfloat16, is_autocast):
            return torch.autograd.grad(skd.gather(out, group=group), whole, whole.detach())

    torch.testing.assert_close(step(True), step(False))


@pytest.mark.parametrize("operator", ["attention", "longformer_attention"])
def test_autocast_to_another_type_leaves_the_backward_and_the_helpers_alone(ranks, device, operator):
    ranks.run(2, train_in_float16, operator, device)


def use_nccl(group):
    inputs = [randn(2, 4, 300, 64, device="cuda", dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    for operator in ("attention", "longformer_attention"):
        expected = getattr(sk, operator)(*inputs, window=9)
        assert torch.equal(skd.gather(getattr(skd, operator)(*inputs, window=9, group=group), group=group), expected)
        with pytest.raises(ValueError, match="on rank 0, window"):
            getattr(skd, operator)(*inputs, window=-1, group=group)
    # A world of one sends nothing, so hand NCCL the kinds of tensors that a larger one would.
    alone = Group("test", group)
    alone.connect(inputs[0])
    sent = [inputs[0][:, :, 7:99], inputs[1] > 0, inputs[2].cpu()]
    received = [torch.zeros_like(inputs[0])[:, :, 1:93], *map(torch.zeros_like, sent[1:])]
    count = 3 if "gloo" not in dist.get_backend_config(group) else 2  # Unlike NCCL, gloo cannot send to itself.
    alone.exchange([(0, tensor) for tensor in sent[:count]], [(0, tensor) for tensor in received[:count]]).wait()
    assert all(map(torch.equal, sent[:count], received))
    assert torch.equal(alone.all_reduce(sent[0]), sent[0])


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_nccl_with_a_world_of_one(tmp_path, backend):
    with Ranks(tmp_path, 1, backend) as ranks:
        ranks.run(1, use_nccl)


def train_the_example(group, device):
    return list(load_script("examples/sharded_training.py").train(301, 4, device, group))


def test_the_example_learns_the_same_on_any_number_of_ranks(ranks, device):
    (alone,) = ranks.run(1, train_the_example, device)
    assert alone[-1] < 0.8 * alone[0]
    assert ranks.run(3, train_the_example, device) == [pytest.approx(alone, rel=1e-4)] * 3


def run_the_benchmark(_, device):
    return list(load_script("bench/distributed.py").table(64, 128, device, 1))


def test_the_benchmark_has_a_row_for_each_number_of_ranks(ranks, device):
    _, *lines = ranks.run(4, run_the_benchmark, device)[0]
    expected = [[name, tokens, size] for name, tokens in (("ring", "64"), ("longformer", "128")) for size in "124"]
    assert [line.strip("| ").split(" | ")[:3] for line in lines] == expected
