"""Keys and values that lie in a pool, under `pages`."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, assert_same_bits, normal
from support.attention_problem import random_qkv
from support.errors import cases, ones
from support.layouts import blank
from support.packed import starts_of
from support.paged import FAMILIES, PagedProblem, in_pages, random_paged_problem
from support.targets import BEST_CPU, on_host

NAN = np.nan
GPUS = ("cuda", "opencl")


def means(target, dtype, pool, pages, lengths, queries=1, **options):
    """With q = 0 a query gives the mean of the values that it sees."""
    v = np.array(pool, dtype)[:, None, :, None]
    q, k = np.zeros((len(pages), 1, queries, 1), dtype), np.where(np.isnan(v), v, 0).astype(dtype)
    out = target.attention(q, k, v, pages=np.array(pages), kv_lengths=np.array(lengths), **options)
    return out.ravel().astype(float).tolist()


POOL = [[5, NAN], [NAN, NAN], [1, 3]]


@pytest.mark.parametrize(("family", "seed"), [(family, seed) for family in FAMILIES for seed in range(24)])
def test_matches_the_gathered_keys(target, family, seed):
    random_paged_problem(family, seed, target.dtypes).check(target)


def test_the_last_pages_tail_may_hold_nan(target, dtype):
    assert means(target, dtype, POOL, [[2, 0]], [3]) == [3]


@pytest.mark.parametrize("stale", [1, -1, 2**40])
def test_a_page_that_left_the_window_may_be_reused(target, dtype, stale):
    assert means(target, dtype, POOL, [[stale, 2]], [4], window=(1, 0)) == [2]


def test_the_queries_are_the_newest_tokens_by_default(target, dtype):
    assert means(target, dtype, POOL, [[2, 0, -1]], [3], queries=2, causal=True) == [2, 3]
    assert means(target, dtype, POOL, [[2, -1, -1]], [3], queries=2, causal=True, q_offset=0) == [1, 2]


def test_a_sequence_without_queries_needs_no_page(target):
    q, v = np.zeros((1, 1, 1, 1), F32), np.array([1, 3], F32).reshape(1, 1, 2, 1)
    out = target.attention(q, v, v, pages=[[-1], [0]], kv_lengths=[2, 2], q_starts=[0, 0, 1])
    assert out.item() == 2


@pytest.mark.parametrize(("pool", "columns"), [(0, 2), (3, 0), (0, 0)])
def test_the_pool_and_the_table_may_be_empty(target, pool, columns):
    k, options = ones(pool, 1, 16, 64, dtype=BF16), {"pages": np.full((2, columns), -1), "kv_lengths": np.zeros(2, int)}
    out, lse = target.attention(ones(2, 1, 1, 64, dtype=BF16), k, k, return_lse=True, **options)
    assert not out.any()
    assert np.isneginf(lse).all()


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("size", [1, 3, 16, 256])
@pytest.mark.parametrize("queries", [1, 70])
def test_the_cpu_gives_the_bits_of_keys_in_order(target, dtype, queries, size):
    q, k, v = random_qkv(dtype, batch=1, heads=4, kv_heads=2, queries=queries, keys=2100, channels=32)
    options = {"window": (1990, 0), "q_offset": "last"}
    found = target.attention(q, **in_pages(np.random.default_rng(0), [k], [v], size, 3), **options)
    assert_same_bits("out", found, target.attention(q, k, v, **options))


@pytest.mark.targets(*GPUS)
@pytest.mark.parametrize("fault", ["negative page", "page past the pool", "page of 2^32", "long", "negative length"])
@pytest.mark.parametrize("queries", [[1, 1, 1], [150, 150, 150], [1, 150, 3], [150, 1, 3]], ids=str)
@pytest.mark.parametrize(("dtype", "channels"), [(BF16, 128), (F32, 24)], ids=str)
def test_a_fault_on_a_device_makes_its_sequence_nan(target, dtype, channels, queries, fault):
    rng = np.random.default_rng(0)
    keys, values = ([normal(rng, (1, 1, count, channels), dtype) for count in (200, 1500, 70)] for _ in "kv")
    arguments = in_pages(rng, keys, values, 16)
    pages, lengths = arguments["pages"].astype(np.int64), arguments["kv_lengths"].copy()
    if len(set(queries)) == 1:
        q, faulty = normal(rng, (3, 2, queries[0], channels), dtype), np.s_[1]
    else:
        arguments["q_starts"] = starts = starts_of(queries)
        q, faulty = normal(rng, (1, 2, starts[-1], channels), dtype), np.s_[:, :, starts[1] : starts[2]]
    problem = PagedProblem(q, causal=True, **arguments)
    problem.expected["out"][faulty] = problem.expected["lse"][faulty] = NAN
    pages[1, 50] = {"negative page": -1, "page past the pool": len(problem.k), "page of 2^32": 2**32}.get(
        fault, pages[1, 50]
    )
    lengths[1] = {"long": pages.shape[1] * 16 + 1, "negative length": -1}.get(fault, lengths[1])
    problem.options |= {"pages": pages, "kv_lengths": lengths}
    problem.compare(problem.forward(target))


@pytest.mark.targets(*GPUS)
def test_a_table_on_the_host_waits_for_no_lengths_on_a_device(target):
    q, v = np.zeros((2, 1, 1, 1), F32), np.array([1, 3], F32).reshape(1, 1, 2, 1)
    out = target.attention(q, v, v, pages=[[0, 7], [0, 7]], kv_lengths=np.array([2, 3]))
    np.testing.assert_array_equal(out.ravel(), [2, NAN])


@pytest.mark.targets(BEST_CPU, *GPUS)
@cases(
    ({"pages": [[2, 3], [0, 1]]}, ValueError, r"pages\[0, 1\] is 3, expected one of k's 3 pages"),
    ({"pages": on_host([[2, 1], [-1, 1]])}, ValueError, r"pages\[1, 0\] is -1"),
    ({"pages": [[2, 1], [-2, 1]], "kv_lengths": [3, 4], "window": (2, 0)}, ValueError, r"pages\[1, 0\] is -2"),
    ({"kv_lengths": [5, 1]}, ValueError, r"kv_lengths\[0\] is 5, expected 0 to 4"),
    ({"kv_lengths": None}, ValueError, "pages is given without kv_lengths"),
    ({"pages": [[0, 1]]}, ValueError, "pages has shape.*each of the 2 sequences"),
    ({"pages": [0, 1]}, ValueError, "pages has shape.*a table"),
    ({"pages": [[0, 1], [0]]}, ValueError, "pages has rows of different lengths"),
    ({"pages": ones(2, 2)}, TypeError, "pages has type float32"),
    ({"k": ones(3, 2, 0, 8), "v": ones(3, 2, 0, 8)}, ValueError, "k has shape.*page size of 1 or more"),
    ({"k": ones(3, 2, 8)}, ValueError, "k has shape.*pages, heads, page size"),
    ({"v": ones(4, 2, 2, 8)}, ValueError, "v has batch 4, expected k's 3"),
    ({"mask": ones(2)[None]}, ValueError, r"mask has shape.*2, 2, 1, 4"),
    (
        {"q": ones(1, 2, 2, 8), "q_starts": [0, 1, 2], "kv_starts": [0, 1, 2]},
        ValueError,
        "kv_starts is given with pages",
    ),
)
def test_bad_arguments(target, bad, error, pattern):
    good = {"q": ones(2, 2, 1, 8), "k": ones(3, 2, 2, 8), "v": ones(3, 2, 2, 8)}
    arguments = good | {"pages": [[2, 0], [1, -1]], "kv_lengths": [3, 1]} | bad
    with pytest.raises(error, match=f"^attention: .*{pattern}"):
        target.attention(**arguments, out=blank(arguments["q"].shape, F32, "dense"))


@pytest.mark.targets("cuda", "opencl")
def test_no_page_of_an_empty_pool_is_read(target, dtype):
    q, pool = np.ones((2, 2, 1, 64), dtype), np.ones((0, 2, 16, 64), dtype)
    out = target.attention(q, pool, pool, pages=np.zeros((2, 1), np.int32), kv_lengths=np.array([5, 0]))
    assert np.isnan(out[0]).all()
    assert not out[1].any()


def test_there_is_no_backward():
    x = ones(1, 1, 2, 8)
    with pytest.raises(ValueError, match=r"^attention_backward: pages is given"):
        sk.attention_backward(x, x, x, x, x, ones(1, 1, 2), pages=[[0]], kv_lengths=[2])


def test_not_every_sequence_of_a_decoding_step_has_one_query(target):
    rng, queries = np.random.default_rng(0), [0] * 6 + [6, 1]
    keys, values = ([normal(rng, (1, 1, count, 16), F32) for count in [5] * 6 + [1500, 700]] for _ in "kv")
    q = normal(rng, (1, 4, sum(queries), 16), F32)
    PagedProblem(q, causal=True, q_starts=starts_of(queries), **in_pages(rng, keys, values, 16)).check(target)
