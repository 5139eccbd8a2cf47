"""Paged attention on PyTorch tensors."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import seqkern as sk
from support.tensors import assert_within, randn


class Step(torch.nn.Module):
    def forward(self, q, k, v, pages, lengths):
        return sk.attention(q, k, v, pages=pages, kv_lengths=lengths, causal=True, batch_invariant=True)


def inputs(device="cpu"):
    q, k, v = (randn(*shape, 8, device=device, seed=seed) for seed, shape in enumerate([(2, 4, 3), *[(5, 2, 4)] * 2]))
    return q, k, v, torch.tensor([[4, 0, 2], [4, 1, -1]], device=device), torch.tensor([11, 6], device=device)


def gathered(q, k, v, pages, lengths):
    keys, values = (x[pages].transpose(1, 2).flatten(2, 3) for x in (k, v))
    return sk.attention(q, keys, values, kv_lengths=lengths, causal=True, q_offset="last")


@pytest.mark.parametrize(
    "prepare",
    [
        lambda _: Step(),
        lambda _: torch.compile(Step(), backend="aot_eager", fullgraph=True, dynamic=True),
        lambda arguments: torch.export.export(Step(), arguments).module(),
    ],
    ids=["eager", "compiled", "exported"],
)
def test_matches_the_gathered_keys(device, prepare):
    arguments = inputs(device)
    assert_within(prepare(arguments)(*arguments), gathered(*arguments), 1e-5)


@pytest.mark.parametrize("place", range(3))
def test_a_tensor_that_needs_a_gradient_is_refused(place):
    arguments = inputs()
    arguments[place].requires_grad_()
    with pytest.raises(ValueError, match="attention: pages is given with a tensor that needs a gradient"):
        Step()(*arguments)
    with torch.no_grad():
        assert_within(Step()(*arguments), gathered(*arguments), 1e-5)


def test_transforms_work_or_name_the_pages():
    q, *others = inputs()
    found = torch.vmap(lambda x: Step()(x, *others))(torch.stack([q, -q]))
    assert_within(found, torch.stack([gathered(x, *others) for x in (q, -q)]), 1e-5)
    with pytest.raises(ValueError, match="pages is given"):
        torch.func.grad(lambda x: Step()(x, *others).sum())(q)
    with pytest.raises(NotImplementedError, match="pages is given"):
        torch.func.jvp(lambda x: Step()(x, *others), (q,), (q,))


def test_flops_follow_the_table():
    with FlopCounterMode(display=False) as counter:
        Step()(*inputs())
    assert counter.get_total_flops() == 2 * (2 * 4 * 3 * 12) * (8 + 8)
