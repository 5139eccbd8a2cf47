"""Each option at its ordinary and extreme values."""

import itertools

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32, assert_all, assert_same_bits
from support.attention_generator import random_mask
from support.attention_problem import Problem, random_qkv

LARGEST = 2**63 - 1
SCORES = (2, 4, 37, 70)
MASK_SHAPES = [shape for rank in range(5) for shape in itertools.product(*((1, size) for size in SCORES[4 - rank :]))]


def grouped_qkv(dtype):
    return random_qkv(dtype, heads=4, kv_heads=2, queries=37, keys=70)


@pytest.mark.parametrize("chosen", range(2**7), ids="{:07b}".format)
def test_every_combination_of_options(target, chosen):
    dtype = (BF16, F32, F16)[chosen % 3]
    rng = np.random.default_rng(chosen)
    options = {
        "mask": random_mask(rng, (37, 140), (dtype, np.bool_, F32)[rng.integers(3)]),
        "scale": rng.uniform(0.05, 0.2, 64).astype(F32),
        "softcap": 3.0,
        "causal": True,
        "window": (75, 9),
        "kv_lengths": [131, 90],
        "dropout": sk.Dropout(0.25, chosen),
    }
    options = {name: value for bit, (name, value) in enumerate(options.items()) if chosen >> bit & 1}
    Problem(*random_qkv(dtype, kv_heads=1, queries=37, keys=140), q_offset="last", **options).check(target)


@pytest.mark.parametrize("shape", MASK_SHAPES, ids=lambda shape: "x".join(map(str, shape)) or "scalar")
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_way_to_broadcast_a_mask(target, dtype, shape):
    rng = np.random.default_rng(len(shape))
    # Without dlse, a mask that is constant along the keys would have a gradient of zero.
    Problem(*grouped_qkv(dtype), mask=random_mask(rng, shape, dtype, hidden=0), with_dlse=True).check(target)
    boolean = Problem(*grouped_qkv(dtype), mask=random_mask(rng, shape, np.bool_))
    boolean.compare(boolean.forward(target))


def test_an_expanded_mask_has_a_gradient_of_its_full_shape(target, dtype):
    mask = np.broadcast_to(random_mask(np.random.default_rng(0), (2, 1, 1, 70), dtype), SCORES)
    Problem(*grouped_qkv(dtype), mask=mask).check(target)


@pytest.mark.parametrize(
    "wanted",
    [names for count in (1, 2, 3) for names in itertools.combinations(("q", "k", "v", "mask"), count)],
    ids="+".join,
)
def test_only_the_wanted_gradients_are_given(target, wanted):
    mask = random_mask(np.random.default_rng(0), (37, 70), F32)
    Problem(*grouped_qkv(BF16), mask=mask, wanted=wanted).check(target)


@pytest.mark.parametrize("scale", [0, -0.125, [0.0, -0.125, 0.25, 0.0625] * 16], ids=["zero", "negative", "list"])
@pytest.mark.parametrize("hiding", ["causal", "mask"])
def test_scales_that_are_not_positive(target, dtype, scale, hiding):
    options = {"causal": True, "mask": random_mask(np.random.default_rng(0), (70, 150), dtype)}
    Problem(*random_qkv(dtype, batch=1), scale=scale, **{hiding: options[hiding]}).check(target)


@pytest.mark.parametrize("hiding", ["causal", "mask"])
def test_a_scale_below_the_range_of_f32_gives_equal_weights(target, dtype, hiding):
    options = {"causal": True, "mask": random_mask(np.random.default_rng(0), (70, 150), dtype)}
    problem = Problem(*random_qkv(dtype, batch=1), scale=1e-60, **{hiding: options[hiding]})
    problem.compare(problem.forward(target))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 0.5}], ids=str)
def test_the_largest_scale_leaves_scores_of_zero_as_they_are(target, dtype, options):
    q, k, v = random_qkv(dtype, batch=1)
    Problem(np.zeros_like(q), np.zeros_like(k), v, scale=3.4e38, **options).check(target)


@pytest.mark.parametrize("softcap", [1e-40, 0.01, 1e4, 1e300])
def test_very_tight_and_very_loose_caps(target, dtype, softcap):
    problem = Problem(*grouped_qkv(dtype), softcap=softcap)
    problem.compare(problem.forward(target))


