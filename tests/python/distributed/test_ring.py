"""Ring attention against the float64 reference, and what it sends and computes."""

from unittest import mock

import numpy as np
import pytest
import torch

import seqkern as sk
import seqkern.distributed as skd
from support.accuracy import BF16, F16, F32, F64, normal
from support.attention_reference import Attention, visible_keys
from support.sharded import check_slices, positions, random_lengths, traffic
from support.tensors import randn

LAYOUTS = ["contiguous", "zigzag"]


def inputs(queries, keys, dtype=F32, batch=2, kv_batch=2, channels=(16, 8)):
    rng = np.random.default_rng(0)
    shapes = [(batch, 4, queries, channels[0]), (kv_batch, 2, keys, channels[0]), (kv_batch, 2, keys, channels[1])]
    return {name: normal(rng, shape, dtype) for name, shape in zip("qkv", shapes, strict=True)}


def biases(dtype=F32, reach=6, heads=4):
    rng = np.random.default_rng(2)
    return {"distance_bias": normal(rng, (heads, 2 * reach + 1), dtype), "sinks": normal(rng, (4,), dtype)}


def check(ranks, device, arrays, q_lengths, k_lengths, layout, frozen=(), seeds=("dout", "dlse"), **options):
    rows, keys, reference = positions(q_lengths, layout), positions(k_lengths, layout), Attention(**arrays, **options)
    options |= {"layout": layout, "frozen": frozen}
    check_slices(ranks, "attention", arrays, reference, rows, keys, device, options, seeds)


@pytest.mark.parametrize("lengths", [[70], [64, 64], [45, 0, 86], [33, 1, 70, 27]], ids=len)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window": 9}, {"causal": True, "window": (50, None), "softcap": 1.5, "scale": 0.4}],
    ids=["full", "causal", "window", "all"],
)
def test_results_and_gradients(ranks, device, lengths, layout, options):
    check(ranks, device, inputs(sum(lengths), sum(lengths)), lengths, lengths, layout, **options)


