"""Inputs that have broken other libraries, and each argument at its limits."""

import functools
import itertools

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32, assert_all, assert_same_bits, assert_same_results
from support.layouts import LAYOUTS, lay_out
from support.longformer_problem import LongformerProblem, marked, random_inputs
from support.longformer_reference import TWINS
from support.philox import kept_weights

# By name: S, W, each item's global tokens, and each item's padding.
PATTERNS = {
    "twice_the_window": (128, 64, ([0], []), ([], [127])),
    "shorter_than_the_window": (37, 256, ([5], [0, 36]), ([], [])),
    "more_globals_than_the_window": (140, 8, (range(40), range(3, 140, 4)), ([], [])),
    "globals_in_the_middle": (200, 32, ([63, 64, 127, 128], [100]), ([], range(170, 200))),
    "one_and_three_globals": (96, 16, ([0], [0, 1, 2]), ([], [])),
    "no_window": (70, 0, ([], [33]), ([], [])),
    "all_global_and_all_but_one": (150, 4, (range(150), range(1, 150)), ([], [])),
    "only_padding_is_global": (140, 16, ([7], range(100, 140)), ([7], range(100, 140))),
    "an_item_of_padding": (140, 16, ([0, 9], [0, 9]), (range(140), [])),
    "a_token_alone_in_padding": (270, 16, ([], [269]), (np.delete(range(270), 135), range(269))),
}


@functools.lru_cache(maxsize=2)
def pattern_problem(name, dtype):
    tokens, window, is_global, padding = PATTERNS[name]
    roles = {"is_global": marked(tokens, *is_global), "mask": ~marked(tokens, *padding)}
    return LongformerProblem(**random_inputs(dtype, heads=1, tokens=tokens), window=window, **roles)


def roles(tokens):
    """Three global tokens and one, the second item's other two being padding."""
    is_global = marked(tokens, [0, 11, tokens - 1], [2, 20, tokens - 1])
    return {"window": 9, "is_global": is_global, "mask": ~marked(tokens, [], [2, tokens - 2, tokens - 1])}


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_patterns(target, dtype, name):
    pattern_problem(name, dtype).check(target)


def test_f16_with_padding_at_its_lowest_value(target):
    options = roles(150)
    options["mask"] = np.where(options["mask"], 0, -65504).astype(F16)
    LongformerProblem(**random_inputs(F16), **options).check(target)


def test_large_values_in_padding_reach_nothing(target, dtype):
    inputs, options = random_inputs(dtype, tokens=70), roles(70)
    for array in inputs.values():
        array.swapaxes(1, 2)[~options["mask"]] *= 1000
    LongformerProblem(**inputs, **options).check(target)


@pytest.mark.parametrize(
    "twins", [twins for count in range(4) for twins in itertools.combinations(TWINS, count)], ids=str
)
def test_each_twin_given_or_not(target, twins):
    problem = LongformerProblem(**random_inputs(F16, tokens=40, twins=twins), **roles(40), deterministic=True)
    results = problem.check(target)
    arrays = (problem.dout, problem.q, problem.k, problem.v, results["out"], results["lse"])
    by_default = target.longformer_attention_backward(*arrays, deterministic=True, **problem.options)._asdict()
    assert [name for name, gradient in by_default.items() if gradient is not None] == ["q", "k", "v", *twins]


@pytest.mark.parametrize("name", ["q", "k", "v", *TWINS])
def test_each_gradient_alone(target, name):
    LongformerProblem(**random_inputs(BF16, tokens=40), **roles(40), wanted=(name,)).check(target)


def test_spare_rows_of_a_compact_global_q_may_hold_anything(target, dtype):
    inputs = random_inputs(dtype, tokens=40, compact_rows=5)
    inputs["global_q"][0, :, 3:] = inputs["global_q"][1, :, 1:] = np.nan
    LongformerProblem(**inputs, **roles(40)).check(target)


def test_a_compact_global_q_of_no_rows(target, dtype):
    inputs = random_inputs(dtype, tokens=40, compact_rows=0)
    LongformerProblem(**inputs, window=3, is_global=marked(40, [], [4]), mask=~marked(40, [], [4])).check(target)


