"""Steps of decoding whose keys a GPU splits by lengths and masks that only it can see."""

import numpy as np
import pytest

from support.accuracy import BF16, F32, I8, normal
from support.attention_problem import Problem, random_qkv
from support.paged import PagedProblem, scattered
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
