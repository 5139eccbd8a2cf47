"""Items that share keys of batch 1, which a GPU takes as the rows of one item where it can."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32
from support.attention_generator import random_mask
from support.attention_problem import Problem, random_qkv
from support.layouts import blank, lay_out
from support.targets import BEST_CPU

pytestmark = pytest.mark.targets(BEST_CPU, "cuda", "opencl-full")

BATCH, KEYS = 19, 300
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softcap": 3},
    "window": {"window": (101, 7), "q_offset": 200, "mask": random_mask(np.random.default_rng(0), (4, 1, KEYS), F32)},
    "before the keys": {"causal": True, "q_offset": -5},
    "a mask for each item": {"mask": random_mask(np.random.default_rng(1), (BATCH, 1, 1, KEYS), np.bool_)},
    "lengths": {"kv_lengths": np.arange(BATCH) * 15},
    "offsets": {"q_offset": np.arange(BATCH) * 15, "causal": True},
    "dropout": {"dropout": sk.Dropout(0.3, 1)},
}


def shared(dtype, queries):
    q = random_qkv(dtype, batch=BATCH, heads=4, queries=queries, keys=1)[0]
    return q, *random_qkv(dtype, batch=1, heads=2, keys=KEYS)[1:]


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(("queries", "layout"), [(1, "dense"), (3, "dense"), (3, "tokens_first")])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_each_item_is_as_if_alone(target, dtype, queries, layout, options):
    q, k, v = shared(dtype, queries)
    problem = Problem(lay_out(q, layout), k, v, layout=layout, wanted=("q",), **options)
    problem.compare(problem.forward(target))
    # An lse has its heads first, which keeps items of several queries apart.
    problem.compare({"out": target.attention(problem.q, k, v, out=blank(q.shape, dtype, layout), **options)})


def test_a_nan_stays_in_the_item_that_sees_it(target):
    q, k, v = shared(BF16, 1)
    mask = np.ones((BATCH, 1, 1, KEYS), bool)
    v[:, :, 7], mask[1:, ..., 7] = np.nan, False
    assert np.isnan(target.attention(q, k, v, mask=mask)).any((1, 2, 3)).tolist() == [True] + [False] * (BATCH - 1)
