"""The references are themselves checked: against published vectors, and against finite differences."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import F32, F64, mismatch, normal
from support.attention_problem import random_qkv
from support.attention_reference import Attention
from support.longformer_reference import Longformer
from support.philox import kept, philox
from support.vectors import read_vectors


def test_philox_gives_the_published_words():
    cases = read_vectors("philox4x32_10")["cases"]
    assert cases
    for case in cases:
        counter, key, output = ([int(word, 16) for word in case[name]] for name in ("counter", "key", "output"))
        assert philox(counter, key).tolist() == output


def test_dropout_gives_the_documented_mask():
    mask = kept(sk.Dropout(0.5, 42, 7), 0, 32)
    assert "".join(map(str, mask.astype(int))) == "00001000011011010111111011100111"


def assert_gradient_matches_finite_differences(reference, inputs, options, name):
    rng = np.random.default_rng(1)
    exact = reference(**inputs, **options)
    dout, dlse = normal(rng, exact.out.shape, F64), normal(rng, exact.lse.shape, F64)
    step = 1e-6 * normal(rng, inputs[name].shape, F64)

    def loss(shift):
        moved = reference(**inputs | {name: inputs[name] + shift}, **options)
        return (moved.out * dout).sum() + (moved.lse * dlse)[np.isfinite(moved.lse)].sum()

    gradient = exact.gradients(dout, dlse)[name]
    assert (gradient * step).sum() == pytest.approx((loss(step) - loss(-step)) / 2, rel=1e-6)


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "distance_bias", "sinks"])
def test_attention_gradients_match_finite_differences(name):
    rng = np.random.default_rng(0)
    q, k, v = random_qkv(F64, heads=4, kv_heads=2, queries=5, keys=9, channels=3, value_channels=4)
    inputs = {"q": q, "k": k[:1], "v": v[:1], "mask": normal(rng, (4, 1, 9), F64)}
    inputs |= {"distance_bias": normal(rng, (4, 5), F64), "sinks": normal(rng, 4, F64)}
    options = {"scale": [0.5, -1, 2], "softcap": 2, "window": (5, 1), "kv_lengths": [9, 6]}
    options["dropout"] = sk.Dropout(0.3, 1)
    assert_gradient_matches_finite_differences(Attention, inputs, options, name)


@pytest.mark.parametrize("twins", [{}, {"global_q": 3, "global_k": 9}, {"global_q": 9, "global_v": 9}], ids=str)
def test_longformer_gradients_match_finite_differences(twins):
    rng = np.random.default_rng(0)
    inputs = {name: normal(rng, (2, 2, rows, 3), F64) for name, rows in (dict.fromkeys("qkv", 9) | twins).items()}
    options = {"window": 1, "compact_global_q": twins.get("global_q") == 3, "dropout": sk.Dropout(0.3, 1)}
    options |= {"is_global": np.arange(9) % [[5], [4]] == 0, "mask": np.arange(9) != [[8], [4]]}
    for name in inputs:
        assert_gradient_matches_finite_differences(Longformer, inputs, options, name)


@pytest.mark.parametrize("wrong", [2.001, np.nan, np.inf])
def test_the_comparison_finds_one_wrong_element(wrong):
    expected = np.array([[1, -np.inf, np.nan], [0, 2, 3]])
    found = expected.astype(F32)
    assert mismatch("x", found, expected, 1e-4) is None
    found[1, 1] = wrong
    assert "at (1, 1)" in mismatch("x", found, expected, 1e-4)
