"""A large weight in bf16, whose gradient needs no copy in float32 on Hopper, nor anywhere for a few tokens."""

import pytest
import torch
from torch.nn import functional

import seqkern as sk
from support.tensors import GRADIENT_BOUND

CLASSES, CHANNELS = 62_003, 1088  # Neither fills its last tile, and the float32 copy is over 256 MiB.


@pytest.fixture
def hopper(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")


def head(tokens):
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, CHANNELS, device="cuda").bfloat16() for rows in (tokens, CLASSES))
    labels = torch.randint(CLASSES, (tokens,), device="cuda")
    labels[::9] = -100
    return x.requires_grad_(), (weight / 32).requires_grad_(), labels


def exact_gradients(dloss, x, weight, labels):
    inputs = [tensor.detach().double().requires_grad_() for tensor in (x, weight)]
    return torch.autograd.grad(dloss * functional.cross_entropy(functional.linear(*inputs), labels), inputs)


def typical_error(found, expected):
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).mean()


@pytest.mark.parametrize("tokens", [700, 1100, 9000])
@pytest.mark.parametrize("dloss", [1.0, -0.3])
def test_gradients_under_autograd(hopper, tokens, dloss):
    x, weight, labels = head(tokens)
    loss = dloss * sk.linear_cross_entropy(x, weight, labels)
    expected = exact_gradients(dloss, x, weight, labels)
    for keeps in (True, False):
        for found, exact in zip(torch.autograd.grad(loss, (x, weight), retain_graph=keeps), expected, strict=True):
            assert (found - exact).abs().max() <= GRADIENT_BOUND[torch.bfloat16] * exact.abs().max()


def test_every_class_is_about_as_accurate_as_with_totals_in_float32(hopper):
    x, weight, labels = head(16_000)
    _, expected = exact_gradients(1.0, x, weight, labels)
    wide = weight.detach().float().requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        sk.linear_cross_entropy(x, wide, labels).backward()
    found = sk.linear_cross_entropy_backward(1.0, x, weight, labels).weight
    assert typical_error(found, expected) < 1.03 * typical_error(wide.grad.bfloat16(), expected)


def test_a_step_takes_less_memory_than_the_float32_copy_alone(hopper):
    x, weight, labels = head(4096)
    weight = weight.detach().repeat(2, 2).requires_grad_()
    x = x.repeat(1, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(sk.linear_cross_entropy(x, weight, labels), (x, weight))
    assert torch.cuda.max_memory_allocated() - before < 4 * weight.numel()


@pytest.mark.parametrize("chunks", [64, 300])
def test_small_chunks_are_not_lost_beside_a_large_total(hopper, chunks):
    """Of two equally likely classes, each token moves its label's gradient by half of its x."""
    x = torch.zeros(chunks * 1024, CHANNELS, dtype=torch.bfloat16, device="cuda")
    x[0], x[1024::1024] = 1024, 2
    bias = torch.full((CLASSES,), -torch.inf, device="cuda")
    bias[[0, -1]] = 0
    inputs = x, x.new_zeros(CLASSES, CHANNELS), torch.zeros(len(x), dtype=torch.long, device="cuda")
    found = sk.linear_cross_entropy_backward(1.0, *inputs, bias=bias, reduction="sum", wanted="weight").weight
    total = float(torch.tensor(511.0 + chunks).bfloat16())
    assert (found[0] == -total).all()
    assert (found[-1] == total).all()
    assert not found[1:-1].any()


@pytest.mark.parametrize("token", [1, 2999])
def test_nan_survives_the_chunks(hopper, token):
    x, weight, labels = head(3000)
    labels[token] = CLASSES
    assert sk.linear_cross_entropy_backward(1.0, x, weight, labels).weight.isnan().all()


def test_a_few_tokens(device, native_calls):
    x = torch.ones(1, 1024, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight = torch.zeros(2**16 + 8, 1024, dtype=torch.bfloat16, device=device, requires_grad=True)
    (3 * sk.linear_cross_entropy(x, weight, [5])).backward()
    assert "dweight=bfloat16" in native_calls()[0]
    expected = torch.full((len(weight),), 3 / len(weight), dtype=torch.float64)
    expected[5] -= 3
    torch.testing.assert_close(weight.grad[:, 7].double().cpu(), expected, rtol=2**-7, atol=0)
