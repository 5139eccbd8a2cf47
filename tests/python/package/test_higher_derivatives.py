"""Forward mode and second derivatives, against central differences of the float64 references."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import seqkern as sk
from seqkern._options import Kind, Option, Table
from seqkern._torch.arguments import named
from support import attention_generator, longformer_generator, packed
from support.accuracy import F32, F64, GRADIENT_TOLERANCE, assert_close
from support.attention_problem import Problem, as_tensor, random_qkv
from support.tensors import GRADIENT_BOUND, LargestTensor, assert_within, plain_attention, qkv, randn, widened

STEP = 1e-5  # Leaves an error of about its square.
DRAWS = {
    "attention": partial(attention_generator.random_problem, "small"),
    "packed": partial(packed.random_packed_problem, "crossed"),
    "longformer": partial(longformer_generator.random_problem, "small"),
}


@pytest.fixture
def small_pieces(monkeypatch):
    for module in ("attention", "longformer"):
        monkeypatch.setattr(f"seqkern._torch.formulas.{module}.rows_in_a_piece", lambda *_: 13)


def by_differences(problem, directions):
    """Gives the change of out, lse and the gradients."""

    def at(step):
        moved = {name: x.astype(F64) + step * directions[name] for name, x in problem.differentiable.items()}
        reference = problem.reference(**problem.options | moved)
        lse = np.where(np.isneginf(reference.lse), 0, reference.lse)
        return {"out": reference.out, "lse": lse} | reference.gradients(problem.dout, problem.dlse)

    after, before = at(STEP), at(-STEP)
    return {name: (after[name] - before[name]) / (2 * STEP) for name in after}


@pytest.mark.parametrize(
    ("family", "seed"), [(name, seed) for name in DRAWS for seed in range(3 if name == "packed" else 12)]
)
@pytest.mark.usefixtures("small_pieces")
def test_random_problems(device, family, seed):
    check_derivatives(device, family, DRAWS[family](seed, (F32,)), np.random.default_rng(seed))


@pytest.mark.parametrize("family", ["attention", "packed"])
@pytest.mark.usefixtures("small_pieces")
def test_biases_and_sinks_where_the_first_queries_see_nothing(device, family):
    rng = np.random.default_rng(0)
    options = {"causal": True, "with_dlse": True, "sinks": np.array([1, -np.inf], F32)}
    options["distance_bias"] = attention_generator.random_mask(rng, (2, 9), F32)
    if family == "packed":
        arrays = random_qkv(F32, batch=1, queries=40, keys=20, channels=4)
        problem = packed.PackedProblem(*arrays, q_starts=[1, 4, 38], kv_starts=[0, 0, 19], **options)
    else:
        blocks = sk.BlockMask(rng.random((2, 1, 6, 4)) < 0.7, (7, 5))
        problem = Problem(*random_qkv(F32, queries=40, keys=20, channels=4), mask=blocks, **options)
    check_derivatives(device, family, problem, rng)


def check_derivatives(device, family, problem, rng):
    directions = {name: rng.standard_normal(x.shape).astype(F32) for name, x in problem.differentiable.items()}
    expected = by_differences(problem, {name: x.astype(F64) for name, x in directions.items()})
    inputs, directions = (
        {n: as_tensor(x).to(device) for n, x in xs.items()} for xs in (problem.differentiable, directions)
    )
    options = dict(problem.options)
    if isinstance(blocks := options.get("mask"), sk.BlockMask):
        options["mask"] = sk.BlockMask(torch.tensor(blocks.visible.copy(), device=device), blocks.size)
    elif family == "attention" and "mask" in options:
        options["mask"] = torch.tensor(options["mask"].copy(), device=device)
    seeds = [as_tensor(x).to(device) for x in (problem.dout, problem.dlse) if x is not None]

    def function(inputs):
        return problem.operators[0](**options | inputs, return_lse=True)

    def check(found):
        for name, tensor in found.items():
            assert_close(name, tensor.cpu().numpy(), expected[name], GRADIENT_TOLERANCE[F32])

    check(dict(zip(("out", "lse"), func.jvp(function, (inputs,), (directions,))[1], strict=True)))
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]
    gradients = torch.autograd.grad(function(inputs)[: len(seeds)], leaves, seeds, create_graph=True)
    check(dict(zip(inputs, torch.autograd.grad(gradients, leaves, list(directions.values())), strict=True)))


def attention(x, w):
    return sk.attention(x, x.sin(), x * w, scale=w, causal=True)


def plain(x, w):
    return plain_attention(x, x.sin(), x * w, scale=w, causal=True)[0]


PAIRS = {
    "attention": (attention, plain),
    "one tensor thrice": (lambda x, _: sk.attention(x, x, x), lambda x, _: plain_attention(x, x, x)[0]),
    "longformer": (
        lambda x, w: sk.longformer_attention(x, x, x * w, window=2, is_global=[[0, 1, 0]]),
        lambda x, w: plain_attention(x, x, x * w)[0],
    ),
    "softmax": (lambda x, w: sk.softmax(x * w, 2), lambda x, w: (x * w).softmax(2)),
    "matmul": (lambda x, w: sk.matmul(x, x.sin(), trans_x=True, scale=w), lambda x, w: x.mT @ x.sin() * w),
    "merge": (
        lambda x, w: sk.merge_attention([x, x * w], [x[..., 0], x[..., 1]])[0],
        lambda x, w: torch.lerp(x * w, x, (x[..., :1] - x[..., 1:]).sigmoid()),
    ),
}


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev], ids=["forward", "reverse"])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev], ids=["forward", "reverse"])
@pytest.mark.parametrize("name", PAIRS)
def test_hessians_in_each_order_of_modes(device, name, outer, inner):
    """One scale is 0, where attention's first derivative takes a detour."""

    def hessian(function, point):
        return outer(inner(lambda flat: function(flat[:12].view(1, 2, 3, 2), flat[12:]).square().sum()))(point)

    point = torch.cat([randn(12), torch.tensor([0.7, 0.0])])
    ours, theirs = PAIRS[name]
    assert_within(hessian(ours, point.to(device)), hessian(theirs, point.double()), 1e-4)


