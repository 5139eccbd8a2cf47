"""Every variant of Hopper's two main kernels that the module holds is launched, and matches the reference."""

import re
from pathlib import Path

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32
from support.attention_generator import random_mask
from support.attention_problem import Problem, random_qkv
from support.longformer_problem import LongformerProblem, marked, random_inputs
from support.paged import PagedProblem, in_pages

torch = pytest.importorskip("torch")


def problems(dtype, channels, route):
    qkv = random_qkv(dtype, batch=1, queries=200, keys=272, channels=channels)
    mask = random_mask(np.random.default_rng(0), (200, 272), dtype)
    dropout = sk.Dropout(0.2, 3)
    scale = np.linspace(0.05, 0.15, channels, dtype=F32)
    for softcap in (None, 5):
        for each_mask in (None, mask, mask[0]):
            yield Problem(*qkv, route=route, softcap=softcap, **({} if each_mask is None else {"mask": each_mask}))
    yield Problem(*qkv, route=route, dropout=dropout)
    yield Problem(*qkv, route=route, dropout=dropout, softcap=5)
    yield Problem(*qkv, route=route, scale=scale)
    yield Problem(*qkv, route=route, distance_bias=np.linspace(-1, 1, 401, dtype=F32)[None])
    # Enough tiles to make the larger ones worth while.
    yield Problem(*random_qkv(dtype, batch=1, heads=100, queries=150, keys=20, channels=channels), route=route)
    if channels == 192:
        yield Problem(*qkv[:2], qkv[2][..., :128], route=route)
    for softcap in (None, 5):
        yield PagedProblem(qkv[0], **in_pages(np.random.default_rng(0), [qkv[1]], [qkv[2]], 16), softcap=softcap)
    inputs = random_inputs(dtype, batch=1, tokens=300, channels=channels)
    for options in ({}, {"dropout": dropout}, {"scale": -0.1}):
        yield LongformerProblem(**inputs, window=40, is_global=marked(300, [0, 7]), route=route, **options)


def variants(kernel_names, dtype):
    element = {F16: "Float16", BF16: "BFloat16"}[dtype]
    pattern = re.compile(rf"hopper::\w+::(\w+_kernel<.*Config<seqkern::{element},.*?>)")
    return {found[1] for name in kernel_names if (found := pattern.search(name))}


@pytest.mark.targets("cuda-hopper")
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_each_variant_runs_and_is_right(target, dtype):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for channels in (64, 96, 128, 192, 256):
            for route in ("rounded", "autograd"):
                for problem in problems(dtype, channels, route):
                    problem.check(target)
        for channels in (512, 576):
            qkv = random_qkv(dtype, batch=1, queries=200, keys=272, channels=channels, value_channels=512)
            for route in ("rounded", "autograd"):
                Problem(*qkv, route=route).check(target)
    symbols = re.findall(rb"_ZN7seqkern4cuda6hopper\w+", Path(sk._native.__file__).read_bytes())
    compiled = variants((torch._C._demangle(symbol.decode()) for symbol in symbols), dtype)
    assert compiled
    assert variants((event.name for event in profile.events()), dtype) == compiled


@pytest.mark.targets("cuda-hopper")
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"deterministic": True}, {"kv_lengths": [0, 9, 300] * 20}])
def test_more_heads_than_start_with_cleared_sums(target, options):
    qkv = random_qkv(BF16, batch=60, heads=8, kv_heads=4, queries=70, keys=300, channels=40)
    Problem(*qkv, route="f32", **options).check(target)