def test_scores_from_well_inside_the_cap_to_beyond_it(target, dtype):
    q, k, v = random_qkv(dtype, batch=1)
    Problem((q * np.geomspace(0.1, 4, q.shape[2])[:, None]).astype(dtype), k, v, softcap=4.0).check(target)


def test_neutral_options_change_no_bit(target, dtype):
    qkv = grouped_qkv(dtype)
    neutral = target.attention(*qkv, softcap=0, window=(None, None), q_offset=33, dropout=sk.Dropout(0, 1))
    assert_same_bits("out", neutral, target.attention(*qkv))


@pytest.mark.parametrize(
    "options",
    [
        {"window": 0},
        {"window": (0, None)},
        {"window": (None, 0)},
        {"window": LARGEST},
        {"window": (2**32 + 3, 2**31), "q_offset": 0},
        {"window": (LARGEST, LARGEST), "q_offset": -LARGEST - 1},
        {"window": (LARGEST - 5, 0), "q_offset": LARGEST},
        {"window": (2**40, None), "q_offset": 2**40 + 9},
        {"window": (None, 2**40), "q_offset": -(2**40) - 9},
        {"window": (3, 50), "causal": True},
        {"window": 5, "q_offset": [-20, 160]},
        {"causal": True, "q_offset": LARGEST},
        {"causal": True, "q_offset": -LARGEST - 1},
        {"causal": True, "q_offset": -69},
        {"causal": True, "q_offset": np.array([2**32, -(2**32)])},
        {"causal": True, "kv_lengths": [100, 3], "q_offset": 80},
        {"causal": True, "kv_lengths": [100, 3], "q_offset": "last"},
        {"window": (9, 2), "kv_lengths": np.array([0, 131], np.uint8), "q_offset": "last"},
        {"window": LARGEST, "kv_lengths": np.array([150, 71]), "q_offset": "last"},
        {"kv_lengths": [0, 0]},
        {"kv_lengths": [1, 150]},
    ],
    ids=lambda options: ",".join(f"{name}={value}" for name, value in options.items()).replace(" ", ""),
)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_extreme_windows_offsets_and_lengths(target, dtype, options):
    Problem(*random_qkv(dtype, heads=1), with_dlse=True, **options).check(target)


@pytest.mark.parametrize(
    ("queries", "band"), [(8, {"causal": True}), (1, {"window": (15, 0)}), (2, {"window": (None, 1)})]
)
@pytest.mark.parametrize("lengths", [[20], np.array([20])], ids=["list", "array"])
def test_queries_in_a_partly_filled_cache_must_be_placed(target, queries, band, lengths):
    q, k, v = random_qkv(F32, batch=1, queries=queries, keys=64)
    with pytest.raises(ValueError, match=f'q_offset="last".*Tk - Tq = {64 - queries}'):
        target.attention(q, k, v, kv_lengths=lengths, **band)
    found = target.attention(q, k, v, kv_lengths=lengths, q_offset="last", **band)
    Problem(q, k[:, :, :20], v[:, :, :20], **band).compare({"out": found})


def test_a_query_under_a_distance_bias_must_be_placed(target):
    q, k, v = random_qkv(F32, batch=1, queries=1, keys=64)
    with pytest.raises(ValueError, match='q_offset="last"'):
        target.attention(q, k, v, kv_lengths=[20], distance_bias=np.zeros((1, 3), F32))


@pytest.mark.parametrize("queries", [1, 64])
def test_causal_queries_whose_place_is_clear_need_no_offset(target, queries):
    Problem(*random_qkv(F32, queries=queries, keys=64), kv_lengths=[20, 64], causal=True).check(target)


@pytest.mark.parametrize("integer", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_lengths_and_offsets_of_any_integer_type(target, integer):
    table = np.array([[61, 40], [17, 0]], integer)
    Problem(*grouped_qkv(F16), kv_lengths=table[:, 0], q_offset=table[:, 1], causal=True).check(target)


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
@pytest.mark.parametrize("queries", [1, 70])
def test_rows_past_the_length_may_hold_anything(target, dtype, queries, garbage):
    q, k, v = random_qkv(dtype, batch=4, kv_heads=1, queries=queries, keys=300)
    lengths = np.array([0, 128, 67, 299])
    past = np.broadcast_to((np.arange(300) >= lengths[:, None])[:, None, :, None], k.shape)
    k[past] = v[past] = garbage
    results = Problem(q, k, v, kv_lengths=lengths).check(target)
    assert_all("zeros in dk and dv", ~past | (results["dk"] == 0) & (results["dv"] == 0))