@pytest.mark.parametrize("mode", [func.jacfwd, func.jacrev], ids=["forward", "reverse"])
def test_a_third_derivative(mode):
    x, w = randn(1, 1, 3, 2, dtype=torch.float64), randn(2, dtype=torch.float64)
    found, expected = (mode(mode(mode(lambda w, f=f: f(x, w).square().sum())))(w) for f in (attention, plain))
    assert_within(found, expected, 1e-11)


@pytest.mark.parametrize(
    "options", [{}, {"log": True, "axis": 0}, {"inf_as_zero": True, "dropout": sk.Dropout(0.3, -5, 2**40)}], ids=str
)
def test_softmax_with_its_scales_and_a_mask(options):
    hidden = torch.tensor([[False, True, False], [False] * 3, [options.get("inf_as_zero", False)] * 3])

    def function(x, logit_scale, src_scale, dst_scale):
        scales = {"logit_scale": logit_scale, "src_scale": src_scale, "dst_scale": dst_scale}
        return sk.softmax(x.masked_fill(hidden, -torch.inf), **scales, **options).masked_fill(hidden, 0)

    inputs = [randn(3, 3, dtype=torch.float64, grad=True)]
    inputs += [torch.tensor(scale, dtype=torch.float64, requires_grad=True) for scale in (0.7, [-1.5], 2.0)]
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_dual_tensors_in_16_bits_keep_the_kernels_result_and_backward(device, dtype):
    q, k, v = qkv(device=device, dtype=dtype, grad=True)
    direction = randn(*q.shape, device=device, dtype=dtype)

    def by_exponentials(q, k, v):  # PyTorch cannot differentiate its softmax's tangent.
        terms = (q @ k.repeat_interleave(2, 1).mT / 8**0.5).exp()
        return terms @ v.repeat_interleave(2, 1) / terms.sum(-1, keepdim=True)

    def run(function, q, k, v):
        with forward_ad.dual_level():
            out, tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(q, direction.to(q)), k, v))
        return out, tangent, *torch.autograd.grad((out * tangent).sum(), (q, k, v))

    found, expected = run(sk.attention, q, k, v), run(by_exponentials, *widened(q, k, v))
    assert torch.equal(found[0], sk.attention(q, k, v))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        assert_within(ours, theirs, GRADIENT_BOUND[dtype])


def test_a_gradient_penalty_in_16_bits(device):
    def penalised(function, inputs):
        gradients = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    inputs = qkv(device=device, dtype=torch.bfloat16, grad=True)
    expected = penalised(lambda *x: plain_attention(*x)[0], widened(*inputs))
    for pair in zip(penalised(sk.attention, inputs), expected, strict=True):
        assert_within(*pair, GRADIENT_BOUND[torch.bfloat16])


