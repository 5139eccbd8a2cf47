"""Block masks, distance biases, sinks and 8-bit caches on PyTorch tensors."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import seqkern as sk
from support.tensors import GRADIENT_BOUND, RESULT_BOUND, assert_within, plain_attention, qkv, randn, widened


class Biased(torch.nn.Module):
    def forward(self, q, k, v, bias, sinks, visible):
        return sk.attention(q, k, v, mask=sk.BlockMask(visible, (2, 3)), distance_bias=bias, sinks=sinks)


class Cached(torch.nn.Module):
    def forward(self, q, k, v, scales):
        return sk.attention(q, k, v, k_scale=scales, v_scale=0.25, sinks=[0, 1, 2, 3])


def reloaded(module, arguments, folder):
    torch.export.save(torch.export.export(module, arguments), folder / "program.pt2")
    return torch.export.load(folder / "program.pt2").module()


each_way = pytest.mark.parametrize(
    "prepare",
    [
        lambda module, *_: module,
        lambda module, *_: torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True),
        reloaded,
    ],
    ids=["eager", "compiled", "exported"],
)
each_cache_type = pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn], ids=str)


def with_sinks(out, lse, sinks):
    return out * torch.sigmoid(lse - sinks.unsqueeze(1)).unsqueeze(-1)


def biased_inputs(device, dtype):
    learned = randn(4, 5, device=device, grad=True), randn(4, device=device, dtype=dtype, grad=True)
    return *qkv(device=device, dtype=dtype, grad=True), *learned, ~torch.eye(3, dtype=torch.bool, device=device)


def check_biased(out, inputs):
    *floating, visible = inputs
    q, k, v, bias, sinks = wide = widened(*floating)
    rows, keys = torch.arange(5).unsqueeze(1), torch.arange(7)
    mask = bias[:, (keys - rows).clamp(0, 4)].where(visible.cpu()[rows // 2, keys // 3], -torch.inf)
    expected = with_sinks(*plain_attention(q, k, v, mask), sinks)
    assert_within(out, expected, RESULT_BOUND[out.dtype])
    gradients = (torch.autograd.grad(y.square().sum(), x) for y, x in ((out, floating), (expected, wide)))
    for ours, theirs in zip(*gradients, strict=True):
        assert_within(ours, theirs, GRADIENT_BOUND[out.dtype])


@each_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_bias_and_sinks_are_learned(device, dtype, prepare, tmp_path):
    inputs = biased_inputs(device, dtype)
    check_biased(prepare(Biased(), inputs, tmp_path)(*inputs), inputs)


def test_autocast_takes_them_in_float32(device):
    inputs = biased_inputs(device, torch.float32)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        out = Biased()(*inputs)
    assert out.dtype == torch.bfloat16
    check_biased(out, inputs)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_sinks_may_be_a_list_or_lie_on_the_host(device, is_compiled):
    (q, k, v), sinks = qkv(device=device, grad=True), randn(4, grad=True)
    function = torch.compile(sk.attention, backend="aot_eager", fullgraph=True) if is_compiled else sk.attention
    *wide, wide_sinks = widened(q, k, v, sinks)
    dq, dsinks = torch.autograd.grad(with_sinks(*plain_attention(*wide), wide_sinks).sum(), (wide[0], wide_sinks))
    assert_within(*torch.autograd.grad(function(q, k, v, sinks=sinks.tolist()).sum(), q), dq, 1e-4)
    assert_within(*torch.autograd.grad(function(q, k, v, sinks=sinks).sum(), sinks), dsinks, 1e-4)


def test_the_explicit_backward_compiles(device):
    def step(q, k, v, bias, sinks, visible):
        options = {"mask": sk.BlockMask(visible, (2, 3)), "distance_bias": bias, "sinks": sinks}
        out, lse = sk.attention(q, k, v, return_lse=True, **options)
        found = sk.attention_backward(out, q, k, v, out, lse, wanted=("sinks", "distance_bias"), **options)
        return found.distance_bias, found.sinks

    inputs = [x.detach() for x in biased_inputs(device, torch.float32)]
    for pair in zip(torch.compile(step, backend="aot_eager", fullgraph=True)(*inputs), step(*inputs), strict=True):
        assert_within(*pair, 1e-5)


@pytest.mark.parametrize("way", ["compiled", "exported"])
def test_a_block_mask_may_be_a_programs_argument(way, tmp_path):
    class Masked(torch.nn.Module):
        def forward(self, q, mask):
            return sk.attention(q, q, q, mask=mask)

    q, lower = randn(1, 2, 6, 4), torch.ones(3, 3, dtype=torch.bool).tril()
    if way == "exported":
        torch.export.save(torch.export.export(Masked(), (q, sk.BlockMask(lower, [2, 2]))), tmp_path / "masked.pt2")
        program = torch.export.load(tmp_path / "masked.pt2").module()
    else:
        program = torch.compile(Masked(), backend="aot_eager", fullgraph=True)
    for mask in (sk.BlockMask(lower, (2, 2)), sk.BlockMask(lower.T.contiguous(), (2, 2))):
        assert torch.equal(program(q, mask), Masked()(q, mask))


def test_vmap_runs_over_block_masks():
    q, visible = randn(1, 2, 6, 4), randn(3, 3, 3) > 0
    found = torch.vmap(lambda mask: sk.attention(q, q, q, mask=mask))(sk.BlockMask(visible, 2))
    torch.testing.assert_close(found, torch.stack([sk.attention(q, q, q, mask=sk.BlockMask(x, 2)) for x in visible]))


def cached_inputs(device, stored):
    q, k, v = qkv(device=device)
    return q, (k * 9).to(stored), (v * 9).to(stored), randn(2, 2, 7, device=device) / 9


def check_cached(out, inputs):
    q, k, v, scales = (x.cpu().float().double() for x in inputs)
    expected = with_sinks(*plain_attention(q, k * scales.unsqueeze(-1), v / 4), torch.arange(4))
    assert_within(out, expected, RESULT_BOUND[out.dtype])


@each_way
@each_cache_type
def test_an_8_bit_cache(device, stored, prepare, tmp_path):
    inputs = cached_inputs(device, stored)
    check_cached(prepare(Cached(), inputs, tmp_path)(*inputs), inputs)


@each_cache_type
def test_autocast_leaves_the_cache_and_its_scales(device, stored):
    inputs = cached_inputs(device, stored)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        out = Cached()(*inputs)
    assert out.dtype == torch.bfloat16
    check_cached(out, inputs)


@each_cache_type
def test_an_8_bit_cache_has_no_derivatives(stored):
    q, k, v, scales = cached_inputs("cpu", stored)
    for inputs in ((q.clone().requires_grad_(), k, v, scales), (q, k, v, scales.clone().requires_grad_())):
        with pytest.raises(ValueError, match="attention: k has 8 bits with a tensor that needs a gradient"):
            Cached()(*inputs)
        with torch.no_grad():
            check_cached(Cached()(*inputs), inputs)
    with pytest.raises(NotImplementedError, match="attention: k has 8 bits"):
        torch.func.jvp(lambda q: sk.attention(q, k, v), (q,), (q,))


def test_flops_are_those_of_a_plain_call():
    for module, inputs in (
        (Biased(), biased_inputs("cpu", torch.float32)),
        (Cached(), cached_inputs("cpu", torch.int8)),
    ):
        with FlopCounterMode(display=False) as counter:
            module.forward(*inputs)
        assert counter.get_total_flops() == 2 * (2 * 4 * 5 * 7) * (8 + 8)
