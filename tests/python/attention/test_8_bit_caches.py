"""Keys and values of int8 or float8_e4m3fn, which stand for their products with `k_scale` and `v_scale`."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F8, F16, F32, F64, I8, RESULT_TOLERANCE, assert_close, assert_same_bits, normal
from support.attention_problem import Problem, random_qkv
from support.attention_settings import DECODING, PREFILL, check_in_setting, in_every_setting, key_count, quantized
from support.layouts import LAYOUTS, lay_out
from support.targets import BEST_CPU, on_host

each_cache_type = pytest.mark.parametrize("stored", [F8, I8], ids=str)
each_query_type = pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
# How many axes the keys' and the values' scales have.
SCALES = ((3, 3), (0, 0), (1, 1), (3, 0), (1, 3))


def cache(k, v, stored, k_axes=3, v_axes=3):
    return quantized("k", k, stored, k_axes) | quantized("v", v, stored, v_axes)


def column(values, dtype):
    return np.array(values, dtype).reshape(1, 1, -1, 1)


@each_cache_type
@in_every_setting()
def test_matches_the_reference(target, setting, sizes, seed, stored):
    def in_8_bits(_rng, arguments):
        return cache(arguments["k"], arguments["v"], stored, *SCALES[(seed + (stored == I8)) % len(SCALES)])

    check_in_setting(target, setting, sizes._replace(dtype=BF16) if sizes.dtype == F64 else sizes, seed, in_8_bits)


@pytest.mark.parametrize("sizes", [PREFILL[0], DECODING[0]], ids=str)
@pytest.mark.parametrize(("setting", "stored"), [("causal", I8), ("paged", F8)], ids=str)
def test_with_a_block_mask_a_bias_and_sinks(target, setting, stored, sizes):
    def with_all(rng, arguments):
        heads, visible = arguments["q"].shape[1], np.arange(-(-key_count(arguments) // 128)) % 3 != 1
        scores = {"distance_bias": normal(rng, (heads, 41), F32), "sinks": 4 + normal(rng, heads, F32)}
        return cache(arguments["k"], arguments["v"], stored) | scores | {"mask": sk.BlockMask(visible, 128)}

    check_in_setting(target, setting, sizes, 0, with_all)


@each_cache_type
@each_query_type
def test_the_scales_count(target, dtype, stored):
    arrays = column([1], dtype), column([0, 2], stored), column([0, 4], stored)
    out, lse = target.attention(*arrays, k_scale=0.5, v_scale=0.25, return_lse=True)
    assert_close("out", out.ravel(), [0.731059], RESULT_TOLERANCE[dtype])
    assert_close("lse", lse.ravel(), [1.313262], 5e-4)
    assert_close("out", target.attention(*arrays, v_scale=0.25).ravel(), [0.880797], RESULT_TOLERANCE[dtype])


@each_query_type
@pytest.mark.parametrize("queries", [1, 130])
def test_the_weights_are_not_rounded_to_8_bits(target, dtype, queries):
    q, k = np.zeros((1, 1, queries, 64), dtype), np.zeros((1, 1, 4097, 64), F8)
    q[..., 0], k[:, :, 0, 0] = 1, 8
    out = target.attention(q, k, np.ones_like(k), scale=1.0)
    assert_close("out", out, np.ones(out.shape), RESULT_TOLERANCE[dtype])


@each_cache_type
@each_query_type
@pytest.mark.parametrize("queries", [1, 130])
def test_every_byte_is_read_exactly(target, dtype, stored, queries):
    """Each head has one key. float8's 0x7E is 448, 0x7F is NaN and 0x01 is 2^-9."""
    rows = np.arange(256, dtype=np.uint8).view(stored).reshape(1, 4, 1, 64)
    out = target.attention(np.zeros((1, 4, queries, 64), dtype), np.zeros_like(rows), rows)
    np.testing.assert_array_equal(out.astype(F32), np.broadcast_to(rows.astype(F32), out.shape))

    k = np.zeros((1, 256, 1, 64), stored)
    k[0, np.arange(256), 0, np.arange(256) % 64] = rows.ravel()
    _, lse = target.attention(np.ones((1, 256, queries, 64), dtype), k, np.zeros_like(k), scale=1.0, return_lse=True)
    np.testing.assert_allclose(lse[0, :, -1], rows.ravel().astype(F32), rtol=1e-5, atol=1e-5)