@pytest.mark.parametrize(
    "operator", [sk.attention, partial(sk.longformer_attention, window=10**6)], ids=["dense", "band"]
)
@pytest.mark.usefixtures("small_pieces")
def test_no_derivative_makes_or_saves_all_scores(operator):
    x = randn(1, 1, 130, 2, grad=True)
    with LargestTensor() as largest:
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x))
            tangent = forward_ad.unpack_dual(operator(dual, dual, dual)).tangent
        (dx,) = torch.autograd.grad(operator(x, x, x).square().sum(), x, create_graph=True)
        (dx + tangent).square().sum().backward(retain_graph=True)
    assert largest.elements == 13 * 130
    assert {saved.shape for saved in tangent.grad_fn.saved_tensors if saved is not None} == {x.shape}


def exported(function, *example):
    module = torch.nn.Module()
    module.forward = function
    return torch.export.export(module, example).module()


def by_duals(function, x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()), w)).tangent


TRANSFORMS = {
    "duals": by_duals,
    "duals that need gradients": lambda f, x, w: by_duals(f, x.clone().requires_grad_(), w),
    "duals under vmap": lambda f, x, w: by_duals(func.vmap(f, (0, None)), torch.stack([x, -x]), w),
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.cos()))[1],
    "grad": lambda f, x, w: func.grad(lambda x: f(x, w).square().sum())(x),
    "hessian": lambda f, x, w: func.hessian(lambda w: f(x, w).square().sum())(w),
}


@pytest.mark.parametrize("name", PAIRS)
def test_an_exported_program_has_every_derivative(device, name):
    (ours, theirs), x, w = PAIRS[name], randn(1, 2, 3, 2), randn(2)
    inputs = x.to(device), w.to(device)
    program = exported(ours, *inputs)
    for transform in TRANSFORMS.values():
        assert_within(transform(program, *inputs), transform(theirs, x.double(), w.double()), 1e-4)


@pytest.mark.parametrize("transform", ["duals", "jvp"])
@pytest.mark.parametrize("is_exported", [False, True], ids=["function", "program"])
def test_compiled_code_keeps_its_tangent(transform, is_exported):
    x, w = randn(1, 2, 3, 2), randn(2)
    function = exported(attention, x, w) if is_exported else attention
    torch.compiler.reset()
    found = torch.compile(TRANSFORMS[transform], backend="aot_eager")(function, x, w)
    assert_within(found, TRANSFORMS[transform](plain, x, w), 1e-5)


def test_forward_mode_is_not_exported():
    with pytest.raises(NotImplementedError, match="attention: forward mode is on"):
        exported(lambda x, w: by_duals(attention, x, w), randn(1, 2, 3, 2), randn(2))


@pytest.mark.parametrize("transform", ["duals", "jvp"])
@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("linear_cross_entropy: an input has", lambda x, w: sk.linear_cross_entropy(x[0, 0], w, [0, 1, 1])),
        ("ctc_loss: an input has", lambda x, _: sk.ctc_loss(x[0], [[0]] * 3)),
        ("attention: pages is given", lambda x, _: sk.attention(x, x, x, pages=[[0]], kv_lengths=[3])),
    ],
)
def test_an_exported_program_refuses_a_tangent_that_it_cannot_give(transform, message, function):
    x, w = randn(1, 2, 3, 2), randn(2, 2)
    with pytest.raises(NotImplementedError, match=message):
        TRANSFORMS[transform](exported(function, x, w), x, w)


def test_what_has_no_formula_is_refused_by_name():
    x = randn(2, 1, 4)
    with pytest.raises(NotImplementedError, match="softmax: blocked is given"):
        func.jvp(partial(sk.softmax, blocked=sk.Blocked((2, 3), [(1, 4)])), (x,), (x,))
    with pytest.raises(NotImplementedError, match="softmax_post_ops: an input has a forward-mode tangent"):
        func.jvp(partial(sk.softmax, post_ops=[sk.Eltwise("tanh")]), (x,), (x,))
    with pytest.raises(RuntimeError, match="Functionalize"):
        func.jvp(func.functionalize(sk.softmax), (x,), (x,))
    q = x[None]
    with pytest.raises(NotImplementedError, match="attention_backward: an input has a forward-mode tangent"):
        func.jvp(lambda q: sk.attention_backward(q, q, q, q, q, q[..., 0]).q, (q,), (q,))


@pytest.mark.parametrize(("kind", "value"), [(Kind.ARRAY, torch.zeros(2)), (Kind.FLAG, True), (Kind.REAL, 0.0)])
def test_an_option_that_a_table_gains_is_refused_until_it_is_known(kind, value):
    table = Table("grown", Option("log", Kind.FLAG), added=[Option("new", kind)])
    assert named(table, (True, None), ["log"], "ONNX")["log"]
    with pytest.raises(NotImplementedError, match="grown: new is given, expected none for ONNX"):
        named(table, (True, value), ["log"], "ONNX")
