"""Steps of decoding whose keys a GPU splits by lengths and masks that only it can see."""

import numpy as np
import pytest

from support.accuracy import BF16, F16, F32, I8, normal
from support.attention_problem import Problem, random_qkv
from support.paged import PagedProblem, in_pages, scattered
from support.targets import BEST_CPU

pytestmark = pytest.mark.targets(BEST_CPU, "cuda-hopper", "cuda-ampere")


@pytest.mark.parametrize("stored", [BF16, I8], ids=str)
@pytest.mark.parametrize(("batch", "queries"), [(2, 1), (7, 9), (32, 1), (33, 1)])
def test_every_sequence_finds_its_splits(target, batch, queries, stored):
    rng = np.random.default_rng(batch)
    lengths = rng.choice([0, 1, 70, 70, 700], batch).astype(np.int32)
    lengths[batch // 2] = 5000
    pages, pool = scattered(rng, lengths, 16)
    k, v = (normal(rng, (2, pool, 1, 16, 128), F32) * (20 if stored == I8 else 1)).astype(stored)
    scales = {"k_scale": 0.05, "v_scale": 0.05} if stored == I8 else {}
    q = normal(rng, (batch, 4, queries, 128), BF16)
    PagedProblem(q, k, v, pages=pages, kv_lengths=lengths, causal=True, **scales).check(target)


@pytest.mark.parametrize("window", [None, (4001, 0)])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_mask_of_padding_hides_runs_of_keys(target, batch, window):
    q, k, v = random_qkv(BF16, batch=batch, heads=8, kv_heads=2, queries=1, keys=5000)
    mask = np.zeros((batch, 1, 1, 5000), bool)
    for item in range(batch):
        mask[item, ..., 990 + item : 1300] = mask[item, ..., 2000:4999:401] = True
    k, v = (np.where(mask.swapaxes(2, 3), x, np.nan).astype(BF16) for x in (k, v))
    problem = Problem(q, k, v, mask=mask, window=window)
    problem.compare(problem.forward(target))


@pytest.mark.parametrize("heads", [4, 40])
def test_a_bias_hides_keys_that_lie_beyond_its_reach(target, heads):
    q, k, v = random_qkv(BF16, batch=1, heads=heads, kv_heads=1, queries=1, keys=3000, channels=128)
    bias = normal(np.random.default_rng(0), (heads, 1401), F32)
    bias[:, 0] = bias[::2, 5:90] = -np.inf
    k[:, :, :2300] = v[:, :, :2300] = np.nan
    problem = Problem(q, k, v, distance_bias=bias)
    problem.compare(problem.forward(target))


@pytest.mark.parametrize("keys", [70, 520, 1100, 2100])
@pytest.mark.parametrize(("heads", "channels", "value_channels"), [(1, 128, 128), (7, 80, 128), (16, 64, 24)])
def test_the_blocks_of_a_short_step_join_their_rows(target, keys, heads, channels, value_channels):
    sizes = {"keys": keys, "channels": channels, "value_channels": value_channels}
    q, k, v = random_qkv(F16, batch=1, heads=2 * heads, kv_heads=2, queries=1, **sizes)
    problem = Problem(q, k, v, sinks=normal(np.random.default_rng(0), (2 * heads,), F32))
    problem.compare(problem.forward(target))


@pytest.mark.parametrize("channels", [64, 128])
def test_far_tiles_of_a_long_sequence_share_their_bias(target, channels):
    rng = np.random.default_rng(channels)
    keys, values = ([normal(rng, (1, 8, length, channels), BF16) for length in (5000, 4000, 4100, 300)] for _ in "kv")
    cache = in_pages(rng, keys, values, 16, 200)
    q, bias = normal(rng, (4, 16, 2, channels), BF16), 2 * normal(rng, (16, 257), F32)
    problem = PagedProblem(q, cache.pop("k"), cache.pop("v"), **cache, causal=True, distance_bias=bias)
    problem.compare(problem.forward(target))


# A table with room for many keys gets the kernel for long caches.
@pytest.mark.parametrize("spare_columns", [0, 8000])
@pytest.mark.parametrize("hides", [False, True])
@pytest.mark.parametrize(("queries", "channels", "stored"), [(1, 128, F32), (4, 64, F32), (3, 128, BF16)], ids=str)
def test_biases_follow_their_keys_through_pages(target, queries, channels, stored, hides, spare_columns):
    rng = np.random.default_rng(queries)
    keys, values = ([normal(rng, (1, 2, length, channels), BF16) for length in (2300, 5, 900)] for _ in "kv")
    bias = (normal(rng, (8, 1401), F32) - np.abs(np.arange(-700, 701)) / np.arange(1, 9)[:, None]).astype(stored)
    if hides:
        bias[:, 0] = bias[:, 600:640] = bias[::2, 660:690] = -np.inf
        for x in (keys[0], values[0]):
            x[:, :, :1500] = x[:, :, 2205:2230] = np.nan
    q = normal(rng, (3, 8, queries, channels), BF16)
    cache = in_pages(rng, keys, values, 16, spare_columns)
    problem = PagedProblem(q, cache.pop("k"), cache.pop("v"), **cache, causal=True, distance_bias=bias)
    problem.compare(problem.forward(target))


@pytest.mark.parametrize("options", [{}, {"window": (1000, 0), "softcap": 5}], ids=str)
@pytest.mark.parametrize("size", [1, 16])
def test_a_long_table_of_short_sequences(target, size, options):
    rng = np.random.default_rng(size)
    keys, values = ([normal(rng, (1, 2, length, 128), BF16) for length in (2300, 0, 900)] for _ in "kv")
    cache = in_pages(rng, keys, values, size, 40_000 // size)
    q = normal(rng, (3, 8, 1, 128), BF16)
    problem = PagedProblem(q, cache.pop("k"), cache.pop("v"), **cache, causal=True, **options)
    problem.compare(problem.forward(target))
