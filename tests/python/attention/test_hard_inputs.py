"""Inputs far from unit-normal: large means, saturated rows, huge scores and values, and rows at a mask's lowest."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import (
    BF16,
    F16,
    F32,
    F64,
    GRADIENT_TOLERANCE,
    RESULT_TOLERANCE,
    assert_all,
    assert_close,
    assert_same_bits,
    lowest,
)
from support.attention_generator import random_mask
from support.attention_problem import ROUTES, Problem, as_tensor, random_qkv
from support.longformer_problem import LongformerProblem, marked, random_inputs
from support.targets import BEST_CPU

# What these try is written once for all instruction sets, but for the products of bf16.
pytestmark = pytest.mark.targets(BEST_CPU, "cpu-avx2", "cpu-avx512_bf16", "cuda", "opencl-full")

routes = pytest.mark.parametrize("route", ROUTES)
halves = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)

# Between them they reach each kind of kernel: few queries, split keys, each head size, and each option's variant.
SHAPES = {
    "plain": ({"queries": 200, "keys": 256}, {}),
    "causal-128": ({"queries": 130, "keys": 130, "channels": 128, "kv_heads": 1}, {"causal": True}),
    "window-96": ({"queries": 70, "keys": 300, "channels": 96}, {"window": (90, 0)}),
    "wide-256": ({"queries": 70, "keys": 100, "channels": 256}, {}),
    "odd": ({"queries": 40, "keys": 70, "channels": 37}, {}),
    "few": ({"queries": 8, "keys": 600, "channels": 80}, {}),
    "split": ({"queries": 2, "keys": 2100, "channels": 128, "kv_heads": 1}, {}),
    "mask": (
        {"queries": 70, "keys": 160, "channels": 96},
        {"mask": random_mask(np.random.default_rng(0), (70, 160), F32)},
    ),
    "dropout": ({"queries": 70, "keys": 150, "channels": 80}, {"dropout": sk.Dropout(0.3, 5)}),
}
shapes = pytest.mark.parametrize("shape", SHAPES)


def inputs_of(shape, dtype):
    sizes, options = SHAPES[shape]
    return *random_qkv(dtype, batch=1, **sizes), options


def longformer_inputs(dtype, global_tokens=3):
    roles = {"is_global": marked(520, range(0, 5 * global_tokens, 5)), "mask": ~marked(520, range(500, 520))}
    return random_inputs(dtype, batch=1, heads=1, tokens=520, channels=80) | roles | {"window": 40}


def assert_the_same_weights(problem, results):
    """out is linear in v, so its gradient must give back the result."""
    names = [name for name in ("v", "global_v") if f"d{name}" in results]
    found = sum(
        (results[f"d{name}"].astype(F64) * problem.differentiable[name].astype(F64)).sum((0, 1, 2)) for name in names
    )
    expected = (results["out"].astype(F64) * problem.dout.astype(F64)).sum((0, 1, 2))
    assert_close("dv . v", found, expected, GRADIENT_TOLERANCE[problem.q.dtype])


@routes
def test_values_that_differ_in_their_last_place(target, route):
    q, k, v = (np.array(values, BF16).reshape(1, 1, -1, 1) for values in ([0], [64, 65], [128, 129]))
    problem = Problem(q, k, v, route=route)
    problem.dout = np.ones_like(q)
    assert problem.run(target)["dq"].item() == 0.25


@routes
@shapes
@halves
def test_values_with_a_large_mean(target, dtype, shape, route):
    q, k, v, options = inputs_of(shape, dtype)
    Problem(q * dtype.type(2), k + dtype.type(2), v + dtype.type(50), route=route, is_hard=True, **options).check(
        target
    )


@routes
@pytest.mark.parametrize("global_tokens", [3, 70])
def test_longformer_values_with_a_large_mean(target, global_tokens, route):
    inputs = longformer_inputs(BF16, global_tokens)
    inputs |= {name: inputs[name] + BF16.type(50) for name in ("v", "global_v")}
    inputs |= {name: inputs[name] * BF16.type(3) for name in ("q", "global_q")}
    LongformerProblem(**inputs, route=route).check(target)


@routes
@halves
@pytest.mark.parametrize("seed", range(6))
def test_saturated_rows(target, dtype, seed, route):
    rng = np.random.default_rng(seed)
    queries, keys, channels = (4, 20, 70)[seed % 3], rng.integers(2, 40), (8, 64)[seed % 2]
    q, k, v = (rng.uniform(-9, 9, (1, 2, rows, channels)).astype(dtype) for rows in (queries, keys, keys))
    Problem(q, k, v, route=route, is_hard=True).check(target)


@routes
@halves
def test_one_key_under_dropout_has_no_gradient(target, dtype, route):
    problem = Problem(*random_qkv(dtype, queries=300, keys=1), dropout=sk.Dropout(0.3, 1), route=route)
    assert abs(problem.check(target)["dk"].astype(F32)).max() < 1e-3


@shapes
@pytest.mark.parametrize("size", [3e4, 3e6, 3e8])
@pytest.mark.parametrize("kind", ["spread", "close"])
def test_huge_scores_have_the_same_weights_both_ways(target, dtype, shape, size, kind):
    q, k, v, options = inputs_of(shape, dtype)
    if kind == "spread":
        q, k = (array * dtype.type((size / 3) ** 0.5) for array in (q, k))
    else:  # Rounding then decides among the keys.
        q[..., 5] = k[..., 5] = min((size * q.shape[3] ** 0.5) ** 0.5, 6e4)
    problem = Problem(q, k, v, route=ROUTES[int(np.log10(size)) % 3], wanted=("v",), **options)
    results = problem.run(target)
    assert_the_same_weights(problem, results)
    if kind == "spread" and size > 1e5:
        problem.compare({"dv": results["dv"]})


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("global_tokens", [3, 70])
def test_huge_scores_in_longformer(target, dtype, global_tokens):
    inputs = longformer_inputs(dtype, global_tokens)
    problem = LongformerProblem(**inputs, scale=1e7, route="autograd")
    results = problem.run(target)
    problem.compare({name: results[name] for name in ("out", "dv", "dglobal_v")})
    for name, result in results.items():
        assert_all(f"no NaN in {name}", ~np.isnan(result))


@pytest.mark.parametrize("shape", ["plain", "few"])
def test_huge_scores_under_a_scale_for_each_channel(target, dtype, shape):
    q, k, v, _ = inputs_of(shape, dtype)
    scale = np.linspace(50, 100, q.shape[3], dtype=F32)
    problem = Problem(q * dtype.type(1000), k, v, scale=scale, wanted=("v",), route="autograd")
    problem.compare({name: found for name, found in problem.run(target).items() if name != "lse"})


@pytest.mark.parametrize("softcap", [100, 5000, 1e6])
def test_a_large_cap_on_large_scores(target, dtype, softcap):
    q, k, v = random_qkv(dtype, batch=1)
    q[..., 0], k[..., 0] = 16, 25
    Problem(q, k, v, softcap=softcap, is_hard=True).check(target)


@shapes
@pytest.mark.parametrize("low", [-1e4, -1e9, "lowest"])
@pytest.mark.parametrize("softcap", [None, 20], ids=["", "cap"])
def test_rows_that_a_finite_mask_hides_wholly(target, dtype, shape, low, softcap):
    q, k, v, options = inputs_of(shape, dtype)
    mask_type = F32 if dtype == F16 else dtype
    # Left padding under a causal mask.
    queries, keys = q.shape[2], k.shape[2]
    visible = np.tri(queries, keys, keys - queries, bool) & (np.arange(keys) >= keys - queries // 2)
    mask = np.where(visible, 0, lowest(mask_type) if low == "lowest" else low).astype(mask_type)
    options = options | {"mask": mask, "softcap": softcap}
    problem = Problem(q, k, v, route=ROUTES[len(shape) % 3], is_hard=True, **options)
    results = problem.run(target)
    assert_the_same_weights(problem, results)
    # f32 loses the scores beside -1e9, where float64 does not.
    expected = problem.by_formula(rounded=low == -1e9)
    for name in ("dq", "dk", "dv", "dmask"):
        tolerance = max(GRADIENT_TOLERANCE[dtype], 2e-3 if low == -1e4 and dtype == F32 else 0)
        assert_close(name, results[name], expected[name], max(tolerance, 2e-6 if low == -1e9 else 1e-11))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("shape", ["plain", "few", "split", "dropout"])
@pytest.mark.parametrize("size", [1e36, 3e37, 1e-30])
def test_values_at_the_ends_of_the_range(target, dtype, shape, size):
    q, k, v, options = inputs_of(shape, dtype)
    k[..., 0], q[..., 0] = np.linspace(0, 5, k.shape[2]), 8
    problem = Problem(q, k, ((v.astype(F32) + 4) * F32.type(size)).astype(dtype), **options)
    scale = 2.0 ** -round(np.log2(size))
    out = (problem.forward(target)["out"].astype(F64) * scale).astype(dtype)
    assert_close("out", out, problem.expected["out"] * scale, 1.6e-2 if dtype == BF16 else 2e-5)


@shapes
@halves
def test_an_f32_out_keeps_the_mean_of_the_values(target, dtype, shape):
    q, k, v, options = inputs_of(shape, dtype)
    problem = Problem(
        q, k, v + dtype.type(100), route="f32", **{name: options[name] for name in options.keys() - {"dropout"}}
    )
    out = problem.forward(target)["out"]
    assert_close("out", out - 100, problem.expected["out"] - 100, RESULT_TOLERANCE[dtype])

    # Under autograd the same comes from the rounded out and its remainder.
    torch = pytest.importorskip("torch")
    q, k, v = (as_tensor(array).requires_grad_() for array in (problem.q, problem.k, problem.v))
    recorded = sk.attention(q, k, v, out=torch.empty(out.shape), backend=target.backend, **problem.options)
    assert_close("the recorded out", recorded.detach().numpy(), out, 2e-5)


@shapes
@halves
def test_training_gives_the_bits_of_inference(target, dtype, shape):
    *qkv, options = inputs_of(shape, dtype)
    plain, recorded = Problem(*qkv, **options).forward(target), Problem(*qkv, route="autograd", **options).run(target)
    for name in plain:
        assert_same_bits(name, recorded[name], plain[name])


@pytest.mark.parametrize("route", ["rounded", "f32"])
@pytest.mark.parametrize("scale", [0.125, 300])
def test_a_backward_over_some_of_the_keys_gives_their_terms(target, dtype, scale, route):
    q, k, v = random_qkv(dtype, batch=1, keys=160)
    whole = Problem(q, k, v, scale=scale, route=route, is_hard=True)
    forward = whole.forward(target)
    parts = [Problem(q, k[:, :, keys], v[:, :, keys], scale=scale) for keys in (np.s_[:64], np.s_[64:])]
    found = [part.backward(target, **forward) for part in parts]
    whole.compare({"dv": np.concatenate([part["dv"] for part in found], 2)})
    if scale < 1:
        whole.compare({"dk": np.concatenate([part["dk"] for part in found], 2)})


def test_keys_of_little_weight_in_another_call_still_count(target):
    q, k, v = (np.array(values, F16).reshape(1, 1, -1, 1) for values in ([1], [64, 20, 56.5, 20], [1, 0, -1, 0]))
    whole = Problem(q, k, v, route="f32")
    forward = whole.forward(target)
    parts = [Problem(q, k[:, :, keys], v[:, :, keys]) for keys in (np.s_[:2], np.s_[2:])]
    whole.compare({"dk": np.concatenate([part.backward(target, **forward)["dk"] for part in parts], 2)})


@pytest.mark.targets(BEST_CPU)
def test_autograd_gives_an_f32_out_its_range(target):
    torch = pytest.importorskip("torch")
    q, k, v = (torch.full((1, 1, 8, 1), value, dtype=torch.float16, requires_grad=True) for value in (0, 0, 6e4))
    options = {"window": 0, "dropout": sk.Dropout(0.5, seed=1)}
    out = sk.attention(q, k, v, out=torch.empty(q.shape), **options)
    assert set(out.flatten().tolist()) == {0, 12e4}
    out = sk.attention(q, k, v, out=torch.empty(q.shape))
    out.backward(torch.tensor([1e5, -1e5] * 3 + [1e5, -99992]).reshape(q.shape))
    assert (v.grad == 1).all()
