"""Seeded problems of any shape, layout and options, against float64."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F32, accumulator, normal
from support.execution import assert_same_on_any_threads
from support.layouts import LAYOUTS, lay_out
from support.loss_reference import check_loss
from support.targets import on_host, one_of_each_backend


def random_problem(rng, tokens, classes, channels, dtype):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def placed(values):
        return lay_out(np.asarray(values), pick("dense", *LAYOUTS))

    options = {
        "logit_scale": pick(1.0, 0.25, -0.5),
        "softcap": pick(None, None, 3.0, 30.0),
        "label_smoothing": pick(0.0, 0.0, 0.1, 1.0),
        "ignore_index": pick(-100, -1, classes // 2),
        "reduction": pick("mean", "sum", "none"),
    }
    if pick(True, False):
        options["bias"] = placed(normal(rng, classes, pick(dtype, accumulator(dtype))))
    labels = np.where(rng.random(tokens) < pick(0, 0.3), options["ignore_index"], rng.integers(classes, size=tokens))
    is_ignored = labels == options["ignore_index"]
    x = np.where(is_ignored[..., None], np.nan, rng.standard_normal((*tokens, channels))).astype(dtype)
    dloss = pick(-0.75, np.array(3, F32), on_host(0.5))
    if options["reduction"] == "none" and pick(True, True, False):
        dloss = placed(np.where(is_ignored, np.nan, rng.standard_normal(tokens)).astype(accumulator(dtype)))
    labels = placed(labels.astype(pick(np.int64, np.int32)))
    labels = pick(labels, labels, on_host(labels), labels.tolist() if tokens else labels)
    return (dloss, placed(x), placed(normal(rng, (classes, channels), dtype)), labels), options


@pytest.mark.parametrize("group", range(2))
def test_small_problems(target, dtype, group):
    for seed in range(16 * group, 16 * group + 16):
        rng = np.random.default_rng(seed)
        tokens = [(), (37,), (3, 11), (2, 1, 3, 4)][seed % 4]
        arguments, options = random_problem(rng, tokens, int(rng.integers(2, 600)), int(rng.integers(1, 40)), dtype)
        wanted = [name for name in ("x", "weight", "bias") if rng.random() < 0.8]
        check_loss(target, *arguments, wanted=wanted, **options)


@pytest.mark.parametrize("seed", range(4))
@one_of_each_backend
def test_several_chunks(target, dtype, seed):
    arguments, options = random_problem(np.random.default_rng(seed), (3, 1433), 70, 9, dtype)
    check_loss(target, *arguments, **options)


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@one_of_each_backend
def test_chunks_add_to_a_gradient_of_whole_tiles_and_a_tail(target, dtype, layout):
    rng = np.random.default_rng(0)
    tokens, classes, channels = 2100, 131, 72
    weight = lay_out((rng.standard_normal((classes, channels), F32) / 8).astype(dtype), layout)
    check_loss(target, 1.0, normal(rng, (tokens, channels), dtype), weight, rng.integers(classes, size=tokens))


@one_of_each_backend
def test_a_gradient_of_several_pieces(target):
    rng = np.random.default_rng(0)
    weight = (rng.standard_normal((2100, 1030), F32) / 32).astype(BF16)
    check_loss(target, 1.0, normal(rng, (3, 1030), BF16), weight, rng.integers(len(weight), size=3))


@pytest.mark.targets("cuda")
def test_chunks_add_to_a_gradient_that_fills_a_gpu(target):
    rng = np.random.default_rng(0)
    weight = (rng.standard_normal((9001, 136), F32) / 12).astype(BF16)
    check_loss(target, 1.0, normal(rng, (2100, 136), BF16), weight, rng.integers(len(weight), size=2100))


# On Hopper these take a cluster of two blocks, one of eight, and more than its shared memory.
@pytest.mark.parametrize("classes", [20_011, 151_937, 470_003])
def test_a_long_row(target, dtype, classes):
    arguments, options = random_problem(np.random.default_rng(classes), (5,), classes, 3, dtype)
    check_loss(target, *arguments, **options)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_any_threads_give_the_same_bits(dtype):
    rng = np.random.default_rng(0)
    x, weight, bias = (normal(rng, shape, dtype) for shape in ((700, 48), (900, 48), 900))
    labels = rng.integers(900, size=700)

    def work():
        gradients = sk.linear_cross_entropy_backward(1.0, x, weight, labels, bias=bias)
        return {"loss": sk.linear_cross_entropy(x, weight, labels, bias=bias), **gradients._asdict()}

    assert_same_on_any_threads(work)
