"""The linear cross-entropy under autograd, autocast, torch.compile and export, and PyTorch's signature for it."""

import pytest
import torch
from torch.nn import functional

import seqkern as sk
import seqkern.torch
from support.tensors import GRADIENT_BOUND, assert_within, randn, widened

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def layer(device="cpu", dtype=torch.float32, tokens=(2, 5)):
    shapes = (*tokens, 8), (19, 8), (19,)
    return [randn(*shape, device=device, dtype=dtype, grad=True, seed=seed) for seed, shape in enumerate(shapes)]


def labels_for(x):
    labels = torch.arange(x.shape[:-1].numel(), device=x.device) * 7 % 19
    return labels.masked_fill(labels % 4 == 1, -100).view(x.shape[:-1])


def ours(x, weight, bias, reduction="mean"):
    options = {"logit_scale": 0.5, "softcap": 4.0, "label_smoothing": 0.1, "reduction": reduction}
    return sk.linear_cross_entropy(x, weight, labels_for(x), bias=bias, **options)


def plain(x, weight, bias, reduction="mean"):
    logits = 4 * (functional.linear(x, weight, bias) / 8).tanh().movedim(-1, 1)
    return functional.cross_entropy(logits, labels_for(x), label_smoothing=0.1, reduction=reduction)


def gradients_of(loss, inputs, **keywords):
    return torch.autograd.grad(loss, inputs, randn(*loss.shape, seed=9).to(loss), **keywords)


def assert_as_plain(loss, inputs, reduction="mean", dtype=None):
    dtype = dtype or inputs[0].dtype
    wide = widened(inputs[0].to(dtype), inputs[1].to(dtype), inputs[2])
    expected = plain(*wide, reduction)
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    assert_within(loss, expected, 2e-5)
    for given, found, reference in zip(inputs, gradients_of(loss, inputs), gradients_of(expected, wide), strict=True):
        assert found.dtype == given.dtype
        assert_within(found, reference, max(GRADIENT_BOUND[dtype], 1e-6))


@each_reduction
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_autograd(device, dtype, reduction):
    inputs = layer(device, dtype)
    assert_as_plain(ours(*inputs, reduction), inputs, reduction)


@each_reduction
def test_gradcheck(reduction):
    assert torch.autograd.gradcheck(lambda *inputs: ours(*inputs, reduction), layer(dtype=torch.float64, tokens=(3,)))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_mean_makes_the_wanted_gradients_in_the_forward(device, native_calls, is_compiled):
    x, weight, bias = layer(device)
    function = torch.compile(ours, backend="aot_eager", fullgraph=True) if is_compiled else ours
    function(x, weight.detach(), bias).backward()
    (call,) = native_calls()
    assert [name in call for name in (" dx=", " dweight=", " dbias=")] == [True, False, True]
    with torch.no_grad():
        function(x, weight, bias)
    assert " dx=" not in native_calls()[0]


def test_a_second_backward_gives_the_same_and_leaves_the_first_alone(device, native_calls):
    inputs = layer(device)
    loss = ours(*inputs)
    first, second = (gradients_of(loss, inputs, retain_graph=keeps) for keeps in (True, False))
    assert len(native_calls()) == 1
    for *found, expected in zip(first, second, gradients_of(plain(*inputs), inputs), strict=True):
        assert_within(torch.stack(found), torch.stack([expected] * 2), 1e-5)


def test_a_batch_of_incoming_gradients(device):
    inputs, dlosses = layer(device), torch.tensor([2.0, -3.0], device=device)
    found, expected = (torch.autograd.grad(f(*inputs), inputs, dlosses, is_grads_batched=True) for f in (ours, plain))
    for pair in zip(found, expected, strict=True):
        assert_within(*pair, 1e-5)


def test_a_second_derivative_is_refused(device):
    inputs = layer(device)
    (dx,) = torch.autograd.grad(ours(*inputs), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="linear_cross_entropy"):
        dx.square().sum().backward()


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_f16_gradients_wait_for_the_loss_scale(device, is_compiled):
    """Unscaled, a wrong class's gradient is 2.3e-10, as in a mean over 32,768 tokens, and so 0 in f16."""
    x = torch.full((1, 1), 2.0**-15, dtype=torch.float16, device=device)
    weight = torch.zeros(131_072, 1, dtype=torch.float16, device=device, requires_grad=True)
    function = sk.linear_cross_entropy
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if is_compiled else function
    (65536 * function(x, weight, torch.tensor([0]))).backward()
    assert (weight.grad[1:] == 2.0**-16).all()


