"""Repeatable bits, and problems that are large along one axis."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import (
    BF16,
    F16,
    F32,
    GRADIENT_TOLERANCE,
    RESULT_TOLERANCE,
    assert_close,
    assert_same_results,
    tolerance_of,
)
from support.attention_reference import Attention
from support.execution import assert_same_on_any_threads
from support.longformer_problem import LongformerProblem, marked, random_inputs
from support.longformer_reference import TWINS
from support.targets import BEST_CPU

# Every row adds to a global key's gradients, and every key to a global row. By name: the sizes, and how far apart
# the global tokens are.
SHAPES = {
    "few_globals": ({"batch": 1, "heads": 1, "tokens": 2100}, 700),
    "many_globals": ({"batch": 2, "heads": 2, "tokens": 300, "twins": ()}, 2),
}
shapes = pytest.mark.parametrize("shape", SHAPES)
types = pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
also_opencl = pytest.mark.targets(BEST_CPU, "cuda", "opencl-full")


def summing_problem(shape, dtype):
    sizes, step = SHAPES[shape]
    is_global = marked(sizes["tokens"], *(range(item, sizes["tokens"], step) for item in range(sizes["batch"])))
    return LongformerProblem(**random_inputs(dtype, **sizes), window=70, is_global=is_global, deterministic=True)


@shapes
@types
def test_every_run_gives_the_same_bits_whatever_the_workspace_held(target, dtype, shape):
    problem, poison = summing_problem(shape, dtype), summing_problem(shape, dtype)
    for array in poison.differentiable.values():
        array[:] = np.nan
    first = problem.run(target)
    assert all(np.isfinite(result).all() for result in first.values())
    poison.run(target)
    assert_same_results(problem.run(target), first)


@pytest.mark.targets("cpu")
@shapes
@types
def test_any_number_of_threads_gives_the_same_bits(target, dtype, shape):
    problem = summing_problem(shape, dtype)
    assert_same_on_any_threads(lambda: problem.run(target))


def repeated(problem, target, repeat, keep):
    """The results, by name, of a problem with all its arrays repeated. `keep` picks from each on the device."""

    def work(dout, **arguments):
        out, lse = sk.longformer_attention(**arguments, return_lse=True)
        gradients = sk.longformer_attention_backward(dout, out=out, lse=lse, **arguments)
        return tuple(map(keep, (out, lse, *gradients)))

    arguments = {"dout": problem.dout, **problem.differentiable, **problem.options}
    arrays = {name: repeat(array) for name, array in arguments.items() if isinstance(array, np.ndarray)}
    names = ["out", "lse", *(f"d{name}" for name in problem.wanted)]
    return dict(zip(names, target.run(work, **arguments | arrays), strict=True))


@also_opencl
def test_many_more_tiles_than_processors(target):
    # A persistent kernel carries its state from one tile to the next. The batch repeats four items, of unequal work.
    copies, tokens = 35, 200
    roles = {"is_global": marked(tokens, [0], range(30, 170), [], [5, 199])}
    roles["mask"] = ~marked(tokens, [], [], range(60, tokens), [5])
    few = LongformerProblem(**random_inputs(BF16, batch=4, heads=1, tokens=tokens), window=24, **roles)
    for name, found in repeated(few, target, lambda array: np.concatenate([array] * copies), lambda x: x).items():
        by_copy = found.astype(F32).reshape(copies, *few.expected[name].shape)
        few.compare({name: by_copy.min(0)})
        few.compare({name: by_copy.max(0)})


# tests/cpp plans this shape for the CPU, where running it takes too long.
@pytest.mark.targets("cuda", "opencl-full")
@pytest.mark.usefixtures("opencl_only_on_gpus")
def test_a_batch_whose_workspace_needs_64_bit_sizes(target):
    inputs = random_inputs(F16, batch=1, heads=1, tokens=4096)
    one = LongformerProblem(**inputs, window=256, is_global=marked(4096, range(16)))

    def broadcast(array):
        return np.broadcast_to(array, (64, 12, 4096, 64) if array.ndim == 4 else (64, 4096))

    last, alone = repeated(one, target, broadcast, lambda result: result[-1:, -1:]), one.run(target)
    for name, found in last.items():
        assert_close(name, found, alone[name], tolerance_of(name, F16))


# On Hopper each block then has many works of uneven lengths, and the global rows run at the same time.
@pytest.mark.targets("cuda", "opencl-full")
@pytest.mark.usefixtures("opencl_only_on_gpus")
@pytest.mark.parametrize(
    ("window", "channels", "dtype"),
    [(0, 64, BF16), (37, 40, F16), (100, 64, BF16), (256, 64, F16), (2000, 64, BF16), (100, 128, F16)],
    ids=str,
)
def test_many_long_heads(target, window, channels, dtype):
    tokens, counts = 1111, (0, 1, 16, 17, 33, 64, 65, 130)
    is_global = marked(tokens, *(range(5, 5 + 7 * count, 7) for count in counts))
    mask = np.arange(tokens) < np.array([1111, 300, 1111, 1000, 1111, 1111, 700, 1111])[:, None]
    inputs = random_inputs(dtype, batch=len(counts), heads=1, tokens=tokens, channels=channels)
    one = LongformerProblem(**inputs, window=window, is_global=is_global, mask=mask)

    def broadcast(array):
        return np.broadcast_to(array, (len(counts), 12, *array.shape[2:])) if array.ndim == 4 else array

    for name, found in repeated(one, target, broadcast, lambda x: x).items():
        for extreme in (np.min, np.max):
            one.compare({name: extreme(found.astype(F32), axis=1, keepdims=True)})


# The second count is one more than the workspace of Hopper's narrow forward has room for.
@pytest.mark.targets("cuda-hopper")
@pytest.mark.parametrize("heads", [945, 946])
def test_very_many_wide_heads(target, heads):
    inputs = random_inputs(BF16, batch=1, heads=1, tokens=512, channels=128)
    one = LongformerProblem(**inputs, window=8, is_global=marked(512, [0, 300]))

    def broadcast(array):
        return np.broadcast_to(array, (1, heads, 512, 128)) if array.ndim == 4 else array

    one.compare(repeated(one, target, broadcast, lambda result: result[:, -1:]))


# Hopper has other kernels for up to 64 global tokens than for more, and adds to a shared gradient in another way.
@pytest.mark.targets("cuda")
@pytest.mark.parametrize("twins", [(), ("global_k",), TWINS], ids=str)
@pytest.mark.parametrize(("channels", "dtype"), [(64, BF16), (104, F16)], ids=str)
def test_dropout_with_few_and_with_many_globals(target, twins, channels, dtype):
    tokens, counts = 530, (0, 3, 64, 65)
    is_global = marked(tokens, *(range(2, 2 + 7 * count, 7) for count in counts))
    inputs = random_inputs(dtype, batch=len(counts), heads=1, tokens=tokens, channels=channels, twins=twins)
    options = {"window": 64, "is_global": is_global, "dropout": sk.Dropout(0.2, 5, 6), "with_dlse": True}
    LongformerProblem(**inputs, **options).check(target)


@also_opencl
@pytest.mark.usefixtures("opencl_only_on_gpus")
@pytest.mark.parametrize("axis", ["batch", "heads"])
def test_more_than_65535_items_or_heads(target, axis):
    inputs = random_inputs(F16, **{"batch": 1, "heads": 1, axis: 65536 + 3}, tokens=2, channels=2, twins=())
    is_global = np.arange(2) == np.arange(len(inputs["q"]))[:, None] % 3
    LongformerProblem(**inputs, window=1, is_global=is_global).check(target)


@pytest.mark.targets(BEST_CPU, "cuda")  # OpenCL cannot tell the memory in use.
def test_33000_tokens_need_no_score_matrix(target):
    tokens, window, tail = 33000, 64, 300
    positions = [0, 1, 20000, tokens - 1]
    inputs = random_inputs(BF16, batch=1, heads=1, tokens=tokens, compact_rows=len(positions))
    problem = LongformerProblem(**inputs, window=window, is_global=marked(tokens, positions))
    results, peak = target.peak_memory(lambda: problem.run(target))
    assert peak < tokens**2 // 4, "more than two bits for each score"

    rows = Attention(*(inputs[name] for name in TWINS))
    assert_close("the global rows", results["out"][:, :, positions], rows.out, RESULT_TOLERANCE[BF16])
    for name, gradient in rows.gradients(problem.dout[:, :, positions]).items():
        assert_close(f"dglobal_{name}", results[f"dglobal_{name}"], gradient, GRADIENT_TOLERANCE[BF16])

    # Away from the cut, the last ordinary tokens fare the same in a text of only them and the global ones.
    kept = np.union1d(positions, range(tokens - tail, tokens))
    short = {name: problem.differentiable[name][:, :, kept] for name in "qkv"}
    short = LongformerProblem(**short, window=window, is_global=problem.options["is_global"][:, kept])
    short.dout = np.where(short.roles[1][:, None, :, None], 0, problem.dout[:, :, kept])
    last = np.s_[:, :, 2 * window - tail : -1]
    for name, expected in short.expected.items():
        assert_close(name, results[name][last], expected[last], tolerance_of(name, BF16))
