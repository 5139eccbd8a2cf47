"""NaN, empty rows, the lowest finite mask value, and bad values that live on a device."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32, RESULT_TOLERANCE, assert_all, assert_close, assert_same_results, lowest
from support.attention_problem import Problem, random_qkv

prefill_and_decode = pytest.mark.parametrize(("queries", "keys"), [(70, 150), (2, 1500)], ids=["prefill", "decode"])


@prefill_and_decode
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_in_a_query_reaches_its_row_alone(target, dtype, queries, keys, softcap):
    q, k, v = random_qkv(dtype, queries=queries, keys=keys)
    q[1, 0, 1, 9] = np.nan
    problem = Problem(q, k, v, softcap=softcap, causal=True)
    results = problem.forward(target)
    problem.compare(results)
    assert_all("NaN in dq", np.isnan(problem.backward(target, **results)["dq"][1, 0, 1]))


@prefill_and_decode
@pytest.mark.parametrize("key", [0, -1])
@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_in_a_visible_key_reaches_its_head(target, dtype, queries, keys, key, name):
    problem = Problem(*random_qkv(dtype, batch=1, queries=queries, keys=keys))
    getattr(problem, name)[0, 1, key, 9] = np.nan
    problem.compare(problem.forward(target))


@prefill_and_decode
def test_nan_in_the_only_visible_key_is_not_an_empty_row(target, dtype, queries, keys):
    q, k, v = random_qkv(dtype, batch=1, queries=queries, keys=keys)
    k[:, :, 140] = np.nan
    out, lse = target.attention(q, k, v, mask=np.arange(keys) == 140, return_lse=True)
    assert_all("NaN in out", np.isnan(out))
    assert_all("NaN in lse", np.isnan(lse))


HIDING = {
    "window": lambda queries, keys: {"window": (2, 0)},
    "offset": lambda queries, keys: {"causal": True, "q_offset": 3},
    "keys": lambda queries, keys: {"mask": np.arange(keys) % 7 > 1},
    "additive": lambda queries, keys: {
        "mask": np.where(np.eye(queries, keys, 5), 0, -np.inf).astype(F32),
        "softcap": 9,
    },
    "mask-and-band": lambda queries, keys: {
        "mask": ~np.tri(queries, keys, 40, bool),
        "window": (None, 30),
        "q_offset": [20, 0],
    },
    "one-item": lambda queries, keys: {"mask": (np.arange(keys) >= np.array([[0], [50]]))[:, None, None]},
}


@pytest.mark.parametrize(("queries", "keys"), [(16, 20), (130, 200), (2, 700)])
@pytest.mark.parametrize("hiding", HIDING)
def test_what_is_hidden_cannot_matter(target, dtype, queries, keys, hiding):
    q, k, v = random_qkv(dtype, kv_heads=1, queries=queries, keys=keys)
    options = HIDING[hiding](queries, keys)
    clean = Problem(q, k, v, **options).forward(target)
    unseen = Problem.reference(q, k, v, **options).unseen
    k[unseen] = v[unseen] = np.nan
    results = Problem(q, k, v, **options).check(target)
    assert_same_results(results, clean)
    assert not results["dk"][unseen].any()
    assert not results["dv"][unseen].any()


def test_nan_in_shared_keys_reaches_only_the_item_that_sees_it(target, dtype):
    q, k, v = random_qkv(dtype)
    k, v = k[:1], v[:1]
    v[:, :, 3] = np.nan
    problem = Problem(q, k, v, mask=(np.arange(150) >= np.array([[0], [9]]))[:, None, None], wanted=("q",))
    results = problem.run(target)
    assert np.isnan(results["out"][0]).all()
    assert_close("out", results["out"][1], problem.expected["out"][1], RESULT_TOLERANCE[dtype])
    assert np.isfinite(results["dq"][1]).all()


@prefill_and_decode
@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_a_row_with_nothing_visible_is_zero(target, dtype, queries, keys, kind):
    mask = np.ones((queries, keys), bool)
    mask[1] = False
    mask = mask if kind == "boolean" else np.where(mask, 0, -np.inf).astype(dtype)
    results = Problem(*random_qkv(dtype, batch=1, queries=queries, keys=keys), mask=mask, with_dlse=True).check(target)
    assert_all("-inf in lse", np.isneginf(results["lse"][:, :, 1]))


@prefill_and_decode
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("mask_type", ["same", "float32"])
def test_padding_at_the_lowest_value(target, dtype, queries, keys, side, mask_type):
    mask = np.zeros(keys, dtype if mask_type == "same" else F32)
    mask[np.s_[:-15] if side == "left" else np.s_[15:]] = lowest(mask.dtype)
    Problem(*random_qkv(dtype, batch=1, queries=queries, keys=keys), mask=mask).check(target)


@prefill_and_decode
def test_a_row_wholly_at_the_lowest_value(target, dtype, queries, keys):
    mask = np.zeros((queries, keys), dtype)
    mask[1] = lowest(dtype)
    problem = Problem(*random_qkv(dtype, batch=1, queries=queries, keys=keys), mask=mask)
    results = problem.run(target)
    for name, result in results.items():
        assert_all(f"finite {name}", np.isfinite(result))
    if dtype != F16:  # The lowest f16 is too small to swallow the scores.
        mean = problem.v.astype(float).mean(2)
        assert_close("the row", results["out"][:, :, 1], mean, RESULT_TOLERANCE[dtype])

    problem.dout = problem.dout.copy()
    problem.dout[:, :, 1] = 0
    gradients = problem.backward(target, results["out"], results["lse"])
    problem.compare(gradients)
    assert_all("zeros in dq", gradients["dq"][:, :, 1] == 0)


@pytest.mark.targets("cuda", "opencl")
@prefill_and_decode
@pytest.mark.parametrize("length", [-1, 1501, 2**32 + 5, -(2**63)])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_bad_length_on_the_device_makes_its_item_nan(target, dtype, queries, keys, length):
    qkv = random_qkv(dtype, batch=3, kv_heads=1, queries=queries, keys=keys)
    good = Problem(*qkv, kv_lengths=[100, 0, keys])
    results = Problem(*qkv, kv_lengths=np.array([100, length, keys])).run(target)
    for name, result in results.items():
        assert_all(f"NaN in {name}", np.isnan(result[1]))
        result[1] = good.expected[name][1]
    good.compare(results)


@pytest.mark.targets("cuda", "opencl")
@prefill_and_decode
@pytest.mark.parametrize("p", [-0.5, 1.5, np.nan])
def test_a_bad_dropout_rate_on_the_device_gives_nan(target, queries, keys, p):
    problem = Problem(*random_qkv(BF16, queries=queries, keys=keys), dropout=sk.Dropout(np.array([p], F32), 1))
    results = problem.run(target)
    for name in ("out", "dq", "dk", "dv"):
        assert_all(f"NaN in {name}", np.isnan(results[name]))


@prefill_and_decode
@pytest.mark.parametrize("start", [-4, -30, -300])
def test_scores_that_keep_rising(target, dtype, queries, keys, start):
    # Each tile of keys moves the running maximum, by a little or by more than an exponential can span.
    q, k, v = random_qkv(dtype, batch=1, queries=queries, keys=keys)
    q[..., 0], k[..., 0] = 8, np.linspace(start, 0, keys)
    problem = Problem(q, k, v)
    problem.compare(problem.forward(target))


@pytest.mark.parametrize("key", [5, 40, 511, 600, 1099])
@pytest.mark.parametrize("height", [9, 14, 200])
def test_one_score_far_above_those_before_it(target, key, height):
    # A kernel may exponentiate a tile before it knows the maximum. Only two rows tell it that it was wrong.
    q, k, v = random_qkv(BF16, batch=1, heads=1, queries=70, keys=1100)
    q[..., 0], k[..., 0] = 0, 0
    q[:, :, [3, 60], 0], k[:, :, key, 0] = 8, height
    problem = Problem(q, k, v)
    problem.compare(problem.forward(target))


def test_a_float16_dq_that_fits_only_once_it_is_scaled(target):
    q, k, v = random_qkv(F16, batch=1, heads=1, queries=70, keys=20)
    problem = Problem(q, k * F16.type(64), v, scale=np.full(64, 1 / 512, F32), wanted=("q",))
    problem.dout = problem.dout * F16.type(1024)
    assert abs(problem.expected["dq"]).max() * 512 > 65504
    problem.check(target)
