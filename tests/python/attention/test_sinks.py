"""`sinks`: one more score in each row's softmax, which has no value."""

import math

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, RESULT_TOLERANCE, assert_close, assert_same_bits, normal
from support.attention_problem import Problem, random_qkv
from support.attention_settings import check_in_setting, in_every_setting
from support.layouts import lay_out
from support.packed import PackedProblem
from support.paged import PagedProblem
from support.targets import on_host


def means(dtype, values, sinks, **options):
    """With q = 0 each key has a score of 0."""
    v = np.array(values, dtype).reshape(1, 1, -1, 1)
    return Problem(np.zeros((1, len(sinks), 1, 1), dtype), np.zeros_like(v), v, sinks=np.array(sinks, F32), **options)


def assert_gives(target, problem, **expected):
    __tracebackhide__ = True
    problem.dout = np.ones_like(problem.dout)
    results = problem.check(target)
    for name, values in expected.items():
        assert_close(name, results[name].ravel(), values, max(1e-7, RESULT_TOLERANCE[problem.q.dtype]))


@in_every_setting()
def test_matches_the_reference(target, setting, sizes, seed):
    def with_sinks(rng, arguments):
        # They take a good share of the weight.
        sinks = math.log(sizes.keys) + rng.standard_normal(arguments["q"].shape[1])
        return {"sinks": sinks.astype((F32, sizes.dtype)[seed // 2 % 2])}

    check_in_setting(target, setting, sizes, seed, with_sinks)


def test_a_sink_has_a_share_and_a_gradient(target, dtype):
    assert_gives(target, means(dtype, [1, 3], [0]), out=[4 / 3], lse=[math.log(3)], dsinks=[-4 / 9])


def test_it_counts_once_however_the_keys_are_split(target, dtype):
    assert_gives(target, means(dtype, [1, 3] * 4096, [math.log(4096)]), out=[4 / 3], lse=[math.log(3 * 4096)])


def test_one_part_of_a_merge_takes_it(target):
    q, v = np.zeros((1, 1, 1, 1), F32), np.array([1, 3], F32).reshape(1, 1, 2, 1)
    first = target.attention(q, q, v[:, :, :1], sinks=[0.0], return_lse=True)
    second = target.attention(q, q, v[:, :, 1:], return_lse=True)
    out, lse = target.merge_attention(*zip(first, second, strict=True))
    assert (out.item(), lse.item()) == pytest.approx((4 / 3, math.log(3)))


@pytest.mark.parametrize("hiding", [{"kv_lengths": [0]}, {"mask": np.zeros(2, bool)}, {"causal": True, "q_offset": -1}])
def test_a_row_that_sees_no_key_has_its_sink_for_lse(target, dtype, hiding):
    problem = means(dtype, [np.nan, np.nan], [0.5, -np.inf], with_dlse=True, **hiding)
    assert_gives(target, problem, out=[0, 0], lse=[0.5, -np.inf], dsinks=[problem.dlse.flat[0], 0])


@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("kind", ["dense", "packed", "paged"])
def test_there_may_be_no_keys_at_all(target, dtype, kind, queries):
    q, k, v = random_qkv(dtype, batch=1, heads=4, kv_heads=2, queries=queries, keys=0)
    options = {"sinks": np.array([0.5, -np.inf, 3, -2], F32), "with_dlse": True}
    if kind == "dense":
        problem = Problem(q, k, v, distance_bias=np.ones((1, 3), F32), mask=np.ones((queries, 0), F32), **options)
    elif kind == "packed":
        problem = PackedProblem(q, k, v, q_starts=np.array([0, 1, queries]), kv_starts=np.zeros(3, int), **options)
    else:
        pool, tables = np.ones((2, 2, 16, 64), dtype), {"pages": np.zeros((1, 0), int), "kv_lengths": np.zeros(1, int)}
        problem = PagedProblem(q, pool, pool, **tables, **options)
    problem.check(target)


def test_without_queries_the_gradient_is_zero(target):
    assert not Problem(*random_qkv(F32, queries=0), sinks=np.ones(2, F32)).check(target)["dsinks"].any()


@pytest.mark.parametrize("sink", [100, 1e4, 1e30])
def test_it_counts_in_the_maximum(target, dtype, sink):
    problem = means(dtype, [1], [sink], with_dlse=True)
    results = problem.run(target)
    assert abs(results["out"].item()) < 1e-30
    assert (results["lse"].item(), results["dsinks"].item()) == pytest.approx((sink, problem.dlse.item()), rel=1e-4)


def test_it_belongs_to_the_query_head(target, dtype):
    assert_gives(target, means(dtype, [1], [0, math.log(3)]), out=[0.5, 0.25])


def test_it_is_neither_scaled_nor_capped(target, dtype):
    assert_gives(target, means(dtype, [1], [math.log(3)], scale=7.0, softcap=0.1), out=[0.25])


@pytest.mark.parametrize("queries", [1, 150])
def test_a_sink_of_minus_infinity_is_none(target, dtype, queries):
    problem = Problem(*random_qkv(dtype, queries=queries), sinks=np.array([-np.inf, 2], F32))
    assert problem.check(target)["dsinks"][0] == 0


def test_a_nan_stays_in_its_head(target):
    out = target.attention(*random_qkv(BF16, heads=4, kv_heads=1), sinks=np.array([0, np.nan, 0, 0], F32))
    assert np.isnan(out).all((0, 2, 3)).tolist() == np.isnan(out).any((0, 2, 3)).tolist() == [False, True, False, False]


def test_sinks_may_be_a_list_or_lie_anywhere(target):
    qkv, sinks = random_qkv(BF16, heads=4), np.array([4, 5.5, -1, 6], F32)
    expected = target.attention(*qkv, sinks=sinks)
    for same in (sinks.tolist(), on_host(sinks), lay_out(sinks, "every_second"), sinks.astype(BF16)):
        assert_same_bits("out", target.attention(*qkv, sinks=same), expected)


def test_its_gradient_may_be_wanted_alone(target, dtype):
    Problem(*random_qkv(dtype, heads=4), sinks=normal(np.random.default_rng(0), 4, dtype), wanted=("sinks",)).check(
        target
    )


def test_the_result_of_the_backward_unpacks_into_four_unless_more_is_wanted():
    q, k, v = random_qkv(F32, queries=3, keys=4)
    arguments = q, q, k, v, *sk.attention(q, k, v, sinks=[0, 1], return_lse=True)
    _, _, _, dmask = usual = sk.attention_backward(*arguments, sinks=[0, 1])
    assert dmask is usual.distance_bias is usual.sinks is None
    *others, dsinks = sk.attention_backward(*arguments, sinks=[0, 1], wanted="sinks")
    assert (others, dsinks.shape) == ([None] * 5, (2,))
