"""Small inputs on which fused cross-entropies are known to go wrong."""

import math

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32, GRADIENT_TOLERANCE, assert_close, normal
from support.errors import ones
from support.loss_reference import check_loss
from support.targets import BEST_CPU, on_host

each_place = pytest.mark.parametrize("place", [np.array, on_host], ids=["labels-beside-x", "labels-on-host"])


def test_each_token_has_its_own_incoming_gradient(target, dtype):
    x, weight = np.array([[1], [2]], dtype), np.zeros((2, 1), dtype)
    loss, gradients = check_loss(target, np.array([0, 1], F32), x, weight, [0, 1], reduction="none")
    np.testing.assert_allclose(loss, math.log(2), rtol=1e-6)
    assert gradients.weight.astype(F32).tolist() == [[1], [-1]]


def gradient_of_equal_logits(target, x):
    """The weight's, for the class that is not the label: half the sum of x."""
    arguments = x.astype(BF16)[:, None], np.zeros((2, 1), BF16), np.zeros(len(x), np.int32)
    return float(target.linear_cross_entropy_backward(1.0, *arguments, reduction="sum", wanted="weight").weight[1, 0])


def test_chunks_are_summed_in_f32(target):
    x = np.zeros(5 * 2048)
    x[::2048] = 512, 2, 2, 2, 2  # Each in a chunk of its own. In bf16, 256 + 1 is 256.
    assert gradient_of_equal_logits(target, x) == 260


@pytest.mark.targets(BEST_CPU)
def test_1024_chunks_that_each_add_1(target):
    assert gradient_of_equal_logits(target, np.full(1024 * 512, 2 / 512)) == 1024


def test_a_mean_whose_sum_is_beyond_f16(target):
    tokens, classes = 20_500, 14_749 if target.name == BEST_CPU else 29
    assert tokens * math.log(classes) > 65504
    loss = target.linear_cross_entropy(ones(tokens, 1, dtype=F16), ones(classes, 1, dtype=F16), np.zeros(tokens, int))
    assert loss == pytest.approx(math.log(classes), rel=2e-6)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_f16_gradients_do_not_underflow_before_the_loss_scale(target, reduction):
    """One token's share of a mean over 32,768, under a scale of 65,536. A wrong class's probability is subnormal."""
    classes, share = 131_072 - 500, 2.0**-15
    dloss = np.full((1,) if reduction == "none" else (), 65536 * share, F32)
    inputs = ones(1, 1, dtype=F16), np.zeros((classes, 1), F16), [0]
    options = {"bias": np.zeros(classes, F32), "reduction": reduction}
    gradients = target.linear_cross_entropy_backward(dloss, *inputs, **options)
    np.testing.assert_allclose(gradients.bias[1:], 2 / classes, rtol=2**-11)
    np.testing.assert_array_equal(gradients.weight[1:], F16.type(2 / classes))


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_incoming_gradients_beyond_the_range_of_f16(target, size):
    rng = np.random.default_rng(0)
    inputs = normal(rng, (6, 4), F16), normal(rng, (9, 4), F16), rng.integers(9, size=6)
    options = {"bias": normal(rng, 9, F32), "reduction": "none", "wanted": "bias"}
    dloss = normal(rng, 6, F32)
    usual, scaled = (target.linear_cross_entropy_backward(each, *inputs, **options) for each in (dloss, dloss * size))
    assert_close("dbias", scaled.bias / F32.type(size), usual.bias, GRADIENT_TOLERANCE[F16])


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_incoming_gradient_that_is_not_finite_shows(target, dtype, bad):
    """A loss scaler relies on it."""
    inputs = ones(2, 1, dtype=dtype), np.array([[1], [2]], dtype), [0, 1]
    dx, dweight, _ = target.linear_cross_entropy_backward(np.array([bad, 1], F32), *inputs, reduction="none")
    assert np.isfinite(dx.astype(F32)).tolist() == [[False], [True]]
    assert not np.isfinite(dweight.astype(F32)).any()