@each_cache_type
@pytest.mark.parametrize("factor", [2.0**-24, 2.0**24])
@pytest.mark.parametrize(("queries", "axes"), [(1, 3), (130, 3), (1, 0), (130, 1)])
def test_the_products_need_not_fit_float16(target, queries, axes, factor, stored):
    q, k, v = random_qkv(F16, queries=queries, keys=600)
    arguments = cache(k, v, stored, axes, axes)
    arguments["k_scale"], arguments["v_scale"] = (arguments[name] * factor for name in ("k_scale", "v_scale"))
    Problem(q, **arguments, scale=0.125 / factor, route="f32").check(target)


@pytest.mark.parametrize("queries", [1, 130])
def test_a_scale_may_be_zero_or_negative(target, queries):
    q, k, v = random_qkv(BF16, queries=queries, keys=600)
    for axes, factors in ((3, np.arange(600) % 3 - 1), (1, [[0], [-1]]), (0, -1), (0, 0)):
        arguments = cache(k, v, I8, axes, axes)
        for name in ("k_scale", "v_scale"):
            arguments[name] = arguments[name] * (np.array(factors, F32) if axes else factors)
        Problem(q, **arguments, causal=True).check(target)


@pytest.mark.parametrize("queries", [1, 130])
@pytest.mark.parametrize("shape", [(), (1,), (600,), (2, 600), (2, 1, 1), (2, 1, 600), (1, 2, 1)], ids=str)
def test_a_scale_broadcasts(target, shape, queries):
    q, k, v = random_qkv(BF16, heads=4, kv_heads=2, queries=queries, keys=600)
    rng = np.random.default_rng(0)
    k_scale, v_scale = (
        lay_out(rng.uniform(0.5, 1.5, shape).astype(F32), layout) for layout in ("every_second", "dense")
    )
    Problem(q, k.astype(F8), v.astype(F8), k_scale=k_scale, v_scale=v_scale).check(target)


def test_one_scale_may_lie_on_the_host(target):
    q, k, v = random_qkv(BF16)
    Problem(q, k.astype(F8), v.astype(F8), k_scale=on_host(0.5, F32), v_scale=np.float32(3)).check(target)


@pytest.mark.targets(BEST_CPU, "cuda", "opencl-full")
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("dense", "reversed")])
def test_any_strides(target, layout, queries):
    q, k, v = random_qkv(BF16, queries=queries, keys=600, value_channels=40)
    Problem(q, **{name: lay_out(x, layout) for name, x in cache(k, v, F8).items()}).check(target)


@pytest.mark.parametrize("queries", [1, 70])
def test_wide_values_may_be_a_view_of_the_keys(target, queries):
    q, k, _ = random_qkv(BF16, heads=4, kv_heads=1, queries=queries, keys=600, channels=576)
    keys = quantized("k", k, F8, 3)
    Problem(q, **keys, v=keys["k"][..., :512], v_scale=keys["k_scale"]).check(target)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
@pytest.mark.parametrize("sinks", [None, [0.5, 1]], ids=str)
def test_empty_sizes(target, sinks, empty):
    q, k, v = random_qkv(BF16, **{empty: 0})
    Problem(q, **cache(k, v, I8), sinks=sinks).check(target)


@pytest.mark.parametrize("queries", [1, 70])
def test_an_item_has_the_same_bits_in_any_batch(target, queries):
    q, k, v = random_qkv(BF16, batch=3, queries=queries, keys=2000, channels=128)
    arguments = {"q": q, **cache(k, v, F8), "kv_lengths": np.array([1500, 2000, 40])}
    together = target.attention(**arguments, batch_invariant=True)
    alone = target.attention(**{name: x[:1] for name, x in arguments.items()}, batch_invariant=True)
    assert_same_bits("out", together[:1], alone)
