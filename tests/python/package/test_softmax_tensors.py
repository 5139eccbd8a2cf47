"""Softmax on PyTorch tensors: autograd, autocast, torch.compile and CUDA graphs."""

import math

import numpy as np
import pytest
import torch

import seqkern as sk
from seqkern._tables import SOFTMAX
from seqkern._torch.post_ops import flatten_post_ops
from seqkern._torch.softmax import _backward_op, _forward_op
from support.softmax_reference import kept_elements
from support.tensors import GRADIENT_BOUND, RESULT_BOUND, assert_within, randn, widened

DROPOUT = sk.Dropout(0.25, 3, 1)


def plain_softmax(x, axis=-1, *, log=False, logit_scale=1, src_scale=1, dst_scale=1, dropout=None):
    v = (x * logit_scale).log_softmax(axis)
    v = (v if log else v.exp()) * src_scale / dst_scale
    return v if dropout is None else v * torch.from_numpy(kept_elements(dropout, v.shape)) / (1 - dropout.p)


def scale_tensors(device):
    values = (0.7, [-2.5], [[0.4]])
    return [torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True) for value in values]


@pytest.mark.parametrize("dtype", GRADIENT_BOUND, ids=str)
@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@pytest.mark.parametrize(
    "options",
    [{}, {"logit_scale": -0.5}, {"src_scale": 3.0, "dst_scale": 0.5}, {"dropout": DROPOUT, "logit_scale": 2}],
    ids=lambda options: "-".join(options),
)
def test_autograd_follows_the_scales_and_dropout(device, dtype, log, options):
    x, dy = randn(3, 40, 5, device=device, dtype=dtype, grad=True), randn(3, 40, 5, device=device, dtype=dtype, seed=1)
    wide_x, wide_dy = widened(x, dy)
    found, expected = sk.softmax(x, 1, log=log, **options), plain_softmax(wide_x, 1, log=log, **options)
    assert_within(found, expected, RESULT_BOUND[dtype])
    found.backward(dy)
    expected.backward(wide_dy)
    assert x.grad.dtype == dtype
    assert_within(x.grad, wide_x.grad, GRADIENT_BOUND[dtype])


@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@pytest.mark.parametrize("blocked", [None, sk.Blocked((2, 5), [(1, 3)])], ids=["", "blocked"])
def test_scales_that_are_tensors_get_gradients(device, log, blocked):
    def function(x, logit, src, dst):
        options = {"logit_scale": logit, "src_scale": src, "dst_scale": dst, "dropout": DROPOUT}
        return sk.softmax(x, log=log, blocked=blocked, **options)

    x = randn(2, 2, 3, device=device, dtype=torch.float64, grad=True)
    assert torch.autograd.gradcheck(function, (x, *scale_tensors(device)))


def test_the_temperature_of_masked_logits_has_a_finite_gradient(device):
    x, dy = randn(4, 9, device=device), randn(4, 9, device=device, seed=1)
    x[:, 6:] = x[0] = -math.inf
    scale = torch.tensor(0.7, device=device, requires_grad=True)
    sk.softmax(x, logit_scale=scale, inf_as_zero=True).backward(dy)
    wide_x, wide_dy, wide_scale = widened(x[1:, :6], dy[1:, :6], scale)
    plain_softmax(wide_x, logit_scale=wide_scale).backward(wide_dy)
    assert_within(scale.grad, wide_scale.grad, GRADIENT_BOUND[torch.float32])


