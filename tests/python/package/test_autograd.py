import functools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqkern as sk
from support.tensors import GRADIENT_BOUND, RESULT_BOUND, assert_within, plain_attention, qkv, randn, widened

TYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softcap": 2.0},
        {"window": (1, 0), "q_offset": [0, 2], "kv_lengths": [4, 3]},
        {"dropout": sk.Dropout(0.3, 2**63 + 5, 2)},
    ],
    ids=["plain", "capped", "banded", "dropout"],
)
def test_gradcheck(options):
    inputs = [*qkv(2, 4, 3, dtype=torch.float64, grad=True), randn(4, 1, 4, dtype=torch.float64, grad=True)]
    scale = torch.tensor([0.7, 0.0, -1e-3], dtype=torch.float64, requires_grad=True)

    def function(q, k, v, mask, scale):
        return sk.attention(q, k, v, mask=mask, scale=scale, return_lse=True, **options)

    assert torch.autograd.gradcheck(function, (*inputs, scale))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("scale", [[0.3, 0.0, -0.1, 1e-7, 0.02, 0.0, 0.5, 1e-30], [0.0] * 8, 0.25], ids=str)
def test_gradients_of_all_inputs(device, dtype, scale):
    inputs = [*qkv(device=device, dtype=dtype, grad=True), randn(2, 1, 5, 7, device=device, dtype=dtype, grad=True)]
    inputs.append(torch.tensor(scale, device=device, requires_grad=True))
    results = sk.attention(*inputs[:3], mask=inputs[3], scale=inputs[4], causal=True, return_lse=True)
    wide = widened(*inputs)
    expected = plain_attention(*wide, causal=True)
    incoming = [randn(*result.shape, device=device, dtype=result.dtype, seed=9) for result in results]
    found = torch.autograd.grad(results, inputs, incoming)
    for gradient, wanted in zip(found, torch.autograd.grad(expected, wide, widened(*incoming)), strict=True):
        assert_within(gradient, wanted, GRADIENT_BOUND[dtype])


def test_the_lse_alone_has_a_gradient_and_only_what_is_needed_is_computed(device, native_calls):
    q, k, v = qkv(device=device)
    k.requires_grad_()
    wide = widened(q, k, v)
    sk.attention(q, k, v, return_lse=True)[1].sum().backward()
    plain_attention(*wide)[1].sum().backward()
    assert_within(k.grad, wide[1].grad, 1e-4)
    backward = native_calls()[-1]
    assert [f" {name}=" in backward for name in ("dq", "dk", "dv")] == [False, True, False]


def test_merged_parts_have_the_gradients_of_the_whole(device):
    inputs = q, k, v = qkv(device=device, grad=True)
    parts = [sk.attention(q, k[:, :, a:b], v[:, :, a:b], return_lse=True) for a, b in [(0, 3), (3, 3), (3, 7)]]
    merged = sk.merge_attention(*zip(*parts, strict=True))
    wide = widened(*inputs)
    for out, lse in (merged, plain_attention(*wide)):
        (out.square().sum() + lse.sin().sum()).backward()
    for found, expected in zip(inputs, wide, strict=True):
        assert_within(found.grad, expected.grad, 1e-4)


def test_gradcheck_of_merge():
    outs, lses = randn(3, 1, 2, 2, 3, dtype=torch.float64, grad=True), randn(3, 1, 2, 2, dtype=torch.float64, grad=True)
    assert torch.autograd.gradcheck(sk.merge_attention, (outs, lses))