@each_reduction
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(device, dtype, reduction):
    inputs = layer(device)
    with torch.autocast(device, dtype):
        loss = ours(*inputs, reduction)
    assert_as_plain(loss, inputs, reduction, dtype)


@pytest.mark.parametrize(("reduction", "backend"), [("mean", "inductor"), ("none", "aot_eager")])
def test_compile_with_dynamic_sizes(device, reduction, backend):
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    for length in (5, 7):
        inputs = layer(device, tokens=(2, length))
        assert_as_plain(compiled(*inputs, reduction), inputs, reduction)


def test_an_exported_program_makes_gradients_only_when_asked(device, native_calls):
    class Head(torch.nn.Module):
        def forward(self, x, weight, bias):
            return ours(x, weight, bias)

    inputs = layer(device)
    loss = torch.export.export(Head(), tuple(inputs)).module()(*inputs)
    assert " dx=" not in native_calls()[-1]
    assert_as_plain(loss, inputs)


def test_the_explicit_backward_compiles(device):
    x, weight, _ = layer(device)

    def backward(x, weight):
        return sk.linear_cross_entropy_backward(2.0, x, weight, labels_for(x), wanted=("weight", "bias"))

    found, expected = torch.compile(backward, backend="aot_eager", fullgraph=True)(x, weight), backward(x, weight)
    assert found.x is found.bias is None
    assert torch.equal(found.weight, expected.weight)


def test_only_the_weight_is_a_tensor():
    x, weight, _ = layer(tokens=(3,))
    (found,) = gradients_of(sk.linear_cross_entropy(x.detach().numpy(), weight, [1, 2, 3]), weight)
    (expected,) = gradients_of(functional.cross_entropy(x @ weight.T, torch.tensor([1, 2, 3])), weight)
    assert_within(found, expected, 1e-5)


def test_a_captured_graph_follows_its_labels(cuda):
    x, weight, bias = (tensor.detach() for tensor in layer("cuda"))
    labels, graph = labels_for(x), torch.cuda.CUDAGraph()
    sk.linear_cross_entropy_backward(1.0, x, weight, labels, bias=bias)
    with torch.cuda.graph(graph):
        found = sk.linear_cross_entropy_backward(1.0, x, weight, labels, bias=bias)
    labels[0] = -100
    graph.replay()
    assert all(map(torch.equal, found, sk.linear_cross_entropy_backward(1.0, x, weight, labels, bias=bias)))


@each_reduction
@pytest.mark.parametrize("tokens", [(), (10,)], ids=["one", "batch"])
@pytest.mark.parametrize("option", ["label_smoothing", "ignore_index", "weight"])
def test_pytorchs_signature(device, reduction, tokens, option):
    x, weight, bias = inputs = layer(device, tokens=tokens)
    target = labels_for(x).clamp(min=7) if option == "ignore_index" else labels_for(x)
    value = {"label_smoothing": 0.2, "ignore_index": 14, "weight": randn(19, device=device).abs()}[option]
    options = {"reduction": reduction, option: value}
    found = seqkern.torch.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)
    expected = functional.cross_entropy(functional.linear(x, weight, bias), target, **options)
    assert_within(found, expected, 1e-5)
    for pair in zip(gradients_of(found, inputs), gradients_of(expected, inputs), strict=True):
        assert_within(*pair, 1e-4)


@pytest.mark.parametrize(
    ("bad", "pattern"),
    [
        ({"target": torch.full((3, 19), 1 / 19)}, "target has probabilities"),
        ({"linear_weight": torch.ones(19, 2, 8)}, "linear_weight has more"),
        ({"weight": torch.ones(19), "label_smoothing": 0.1}, "weight is given with label_smoothing"),
    ],
)
def test_pytorchs_arguments_that_cannot_be_honoured(bad, pattern):
    good = {"input": torch.ones(3, 8), "linear_weight": torch.ones(19, 8), "target": torch.zeros(3, dtype=torch.long)}
    with pytest.raises(NotImplementedError, match=pattern):
        seqkern.torch.linear_cross_entropy(**{**good, **bad})


def test_pytorchs_options():
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None) or pytest.skip("this PyTorch has no such options")
    x, weight, _ = layer(tokens=(3,))
    found = seqkern.torch.linear_cross_entropy(x, weight, labels_for(x), options=options())
    assert_within(found, functional.linear_cross_entropy(x, weight, labels_for(x), options=options()), 1e-5)
    with pytest.raises(NotImplementedError, match="size of the chunks"):
        seqkern.torch.linear_cross_entropy(x, weight, labels_for(x), options=options(batch_chunk_size=2))
