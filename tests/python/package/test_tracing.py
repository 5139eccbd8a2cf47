"""The registered operators: torch.compile, torch.export, and tensors that have no plain memory."""

import numpy as np
import pytest
import torch

import seqkern as sk
import seqkern.torch
from seqkern._tables import ATTENTION
from seqkern._torch.attention import OPERATOR
from support.tensors import assert_within, qkv, randn


def token_major(tensor):
    return tensor.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_(tensor.requires_grad)


def flatten(options):
    return OPERATOR.forward_op.flatten(None, None, None, options)[3:]


def all_options(device, grad):
    mask, scale = randn(1, 4, 5, 7, device=device, grad=grad), randn(8, device=device, grad=grad)
    dropout = sk.Dropout(0.25, torch.tensor(3, device=device), 1)
    band = {"causal": True, "window": (3, None), "q_offset": 2, "kv_lengths": torch.tensor([7, 6], device=device)}
    return flatten(ATTENTION.make(mask=mask, scale=scale, softcap=5.0, dropout=dropout, **band))


def test_opcheck_attention(device):
    q, k, v = qkv(device=device, grad=True)
    torch.library.opcheck(torch.ops.seqkern.attention, (token_major(q), k, v, *all_options(device, True)))


def test_opcheck_attention_backward(device):
    q, k, v = map(token_major, qkv(device=device))
    options = all_options(device, False)
    out, lse = torch.ops.seqkern.attention(q, k, v, *options)
    arguments = ([True, False, True, True], True, q, q, k, v, out, lse, lse, *options)
    torch.library.opcheck(torch.ops.seqkern.attention_backward, arguments)


def test_opcheck_merge_attention(device):
    outs = [token_major(randn(2, 3, 4, 5, device=device, grad=True, seed=seed)) for seed in range(2)]
    lses = [randn(2, 3, 4, device=device, grad=True, seed=seed) for seed in range(2)]
    torch.library.opcheck(torch.ops.seqkern.merge_attention, (outs, lses, None))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 2, 1, 0)])
@pytest.mark.parametrize("sizes", [(2, 4, 3, 8), (1, 4, 1, 8), (2, 1, 3, 1), (2, 4, 0, 8)])
def test_meta_tensors_get_the_real_strides(order, sizes):
    q = torch.empty_permuted(sizes, order).zero_()
    v = torch.zeros(sizes[0], 1, 2, 5)
    k = torch.zeros(sizes[0], 1, 2, sizes[3])
    for query in (q, q[:1].expand(sizes)):
        meta = torch.empty_strided(query.shape, query.stride(), device="meta")
        real, fake = sk.attention(query, k, v), sk.attention(meta, k.to("meta"), v.to("meta"))
        assert (fake.shape, fake.stride()) == (real.shape, real.stride())


def split_attention(q, k, v, bias, scale):
    options = {"scale": scale, "softcap": 9.0, "return_lse": True}
    first = sk.attention(q, k[:, :, :3], v[:, :, :3], mask=bias, kv_lengths=[3, 2], **options)
    rest = sk.attention(q, k[:, :, 3:], v[:, :, 3:], window=(q.size(2), 1), dropout=sk.Dropout(0.2, 7), **options)
    out, lse = sk.merge_attention((first[0], rest[0]), (first[1], rest[1]))
    return out * lse.unsqueeze(-1)


def test_one_compiled_graph_serves_all_lengths(device):
    compiled = torch.compile(split_attention, fullgraph=True, dynamic=True)
    for stance, queries, keys in [("default", 5, 9), ("fail_on_recompile", 11, 17)]:
        inputs = [*map(token_major, qkv(queries, keys, device=device, grad=True))]
        inputs += [randn(queries, 3, device=device, grad=True), randn(8, device=device, grad=True)]
        with torch.compiler.set_stance(stance):
            found = compiled(*inputs)
        expected = split_attention(*inputs)
        assert_within(found, expected, 2e-5)
        for pair in zip(*(torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected)), strict=True):
            assert_within(*pair, 1e-4)


def test_compiled_autocast_out_and_explicit_backward(device):
    def function(q, k, v, out):
        _, lse = sk.attention(q, k, v, out=out, return_lse=True)
        with torch.autocast(device, torch.bfloat16):
            narrow = sk.attention(q, k, v)
        return narrow, sk.attention_backward(q, q, k, v, out, lse, wanted=["k"]).k, out

    inputs = qkv(device=device)
    found = torch.compile(function, fullgraph=True, backend="aot_eager")(*inputs, torch.zeros_like(inputs[0]))
    torch.testing.assert_close(found, function(*inputs, torch.zeros_like(inputs[0])))


def test_compiling_with_numpy_arguments():
    lengths = np.array([6, 3])

    def function(q, k, v):
        return sk.attention(q, k, v, scale=1 / np.sqrt(3), kv_lengths=lengths)

    assert_within(torch.compile(function, fullgraph=True, backend="aot_eager")(*qkv()), function(*qkv()), 1e-6)


def test_compiled_queries_at_the_end_of_a_cache(device):
    def function(q, k, v, lengths, q_offset):
        return sk.attention(q, k, v, causal=True, kv_lengths=lengths, q_offset=q_offset)

    inputs, lengths = qkv(device=device, grad=True), torch.tensor([6, 5], device=device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    outs = [compiled(*inputs, lengths, "last"), function(*inputs, lengths, "last"), function(*inputs, lengths, [1, 0])]
    *found, expected = [(out, *torch.autograd.grad(out.square().sum(), inputs)) for out in outs]
    torch.testing.assert_close(found, [expected] * 2)
    with pytest.raises(ValueError, match='q_offset="last"'):
        compiled(*inputs, lengths, None)


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return sk.attention(q, k, v, causal=True)

    tokens = {2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Layer(), tuple(qkv()), dynamic_shapes=(tokens, tokens, tokens))
    assert torch.equal(program.module()(*qkv(9, 12)), Layer()(*qkv(9, 12)))


def test_a_lazily_negated_tensor_keeps_its_sign():
    q, k, v = qkv()
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert_within(sk.attention(q, k, negated), -sk.attention(q, k, v), 1e-6)


def test_a_subclass_sees_the_operator():
    class Tagged(torch.Tensor):
        pass

    q, k, v = qkv()
    out = sk.attention(q, k.as_subclass(Tagged), v)
    assert type(out) is Tagged
    assert torch.equal(out, sk.attention(q, k, v))


def test_a_default_device_changes_neither_results_nor_errors():
    q, k, v = qkv(grad=True)
    expected = torch.autograd.grad(sk.attention(q, k, v, kv_lengths=[6, 3]).sum(), q)[0]
    with torch.device("meta"):
        assert torch.equal(torch.autograd.grad(sk.attention(q, k, v, kv_lengths=[6, 3]).sum(), q)[0], expected)
        with pytest.raises(TypeError, match="dropout is of type float"):
            sk.attention(q, k, v, dropout=0.1)


def test_vmap():
    q, k, v = qkv()
    found = torch.vmap(lambda query: sk.attention(query, k, v))(torch.stack([q, -q]))
    assert torch.equal(found[1], sk.attention(-q, k, v))
