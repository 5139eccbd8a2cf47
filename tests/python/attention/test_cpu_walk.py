"""How the CPU goes over the keys: what it leaves unread, and that its way changes no bits."""

import ctypes
import mmap

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, assert_close, assert_same_bits, normal
from support.attention_problem import Problem, random_qkv
from support.execution import assert_passes_in_a_fork, assert_same_on_any_threads
from support.targets import BEST_CPU

pytestmark = pytest.mark.targets("cpu")
with_both_products = pytest.mark.parametrize("dtype", [F32, BF16], ids=str, indirect=True)


def mapped(values):
    """A copy that starts on a page of memory."""
    copy = np.frombuffer(mmap.mmap(-1, values.nbytes), values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def patchwork(rng, queries, keys):
    """Hidden, shown and mixed patches that are out of step with any tile."""
    kinds = rng.choice(3, (queries // 70 + 1, keys // 40 + 1), p=(0.6, 0.3, 0.1))
    kinds = kinds.repeat(70, 0).repeat(40, 1)[:queries, :keys]
    return (kinds == 1) | ((kinds == 2) & (rng.random(kinds.shape) < 0.5))


def train(q, k, v, wanted=(), **options):
    out, lse = sk.attention(q, k, v, return_lse=True, **options)
    gradients = sk.attention_backward(q, q, k, v, out, lse, wanted=("q", "k", "v", *wanted), **options)
    return {"out": out, "lse": lse} | {f"d{name}": getattr(gradients, name) for name in ("q", "k", "v", *wanted)}


@with_both_products
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("kind", ["boolean", "floating", "blocks"])
def test_hidden_tiles_are_not_read(target, dtype, queries, kind):
    run = mmap.PAGESIZE // 32  # Keys that fill whole pages of memory.
    q, k, v = random_qkv(dtype, batch=1, heads=1, queries=queries, keys=9 * run, channels=32)
    visible = np.arange(9) % 3 == 1
    dense = visible.repeat(run)
    mask = {"boolean": dense, "floating": np.where(dense, 0, -np.inf).astype(F32), "blocks": sk.BlockMask(visible, run)}

    def work():
        guarded = mapped(k), mapped(v)
        for array in guarded:
            for rows in (array[0, 0, index * run : (index + 1) * run] for index in np.flatnonzero(~visible)):
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(rows.ctypes.data), rows.nbytes, 0) == 0
        assert_same_bits("dq", train(q, *guarded, mask=mask[kind])["dq"], train(q, k, v, mask=mask[kind])["dq"])

    assert_passes_in_a_fork(work)


@with_both_products
def test_runs_within_a_tile_give_the_same_bits_on_any_threads(target, dtype):
    qkv = random_qkv(dtype, batch=1, heads=2, kv_heads=1, queries=330, keys=1250, channels=32)
    problem = Problem(*qkv, mask=patchwork(np.random.default_rng(0), 330, 1250), softcap=3)
    problem.check(target)
    assert_same_on_any_threads(lambda: problem.run(target))


@with_both_products
@pytest.mark.parametrize("shape", [(), (500, 1), (1, 700)], ids=str)
def test_gradients_that_are_sums_have_the_same_bits_on_any_threads(target, dtype, shape):
    qkv = random_qkv(dtype, batch=1, heads=2, kv_heads=1, queries=500, keys=700, channels=32)
    rng = np.random.default_rng(1)
    biases = {
        name: normal(rng, size, F32) for name, size in {"mask": shape, "distance_bias": (1, 99), "sinks": 2}.items()
    }
    assert_same_on_any_threads(lambda: train(*qkv, wanted=tuple(biases), causal=True, **biases))


@pytest.mark.parametrize("length", [0, 5, 1020, 2049])
def test_decoding_under_padding_has_the_bits_of_the_keys_alone(target, length):
    q, k, v = random_qkv(F32, queries=1, keys=5000, channels=16)
    mask = np.arange(5000) < np.reshape([length, 4000], (2, 1, 1, 1))
    alone = sk.attention(q[:1], k[:1, :, :length], v[:1, :, :length])
    assert_same_bits("out", sk.attention(q, k, v, mask=mask)[:1], alone)


@pytest.mark.parametrize(("kv_heads", "channels"), [(8, 32), (6, 20)])
@pytest.mark.parametrize("case", ["plain", "bias", "overflow", "int8"])
def test_decoding_heads_abreast_changes_no_bits(target, kv_heads, channels, case):
    q, k, v = random_qkv(F32, batch=4, heads=2 * kv_heads, kv_heads=kv_heads, queries=2, keys=1100, channels=channels)
    rng = np.random.default_rng(0)
    options = {"causal": True, "kv_lengths": np.array([1100, 2, 65, 1027]), "q_offset": "last"}
    if case == "bias":
        options["distance_bias"] = np.where(rng.random((2 * kv_heads, 601)) < 0.8, normal(rng, 601, F32) * 9, -np.inf)
    elif case == "overflow":
        v[:, 1::3] = 3e38
    elif case == "int8":
        k, v = ((x * 20).astype(np.int8) for x in (k, v))
        options |= {name: rng.random(k.shape[:3], F32) / 20 for name in ("k_scale", "v_scale")}
    tokens_first = (x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (k, v))
    expected = sk.attention(q, k.copy(), v.copy(), **options)
    assert np.isfinite(expected).all()
    assert_same_bits("out", sk.attention(q, *tokens_first, **options), expected)


@pytest.mark.targets(BEST_CPU)
def test_a_mask_may_be_a_view_that_is_too_large_to_map(target):
    tokens = 140_000
    q, k, v = random_qkv(F32, batch=1, heads=1, queries=tokens, keys=tokens, channels=4)
    lags = np.abs(np.arange(1 - tokens, tokens))
    mask = np.lib.stride_tricks.sliding_window_view(lags <= 3, tokens)[::-1]
    assert_close("out", sk.attention(q, k, v, mask=mask, window=20), sk.attention(q, k, v, window=3), 1e-5)


@with_both_products
@pytest.mark.parametrize("size", [4, 16, 96])
def test_pages_that_are_read_in_place_have_the_bits_of_keys_in_order(target, dtype, size):
    q, k, v = random_qkv(dtype, batch=1, heads=4, kv_heads=2, queries=40, keys=1344)
    order = np.random.default_rng(size).permutation(1344 // size)
    pools = (mapped(x[0].reshape(2, -1, size, 64).swapaxes(0, 1)[order]) for x in (k, v))
    options = {"kv_lengths": [1300], "q_offset": "last", "causal": True, "window": (1000, 0)}
    paged = sk.attention(q, *pools, pages=order.argsort()[None], **options)
    assert_same_bits("out", paged, sk.attention(q, k, v, **options))
