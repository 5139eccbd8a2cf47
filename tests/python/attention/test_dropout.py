"""Every back end drops exactly the weights that the reference drops."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, assert_all
from support.attention_problem import Problem, random_qkv
from support.philox import kept_weights, weight_factors, weight_rate

DROPOUTS = {
    "small_numbers": sk.Dropout(0.5, 42, 7),
    "64_bit_numbers": sk.Dropout(0.1, 0x7EDCBA9876543210, 0x123456789ABCDEF),
    "arrays": sk.Dropout(np.array([0.7], F32), np.array([-3]), np.array([2**32 + 1])),
    "a_rate_in_65536ths": sk.Dropout(0.01, 3, 2**40),
}
CHANNELS = 128


def selector(shape, first, dtype):
    """Row first + c has a 1 in channel c, so a product with it copies out those weights."""
    return np.broadcast_to(np.eye(shape[2], CHANNELS, -first).astype(dtype), shape).copy()


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize(("queries", "keys", "first"), [(150, 128, 0), (131, 333, 190), (1, 3001, 2870), (3, 900, 449)])
def test_the_mask_of_the_forward(target, dtype, name, queries, keys, first):
    q, k, v = random_qkv(dtype, heads=4, kv_heads=2, queries=queries, keys=keys, channels=CHANNELS)
    out = target.attention(q, k, selector(v.shape, first, dtype), scale=0.01, dropout=DROPOUTS[name])
    kept = kept_weights(DROPOUTS[name], (2, 4, queries, keys))
    assert_all("kept weights", (out != 0) == kept[..., first : first + CHANNELS])


@pytest.mark.parametrize("name", DROPOUTS)
def test_the_mask_of_the_backward(target, dtype, name):
    qkv = random_qkv(dtype, queries=200, keys=203, channels=CHANNELS)
    problem = Problem(*qkv, scale=0.01, dropout=DROPOUTS[name])
    problem.dout = selector(problem.dout.shape, 70, dtype)
    kept = kept_weights(DROPOUTS[name], (2, 2, 200, 203))
    assert_all("kept weights", (problem.run(target)["dv"].mT != 0) == kept[:, :, 70 : 70 + CHANNELS])


def test_a_rate_of_one_drops_everything(target, dtype):
    results = Problem(*random_qkv(dtype, batch=1), dropout=sk.Dropout(1, 5)).check(target)
    for name in ("out", "dq", "dk", "dv"):
        assert_all(f"zeros in {name}", results[name] == 0)


def test_a_rate_of_zero_in_an_array_drops_nothing(target):
    Problem(*random_qkv(BF16, batch=1), dropout=sk.Dropout(np.zeros(1, F32), 5)).check(target)


@pytest.mark.parametrize("p", [1e-7, 0.003, 1 / 32, 0.1, 0.3, 255 / 512, 31 / 32, 0.99, 1 - 1e-7])
def test_the_mean_of_the_factors_is_one_and_the_rate_is_near_p(target, p):
    """With equal weights, a value of 1 gives a row's mean factor."""
    q, k = np.zeros((1, 1, 512, 16), F32), np.zeros((1, 1, 2048, 16), F32)
    dropout = sk.Dropout(p, 11)
    means = target.attention(q, k, k + 1, dropout=dropout)[..., 0].astype(float)
    rate = weight_rate(dropout)
    assert abs(rate - p) <= 0.002
    assert abs(means.mean() - 1) < 5 * np.sqrt(rate / (1 - rate) / 2**20) + 1e-5
    np.testing.assert_allclose(means, weight_factors(dropout, (1, 1, 512, 2048)).mean(-1), rtol=1e-4)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5])
def test_draws_are_independent(p):
    """The tests above tie each back end to this mask. A bound of five deviations leaves a million to one."""
    shape, rate = (2, 2, 256, 1024), weight_rate(sk.Dropout(p, 0))

    def standard(seed, offset):
        return (kept_weights(sk.Dropout(p, seed, offset), shape) - (1 - rate)) / np.sqrt(rate * (1 - rate))

    mask = standard(0, 0)
    others = [standard(*numbers) for numbers in ((1, 0), (2**32, 0), (0, 1), (0, 2**32))]
    others += [np.roll(mask, lag, axis) for axis in (2, 3) for lag in (*range(1, 18), 32, 64)]
    for other in others:
        assert abs((mask * other).mean()) < 5 / np.sqrt(mask.size)
    for first, second in (mask, mask.swapaxes(0, 1)):
        assert abs((first * second).mean()) < 5 / np.sqrt(first.size)
    blocks = mask.reshape(-1, 16)
    assert np.abs(blocks.mean(0)).max() < 5 / np.sqrt(len(blocks))
