"""What holds alike for each operator on tensors: torch.func's transforms, and an `out` that is an input."""

import pytest
import torch
from torch import func

import seqkern as sk
from support.tensors import assert_within, randn


def attention(x, w):
    out, lse = sk.attention(x, x * 2, x, scale=w, causal=True, dropout=sk.Dropout(0.2, 1), return_lse=True)
    return out * lse[..., None]


def biased_attention(x, w):
    blocks = sk.BlockMask(torch.tensor([[True, False], [True, True]], device=x.device), 2)
    out, lse = sk.attention(x, x * 2, x, mask=blocks, distance_bias=w[None], sinks=w[1:], return_lse=True)
    return out * lse[..., None]


def longformer(x, w):
    return sk.longformer_attention(x, x, x * w, window=1, is_global=[[1, 0, 0, 0]], global_k=x * 2)


def merge_attention(x, w):
    return sk.merge_attention([x, x * w], [x[..., 0], x[..., 1]])[0]


def softmax(x, w):
    return sk.softmax(x, logit_scale=w[0], dropout=sk.Dropout(0.2, 1)) + sk.log_softmax(x)


def matmul(x, w):
    return sk.matmul(x, x.sin(), trans_x=True, scale=w)


def linear_cross_entropy(x, w):
    return sk.linear_cross_entropy(x[0], x[0, 0, :3].sin(), [[0, 1, -100, 2]] * 2, bias=w)


def ctc(x, w):
    logits = (x * w)[0].transpose(0, 1)
    return sk.ctc_loss(logits, [[0, 1], [1]]) + sk.ctc_align(logits, [[0], [1]])[1] + sk.ctc_greedy_decode(logits)[1]


FUNCTIONS = [attention, biased_attention, longformer, merge_attention, softmax, matmul, linear_cross_entropy, ctc]
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)


@pytest.fixture
def inputs(device):
    return randn(1, 2, 4, 3, device=device), randn(3, device=device, seed=1)


def loss_of(function):
    return lambda *inputs: function(*inputs).square().sum()


def by_autograd(loss, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(loss(*leaves), leaves)


def assert_all_within(found, expected):
    for pair in zip(found, expected, strict=True):
        assert_within(*pair, 1e-5)


@each_function
def test_grad_and_vjp_agree_with_autograd(inputs, function):
    loss = loss_of(function)
    expected = by_autograd(loss, inputs)
    assert_all_within(func.grad(loss, (0, 1))(*inputs), expected)
    value, pull_back = func.vjp(loss, *inputs)
    assert_all_within(pull_back(torch.ones_like(value)), expected)
    with torch.no_grad():
        assert_all_within(pull_back(torch.ones_like(value)), expected)


@each_function
def test_vmap_outside_and_inside_of_grad(inputs, function):
    (x, w), loss = inputs, loss_of(function)
    samples = torch.stack([x, x.cos()], 1)
    dx, dw = map(torch.stack, zip(*(by_autograd(loss, (sample, w)) for sample in samples.unbind(1)), strict=True))
    assert_all_within(func.vmap(func.grad(loss, (0, 1)), (1, None))(samples, w), (dx, dw))
    found = func.grad(lambda *inputs: func.vmap(loss, (1, None))(*inputs).sum(), (0, 1))(samples, w)
    assert_all_within(found, (dx.transpose(0, 1), dw.sum(0)))


@each_function
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_autograd_outside_of_vmap(inputs, function, is_compiled):
    (x, w), loss = inputs, loss_of(function)
    inputs = torch.stack([x, x.cos()]), w
    mapped = func.vmap(loss, (0, None))
    if is_compiled:
        torch.compiler.reset()
        mapped = torch.compile(mapped, backend="aot_eager", fullgraph=True)
    expected = by_autograd(lambda samples, w: sum(loss(sample, w) for sample in samples), inputs)
    assert_all_within(by_autograd(lambda *inputs: mapped(*inputs).sum(), inputs), expected)


@each_function
def test_vmap_refuses_no_samples(inputs, function):
    x, w = inputs
    with pytest.raises(RuntimeError, match=r"^\w+: vmap runs over a dimension of size 0"):
        func.vmap(function, (0, None))(x.new_empty(0, *x.shape), w)


@each_function
def test_a_functionalized_gradient_may_take_a_result_as_a_constant(inputs, function):
    expected = function(*inputs)
    gradient = func.grad(lambda weights: (weights * function(*inputs)).sum())
    assert_within(func.functionalize(gradient)(torch.ones_like(expected)), expected, 1e-5)


@each_function
def test_jacrev(inputs, function):
    assert_all_within(func.jacrev(function, (0, 1))(*inputs), torch.autograd.functional.jacobian(function, inputs))


@pytest.mark.parametrize("function", [linear_cross_entropy, ctc], ids=lambda function: function.__name__)
def test_transforms_refuse_the_derivatives_that_we_lack(inputs, function):
    gradient = func.grad(loss_of(function))
    with pytest.raises(NotImplementedError, match="derivative"):
        func.grad(loss_of(gradient))(*inputs)
    with pytest.raises(NotImplementedError, match="forward-mode tangent"):
        func.jvp(gradient, inputs, inputs)


def test_grad_of_grad_of_matmul(inputs):
    def penalty(function):
        return func.grad(loss_of(func.grad(loss_of(function))), (0, 1))(*inputs)

    assert_all_within(penalty(matmul), penalty(lambda x, w: x.mT @ x.sin() * w))


@pytest.mark.parametrize(
    "operator",
    [
        lambda x, **out: sk.attention(x, x, x, **out),
        lambda x, **out: sk.longformer_attention(x, x, x, window=1, **out),
        lambda x, **out: sk.matmul(x, x, **out),
    ],
    ids=["attention", "longformer", "matmul"],
)
def test_under_autograd_out_may_be_an_input_but_then_there_is_no_backward(device, operator):
    x = randn(1, 2, 4, 4, device=device, grad=True) * 1
    expected = operator(x.detach())
    with pytest.raises(ValueError, match="out overlaps"):
        operator(x.detach(), out=x.detach())
    assert torch.equal(operator(x, out=x), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()
