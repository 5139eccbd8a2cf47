"""matmul on PyTorch tensors: autograd, autocast and torch.compile."""

import numpy as np
import pytest
import torch

import seqkern as sk
from support.tensors import GRADIENT_BOUND, RESULT_BOUND, assert_within, randn, widened

SHAPES = [((2, 1, 3, 4), (3, 4, 2)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((4,), (4,))]


def leaves(*shapes, **keywords):
    return [randn(*shape, seed=seed, grad=True, **keywords) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("swaps", [(False, False), (True, False), (False, True), (True, True)], ids=str)
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_gradcheck(shapes, swaps):
    x, y = leaves(*shapes, dtype=torch.float64)
    scale = randn(*(x @ y).shape[-1:], dtype=torch.float64, grad=True, seed=3)
    x, y = (tensor.mT if swap and tensor.dim() > 1 else tensor for tensor, swap in zip((x, y), swaps, strict=True))

    bias = randn(*scale.shape, dtype=torch.float64, grad=True, seed=4)

    def product(x, y, scale=0.5, bias=None):
        return sk.matmul(x, y, trans_x=swaps[0], trans_y=swaps[1], scale=scale, bias=bias)

    assert torch.autograd.gradcheck(product, (x, y))
    assert torch.autograd.gradcheck(product, (x, y, scale, bias))
    assert torch.autograd.gradgradcheck(product, (x, y, scale, bias), fast_mode=True)


@pytest.mark.parametrize("scale_shape", [(), (1,)], ids=str)
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_one_scale_for_all_has_a_gradient_of_its_shape(shapes, scale_shape):
    x, y, scale = leaves(*shapes, scale_shape, dtype=torch.float64)
    sk.matmul(x, y, scale=scale).sum().backward()
    torch.testing.assert_close(scale.grad, (x @ y).sum().reshape(scale_shape))


def test_the_backward_uses_a_numpy_scale_as_the_forward_read_it():
    (x,), scale = leaves((2, 3)), np.ones(4, np.float32)
    out = sk.matmul(x, torch.ones(3, 4), scale=scale)
    scale *= 5
    out.sum().backward()
    assert (x.grad == 4).all()


def check_against_torch(function, tensors, operands):
    x, y, scale = wide = widened(*tensors)
    found, expected = function(*tensors), x @ y * scale
    assert_within(found, expected, RESULT_BOUND[operands])
    dout = randn(*found.shape, device=found.device, dtype=found.dtype, seed=9)
    gradients = torch.autograd.grad(found, tensors, dout)
    for tensor, *pair in zip(tensors, gradients, torch.autograd.grad(expected, wide, dout.double().cpu()), strict=True):
        assert (pair[0].dtype, pair[0].device) == (tensor.dtype, tensor.device)
        assert_within(*pair, GRADIENT_BOUND[operands])
    return found


@pytest.mark.parametrize("result", [None, torch.float32])
def test_gradients_of_bfloat16(device, result):
    tensors = [*leaves((3, 1, 9, 40), (2, 40, 24), device=device, dtype=torch.bfloat16), randn(24, grad=True)]
    found = check_against_torch(lambda x, y, scale: sk.matmul(x, y, scale=scale, dtype=result), tensors, torch.bfloat16)
    assert found.dtype == (result or torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("dout_size", "scale"), [(1e5, 1e-4), (1e-9, 1e6)])
def test_the_gradient_of_a_float32_result_keeps_its_range(device, dtype, dout_size, scale):
    tensors = leaves((3, 9, 40), (40, 24), device=device, dtype=dtype)
    x, y = wide = widened(*tensors)
    dout = randn(3, 9, 24, device=device, seed=9) * dout_size
    found = torch.autograd.grad(sk.matmul(*tensors, scale=scale, dtype=torch.float32), tensors, dout)
    for pair in zip(found, torch.autograd.grad(x @ y * scale, wide, dout.double().cpu()), strict=True):
        assert_within(*pair, GRADIENT_BOUND[dtype])


def test_the_second_derivative_by_a_float32_dout_keeps_its_range(device):
    x, y = (torch.full((2, 2), 300, dtype=torch.float16, device=device, requires_grad=True) for _ in range(2))
    dout = torch.full((2, 2), 1e-3, device=device, requires_grad=True)
    (dx,) = torch.autograd.grad(sk.matmul(x, y, dtype=torch.float32), x, dout, create_graph=True)
    assert (torch.autograd.grad(dx, dout, x)[0] == 180_000).all()


def test_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        tensors = leaves((3, 9, 40), (40, 24), (24,), device=device)
        found = check_against_torch(lambda x, y, scale: sk.matmul(x, y, scale=scale), tensors, torch.bfloat16)
    assert found.dtype == torch.bfloat16


def exported(function, tensors):
    module = type("Linear", (torch.nn.Module,), {"forward": lambda _, x, y, bias: function(x, y, bias)})
    return torch.export.export(module(), tuple(tensors)).module()


@pytest.mark.parametrize("operands", [torch.float32, torch.bfloat16], ids=["plain", "autocast"])
@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_a_linear_layer(device, way, operands):
    def linear(x, weight, bias):
        return sk.matmul(x, weight.T, bias=bias)

    tensors = leaves((3, 9, 40), (24, 40), (24,), device=device)
    wide, dout = widened(*tensors), randn(3, 9, 24, device=device, dtype=operands, seed=9)
    expected = torch.nn.functional.linear(*wide)
    with torch.autocast(device, torch.bfloat16, enabled=operands == torch.bfloat16):
        if way == "compiled":
            linear = torch.compile(linear, fullgraph=True, dynamic=True, backend="aot_eager")
        found = (exported(linear, tensors) if way == "exported" else linear)(*tensors)
    assert found.dtype == operands
    assert_within(found, expected, RESULT_BOUND[operands])
    truths = torch.autograd.grad(expected, wide, dout.double().cpu())
    for pair in zip(torch.autograd.grad(found, tensors, dout), truths, strict=True):
        assert_within(*pair, GRADIENT_BOUND[operands])


@pytest.mark.parametrize("compiles", [False, True])
def test_the_scales_and_bias_of_a_product_with_zero_points_have_gradients(device, compiles):
    def product(x, y_zero_point, scale, bias):
        return sk.matmul(x, x.T, scale=scale, bias=bias, x_zero_point=1, y_zero_point=y_zero_point)

    x = torch.arange(6, dtype=torch.uint8, device=device).reshape(2, 3)
    scale, bias = leaves((2,), (2,), device=device)
    run = torch.compile(product, fullgraph=True, backend="aot_eager") if compiles else product
    run(x, x[:, 0], scale, bias).sum().backward()
    assert (scale.grad.tolist(), bias.grad.tolist()) == ([13, 13], [2, 2])


def test_out_takes_part_in_autograd(device):
    def into_merged_heads(x, y, scale):
        merged = x.new_zeros(9, 3, 24)
        sk.matmul(x, y, scale=scale, out=merged.transpose(0, 1))
        return merged.transpose(0, 1)

    check_against_torch(into_merged_heads, leaves((3, 9, 40), (40, 24), (24,), device=device), torch.float32)


def test_only_needed_gradients_are_computed(device, native_calls):
    (x,), y = leaves((3, 4), device=device), randn(4, 5, device=device)
    sk.matmul(x, y).sum().backward()
    _, backward = native_calls()
    assert "dx=" in backward
    assert "dy=" not in backward


def test_the_scales_of_an_integer_product_have_a_gradient(device):
    x = torch.arange(6, dtype=torch.int8, device=device).reshape(2, 3)
    scale = torch.zeros(2, device=device, requires_grad=True)
    sk.matmul(x, x, trans_y=True, scale=scale).sum().backward()
    assert scale.grad.tolist() == [19, 64]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(device, dynamic):

    @torch.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    def product(x, y, scale):
        return sk.matmul(x, y.mT, trans_y=True, scale=scale, dtype=torch.float32)

    for rows in (9, 11):
        check_against_torch(product, leaves((3, 1, rows, 40), (2, 40, 24), (24,), device=device), torch.float32)


def test_opcheck(device):
    x, y, scale, dout = leaves((2, 1, 4, 3), (3, 4, 5), (5,), (2, 3, 3, 5), device=device)
    sk.matmul(y, y.mT)  # Registers the operators.
    arguments = (x, y.detach().mT.contiguous().mT.requires_grad_(), scale, 1.0, True, False, None)
    torch.library.opcheck(torch.ops.seqkern.matmul, (*arguments, None))
    torch.library.opcheck(torch.ops.seqkern.matmul, (*arguments, None, randn(5, device=device, grad=True)))
    torch.library.opcheck(torch.ops.seqkern.matmul_backward, (*arguments, dout, [True, True]))


def test_meta_tensors_get_the_results_shape_and_type():
    x, y = (
        torch.empty(2, 1, 3, 4, dtype=torch.uint8, device="meta"),
        torch.empty(5, 4, 6, dtype=torch.int8, device="meta"),
    )
    result = sk.matmul(x, y)
    assert (result.shape, result.dtype) == ((2, 5, 3, 6), torch.float32)
    with pytest.raises(ValueError, match="expected equal inner sizes"):
        sk.matmul(x, y, trans_y=True)
    with pytest.raises(ValueError, match=r"\(2, 3, 4\) and y \(5, 4, 6\), expected batch sizes that broadcast"):
        sk.matmul(x[:, 0], y)
