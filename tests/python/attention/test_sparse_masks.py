"""Masks that hide or show whole tiles, which kernels skip or take unmasked, and `sk.BlockMask`."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, assert_same_bits, lowest, normal
from support.attention_problem import Problem, random_qkv
from support.attention_reference import by_element
from support.attention_settings import DECODING, PREFILL, UNMASKED, check_in_setting, in_every_setting, key_count
from support.layouts import lay_out
from support.targets import one_of_each_backend

BLOCK_SIZES = (128, 64, (48, 100), (1, 16), 7, (128, 256), (1000, 3), (16, 1))


def random_blocks(rng, arguments, size, leading, share=0.5):
    """`leading` is how many of the batch and the heads the mask broadcasts over."""
    (batch, heads, queries, _), (height, width) = arguments["q"].shape, np.broadcast_to(size, 2)
    shape = (*[(batch, heads), (1, heads), (batch, 1), (1, 1)][leading], -(-queries // height))
    return sk.BlockMask(rng.random((*shape, -(-key_count(arguments) // width))) < share, size)


def tiled_mask(rng, arguments, size, leading):
    """A third of the blocks is hidden, a third shown, and a third mixed."""
    extent = arguments["q"].shape[2], key_count(arguments)
    some, whole = (by_element(random_blocks(rng, arguments, size, leading, share), *extent) for share in (2 / 3, 0.5))
    return some & (whole | (rng.random(some.shape) < 0.7))


@in_every_setting(UNMASKED)
def test_a_block_mask_matches_the_reference(target, setting, sizes, seed):
    def with_mask(rng, arguments):
        return {"mask": random_blocks(rng, arguments, BLOCK_SIZES[seed % len(BLOCK_SIZES)], seed // 2 % 4)}

    check_in_setting(target, setting, sizes, seed, with_mask)


@in_every_setting(UNMASKED)
def test_a_mask_of_elements_matches_the_reference(target, setting, sizes, seed):
    def with_mask(rng, arguments):
        mask = tiled_mask(rng, arguments, (128, 128, 256, (100, 150))[seed % 4], seed // 3 % 4)
        if seed % 5 < 2:
            mask = np.where(mask, rng.standard_normal(mask.shape), -np.inf).astype((F32, sizes.dtype)[seed % 5])
        return {"mask": mask}

    check_in_setting(target, setting, sizes, seed, with_mask)


@pytest.mark.parametrize("sizes", [PREFILL[0], DECODING[0]], ids=str)
def test_blocks_combine_with_a_bias_and_sinks(target, sizes):
    def with_all(rng, arguments):
        heads = arguments["q"].shape[1]
        scores = {"distance_bias": normal(rng, (heads, 41), F32), "sinks": 4 + normal(rng, heads, F32)}
        return scores | {"mask": random_blocks(rng, arguments, 128, 0)}

    check_in_setting(target, "causal", sizes, 1, with_all)


@pytest.mark.parametrize("kind", ["boolean", "floating"])
@pytest.mark.parametrize("queries", [1, 260])
def test_one_element_decides_about_its_tile(target, queries, kind):
    """The first item hides all but a few scores. The second shows all but those, whose values would stand out."""
    q, k, v = random_qkv(BF16, heads=1, queries=queries, keys=1030)
    few = np.zeros((queries, 1030), bool)
    for row, key in [(0, 127), (127, 128), (128, 511), (255, 640), (259, 1029)]:
        few[row % queries, key] = True
        v[1, 0, key] = 100
    mask = np.stack([few, ~few])[:, None]
    Problem(q, k, v, mask=mask if kind == "boolean" else np.where(mask, 0, -np.inf).astype(BF16)).check(target)


def test_a_tile_of_the_lowest_finite_value_is_not_hidden(target):
    q, k, v = random_qkv(F32, batch=1, heads=1, queries=256, keys=256)
    mask = np.zeros((256, 256), F32)
    mask[:128] = lowest(F32)
    problem = Problem(q, k, v, mask=mask)
    problem.compare({"out": problem.forward(target)["out"]})


@pytest.mark.parametrize("queries", [1, 150])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (-1, 1), (2, 1, 1), (2, 1, 1, 3)], ids=str)
def test_visible_broadcasts(target, shape, queries):
    shape = tuple(-(-queries // 64) if size == -1 else size for size in shape)
    visible = (np.arange(np.prod(shape, dtype=int)) % 2 == 0).reshape(shape)
    Problem(*random_qkv(BF16, queries=queries, keys=600), mask=sk.BlockMask(visible, (64, 250))).check(target)


@pytest.mark.parametrize("queries", [1, 150])
def test_every_block_may_be_hidden(target, dtype, queries):
    q, k, v = random_qkv(dtype, queries=queries, keys=600)
    k[...] = v[...] = np.nan
    results = Problem(q, k, v, mask=sk.BlockMask(np.zeros((1, 5), bool), 128)).check(target)
    assert not any(results[name].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize("size", [2**31, 2**63 - 1, (2**40, 100), (30, 2**32 + 1)], ids=str)
def test_a_block_may_be_larger_than_the_scores(target, size):
    qkv = random_qkv(BF16)
    shape = [-(-count // side) for count, side in zip((70, 150), np.broadcast_to(size, 2).tolist(), strict=True)]
    visible = (np.arange(2 * np.prod(shape)) % 2 == 0).reshape(2, *shape)
    Problem(*qkv, mask=sk.BlockMask(visible, size)).check(target)


@one_of_each_backend
@pytest.mark.parametrize("layout", ["every_second", "transposed", "column_major"])
def test_visible_may_have_any_strides(target, layout):
    visible = lay_out(np.random.default_rng(0).random((2, 2, 5, 10)) < 0.5, layout)
    Problem(*random_qkv(BF16), mask=sk.BlockMask(visible, 16)).check(target)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_there_may_be_no_blocks(target, empty):
    q, k, v = random_qkv(F32, **{empty: 0})
    visible = np.ones((-(-q.shape[2] // 16), -(-k.shape[2] // 16)), bool)
    Problem(q, k, v, mask=sk.BlockMask(visible, 16)).check(target)


@pytest.mark.parametrize("queries", [1, 150])
def test_an_item_has_the_same_bits_whatever_the_others_hide(target, queries):
    q, k, v = random_qkv(BF16, batch=3, queries=queries, keys=2000)
    visible = np.random.default_rng(0).random((3, 1, 1, 16)) < np.reshape([0.5, 0.1, 1], (3, 1, 1, 1))
    together = target.attention(q, k, v, mask=sk.BlockMask(visible, 128), batch_invariant=True)
    alone = target.attention(q[:1], k[:1], v[:1], mask=sk.BlockMask(visible[:1], 128), batch_invariant=True)
    assert_same_bits("out", together[:1], alone)