@pytest.mark.parametrize("size", ["batch", "heads", "tokens", "channels"])
@pytest.mark.parametrize("compact_rows", [None, 7], ids=["full", "compact"])
def test_any_size_may_be_zero(target, size, compact_rows):
    inputs = random_inputs(F16, **{"tokens": 7, size: 0}, compact_rows=compact_rows)
    is_global = np.eye(*inputs["q"].shape[::2], dtype=bool)
    LongformerProblem(**inputs, window=2, is_global=is_global, with_dlse=True).check(target)


@pytest.mark.parametrize("channels", [1, 333, 1024])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_extreme_channel_counts(target, dtype, channels):
    LongformerProblem(**random_inputs(dtype, heads=1, tokens=37, channels=channels), **roles(37)).check(target)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_every_array_in_each_layout(target, dtype, layout):
    arguments = random_inputs(dtype, tokens=37, compact_rows=4) | roles(37)
    arrays = {name: lay_out(array, layout) for name, array in arguments.items() if isinstance(array, np.ndarray)}
    LongformerProblem(**arguments | arrays, with_dlse=True, layout=layout).check(target)


@pytest.mark.parametrize("name", ["is_global", "mask", "k", "global_q", "global_v"])
def test_all_items_may_share_an_argument(target, name):
    arguments = random_inputs(BF16, tokens=37) | roles(37)
    arguments[name] = np.broadcast_to(arguments[name][1:], arguments[name].shape)
    LongformerProblem(**arguments).check(target)


@pytest.mark.parametrize("layout", ["dense", "tokens_first"])
def test_a_new_result_has_the_order_of_q(target, layout):
    arguments = random_inputs(BF16, tokens=37) | roles(37)
    arguments["q"] = lay_out(arguments["q"], layout)
    out = target.longformer_attention(**arguments)
    assert list(np.argsort(out.strides)) == list(np.argsort(arguments["q"].strides))
    assert_same_bits("out", out, LongformerProblem(**arguments, layout=layout).check(target)["out"])


def test_dropout_goes_by_the_positions_of_gathered_tokens(target, dtype):
    tokens, dropout = 128, sk.Dropout(np.array([0.5], F32), np.array([-3]), np.array([2**32 + 1]))
    inputs, options = random_inputs(dtype, tokens=tokens, channels=tokens, compact_rows=3), roles(tokens)
    inputs["v"][:] = inputs["global_v"][:] = np.eye(tokens)  # So the result is the weights.
    visible = target.longformer_attention(**inputs, **options, scale=0.01) != 0
    out = target.longformer_attention(**inputs, **options, scale=0.01, dropout=dropout)
    assert visible[0, :, 11].all()
    assert_all("kept weights", (out != 0) == (visible & kept_weights(dropout, out.shape)))


def test_nan_in_a_global_key_reaches_every_row_of_its_head(target, dtype):
    inputs = random_inputs(dtype, twins=())
    inputs["k"][0, 1, 11, 5] = np.nan
    is_nan = np.isnan(target.longformer_attention(**inputs, **roles(150)))
    assert_all("NaN in that head alone", is_nan == np.array([[0, 1], [0, 0]], bool)[..., None, None])


@pytest.mark.targets("cuda", "opencl")
def test_host_arrays_travel_to_the_device_and_back(target):
    arguments = random_inputs(BF16, compact_rows=3) | roles(150)
    out, lse = sk.longformer_attention(**arguments, return_lse=True, backend=target.backend)
    assert_same_results({"out": out, "lse": lse}, LongformerProblem(**arguments).forward(target))


@pytest.mark.parametrize("channels", [64, 128])
@pytest.mark.parametrize("role", ["mask", "is_global"])
def test_whole_tiles_without_an_ordinary_token(target, channels, role):
    inputs = random_inputs(BF16, heads=1, tokens=601, channels=channels)
    flags = marked(601, range(100, 601), range(450))
    LongformerProblem(**inputs, window=20, route="autograd", **{role: flags}).check(target)
