"""seqkern.torch.scaled_dot_product_attention against PyTorch's in float64."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

import seqkern as sk
from seqkern.torch import scaled_dot_product_attention as ours
from support.tensors import assert_within, qkv, randn, widened

# The leading dimensions of query, key, value and mask, and enable_gqa.
LEADING = [
    ((), (), (), (), False),
    ((3,), (3,), (3,), (3,), False),
    ((3,), (), (1,), (), False),
    ((2, 3), (2, 3), (2, 3), (2, 1), False),
    ((2, 3), (1, 1), (2, 3), (3,), False),
    ((1, 1), (2, 3), (2, 3), (), False),
    ((2, 4), (2, 2), (2, 2), (1, 4), True),
    ((2, 6), (2, 2), (2, 3), (), True),
    ((2, 3, 4), (2, 1, 2), (1, 3, 2), (3, 1), True),
    ((2, 1, 3, 2), (1, 2), (1, 2), (1,), False),
]


@pytest.mark.parametrize(("q_dims", "k_dims", "v_dims", "mask_dims", "enable_gqa"), LEADING)
@pytest.mark.parametrize("form", ["causal", "boolean", "additive"])
def test_results_and_gradients(device, q_dims, k_dims, v_dims, mask_dims, enable_gqa, form):
    shapes = [(*q_dims, 5, 8), (*k_dims, 7, 8), (*v_dims, 7, 3), (*mask_dims, 5, 7)]
    inputs = [randn(*shape, device=device, grad=True, seed=seed) for seed, shape in enumerate(shapes)]

    def run(function, q, k, v, mask):
        masks = {"causal": None, "boolean": mask > -0.5, "additive": mask}
        out = function(q, k, v, masks[form], 0.0, form == "causal", scale=0.4, enable_gqa=enable_gqa)
        return out, *torch.autograd.grad(out.square().sum(), (q, k, v, mask) if form == "additive" else (q, k, v))

    found, expected = run(ours, *inputs), run(theirs, *widened(*inputs))
    assert_within(found[0], expected[0], 2e-5)
    for pair in zip(found[1:], expected[1:], strict=True):
        assert_within(*pair, 1e-4)


@pytest.mark.parametrize(("make_bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_a_causal_bias_as_the_mask(device, make_bias, diagonal):
    inputs = qkv(5, 7, device=device)
    expected = theirs(*widened(*inputs), torch.ones(5, 7).tril(diagonal).bool(), enable_gqa=True)
    assert_within(ours(*inputs, make_bias(5, 7), enable_gqa=True), expected, 2e-5)
    with pytest.raises(ValueError, match="lengths"):
        ours(*inputs, make_bias(5, 6), enable_gqa=True)
    with pytest.raises(ValueError, match="is_causal"):
        ours(*inputs, make_bias(5, 7), is_causal=True, enable_gqa=True)


def test_dropout_follows_the_generator(device):
    q, k, _ = qkv(64, 64, device=device)
    identity = torch.eye(64, device=device)

    def weights():
        return ours(q, k, identity.expand(2, 2, 64, 64), dropout_p=0.25, enable_gqa=True)

    torch.manual_seed(1)
    first, second = weights(), weights()
    torch.manual_seed(1)
    assert torch.equal(weights(), first)
    assert not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.015)


def test_it_compiles_with_dynamic_shapes(device):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    q, k = randn(2, 3, 4, 5, 8, device=device), randn(3, 1, 7, 8, device=device)
    assert torch.equal(compiled(q, k, k, is_causal=True), ours(q, k, k, is_causal=True))
    assert not torch.equal(compiled(q, k, k, dropout_p=0.5), compiled(q, k, k, dropout_p=0.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (qkv(), "enable_gqa=True"),
        ([randn(8)] * 3, "rank 2 or more"),
        ([*[randn(2, 3, 1, 4, 8)] * 3, randn(4, 1, 4, 4)], "attn_mask"),
    ],
)
def test_shapes_that_do_not_broadcast(arguments, message):
    with pytest.raises(ValueError, match=message):
        ours(*arguments)


def user_seeded(q, k, v, dropout_p):
    return sk.attention(q, k, v, dropout=sk.Dropout(dropout_p, torch.randint(2**62, (), device=q.device)))


@pytest.mark.parametrize(
    ("function", "budget", "backend"),
    [
        (ours, 0.99, "inductor"),
        *((ours, budget, "aot_eager_decomp_partition") for budget in (0, 0.01, 0.5, 1)),
        (user_seeded, 0.99, "aot_eager_decomp_partition"),
    ],
)
def test_a_compiled_backward_that_recomputes_keeps_the_forwards_dropout(device, function, budget, backend):
    q, k, v = (randn(1, 2, 16, 8, device=device, grad=True, seed=seed) for seed in range(3))
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(lambda q, k, v: function(q * 2, k, v, dropout_p=0.5), fullgraph=True, backend=backend)
        outs = compiled(q, k, v), compiled(q, k, v)
        assert not torch.equal(*outs)
        for out in outs:
            # The result is linear in v.
            (dv,) = torch.autograd.grad(out, v, out.detach())
            assert_within((dv * v).sum(), out.square().sum(), 1e-4)