@pytest.mark.parametrize("dtype", [F64, F16, BF16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_types(ranks, device, dtype, layout):
    if (device, dtype) == ("cuda", F64):
        pytest.skip("CUDA has no float64")
    lengths = [150, 129, 64, 200]
    check(ranks, device, inputs(543, 543, dtype, channels=(64, 64)), lengths, lengths, layout, causal=True)


@pytest.mark.parametrize("seed", range(60))
def test_random_problems(ranks, device, seed):
    rng = np.random.default_rng(seed)
    size, queries = rng.integers(2, 5), int(rng.integers(0, 40))
    keys = queries if rng.random() < 0.5 else int(rng.integers(0, 40))
    choices = {
        "causal": True,
        "window": tuple(None if rng.random() < 0.25 else int(rng.integers(0, 25)) for _ in range(2)),
        "q_offset": int(rng.integers(-20, 40)),
        "kv_lengths": rng.integers(0, keys + 1, 2).tolist(),
        "softcap": 2.0,
        "scale": rng.random(16).tolist(),
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.4}
    if "kv_lengths" in options:
        options.setdefault("q_offset", ("last", keys - queries)[seed // 2 % 2])
    arrays = inputs(queries, keys, F64 if device == "cpu" else F32, kv_batch=rng.integers(1, 3))
    lengths = random_lengths(rng, queries, size), random_lengths(rng, keys, size)
    extras = biases(arrays["q"].dtype, rng.integers(0, 45), rng.choice([1, 4]))
    arrays |= {name: array for name, array in extras.items() if rng.random() < 0.4}
    check(ranks, device, arrays, *lengths, LAYOUTS[seed % 2], **options)


@pytest.mark.parametrize("lengths", [[70], [45, 0, 86], [33, 1, 70, 27]], ids=len)
@pytest.mark.parametrize(("layout", "dtype", "bias_type"), [("contiguous", BF16, F32), ("zigzag", F16, F16)], ids=str)
def test_a_distance_bias_and_sinks(ranks, device, lengths, layout, dtype, bias_type):
    arrays = inputs(sum(lengths), sum(lengths), dtype) | biases(bias_type, 50)
    arrays["distance_bias"][:, 3::7] = arrays["sinks"][1] = -np.inf
    check(ranks, device, arrays, lengths, lengths, layout, causal=layout == "zigzag")


@pytest.mark.parametrize("frozen", [("q", "k", "v", "sinks"), ("q", "k", "v", "distance_bias")], ids=str)
def test_only_a_bias_needs_a_gradient(ranks, device, frozen):
    check(ranks, device, inputs(30, 30) | biases(), [10] * 3, [10] * 3, "zigzag", frozen, window=4)


def with_one_sink(group):
    q, v = torch.zeros(1, 1, 1 - group.rank(), 1), torch.full((1, 1, 1, 1), 1.0 + 2 * group.rank())
    sinks = torch.zeros(1, requires_grad=True)
    out, lse = skd.attention(q, v, v, sinks=sinks, group=group, return_lse=True)
    out.sum().backward()
    return torch.cat([out.flatten(), lse.flatten(), sinks.grad]).tolist()


def test_a_sink_counts_once(ranks):
    assert ranks.run(2, with_one_sink) == [pytest.approx([4 / 3, np.log(3), -4 / 9]), [0]]


def test_a_distance_bias_must_know_where_the_queries_stand(ranks):
    arrays, lengths = inputs(1, 45) | biases(), ([1, 0], [25, 20])
    check(ranks, "cpu", arrays, *lengths, "zigzag", kv_lengths=[41, 17], q_offset="last")
    with pytest.raises(ValueError, match='q_offset="last"'):
        check(ranks, "cpu", arrays, *lengths, "zigzag", kv_lengths=[41, 17])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("band", [{"causal": True}, {"window": (6, 2)}, {"window": (4, None)}], ids=str)
def test_queries_at_the_end_of_each_item(ranks, device, layout, band):
    arrays, lengths = inputs(12, 45), ([4, 3, 5], [15, 20, 10])
    for kv_lengths in ([41, 17], [5, 45]):
        check(ranks, device, arrays, *lengths, layout, kv_lengths=kv_lengths, q_offset="last", **band)
    with pytest.raises(ValueError, match=r'q_offset="last".*Tk - Tq = 33'):
        check(ranks, device, arrays, *lengths, layout, kv_lengths=[41, 17], **band)


@pytest.mark.parametrize("frozen", ["q", "k", "v", "kv", "qk"])
def test_only_some_inputs_need_gradients(ranks, device, frozen):
    check(ranks, device, inputs(30, 30), [10] * 3, [10] * 3, "zigzag", tuple(frozen), window=4)


@pytest.mark.parametrize("seed", ["dout", "dlse"])
def test_only_one_result_has_a_gradient(ranks, device, seed):
    check(ranks, device, inputs(30, 30), [10] * 3, [10] * 3, "zigzag", seeds=(seed,), causal=True)


@pytest.mark.parametrize("options", [{"window": 2**63 - 1}, {"q_offset": 2**63 - 1, "window": (2**63 - 4, 0)}])
def test_bands_at_the_end_of_int64(ranks, options):
    for arrays in (inputs(12, 12), inputs(12, 12) | biases()):
        check(ranks, "cpu", arrays, [5, 7], [5, 7], "zigzag", **options)


def test_an_empty_batch(ranks, device):
    check(ranks, device, inputs(12, 12, batch=0, kv_batch=0), [5, 7], [5, 7], "contiguous", causal=True)


def test_keys_past_the_lengths_may_be_nan(ranks, device):
    arrays = inputs(30, 30)
    for name in "kv":
        arrays[name][0, :, 7:] = arrays[name][1, :, 22:] = np.nan
    check(ranks, device, arrays, [10] * 3, [10] * 3, "zigzag", kv_lengths=[7, 22])


def rows_with_nan(group):
    q, k, v = torch.ones(3, 1, 1, 4, 8)
    k[0, 0, 0, 0] = torch.nan if group.rank() == 1 else 1
    return skd.attention(q, k, v, group=group, causal=True).isnan().all(-1).flatten().tolist()


def test_a_visible_nan_survives_the_merge(ranks):
    assert ranks.run(3, rows_with_nan) == [[False] * 4, [True] * 4, [True] * 4]


def change_the_scale_before_the_backward(group):
    inputs, scale = randn(3, 1, 2, 5, 8, grad=True, seed=group.rank()), torch.full((8,), 0.5)
    loss = skd.attention(*inputs, scale=scale, group=group).square().sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    scale.mul_(3)
    assert torch.equal(*torch.autograd.grad(loss, inputs), *expected)


@pytest.mark.parametrize("size", [1, 2])
def test_the_backward_uses_the_scale_that_the_forward_read(ranks, size):
    ranks.run(size, change_the_scale_before_the_backward)


def costs(group, length, **options):
    """The tokens of keys that this rank sends, and the visible pairs of each block that it computes."""
    q, k, v = torch.ones(3, 1, 1, length, 8)
    with traffic() as sizes, mock.patch.object(sk, "attention", wraps=sk.attention) as calls:
        skd.attention(q, k, v, group=group, **options)
    blocks = []
    for call in calls.call_args_list[1:]:  # The first checks the arguments.
        band = {name: call.kwargs[name] for name in ("causal", "window", "q_offset") if name in call.kwargs}
        visible = visible_keys((1, 1, call.args[0].size(2), call.args[1].size(2)), **band)
        assert visible.any(2).all()
        assert visible.any(3).all()
        blocks.append(int(visible.sum()))
    return sum(sizes[1:]) // (2 * 8 * 4), blocks


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, [300] * 4),
        ({"causal": True}, [300, 200, 100, 0]),
        ({"causal": True, "layout": "zigzag"}, [150, 200, 250, 300]),
        ({"causal": True, "window": 10}, [10, 10, 10, 0]),
        ({"window": 10, "layout": "zigzag"}, [20, 40, 40, 20]),
        ({"kv_lengths": [130]}, [300, 90, 0, 0]),
    ],
)
def test_hidden_keys_are_neither_sent_nor_computed(ranks, options, sent):
    assert [tokens for tokens, _ in ranks.run(4, costs, 100, **options)] == sent


def test_a_zigzag_balances_causal_work(ranks):
    for _, blocks in ranks.run(4, costs, 100, causal=True, layout="zigzag"):
        assert sum(blocks) == 400 * 401 // 2 // 4
        assert blocks[-3:] == [100 * 50] * 3


def events_of_a_call(group):
    events = []

    def logged(owner, name, event):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **kwargs: events.append(event) or original(*args, **kwargs))

    with (
        logged(sk, "attention", "compute"),
        logged(torch.distributed, "batch_isend_irecv", "start"),
        logged(skd._group.Transfer, "wait", "wait"),
    ):
        skd.attention(*torch.ones(3, 1, 1, 4, 8), group=group)
    return events[1:]


def test_keys_travel_while_the_previous_block_is_computed(ranks):
    assert ranks.run(3, events_of_a_call) == [["start", "compute", "wait"] * 2 + ["compute"]] * 3
