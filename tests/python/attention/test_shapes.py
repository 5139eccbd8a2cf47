"""Sizes and layouts at their limits."""

import numpy as np
import pytest

from support.accuracy import BF16, F16, F32, assert_same_bits
from support.attention_generator import random_mask
from support.attention_problem import Problem, random_qkv
from support.layouts import LAYOUTS, lay_out


@pytest.mark.parametrize("size", ["batch", "heads", "queries", "keys", "channels", "value_channels"])
def test_any_size_may_be_zero(target, dtype, size):
    q, k, v = random_qkv(dtype, **{"queries": 5, "keys": 7, "value_channels": 8, size: 0})
    mask = random_mask(np.random.default_rng(0), (q.shape[2], k.shape[2]), dtype)
    Problem(q, k, v, mask=mask, with_dlse=True).check(target)


@pytest.mark.parametrize(("channels", "value_channels"), [(1, 1), (3, 1024), (1024, 5), (1024, 1024), (333, 257)])
def test_extreme_channel_counts(target, dtype, channels, value_channels):
    qkv = random_qkv(dtype, batch=1, queries=35, keys=67, channels=channels, value_channels=value_channels)
    Problem(*qkv).check(target)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("channels", [64, 80, 96, 128, 256])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_usual_head_sizes(target, dtype, channels, causal):
    Problem(*random_qkv(dtype, batch=1, queries=270, keys=270, channels=channels), causal=causal).check(target)


# By name: the options, and the number of keys.
DECODING = {
    "all": ({}, 1111),
    "causal": ({"causal": True}, 600),
    "ragged": ({"causal": True, "kv_lengths": [1500, 0, 3, 700], "q_offset": "last"}, 1500),
    "window": ({"causal": True, "window": (520, 0), "scale": -0.1}, 1500),
}


@pytest.mark.parametrize("name", DECODING)
@pytest.mark.parametrize(
    ("group", "queries", "channels", "value_channels", "dtype"),
    [(4, 1, 128, 128, BF16), (1, 1, 64, 64, F16), (7, 5, 40, 72, BF16), (8, 8, 104, 16, F16)],
    ids=str,
)
def test_decoding_few_queries_against_many_keys(target, name, group, queries, channels, value_channels, dtype):
    options, keys = DECODING[name]
    sizes = {"queries": queries, "keys": keys, "channels": channels, "value_channels": value_channels}
    q, k, v = random_qkv(dtype, batch=4, heads=group, kv_heads=1, **sizes)
    for item, length in enumerate(options.get("kv_lengths", ())):
        k[item, :, length:] = v[item, :, length:] = np.nan
    problem = Problem(q, k, v, **options)
    problem.compare(problem.forward(target))


# Hopper splits the keys of few heads among blocks, and gives each of many heads one block.
@pytest.mark.parametrize("kv_heads", [3, 132])
@pytest.mark.parametrize("kv_batch", [1, 4])
def test_decoding_at_an_offset_for_each_item(target, kv_batch, kv_heads):
    q, k, v = random_qkv(BF16, batch=4, heads=2 * kv_heads, kv_heads=kv_heads, queries=3, keys=600, channels=8)
    problem = Problem(q, k[:kv_batch], v[:kv_batch], window=(400, 130), q_offset=np.array([597, -132, 450, 2000]))
    problem.compare(problem.forward(target))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_array_in_each_layout(target, dtype, layout):
    q, k, v = (lay_out(array, layout) for array in random_qkv(dtype, queries=37, keys=70))
    mask = lay_out(random_mask(np.random.default_rng(0), (2, 2, 37, 70), dtype), layout)
    Problem(q, k, v, mask=mask, with_dlse=True, layout=layout).check(target)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_a_stride_of_zero(target, name, axis):
    problem = Problem(*random_qkv(BF16, queries=37, keys=70))
    array = getattr(problem, name)
    setattr(problem, name, np.broadcast_to(array.take([0], axis), array.shape))
    problem.check(target)


def test_q_k_and_v_may_share_memory(target, dtype):
    packed = random_qkv(dtype, heads=70, queries=6)[0].transpose(0, 2, 1, 3)
    Problem(packed[:, :2], packed[:, 2:4], packed[:, 4:], causal=True).check(target)


@pytest.mark.parametrize("queries", [1, 70])
def test_all_items_may_share_keys_and_values(target, dtype, queries):
    q, k, v = random_qkv(dtype, batch=3, heads=4, kv_heads=2, queries=queries)
    Problem(q, k[:1], v[:1], kv_lengths=[150, 0, 77]).check(target)


@pytest.mark.parametrize("layout", ["dense", "tokens_first", "transposed", "column_major"])
def test_a_new_result_has_the_order_of_q(target, layout):
    q, k, v = random_qkv(F32, value_channels=24)
    q = lay_out(q, layout)
    out = target.attention(q, k, v)
    assert list(np.argsort(out.strides)) == list(np.argsort(q.strides))
    assert_same_bits("out", out, Problem(q, k, v, layout=layout).check(target)["out"])
