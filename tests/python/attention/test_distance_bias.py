"""`distance_bias`: a table of what each score gains for the distance between its query and its key."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, RESULT_TOLERANCE, assert_close, lowest, normal
from support.attention_problem import Problem, random_qkv
from support.attention_settings import DECODING, PREFILL, check_in_setting, in_every_setting, spoil_what_is_hidden
from support.layouts import lay_out
from support.targets import BEST_CPU, one_of_each_backend


def alibi(heads, reach):
    return (-(2.0 ** (-8 * np.arange(1, heads + 1) / heads))[:, None] * np.abs(np.arange(-reach, reach + 1))).astype(
        F32
    )


def dilated(reach, step):
    distances = np.arange(-reach - 1, reach + 2)
    return np.where((distances % step == 0) & (np.abs(distances) <= reach), 0, -np.inf).astype(F32)[None]


@in_every_setting()
def test_matches_the_reference(target, setting, sizes, seed):
    def with_bias(rng, arguments):
        reach = (5, 128, sizes.keys + 7, 1, 40)[seed % 5]
        bias = 2 * rng.standard_normal((1 if seed % 4 == 3 else arguments["q"].shape[1], 2 * reach + 1))
        if seed % 3 == 1 and reach > 1:
            bias[rng.random(bias.shape) < 0.3] = -np.inf
        return {"distance_bias": bias.astype((F32, sizes.dtype)[seed // 2 % 2])}

    check_in_setting(target, setting, sizes, seed, with_bias)


@pytest.mark.parametrize("sizes", [PREFILL[0], PREFILL[1], DECODING[0]], ids=str)
@pytest.mark.parametrize("use", ["alibi", "dilated window", "with sinks"])
def test_common_uses(target, use, sizes):
    def with_bias(rng, arguments):
        heads = arguments["q"].shape[1]
        if use == "with sinks":
            return {"distance_bias": normal(rng, (heads, 65), F32), "sinks": 5 + normal(rng, heads, F32), "softcap": 9}
        return {"distance_bias": alibi(heads, sizes.keys) if use == "alibi" else dilated(60, 3)}

    check_in_setting(target, "causal", sizes, 1, with_bias)


@pytest.mark.parametrize(("q_offset", "weights"), [(0, [2, 4, 4, 4]), (2, [1, 1, 2, 4]), (None, [1, 1, 1, 2])])
def test_columns_run_from_the_keys_behind_to_those_ahead(target, q_offset, weights):
    q, v = np.zeros((1, 1, 1, 4), F32), np.eye(4, dtype=F32)[None, None]
    bias = np.log(np.array([[1, 2, 4]], F32))
    out = target.attention(q, v, v, distance_bias=bias, q_offset=q_offset, softcap=0.01, scale=3.0)
    assert_close("out", out.ravel(), np.divide(weights, sum(weights)), RESULT_TOLERANCE[F32])


@pytest.mark.parametrize("q_offset", [-(2**63), -(2**31) - 5, 2**32, 2**63 - 1, np.array([-(2**40), 2**40])], ids=str)
def test_a_far_query_takes_an_outer_column(target, q_offset):
    bias = np.array([[3, 1, 0, 2, -4]], F32)
    Problem(*random_qkv(BF16), distance_bias=bias, q_offset=q_offset, with_dlse=True).check(target)


def test_one_column_moves_only_the_lse(target, dtype):
    Problem(*random_qkv(dtype), distance_bias=np.array([[3], [-20]], F32), with_dlse=True).check(target)


@pytest.mark.parametrize("queries", [1, 150])
def test_minus_infinity_may_hide_every_key(target, dtype, queries):
    bias = np.concatenate([dilated(4, 2), np.full((1, 11), -np.inf, F32)])
    problem = Problem(*random_qkv(dtype, queries=queries, keys=600), distance_bias=bias)
    assert spoil_what_is_hidden(problem)[:, 1].all()
    assert not problem.check(target)["ddistance_bias"][np.isneginf(bias)].any()


def test_the_lowest_finite_value_is_added_like_any_other(target, dtype):
    bias = np.array([[0, 1, 0, 0.5, lowest(F32)]], F32)
    Problem(*random_qkv(dtype, queries=150), distance_bias=bias).check(target)


@one_of_each_backend
@pytest.mark.parametrize("layout", ["every_second", "transposed", "misaligned"])
def test_any_strides(target, layout):
    bias = lay_out(normal(np.random.default_rng(0), (2, 41), BF16), layout)
    Problem(*random_qkv(BF16), distance_bias=bias).check(target)


@pytest.mark.parametrize("wanted", [("distance_bias",), ("q", "k", "v")], ids=str)
def test_its_gradient_may_be_wanted_alone_or_not_at_all(target, dtype, wanted):
    bias = normal(np.random.default_rng(0), (2, 41), F32)
    Problem(*random_qkv(dtype, queries=150), distance_bias=bias, wanted=wanted).check(target)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_without_scores_the_gradient_is_zero(target, empty):
    problem = Problem(*random_qkv(F32, **{empty: 0}), distance_bias=np.ones((2, 3), F32))
    assert not problem.check(target)["ddistance_bias"].any()


def test_a_deterministic_backward_repeats_its_bits(target):
    bias = normal(np.random.default_rng(0), (1, 33), F32)
    problem = Problem(*random_qkv(BF16, queries=300, keys=400), distance_bias=bias, deterministic=True)
    first, *others = (problem.run(target)["ddistance_bias"].tobytes() for _ in range(3))
    assert others == [first, first]


@pytest.mark.targets(BEST_CPU, "cuda-hopper")
def test_memory_is_linear_in_the_tokens(target):
    tokens = 4096
    x, bias = target.zeros((1, 1, tokens, 64), BF16), target.put(alibi(1, tokens))

    def step():
        out, lse = sk.attention(x, x, x, distance_bias=bias, return_lse=True)
        return sk.attention_backward(x, x, x, x, out, lse, distance_bias=bias, wanted=("q", "distance_bias"))

    assert target.peak_memory(step)[1] < 2 * tokens**2


@one_of_each_backend
def test_in_decoding_one_late_head_may_alone_see_a_key(target):
    bias = np.full((10, 3), -np.inf, F32)
    bias[9, 0] = 1
    qkv = random_qkv(F32, batch=1, heads=10, kv_heads=1, queries=1, keys=300)
    problem = Problem(*qkv, distance_bias=bias, q_offset=200)
    assert spoil_what_is_hidden(problem).sum() == 100
    problem.compare(problem.forward(target))
