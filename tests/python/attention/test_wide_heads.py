"""Heads of more than 256 channels, which CUDA's 16-bit kernels take in chunks or divide among warps."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16
from support.attention_generator import random_mask
from support.attention_problem import ROUTES, Problem, random_qkv
from support.packed import PackedProblem
from support.paged import PagedProblem, in_pages
from support.targets import BEST_CPU

pytestmark = pytest.mark.targets(BEST_CPU, "cuda-hopper", "cuda-ampere")

SIZES = [(512, 512), (576, 512), (576, 576), (264, 320), (64, 384), (520, 40), (192, 128)]
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "band": {"window": (70, 9), "kv_lengths": [150, 33], "q_offset": "last"},
    "cap and mask": {"softcap": 5, "mask": random_mask(np.random.default_rng(0), (130, 150), np.bool_)},
    "dropout": {"dropout": sk.Dropout(0.2, 3)},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("channels", "value_channels"), SIZES)
def test_matches_the_reference(target, channels, value_channels, options):
    number = SIZES.index((channels, value_channels)) + list(OPTIONS).index(options)
    qkv = random_qkv((BF16, F16)[number % 2], kv_heads=1, queries=130, channels=channels, value_channels=value_channels)
    Problem(*qkv, route=ROUTES[number % len(ROUTES)], **OPTIONS[options]).check(target)


@pytest.mark.parametrize("channels", [512, 576])
def test_packed(target, channels):
    qkv = random_qkv(BF16, batch=1, queries=400, keys=400, channels=channels, value_channels=512)
    PackedProblem(*qkv, q_starts=[3, 70, 70, 333, 390], causal=True, route="autograd").check(target)


@pytest.mark.parametrize("heads", [16, 128])
def test_latent_decoding(target, heads):
    q, k, _ = random_qkv(BF16, heads=heads, kv_heads=1, queries=1, keys=700, channels=576)
    dense = Problem(q, k, k[..., :512], kv_lengths=[700, 123], q_offset="last", wanted=("q",))
    dense.compare(dense.forward(target))
    pool = in_pages(np.random.default_rng(0), [k[:1], k[1:, :, :123]], [k[:1], k[1:, :, :123]], 64)
    PagedProblem(q, **pool | {"v": pool["k"][..., :512]}).check(target)


LATENT = {
    "speculation": (BF16, 576, 512, {"causal": True}),
    "narrower": (F16, 320, 256, {"causal": True, "window": (500, 0), "softcap": 4}),
    "sinks": (BF16, 576, 504, {"sinks": np.linspace(-3, 9, 40, dtype=np.float32), "route": "f32"}),
    "batch_invariant": (BF16, 576, 512, {"batch_invariant": True}),
}


@pytest.mark.parametrize("page_size", [1, 48])
@pytest.mark.parametrize("case", LATENT)
def test_latent_decoding_with_options(target, case, page_size):
    dtype, channels, value_channels, options = LATENT[case]
    queries = 1 if "batch_invariant" in options else 3
    q, k, _ = random_qkv(dtype, batch=3, heads=40, kv_heads=1, queries=queries, keys=2100, channels=channels)
    keys = [k[:1, :, :65], k[1:2], k[2:, :, :0]]
    pool = in_pages(np.random.default_rng(0), keys, keys, page_size)
    PagedProblem(q, **pool | {"v": pool["k"][..., :value_channels]}, **options).check(target)


def test_values_with_the_strides_of_latent_ones_may_lie_elsewhere(target):
    q, k, v = random_qkv(BF16, heads=16, kv_heads=1, queries=1, keys=300, channels=576)
    problem = Problem(q, k, v[..., :512])
    problem.compare(problem.forward(target))