def test_a_merged_row_that_sees_nothing_has_zero_gradients(device):
    outs = torch.zeros(2, 1, 1, 1, 4, device=device, requires_grad=True)
    lses = torch.full((2, 1, 1, 1), -math.inf, device=device, requires_grad=True)
    results = sk.merge_attention(outs, lses)
    for gradient in torch.autograd.grad(results, (outs, lses), [torch.ones_like(result) for result in results]):
        assert not gradient.any()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_uses_the_dropout_of_the_forward(device, compiled):
    q, k, v = qkv(device=device, grad=True)
    numbers = [torch.tensor([number], device=device) for number in (0.5, 11, 3)]

    def function(v, *numbers):
        return sk.attention(q, k, v, dropout=sk.Dropout(*numbers))

    expected = torch.autograd.grad(function(v, 0.5, 11, 3).sum(), v)[0]
    out = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(v, *numbers)
    for number in numbers:
        number.zero_()
    assert_within(torch.autograd.grad(out.sum(), v)[0], expected, 1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    inputs = qkv(device=device, grad=True)
    expected = torch.autograd.grad(sk.attention(*inputs).square().sum(), inputs)
    checkpoint(sk.attention, *inputs, use_reentrant=reentrant).square().sum().backward()
    for tensor, gradient in zip(inputs, expected, strict=True):
        assert_within(tensor.grad, gradient, 1e-6)


@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
def test_autocast(device, dtype):
    q, k, v = qkv(device=device, grad=True)
    mask = torch.full((7,), torch.finfo(torch.float32).min, device=device)
    with torch.autocast(device, dtype):
        out = sk.attention(q, k.to(dtype), v)
        uniform = sk.attention(q, k, v, mask=mask)
    assert torch.equal(out, sk.attention(q.to(dtype), k.to(dtype), v.to(dtype)))
    assert_within(uniform[:, ::2, 0], v.mean(2), RESULT_BOUND[dtype])
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu"):
        assert sk.attention(*qkv(dtype=torch.float64)).dtype == torch.float64


def test_deterministic_mode(device):
    inputs = qkv(256, 1024, 64, batch=1, device=device, dtype=torch.bfloat16, grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [torch.autograd.grad(sk.attention(*inputs).square().sum(), inputs) for _ in range(4)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(run, runs[0], strict=True))


def test_writing_into_out_invalidates_graphs_that_saved_it(device):
    out, weight = torch.ones(2, 4, 5, 8, device=device), torch.ones((), device=device, requires_grad=True)
    loss = (out * weight).sum()
    sk.attention(*qkv(device=device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_carries_gradients(device):
    q, k, v = qkv(device=device, grad=True)
    out = torch.zeros(2, 4, 5, 8, device=device)
    assert sk.attention(q, k, v, out=out) is out
    assert_within(*(torch.autograd.grad(result.sum(), q)[0] for result in (out, sk.attention(q, k, v))), 1e-6)
    with pytest.raises(ValueError, match=r"out has shape \(3, 2, 4, 5, 8\), expected \(2, 4, 5, 8\)"):
        sk.attention(q, k, v, out=torch.zeros(3, 2, 4, 5, 8, device=device))


def test_inference_mode(device):
    inputs = qkv(device=device, grad=True)
    with torch.inference_mode():
        out = sk.attention(*inputs, out=torch.zeros(2, 4, 5, 8, device=device))
    assert torch.equal(out, sk.attention(*inputs))


def test_the_backward_keeps_a_list_as_it_was_and_refuses_a_changed_tensor():
    q, k, v = qkv(grad=True)
    window, mask = [1, 0], torch.ones(5, 7, dtype=torch.bool)
    found, expected, masked = (
        sk.attention(q, k, v, **o) for o in ({"window": window}, {"window": (1, 0)}, {"mask": mask})
    )
    window[0], mask[0, 0] = 3, False
    assert torch.equal(*(torch.autograd.grad(out.square().sum(), q)[0] for out in (found, expected)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        masked.sum().backward()


def test_reversed_and_bfloat16_numpy_arrays_beside_a_tensor():
    q, k, v = qkv(dtype=torch.bfloat16)
    numpy_k = k.flip(2).float().numpy().astype(ml_dtypes.bfloat16)[:, :, ::-1]
    found = sk.attention(q.requires_grad_(), numpy_k, v, kv_lengths=np.array([3, 6])[::-1])
    expected = sk.attention(q, k, v, kv_lengths=[6, 3])
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(out.sum(), q)[0] for out in (found, expected)))


@pytest.mark.parametrize(
    ("operator", "name", "values"),
    [
        (sk.attention, "scale", [1.0, 2.0]),
        (sk.attention, "kv_lengths", [3]),
        (functools.partial(sk.attention, causal=True), "q_offset", [1]),
        (functools.partial(sk.longformer_attention, window=0), "is_global", [[0, 1, 0, 1]]),
        (functools.partial(sk.longformer_attention, window=1), "mask", [[1, 1, 1, 0]]),
    ],
)
def test_the_backward_uses_small_numpy_arguments_as_the_forward_read_them(operator, name, values):
    x, array = torch.arange(8.0).sin().reshape(1, 1, 4, 2).requires_grad_(), np.array(values)
    found, expected = (operator(x, x, x, **{name: given}).sum() for given in (array, values))
    array[...] = 0
    assert torch.equal(*(torch.autograd.grad(total, x)[0] for total in (found, expected)))
