"""Problems that are large along one axis, and still cheap to check."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, GRADIENT_TOLERANCE, RESULT_TOLERANCE, assert_close, assert_same_bits
from support.attention_generator import random_mask
from support.attention_problem import Problem, random_qkv
from support.attention_reference import Attention
from support.targets import BEST_CPU

pytestmark = pytest.mark.targets(BEST_CPU, "cuda", "opencl-full")


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("channels", [64, 128, 256])
def test_many_more_tiles_than_processors(target, channels, causal):
    # A persistent kernel carries its state from one tile to the next. The batch repeats five items, of unequal work.
    copies, lengths = 40, [140, 0, 131, 7, 128]
    qkv = random_qkv(BF16, batch=5, heads=1, queries=200, keys=140, channels=channels)
    few = Problem(*qkv, causal=causal, kv_lengths=lengths, q_offset=-60)
    q, k, v, dout = (np.concatenate([array] * copies) for array in (*qkv, few.dout))
    options = {"causal": causal, "kv_lengths": lengths * copies, "q_offset": -60}
    out, lse = target.run(sk.attention, q, k, v, return_lse=True, **options)
    gradients = target.run(sk.attention_backward, dout, q, k, v, out, lse, **options)
    for name, found in {"out": out, "lse": lse, "dq": gradients.q, "dk": gradients.k, "dv": gradients.v}.items():
        by_copy = found.astype(np.float32).reshape(copies, *few.expected[name].shape)
        few.compare({name: by_copy.min(0)})
        few.compare({name: by_copy.max(0)})


@pytest.mark.parametrize("window", [None, (700, 130)], ids=["full", "window"])
def test_long_sequences(target, window):
    Problem(*random_qkv(F16, batch=1, heads=1, queries=1100, keys=1300, channels=128), window=window).check(target)


@pytest.mark.parametrize("axis", range(3), ids=["batch", "heads", "tokens"])
def test_elements_more_than_2_to_the_31_apart(target, axis):
    qkv = random_qkv(F16, batch=3, heads=3, queries=20, keys=20)
    count = qkv[0].shape[axis]
    memory = target.zeros((count, 2**31 // (count - 1) // 64 * 64 + 64), F16)
    views = []
    for index, array in enumerate(qkv):
        moved, size = array.swapaxes(0, axis), array.size // count
        view = memory[:, index * size : (index + 1) * size].reshape(moved.shape)
        view[...] = target.put(moved)
        views.append(view.swapaxes(0, axis))
    problem = Problem(*qkv)
    out, lse = target.run(sk.attention, *views, return_lse=True)
    gradients = target.run(sk.attention_backward, problem.dout, *views, out, lse)
    problem.compare({"out": out, "lse": lse, "dq": gradients.q, "dk": gradients.k, "dv": gradients.v})


@pytest.mark.usefixtures("opencl_only_on_gpus")
@pytest.mark.parametrize("axis", ["batch", "heads"])
def test_more_than_65535_items_or_heads(target, axis):
    sizes = {"batch": 1, "heads": 1, axis: 65536 + 3}
    Problem(*random_qkv(F16, queries=1, keys=2, channels=8, **sizes)).check(target)


def test_a_mask_of_more_than_2_to_the_32_elements(target):
    tail = 200
    tokens = 2**16 + tail
    q, k, v = random_qkv(BF16, batch=1, heads=1, queries=tokens, keys=tokens, channels=8)
    # The window keeps the kernel near the diagonal, so most of the mask's pages are never touched.
    corner = random_mask(np.random.default_rng(0), (tail, tail), np.bool_)
    mask = target.zeros((tokens, tokens), bool)
    mask[-tail:, -tail:] = target.put(corner)
    out = target.run(sk.attention, q, k, v, mask=mask, window=40)  # `call` would copy the mask to check it.
    expected = Attention(q[:, :, -tail:], k[:, :, -tail:], v[:, :, -tail:], mask=corner, window=40).out
    assert_close("the last rows", out[:, :, -tail:], expected, RESULT_TOLERANCE[BF16])
    assert_same_bits("the hidden rows", np.abs(out[:, :, :-tail]), np.zeros_like(out[:, :, :-tail]))


@pytest.mark.targets(BEST_CPU, "cuda")  # OpenCL cannot tell the memory in use.
def test_32768_tokens_need_no_score_matrix(target):
    tokens, tail = 32768, 24
    problem = Problem(*random_qkv(BF16, batch=1, heads=1, queries=tokens, keys=tokens, channels=32), causal=True)
    results, peak = target.peak_memory(lambda: problem.run(target))
    assert peak < tokens**2 // 8, "more than a bit for each score"

    # Only the last queries see the last keys, so they alone make those keys' gradients.
    last = np.s_[:, :, -tail:]
    reference = Attention(problem.q[last], problem.k, problem.v, causal=True)
    assert_close("out", results["out"][last], reference.out, RESULT_TOLERANCE[BF16])
    for name, gradient in reference.gradients(problem.dout[last]).items():
        assert_close(f"d{name}", results[f"d{name}"][last], gradient[last], GRADIENT_TOLERANCE[BF16])
