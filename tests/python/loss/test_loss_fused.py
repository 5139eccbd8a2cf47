"""16-bit inputs whose rows are whole vectors. Hopper takes their losses in the product, 256 classes at a time."""

import math

import numpy as np
import pytest

from support.accuracy import BF16, F16, F32, normal
from support.layouts import lay_out
from support.loss_reference import check_loss
from support.targets import BEST_CPU

pytestmark = [pytest.mark.targets(BEST_CPU, "cuda-hopper"), pytest.mark.parametrize("dtype", [BF16, F16], ids=str)]

OPTIONS = {
    "plain": {},
    "scaled": {"logit_scale": -0.5, "reduction": "sum"},
    "capped": {"softcap": 3.0},
    "smoothed": {"label_smoothing": 0.1},
}


def layer(rng, tokens, classes, channels, dtype):
    weight = (rng.standard_normal((classes, channels), F32) / math.sqrt(channels)).astype(dtype)
    return normal(rng, (tokens, channels), dtype), weight


def with_logits(logits, dtype):
    """x and a weight for up to eight tokens."""
    weight = np.zeros((len(logits[0]), 8), dtype)
    weight[:, : len(logits)] = np.transpose(logits)
    return np.eye(len(logits), 8, dtype=dtype), weight


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("sizes", [(1, 1, 8), (1, 300, 8), (70, 257, 72), (300, 1024, 136), (2200, 507, 16)], ids=str)
def test_options(target, dtype, sizes, options):
    rng = np.random.default_rng(0)
    tokens, classes, _ = sizes
    x, weight = layer(rng, *sizes, dtype)
    labels = np.where(np.arange(tokens) % 5 == 3, -100, classes - 1 - np.arange(tokens) % classes)
    x[labels < 0] = np.nan
    check_loss(target, 0.5, x, weight, labels, **options)
    dloss, options = normal(rng, tokens, F32), {**options, "reduction": "none", "bias": normal(rng, classes, F32)}
    dloss[1::7] = 0
    check_loss(target, dloss, x, weight, labels, **options)


def test_a_transposed_weight(target, dtype):
    rng = np.random.default_rng(0)
    x, weight = layer(rng, 130, 520, 24, dtype)
    check_loss(target, 1.0, x, lay_out(weight, "transposed"), rng.integers(520, size=130))


@pytest.mark.parametrize("label", [0, 300, 599])
@pytest.mark.parametrize("middle", [0, -38, 38, -100, 1000, 60_000])
@pytest.mark.parametrize("step", [0, 30, -90])
def test_logits_far_from_zero(target, dtype, middle, step, label):
    logits = middle + 2 * np.random.default_rng(0).standard_normal((1, 600))
    logits[:, 256:512] += step
    x, weight = with_logits(logits, dtype)
    # A bias, unlike a weight, does not multiply the gradients' rounding errors by the logits' size.
    check_loss(target, 1.0, x, np.eye(600, 8, dtype=dtype), [label], bias=weight[:, 0].astype(F32), wanted=["bias"])


def test_usual_rows_beside_others(target, dtype):
    logits = np.random.default_rng(0).standard_normal((4, 700)) + np.array([[0], [70], [-20], [-70]])
    check_loss(target, 1.0, *with_logits(logits, dtype), [5, 260, 699, 0], wanted=["weight"], reduction="none")


@pytest.mark.parametrize("top", [20, 1024])
def test_a_sure_token_keeps_the_digits_of_its_loss(target, dtype, top):
    loss = target.linear_cross_entropy(*with_logits([[top, top - 20]], dtype), [0])
    assert loss == pytest.approx(math.exp(-20), rel=1e-5, abs=0)


def test_whole_tiles_of_minus_infinity(target, dtype):
    rng = np.random.default_rng(0)
    bias = np.full(1000, -np.inf, F32)
    bias[[600, 601]] = 3
    check_loss(target, 1.0, *layer(rng, 2, 1000, 8, dtype), [600, 601], bias=bias)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_stays_with_its_token(target, dtype, softcap):
    x, weight = layer(np.random.default_rng(0), 3, 300, 8, dtype)
    x[1, 2] = np.nan
    check_loss(target, 1.0, x, weight, [0, 1, 299], wanted="x", reduction="none", softcap=softcap)


def test_ignored_tokens_add_nothing_even_by_a_weight_of_nan(target, dtype):
    x, weight = np.ones((2, 8), dtype), np.full((9, 8), np.nan, dtype)
    assert not target.linear_cross_entropy_backward(1.0, x, weight, np.array([-100, -100])).weight.astype(F32).any()


def test_small_probabilities_do_not_underflow(target, dtype):
    classes = 131_072 - 500
    inputs = np.ones((1, 8), dtype), np.zeros((classes, 8), dtype), [0]
    dweight = target.linear_cross_entropy_backward(2048.0, *inputs).weight
    np.testing.assert_allclose(dweight[1:].astype(F32), 2048 / classes, rtol=2**-7 if dtype == BF16 else 2**-10)


@pytest.mark.targets("cuda-hopper")
def test_a_label_outside_the_vocabulary_is_nan_for_its_token(target, dtype):
    inputs = *layer(np.random.default_rng(0), 3, 9, 8, dtype), np.array([0, 9, 2])
    assert np.isnan(target.linear_cross_entropy(*inputs, reduction="none")).tolist() == [False, True, False]
    dx = target.linear_cross_entropy_backward(1.0, *inputs).x
    assert np.isnan(dx.astype(F32)).all(1).tolist() == [False, True, False]


@pytest.mark.targets("cuda-hopper")
def test_several_tiles_for_each_multiprocessor(target, dtype):
    rng = np.random.default_rng(0)
    check_loss(target, 2100.0, *layer(rng, 2100, 12_001, 504, dtype), rng.integers(12_001, size=2100))