@pytest.mark.parametrize("log", [False, True], ids=["plain", "log"])
@pytest.mark.parametrize("value", [0.7, -0.7, 0.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_offsets_of_rows_do_not_reach_the_temperatures_gradient(device, dtype, value, log):
    x, dy = randn(4, 50, device=device, dtype=dtype), randn(4, 50, device=device, dtype=dtype, seed=1)
    x[0], x[1] = torch.finfo(dtype).min, -1e9
    x[2] += 100
    scale = torch.tensor(value, device=device, requires_grad=True)
    sk.softmax(x, log=log, logit_scale=scale).backward(dy)
    wide_x, wide_dy, wide_scale = widened(x[2:], dy[2:], scale)
    plain_softmax(wide_x, log=log, logit_scale=wide_scale).backward(wide_dy)
    assert_within(scale.grad, wide_scale.grad, GRADIENT_BOUND[torch.float32])


@pytest.mark.parametrize("name", ["logit_scale", "src_scale", "dst_scale"])
def test_the_backward_uses_the_numpy_scale_that_the_forward_saw(device, name):
    x, dy, scale = randn(4, 9, device=device, grad=True), randn(4, 9, device=device, seed=1), np.array([2.0])
    out = sk.softmax(x, **{name: scale})
    scale[0] = 5
    out.backward(dy)
    wide_x, wide_dy = widened(x, dy)
    plain_softmax(wide_x, **{name: 2}).backward(wide_dy)
    assert_within(x.grad, wide_x.grad, GRADIENT_BOUND[torch.float32])


def test_an_integer_x_may_have_a_scale_with_a_gradient(device):
    x, scale = (randn(3, 8, device=device) * 30).to(torch.int8), torch.tensor(0.02, device=device, requires_grad=True)
    wide_x, wide_scale = widened(x, scale)
    sk.softmax(x, logit_scale=scale)[:, 0].sum().backward()
    plain_softmax(wide_x, logit_scale=wide_scale)[:, 0].sum().backward()
    assert_within(scale.grad, wide_scale.grad, GRADIENT_BOUND[torch.float32])


def test_an_integer_result_has_no_gradient(device):
    assert not sk.softmax(randn(3, 8, device=device, grad=True), dst_scale=1 / 255, dtype=torch.uint8).requires_grad


def test_the_backward_uses_the_seed_that_the_forward_saw(device):
    x, dy, seed = randn(4, 30, device=device, grad=True), randn(4, 30, seed=1), torch.tensor(3, device=device)
    mask = torch.zeros_like(x, dtype=torch.uint8)
    out = sk.softmax(x, dropout=sk.Dropout(0.25, seed, 1, mask))
    seed += 1
    out.backward(dy.to(device))
    wide_x, wide_dy = widened(x, dy)
    plain_softmax(wide_x, dropout=DROPOUT).backward(wide_dy)
    assert_within(x.grad, wide_x.grad, GRADIENT_BOUND[torch.float32])
    assert np.array_equal(mask.cpu(), kept_elements(DROPOUT, x.shape))


@pytest.mark.parametrize("options", [{}, {"dropout": DROPOUT}], ids=["", "dropout"])
def test_in_place_under_autograd(device, options):
    def function(x):
        hidden = x * 2
        assert sk.softmax(hidden, out=hidden, **options) is hidden
        return hidden

    assert torch.autograd.gradcheck(function, randn(3, 4, device=device, dtype=torch.float64, grad=True))


@pytest.mark.parametrize(
    ("out_type", "mask_type", "pattern"),
    [(torch.int32, torch.uint8, "out has type torch.int32"), (torch.float32, torch.bool, "mask has type torch.bool")],
)
def test_an_error_under_autograd_leaves_out_and_the_mask_alone(device, out_type, mask_type, pattern):
    out, mask = (torch.zeros(3, 4, dtype=dtype, device=device) for dtype in (out_type, mask_type))
    with pytest.raises(TypeError, match=pattern):
        sk.softmax(randn(3, 4, device=device, grad=True), out=out, dropout=sk.Dropout(0.25, 1, mask=mask))
    assert not out.any()
    assert not mask.any()


def test_out_and_the_mask_together_under_autograd(device):
    x, out = randn(4, 30, device=device, grad=True), torch.empty(4, 30, device=device)
    mask = torch.zeros_like(out, dtype=torch.uint8)
    sk.softmax(x, dropout=sk.Dropout(0.25, 3, 1, mask), out=out)
    out.square().sum().backward()
    (wide_x,) = widened(x)
    plain_softmax(wide_x, dropout=DROPOUT).square().sum().backward()
    assert_within(x.grad, wide_x.grad, GRADIENT_BOUND[torch.float32])
    assert np.array_equal(mask.cpu(), kept_elements(DROPOUT, x.shape))


def test_autograd_hears_of_what_is_overwritten(device):
    x = randn(3, 4, device=device)
    loss = (randn(3, 4, device=device, grad=True) * x).sum()
    sk.softmax(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_post_ops_refuse_a_tensor_that_requires_a_gradient(device):
    plain, leaf = randn(3, 4, device=device), randn(3, 4, device=device, grad=True)
    for x, post_op in ((leaf, sk.Eltwise("relu")), (plain, sk.Binary("add", leaf))):
        with pytest.raises(ValueError, match=r"^softmax: post_ops .* requires a gradient"):
            sk.softmax(x, post_ops=[post_op])
    with torch.no_grad():
        assert_within(sk.softmax(leaf, post_ops=[sk.Binary("add", leaf)]), leaf.softmax(-1) + leaf, 1e-6)


def test_autocast_gives_the_type_that_pytorchs_softmax_has(device):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        x = randn(3, 8, device=device, dtype=dtype, grad=True)
        with torch.autocast(device, torch.bfloat16):
            out = sk.softmax(x)
            assert out.dtype == torch.softmax(x, -1).dtype
            assert sk.softmax(x, dtype=torch.float16).dtype == torch.float16
        assert torch.autograd.grad(out[0, 0], x)[0].dtype == dtype


def test_opcheck(device):
    x, operand = randn(5, 2, 4, device=device, grad=True).permute(1, 0, 2), randn(17, device=device)
    dropout, blocked = sk.Dropout(0.25, torch.tensor(3, device=device)), sk.Blocked((2, 17), [(1, 4)])
    options = SOFTMAX.make(axis=1, inf_as_zero=True, src_scale=2.0, dropout=dropout, blocked=blocked)
    learning = SOFTMAX.replace(options, logit_scale=scale_tensors(device)[0])
    torch.library.opcheck(torch.ops.seqkern.softmax, _forward_op.flatten(x, True, learning))
    x, flat = x.detach(), _backward_op.flatten(x, x, options)[2:]
    torch.library.opcheck(torch.ops.seqkern.softmax_backward, (x, x, *flat))
    post_ops = flatten_post_ops([sk.Sum(2), sk.Binary("mul", operand), sk.Eltwise("elu")])
    torch.library.opcheck(torch.ops.seqkern.softmax_post_ops, (x, x.contiguous(), *post_ops, *flat, False))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiled_training_is_as_eager(device, dynamic):
    def function(x, scale, seed):
        first = sk.softmax(x, 0, logit_scale=scale, dropout=sk.Dropout(0.25, seed), dtype=torch.float64)
        return sk.log_softmax(first * 3, src_scale=2.0) + sk.softmax(x)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    x, scale = randn(6, 9, device=device, grad=True), torch.tensor(0.5, device=device, requires_grad=True)
    results = [run(x, scale, torch.tensor(7, device=device)) for run in (compiled, function)]
    assert torch.equal(*results)
    gradients = [torch.autograd.grad(result.square().sum(), (x, scale)) for result in results]
    for found, expected in zip(*gradients, strict=True):
        assert_within(found, expected, 1e-6)


def test_compiled_post_ops_out_and_mask_are_as_eager(device):
    def function(x, w, out, mask):
        post_ops = [sk.Sum(0.5), sk.Binary("mul", w), sk.Binary("add", 1), sk.Eltwise("linear", beta=2.0)]
        options = {"blocked": sk.Blocked((2, 10), [(1, 4)]), "dropout": sk.Dropout(0.5, 1, mask=mask)}
        return sk.softmax_backward(x, sk.softmax(x, post_ops=post_ops, out=out, **options), dtype="float64")

    results = []
    for run in (torch.compile(function, backend="aot_eager", fullgraph=True), function):
        out = randn(2, 3, 4, device=device, dtype=torch.float16, seed=1)
        mask = torch.zeros_like(out, dtype=torch.uint8)
        results.append((run(randn(2, 3, 4, device=device), randn(10, device=device), out, mask), out, mask))
    assert all(map(torch.equal, *results))


@pytest.mark.usefixtures("cuda")
def test_a_captured_graph_reads_the_scales_and_the_offset_anew():
    x, scale, offset = randn(8, 300, device="cuda"), torch.ones((), device="cuda"), torch.tensor(0, device="cuda")
    sk.softmax(x, logit_scale=scale, dropout=sk.Dropout(0.25, 3, offset))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sk.softmax(x, logit_scale=scale, dropout=sk.Dropout(0.25, 3, offset))
    scale.fill_(2)
    offset.fill_(1)
    graph.replay()
    assert_within(out, plain_softmax(x.cpu().double(), logit_scale=2, dropout=DROPOUT), RESULT_BOUND[torch.float32])
