"""Packed sequences under PyTorch's compiler and exporter."""

import pytest

import seqkern as sk

torch = pytest.importorskip("torch")


class Packed(torch.nn.Module):
    def forward(self, qkv, starts):
        return sk.attention(*qkv, causal=True, q_starts=starts)


def one_by_one(qkv, starts):
    parts = qkv.split(starts.diff().tolist(), dim=3)
    return torch.cat([torch.nn.functional.scaled_dot_product_attention(*part, is_causal=True) for part in parts], 2)


def batch(*starts, device="cpu"):
    generator = torch.Generator().manual_seed(len(starts))
    qkv = torch.randn(3, 1, 2, starts[-1], 16, generator=generator)
    return qkv.to(device).requires_grad_(), torch.tensor(starts, device=device)


def test_one_compiled_graph_serves_any_lengths(device):
    compiled = torch.compile(Packed(), fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*batch(0, 9, 20, 33, 50, device=device))
    for qkv, starts in (batch(0, 5, 40, 41, 70, device=device), batch(0, 1, 2, 30, 31, 64, 90, device=device)):
        with torch.compiler.set_stance("fail_on_recompile"):
            found = compiled(qkv, starts)
        expected = one_by_one(qkv, starts)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), qkv) for out in (found, expected)))


def test_an_exported_program_takes_new_starts():
    program = torch.export.export(Packed(), batch(0, 10, 50)).module()
    torch.testing.assert_close(program(*batch(0, 47, 50)), one_by_one(*batch(0, 47, 50)))


def test_tokens_of_no_sequence_do_not_reach_the_gradient_of_the_scale():
    qkv, starts = batch(0, 9, 30)
    padded = torch.nn.functional.pad(qkv, (0, 0, 0, 3), value=torch.nan)
    scale = torch.full((16,), 0.25, requires_grad=True)
    outs = (sk.attention(*tokens, scale=scale, q_starts=starts) for tokens in (padded, qkv))
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), scale) for out in outs))