@each_place
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_ignored_token_may_hold_anything(target, dtype, reduction, place):
    x = np.array([[np.nan, 1], [1, 2], [-np.inf, np.inf]], dtype)
    weight = np.array([[1, 0], [0, 1], [1, -1]], dtype)
    _, gradients = check_loss(target, 1.0, x, weight, place([-100, 2, -100]), reduction=reduction)
    assert not gradients.x[::2].astype(F32).any()


@each_place
def test_all_tokens_are_ignored(target, dtype, place):
    x, weight, bias = np.full((2, 3), np.nan, dtype), ones(4, 3, dtype=dtype), ones(4, dtype=dtype)
    loss, gradients = check_loss(target, 1.0, x, weight, place([-100, -100]), bias=bias)
    assert not any(result.astype(F32).any() for result in (loss, *gradients))


def test_whole_tiles_of_minus_infinity(target, dtype):
    bias = np.full(100_000, -np.inf, dtype)
    bias[77_777] = 3
    inputs = ones(1, 1, dtype=dtype), ones(len(bias), 1, dtype=dtype), [77_777]
    loss, gradients = check_loss(target, 1.0, *inputs, bias=bias)
    assert not any(result.astype(F32).any() for result in (loss, *gradients))


def test_a_sure_token_keeps_the_digits_of_its_loss_and_gradients(target):
    inputs = ones(1, 1), np.array([[1020], [1000]], F32), [0]
    assert target.linear_cross_entropy(*inputs) == pytest.approx(math.exp(-20), rel=1e-5, abs=0)
    dweight = target.linear_cross_entropy_backward(1.0, *inputs).weight
    np.testing.assert_allclose(dweight[:, 0], [-math.exp(-20), math.exp(-20)], rtol=1e-5)


def test_a_label_where_the_cap_is_nearly_flat(target):
    """Its slope, 4.5e-7, counts beside the other classes' probabilities of 5e-5."""
    weight = np.zeros((20_000, 1), F32)
    weight[0] = -8
    check_loss(target, 1.0, ones(1, 1), weight, [0], softcap=1.0)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_stays_with_its_token(target, dtype, softcap):
    inputs = np.array([[1], [np.nan], [2]], dtype), np.array([[1], [2], [3]], dtype), [0, 1, 2]
    check_loss(target, 1.0, *inputs, wanted="x", reduction="none", softcap=softcap)


@pytest.mark.targets("cuda", "opencl")
@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_a_label_outside_the_vocabulary_on_a_device_is_nan_for_its_token(target, label):
    inputs = ones(3, 2), np.eye(3, 2, dtype=F32), np.array([0, label, 2])
    assert np.isnan(target.linear_cross_entropy(*inputs, reduction="none")).tolist() == [False, True, False]
    assert np.isnan(target.linear_cross_entropy_backward(1.0, *inputs).x).all(1).tolist() == [False, True, False]


@each_place
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("tokens", "classes", "channels"), [(0, 3, 2), (2, 3, 0), (2, 0, 3), (2, 1, 1)])
def test_empty_sizes(target, tokens, classes, channels, reduction, place):
    labels = place(np.full(tokens, 0 if classes else -100))
    inputs = ones(tokens, channels), ones(classes, channels), labels
    check_loss(target, 1.0, *inputs, bias=ones(classes), reduction=reduction)


@pytest.mark.parametrize("backend", ["cuda", "opencl"])
def test_host_arrays_on_another_backend(backend):
    if backend not in sk.backends():
        pytest.skip(f"the {backend} back end is not usable here")
    rng = np.random.default_rng(0)
    inputs = np.array(2, F32), normal(rng, (2, 3, 4), F32), normal(rng, (7, 4), F32), [[0, -100, 6], [1, 2, 3]]
    found, expected = (sk.linear_cross_entropy_backward(*inputs, backend=name) for name in (backend, "cpu"))
    assert_close("dx", found.x, expected.x, 1e-5)
    assert_close("dweight", found.weight, expected.weight, 1e-5)
    assert sk.linear_cross_entropy(*inputs[1:], backend=backend) == pytest.approx(sk.linear_cross_entropy(*inputs[1:]))
