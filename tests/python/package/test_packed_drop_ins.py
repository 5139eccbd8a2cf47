"""seqkern.torch's varlen_attn and jagged attention, against each sequence alone in float64."""

import inspect
import itertools
import math

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention as their_attention

from seqkern.torch import scaled_dot_product_attention, varlen_attn
from support.tensors import GRADIENT_BOUND, RESULT_BOUND, assert_within, randn, widened

Q_STARTS, KV_STARTS = [0, 5, 5, 6, 26, 29], [0, 9, 11, 18, 33, 33]


def inputs(queries=29, keys=33, **keywords):
    shapes = [(queries, 4, 8), (keys, 2, 8), (keys, 2, 6)]
    return [randn(*shape, seed=seed, grad=True, **keywords) for seed, shape in enumerate(shapes)]


def alone(q, k, v, left=-1, right=-1, scale=8**-0.5, offset=None):
    """Takes and gives (tokens, heads, channels), and also gives lse as (tokens, heads)."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    distance = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q) if offset is None else offset)
    is_hidden = ((distance < -left) & (left >= 0)) | ((distance > right) & (right >= 0))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).exp().masked_fill(is_hidden, 0)
    sums = weights.sum(2, keepdim=True)
    return torch.einsum("hqk,khd->qhd", weights / sums.where(sums > 0, 1), v), sums[..., 0].log().T


def with_gradients(out, tensors):
    return out, *torch.autograd.grad(out, tensors, randn(*out.shape, seed=9).bfloat16().to(out))


def assert_all_within(found, expected):
    for index, pair in enumerate(zip(found, expected, strict=True)):
        assert_within(*pair, (GRADIENT_BOUND if index else RESULT_BOUND)[found[0].dtype])


def starts(device, *lists):
    return [torch.tensor(values, dtype=torch.int32, device=device) for values in lists]


def test_varlen_attn_has_pytorchs_signature():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (varlen_attn, varlen.varlen_attn))
    assert [(p.name, p.kind, p.default) for p in ours][: len(theirs)] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 4), (0, -1)])
@pytest.mark.parametrize(
    ("used", "kind"), [(None, torch.float32), ([4, 2, 0, 12, 0], torch.float32), (None, torch.bfloat16)]
)
def test_varlen_attn(device, window, used, kind):
    tensors = inputs(device=device, dtype=kind)
    options = {"scale": 0.3, "window_size": window, "enable_gqa": True, "return_aux": varlen.AuxRequest(lse=True)}
    options["seqused_k"] = used and starts(device, used)[0]
    out, lse = varlen_attn(*tensors, *starts(device, Q_STARTS, KV_STARTS), 20, 15, **options)

    q, k, v = wide = widened(*tensors)
    ends = [start + count for start, count in zip(KV_STARTS, used, strict=False)] if used else KV_STARTS[1:]
    spans = zip(itertools.pairwise(Q_STARTS), KV_STARTS, ends, strict=False)
    outs, lses = zip(*(alone(q[a:b], k[c:d], v[c:d], *window, 0.3) for (a, b), c, d in spans), strict=True)
    assert out.is_contiguous()
    assert_all_within(with_gradients(out, tensors), with_gradients(torch.cat(outs), wide))
    torch.testing.assert_close(lse.cpu().double(), torch.cat(lses).T, atol=RESULT_BOUND[kind], rtol=RESULT_BOUND[kind])


def test_rows_outside_the_sequences_are_zero(device):
    tensors = inputs(12, 12, device=device)
    out = varlen_attn(*tensors, *starts(device, [2, 6, 9]), None, 4, 4, window_size=(-1, 0), enable_gqa=True)
    wide = widened(*tensors)
    parts = [alone(*(x[a:b] for x in wide), right=0)[0] for a, b in [(2, 6), (6, 9)]]
    expected = torch.nn.functional.pad(torch.cat(parts), (0, 0, 0, 0, 2, 3))
    assert_all_within(with_gradients(out, tensors), with_gradients(expected, wide))


def test_varlen_attn_compiles_once_for_all_lengths(device):
    compiled = torch.compile(varlen_attn, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, bounds in enumerate([[0, 3, 9, 9, 20], [0, 1, 2, 5, 11, 12, 17]]):
        tensors = inputs(bounds[-1], bounds[-1], device=device)
        arguments = (*tensors, *starts(device, bounds, bounds), 11 + index, 11 + index)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            outs = [function(*arguments, window_size=(-1, 0), enable_gqa=True) for function in (compiled, varlen_attn)]
        assert_all_within(*(with_gradients(out, tensors) for out in outs))


def test_varlen_attn_on_pages(device):
    q, k, v = (x.detach() for x in inputs(9, 24, device=device))
    table, lengths = starts(device, [[4, 1, 5], [2, -1, -1]], [10, 3])
    options = {"window_size": (-1, 0), "enable_gqa": True, "seqused_k": lengths, "block_table": table}
    out = varlen_attn(q, *(x.unflatten(0, (6, 4)) for x in (k, v)), *starts(device, [0, 7, 9]), None, 7, 10, **options)
    q, k, v = widened(q, k, v)
    parts = [(q[:7], [16, 17, 18, 19, 4, 5, 6, 7, 20, 21]), (q[7:], [8, 9, 10])]
    expected = torch.cat([alone(queries, k[rows], v[rows], right=0)[0] for queries, rows in parts])
    assert_within(out, expected, RESULT_BOUND[out.dtype])


def test_one_split_gives_a_sequence_the_same_bits_in_any_batch(device):
    q, k, v = inputs(40, 3000, device=device)
    options = {"num_splits": 1, "enable_gqa": True}
    together = varlen_attn(q, k, v, *starts(device, [0, 1, 4, 40], [0, 2500, 2600, 3000]), 36, 2500, **options)
    apart = varlen_attn(q[:1], k[:2500], v[:2500], *starts(device, [0, 1], [0, 2500]), 1, 2500, **options)
    assert torch.equal(together[:1], apart)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("key", torch.zeros(3, 11, 2, 8)),
        ("num_splits", 2),
        ("enable_gqa", False),
        ("scale", 0.0),
        ("scale", math.nan),
        ("window_size", (1, 2, 3)),
        ("window_size", (-2, 0)),
        ("cu_seq_k", None),
        ("query", torch.zeros(1, 29, 4, 8)),
    ],
)
def test_varlen_attn_names_what_it_refuses(name, value):
    values = (*inputs(), *starts("cpu", Q_STARTS, KV_STARTS), 20, 15)
    arguments = dict(zip(inspect.signature(varlen_attn).parameters, values, strict=False))
    with pytest.raises(ValueError, match=f"^varlen_attn: .*{name}"):
        varlen_attn(**arguments | {"enable_gqa": True, name: value})


def nested(values, offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(
        values, *(x and torch.tensor(x).to(values.device) for x in (offsets, lengths))
    )


def spans(offsets, lengths):
    ends = offsets[1:] if lengths is None else map(sum, zip(offsets, lengths, strict=False))
    return list(map(slice, offsets, ends))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("q_lengths", [None, [3, 0, 1, 17, 2]])
@pytest.mark.parametrize("kv_lengths", [None, [9, 1, 4, 12, 0]])
def test_jagged(device, is_causal, q_lengths, kv_lengths):
    nestings = [(Q_STARTS, q_lengths), *[(KV_STARTS, kv_lengths)] * 2]
    tensors = inputs(device=device)
    for tensor, nesting in zip(tensors, nestings, strict=True):
        is_gap = torch.ones(len(tensor), dtype=torch.bool)
        for span in spans(*nesting):
            is_gap[span] = False
        tensor.data[is_gap] = math.nan
    query, key, value = (nested(x, *nesting).transpose(1, 2) for x, nesting in zip(tensors, nestings, strict=True))
    out = scaled_dot_product_attention(query, key, value, is_causal=is_causal, enable_gqa=True)
    assert out.shape == (*query.shape[:3], 6)

    q, k, v = wide = widened(*tensors)
    pairs = zip(spans(*nestings[0]), spans(*nestings[1]), strict=True)
    expected = torch.cat([alone(q[a], k[b], v[b], right=0 if is_causal else -1, offset=0)[0] for a, b in pairs])
    found = torch.cat([out.transpose(1, 2).values()[span] for span in spans(*nestings[0])])
    assert_all_within(with_gradients(found, tensors), with_gradients(expected, wide))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_layer_on_jagged_tensors_is_pytorchs(compiled):
    def layer(attend, x, weight):
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in (x @ w for w in weight))
        return x + attend(q, k, v, scale=0.2).transpose(1, 2).flatten(-2)

    ours = torch.compile(layer, fullgraph=True, backend="aot_eager", disable=not compiled)
    for lengths in ([3, 7, 2], [5, 2, 2, 9]):
        x = torch.nested.nested_tensor([randn(n, 16, seed=n) for n in lengths], layout=torch.jagged, requires_grad=True)
        weight = (randn(3, 16, 16) / 4).requires_grad_()
        runs = []
        for out in (ours(scaled_dot_product_attention, x, weight), layer(their_attention, x, weight)):
            assert out.to_padded_tensor(0).shape == (len(lengths), max(lengths), 16)
            values, dx, dweight = with_gradients(out.values(), (x, weight))
            runs.append((values, dx.values(), dweight))
        assert_all_within(*runs)


def test_jagged_tensors_without_heads_or_with_varying_counts_of_items(device):
    x = randn(9, 3, 5, 8, device=device)
    many = nested(x, [0, 2, 9])
    out = scaled_dot_product_attention(many, many, many, is_causal=True)
    assert out.shape == many.shape
    assert_within(out.values(), their_attention(*widened(x, x, x), is_causal=True), 2e-5)
    flat = nested(x[:, 0, 0], [0, 2, 9])
    for found, part in zip(scaled_dot_product_attention(flat, flat, flat).unbind(), flat.unbind(), strict=True):
        assert_within(found, their_attention(*widened(part, part, part)), 2e-5)


def test_jagged_dropout_follows_the_generator(device):
    x = nested(randn(29, 2, 8, device=device), Q_STARTS).transpose(1, 2)
    outs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(scaled_dot_product_attention(x, x, x, dropout_p=0.5).values())
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])


def test_jagged_inputs_that_do_not_fit_are_named():
    def make(offsets, heads=4):
        return nested(randn(9, heads, 8), offsets).transpose(1, 2)

    x = make([0, 2, 9])
    for arguments, message in [
        ((x, randn(2, 4, 5, 8), x), "key has layout"),
        ((x, x, make([0, 2, 4, 9])), "value has shape"),
        ((x, *[make([0, 2, 9], 2)] * 2), "enable_gqa"),
        ((x, x, x, torch.ones(9, 9)), "attn_mask"),
        ((x, x, make([0, 3, 9])), "value has other offsets"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            scaled_dot_product_attention(*arguments)
