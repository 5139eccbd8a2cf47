"""Dropout gives the same bits on every back end, and in every layout."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, U8, assert_all
from support.softmax_problem import Problem, random_values
from support.vectors import read_vectors


def mask_of(target, shape, *numbers):
    mask = np.full(shape, 7, U8)
    target.softmax(np.zeros(shape, F32), dropout=sk.Dropout(*numbers, mask=mask))
    return mask


def test_the_documented_bits(target):
    assert "".join(map(str, mask_of(target, 32, 0.5, 42, 7))) == "00001000011011010111111011100111"


def test_the_published_words_decide(target):
    # The only published counter whose third word is a multiple of 4, as that of an index is.
    (case,) = (case for case in read_vectors("philox4x32_10")["cases"] if int(case["counter"][2], 16) % 4 == 0)
    assert {*case["counter"], *case["key"]} == {"00000000"}
    for element, word in enumerate(case["output"]):
        p = np.float32(int(word, 16) / 2**32)
        below, above = (float(np.nextafter(p, np.float32(end))) for end in (0, 1))
        assert [mask_of(target, 4, p, 0, 0)[element] for p in (below, above)] == [1, 0]


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((33, 3), 1), ((9, 128), 1), ((7, 1001), 1), ((3, 4096), 1), ((3, 50, 67), 1), ((2, 30, 64), 1), ((9, 5, 2), 0)],
    ids=str,
)
def test_the_mask_follows_the_logical_index(target, dtype, shape, axis):
    dropout = sk.Dropout(0.3, 2**64 - 5, 2**40 + 3)
    x = random_values(shape, dtype)
    Problem(x, axis, dropout=dropout).check(target)
    for layout in ("dense", "column_major"):
        Problem(x, axis, dropout=dropout, layout=layout, mask=layout).check_forward(target)


def test_neighbours_are_independent(target):
    mask = mask_of(target, (64, 1024), 0.5, 3).ravel()
    assert abs(mask.mean() - 0.5) < 0.01
    for distance in (1, 2, 3, 4, 1024):
        assert abs((mask[distance:] == mask[:-distance]).mean() - 0.5) < 0.01


@pytest.mark.parametrize("p", [0, 1])
@pytest.mark.parametrize("as_array", [False, True], ids=["number", "array"])
def test_nothing_or_everything(target, p, as_array):
    x = random_values((5, 37))
    x[0, 0] = np.nan
    Problem(x, dropout=sk.Dropout(np.array([p], F32) if as_array else p, 1), mask="dense").check_forward(target)


@pytest.mark.targets("cuda", "opencl")
@pytest.mark.parametrize(
    "bad",
    [
        {"dropout": sk.Dropout(np.array([1.5], F32), 1)},
        {"dropout": sk.Dropout(np.array([np.nan], F32), 1)},
        {"dst_scale": np.zeros(1, F32)},
    ],
    ids=["p", "nan_p", "dst_scale"],
)
def test_a_bad_value_on_the_device_gives_nan(target, bad):
    x = random_values((5, 37))
    assert_all("NaN in out", np.isnan(target.softmax(x, **bad)))
    assert_all("NaN in dx", np.isnan(target.softmax_backward(x, x, **bad)))
