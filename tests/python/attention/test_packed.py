"""Sequences that lie end to end, under `q_starts`."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, RESULT_TOLERANCE, assert_close
from support.attention_problem import Problem, random_qkv
from support.errors import cases, ones
from support.execution import assert_same_on_any_threads
from support.layouts import blank
from support.packed import FAMILIES, PackedProblem, random_packed_problem, starts_of
from support.targets import BEST_CPU, on_host

NAN, INF = np.nan, np.inf


def means(target, dtype, values, queries, **options):
    """With q = 0 a query gives the mean of the values that it sees. The results of dout = 1 come as flat lists."""
    v = np.array(values, dtype).reshape(1, 1, -1, 1)
    q, k = np.array(queries, dtype).reshape(1, 1, -1, 1), np.where(np.isnan(v), v, 0).astype(dtype)
    problem = PackedProblem(q, k, v, **options)
    problem.dout = np.ones_like(q)
    return {name: found.ravel().astype(float) for name, found in problem.run(target).items()}


@pytest.mark.parametrize(("family", "seed"), [(family, seed) for family in FAMILIES for seed in range(18)])
def test_matches_each_sequence_alone(target, family, seed):
    random_packed_problem(family, seed, target.dtypes).check(target)


def test_texts_do_not_see_each_other(target, dtype):
    found = means(target, dtype, [1, 3, 10, 20], [0] * 4, q_starts=[0, 2, 4], causal=True)
    assert found["out"].tolist() == [1, 2, 10, 15]


def test_rows_of_no_sequence_are_written(target, dtype):
    found = means(target, dtype, [NAN, 1, 3, 10, 20, NAN], [NAN, 0, 0, 0, 0, NAN], q_starts=[1, 3, 5], causal=True)
    assert found["out"].tolist() == [0, 1, 2, 10, 15, 0]
    assert_close("lse", found["lse"], [-INF, 0, np.log(2), 0, np.log(2), -INF], 1e-6)
    assert_close("dv", found["dv"], [0, 1.5, 0.5, 1.5, 0.5, 0], RESULT_TOLERANCE[dtype])
    assert found["dq"].tolist() == found["dk"].tolist() == [0] * 6


def test_keys_of_no_sequence_beside_many_such_queries(target):
    found = means(target, F32, [NAN, 1, 3], [NAN] * 600 + [0], q_starts=[600, 601], kv_starts=[1, 3])
    assert_close("dv", found["dv"], [0, 0.5, 0.5], RESULT_TOLERANCE[F32])


def test_a_text_may_lack_queries_or_keys(target, dtype):
    found = means(target, dtype, [7, 1, 3], [0, 0], q_starts=[0, 0, 1, 2], kv_starts=[0, 1, 3, 3])
    assert found["out"].tolist() == [2, 0]
    assert_close("lse", found["lse"], [np.log(2), -INF], 1e-6)
    assert_close("dv", found["dv"], [0, 0.5, 0.5], RESULT_TOLERANCE[dtype])


def test_not_every_text_of_a_decoding_step_has_a_query(target, dtype):
    found = means(target, dtype, [9, 1, 3, 9, 5], [0, 0], q_starts=starts_of([0, 1, 0, 1]), kv_starts=[0, 1, 3, 4, 5])
    assert found["out"].tolist() == [2, 5]


def test_nan_stays_in_its_text(target, dtype):
    found = means(target, dtype, [NAN, NAN, 10, 20], [0] * 4, q_starts=[0, 2, 4])
    np.testing.assert_array_equal(found["out"], [NAN, NAN, 15, 15])
    assert_close("dv", found["dv"][2:], [1, 1], RESULT_TOLERANCE[dtype])


def test_there_may_be_no_sequence(target):
    found = means(target, F32, [1, 3], [0, 0], q_starts=[0])
    assert found["out"].tolist() == found["dv"].tolist() == [0, 0]


@pytest.mark.targets(BEST_CPU)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_any_number_of_threads_gives_the_same_bits(target, family, seed):
    problem = random_packed_problem(family, seed, target.dtypes)
    assert_same_on_any_threads(lambda: problem.run(target), (2, 3, 7))


@pytest.mark.targets(BEST_CPU, "cuda")
def test_time_and_memory_follow_the_real_lengths(target):
    starts = np.arange(0, 400_001, 20)
    q = k = v = np.ones((1, 1, starts[-1], 16), F32)

    def train():
        out, lse = target.attention(q, k, v, q_starts=starts, return_lse=True)
        return target.attention_backward(q, q, k, v, out, lse, q_starts=starts)

    gradients, grown = target.peak_memory(train)
    assert_close("dv", gradients.v, v, 1e-5)
    assert grown < 16 * q.nbytes


@pytest.mark.targets("cuda")
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "deterministic": True}], ids=str)
@pytest.mark.parametrize(("channels", "heads"), [(64, 2), (128, 4), (256, 2)])
@pytest.mark.parametrize("lengths", [(0, 1, 17, 64, 129, 300), (3, 9, 16, 0, 30, 33)], ids=["mixed", "short"])
def test_many_more_sequences_than_processors(target, lengths, channels, heads, options):
    # Persistent kernels carry their state from one sequence to the next. The batch repeats a few.
    starts = starts_of(lengths)
    copies, deterministic = 20_000 // starts[-1], options.get("deterministic", False)
    qkv = random_qkv(BF16, batch=1, heads=heads, kv_heads=2, queries=starts[-1], keys=starts[-1], channels=channels)
    few = PackedProblem(*qkv, q_starts=starts, **options)
    q, k, v, dout = (np.concatenate([array] * copies, 2) for array in (*qkv, few.dout))
    options = few.options | {"q_starts": starts_of(lengths * copies)}
    out, lse = target.run(sk.attention, q, k, v, return_lse=True, **options)
    gradients = target.run(sk.attention_backward, dout, q, k, v, out, lse, deterministic=deterministic, **options)
    for name, found in {"out": out, "lse": lse, "dq": gradients.q, "dk": gradients.k, "dv": gradients.v}.items():
        by_copy = np.stack(np.split(found.astype(F32), copies, 2))
        few.compare({name: by_copy.min(0)})
        few.compare({name: by_copy.max(0)})


@pytest.mark.targets(BEST_CPU, "cuda", "opencl-full")
@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("channels", [64, 128, 256])
def test_one_long_cache_among_short_ones(target, channels, queries):
    lengths = [300, 0, 9000, 1, 2100, 64]
    q, k, v = random_qkv(BF16, batch=6, heads=4, kv_heads=1, queries=queries, keys=9000, channels=channels)
    problem = Problem(q, k, v, kv_lengths=np.array(lengths), causal=True, q_offset="last", wanted=("q",))
    problem.compare(problem.forward(target))


@pytest.mark.targets("cuda", "opencl")
@pytest.mark.parametrize("bad", [[2**40, 150], [100, 151], [100, 2**63 - 1], [151, 70]])
def test_bad_starts_on_a_device_spare_the_sequences_before_them(target, dtype, bad):
    q, k, v = random_qkv(dtype, batch=1, queries=150)
    found = PackedProblem(q, k, v, q_starts=np.array([0, 50, *bad])).forward(target)["out"]
    assert_close(
        "out", found[:, :, :50], Problem(*(x[:, :, :50] for x in (q, k, v))).expected["out"], RESULT_TOLERANCE[dtype]
    )
    assert np.isnan(found[:, :, 50:]).any()


@pytest.mark.targets("cuda", "opencl")
@pytest.mark.parametrize("seed", range(8))
def test_any_starts_on_a_device_stay_in_bounds(target, dtype, seed):
    starts = np.random.default_rng(seed).choice([-(2**63), -7, 0, 20, 149, 150, 900, 901, 2**40], (2, 6))
    problem = PackedProblem(*random_qkv(dtype, batch=1, queries=150, keys=900), q_starts=starts[0], kv_starts=starts[1])
    assert problem.run(target)["dk"].shape == problem.k.shape  # The target checks for stray writes.


@pytest.mark.targets(BEST_CPU, "opencl-full")
@cases(
    ({"q_starts": [0, 4, 3]}, ValueError, r"q_starts\[2\] is 3, expected 4 to 6"),
    ({"q_starts": [-1, 4, 6]}, ValueError, r"q_starts\[0\] is -1"),
    ({"q_starts": on_host([0, 4, 7])}, ValueError, r"q_starts\[2\] is 7.*queries"),
    ({"q_starts": [0, 4, 6]}, ValueError, r"q_starts\[2\] is 6.*keys"),
    ({"kv_starts": [0, 6, 6]}, ValueError, r"kv_starts\[1\] is 6"),
    ({"kv_starts": [0, 5]}, ValueError, "kv_starts has shape.*2.*3"),
    ({"q_starts": None, "kv_starts": [0, 5]}, ValueError, "kv_starts is given without q_starts"),
    ({"q_starts": np.zeros(0, np.int32)}, ValueError, "q_starts has shape"),
    ({"q_starts": np.zeros((1, 3), np.int32)}, ValueError, "q_starts has shape.*vector"),
    ({"q_starts": ones(3)}, TypeError, "q_starts has type float32"),
    ({"q": ones(2, 2, 6, 8)}, ValueError, "q has batch 2, expected 1 with q_starts"),
    ({"mask": ones(6, 5)}, ValueError, "mask is given with q_starts"),
    ({"kv_lengths": [2]}, ValueError, "kv_lengths has shape.*one per sequence"),
    ({"kv_lengths": [3, 3]}, ValueError, r"kv_lengths\[0\] is 3, expected 0 to 2"),
    ({"q_offset": [0]}, ValueError, "q_offset has shape.*one per sequence"),
)
def test_bad_arguments(target, bad, error, pattern):
    good = {"q": ones(1, 2, 6, 8), "k": ones(1, 2, 5, 8), "v": ones(1, 2, 5, 8), "q_starts": [0, 2, 5]}
    with pytest.raises(error, match=f"^attention: .*{pattern}"):
        target.attention(**good | bad, out=blank((1, 2, 6, 8), F32, "dense"))


@pytest.mark.targets("cuda")
def test_batch_invariance_takes_little_memory(target):
    q = target.zeros((1, 8, 32_768, 128), BF16)
    starts = np.arange(0, 32_769, 64)
    out, grown = target.peak_memory(lambda: sk.attention(q, q, q, q_starts=starts, batch_invariant=True))
    assert grown < 4 * out.nbytes
