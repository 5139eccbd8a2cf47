"""A sequence's result has the bits that it has alone: on the CPU always, and on a GPU under `batch_invariant`."""

import random

import ml_dtypes
import numpy as np
import pytest

from support.accuracy import BF16, F32, FLOATS, assert_same_bits, normal
from support.attention_generator import random_mask
from support.attention_problem import random_qkv
from support.execution import threads
from support.longformer_problem import marked, random_inputs
from support.packed import starts_of
from support.paged import in_pages
from support.targets import BEST_CPU


def random_sequences(target, seed, same_queries):
    """Each is (q, k, v) with a batch of 1. The lengths lie around those at which kernels, tiles and splits change."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    dtype = (*FLOATS, BF16, BF16)[seed % 6]
    dtype = dtype if dtype in target.dtypes else BF16
    head_sizes = (64, 64, 128, 256, 24) if target.backend == "cuda" else (16, 24)
    kv_heads, group, channels = draw.choice((1, 2, 3)), draw.choice((1, 2, 4)), draw.choice(head_sizes)
    queries = [draw.choice((1, 1, 3, 16, 70)) for _ in range(draw.randint(2, 6))]
    sequences = []
    for count in [queries[0]] * len(queries) if same_queries else queries:
        keys = draw.randint(*draw.choice(((1, 96), (97, 200), (1000, 2000), (2000, 9000))))
        shapes = [(kv_heads * group, count), (kv_heads, keys), (kv_heads, keys)]
        q, k, v = (normal(rng, (1, *shape, channels), dtype) for shape in shapes)
        if draw.random() < 0.2 and dtype in (F32, BF16):  # Sums of these overflow, and are made again.
            v[..., 0], v[..., 1] = ml_dtypes.finfo(dtype).max / 2, v[..., 1] * dtype.type(1e-35)
        sequences.append((q, k, v))
    options = draw.choice(({}, {}, {"causal": True}, {"window": (1500, 0)}, {"softcap": 5}))
    return sequences, options | {"q_offset": "last", "return_lse": True, "batch_invariant": target.backend != "cpu"}


def assert_as_alone(found, alone, place):
    __tracebackhide__ = True
    for name, together, expected in zip(("out", "lse"), found, alone, strict=True):
        assert_same_bits(name, together[place], expected)


@pytest.mark.parametrize("seed", range(18))
def test_a_packed_sequence(target, seed):
    sequences, options = random_sequences(target, seed, same_queries=False)
    q_starts, kv_starts = (starts_of([sequence[part].shape[2] for sequence in sequences]) for part in (0, 1))
    packed = [np.concatenate(parts, 2) for parts in zip(*sequences, strict=True)]
    with threads(1 + seed % 5):
        found = target.attention(*packed, q_starts=q_starts, kv_starts=kv_starts, **options)
    for sequence, rows in zip(sequences, map(slice, q_starts, q_starts[1:]), strict=True):
        assert_as_alone(found, target.attention(*sequence, **options), np.s_[:, :, rows])


@pytest.mark.parametrize("seed", range(18, 36))
def test_an_item_with_padded_keys(target, seed):
    sequences, options = random_sequences(target, seed, same_queries=True)
    q, k, v = zip(*sequences, strict=True)
    lengths = [keys.shape[2] for keys in k]
    k, v = ([np.pad(x, [(0, 0), (0, 0), (0, 9000 - x.shape[2]), (0, 0)]) for x in part] for part in (k, v))
    with threads(1 + seed % 5):
        found = target.attention(*map(np.concatenate, (q, k, v)), kv_lengths=lengths, **options)
    for item, sequence in enumerate(sequences):
        assert_as_alone(found, target.attention(*sequence, **options), np.s_[item : item + 1])


@pytest.mark.parametrize("seed", range(36, 48))
def test_a_sequence_in_other_pages(target, seed):
    is_packed, size, rng = seed % 12 < 8, (16, 16, 1, 48, 256)[seed % 5], np.random.default_rng(seed)
    sequences, options = random_sequences(target, seed, same_queries=not is_packed)
    q, k, v = zip(*sequences, strict=True)
    starts = starts_of([queries.shape[2] for queries in q])
    batch = {"q": np.concatenate(q, 2), "q_starts": starts} if is_packed else {"q": np.concatenate(q)}
    found = target.attention(**batch, **in_pages(rng, k, v, size, spare_columns=2), **options)
    for item, queries in enumerate(q):
        alone = target.attention(queries, **in_pages(rng, [k[item]], [v[item]], size), **options)
        assert_as_alone(found, alone, np.s_[:, :, starts[item] : starts[item + 1]] if is_packed else np.s_[item, None])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(70, 1, 3000), (40, 150, 600)])
@pytest.mark.parametrize("shares_keys", [False, True])
def test_an_item_of_a_batch_that_fills_the_device(target, batch, queries, keys, shares_keys):
    q, k, v = random_qkv(BF16, batch=2, heads=4, kv_heads=1, queries=queries, keys=keys)
    options = {"return_lse": True, "batch_invariant": True}
    many = [x[:1] if shares_keys and x is not q else np.concatenate([x] * (batch // 2)) for x in (q, k, v)]
    alone = target.attention(q[:1], k[:1], v[:1], **options)
    assert_as_alone(target.attention(*many, **options), alone, np.s_[-2:-1])


@pytest.mark.targets(BEST_CPU)
@pytest.mark.parametrize(("batch", "queries"), [(30, 15), (12, 64)])
@pytest.mark.parametrize("is_even", [False, True])
def test_more_split_rows_than_the_workspace_holds(target, batch, queries, is_even):
    q = random_qkv(F32, batch=batch, heads=1, queries=queries, keys=1, channels=8)[0]
    _, k, v = random_qkv(F32, batch=1, heads=1, keys=2100, channels=8, value_channels=1024)
    lengths = [2100 if is_even or item % 4 else 700 for item in range(batch)]
    found = target.attention(q, k, v, kv_lengths=None if is_even else lengths, return_lse=True)
    for item, length in enumerate(lengths):
        alone = (q[item : item + 1], k[:, :, :length], v[:, :, :length])
        assert_as_alone(found, target.attention(*alone, return_lse=True), np.s_[item : item + 1])


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_nan_that_a_mask_shows_to_one_query_spreads_alike(target, dtype):
    q, k, v = random_qkv(dtype, batch=8, heads=1, queries=300, keys=100, channels=16)
    mask = random_mask(np.random.default_rng(0), (300, 100), np.bool_)
    v[:, :, 7], mask[:, 7] = np.nan, np.arange(300) == 0
    with threads(1):
        found = target.attention(q, k, v, mask=mask, return_lse=True)
    with threads(7):
        assert_as_alone(found, target.attention(q[:1], k[:1], v[:1], mask=mask, return_lse=True), np.s_[:1])


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_longformer_beside_more_global_tokens(target, dtype):
    inputs = random_inputs(dtype, batch=3, heads=8, tokens=2100, channels=8)
    inputs["is_global"] = marked(2100, [0, 9], range(0, 2100, 7), [])
    found = target.longformer_attention(**inputs, window=16, return_lse=True)
    for place in (np.s_[:1], np.s_[1:2], np.s_[2:]):
        alone = {name: array[place] for name, array in inputs.items()}
        assert_as_alone(found, target.longformer_attention(**alone, window=16, return_lse=True), place)
