"""Arguments that an operator cannot simply read where they lie, for each operator and each of its arrays."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import seqkern as sk

RNG = np.random.default_rng(0)


def real(*shape):
    return RNG.standard_normal(shape, np.float32)


def heads(*names):
    return {name: real(2, 2, 4, 4) for name in names}


def attention(*, p, seed, **arguments):
    return sk.attention(**arguments, causal=True, dropout=sk.Dropout(p, seed))


def softmax(*, w, **arguments):
    return sk.softmax(**arguments, post_ops=[sk.Binary("add", w), sk.Sum(2)])


def merge_attention(a, b, a_lse, b_lse):
    return sk.merge_attention([a, b], [a_lse, b_lse])[0]


LENGTHS, LABELS, ROLES = np.array([4, 3]), np.array([[0, 1], [1, 1]]), np.array([[1, 0, 1, 1], [1, 1, 1, 0]])
# By name: a function that returns one array, and its arrays, of which the first decides the kind of the result.
CALLS = {
    "attention": (
        attention,
        heads("q", "k", "v", "mask", "out")
        | {
            "scale": real(4),
            "kv_lengths": LENGTHS,
            "q_offset": LENGTHS - 3,
            "p": np.float32([0.3]),
            "seed": LENGTHS[:1],
        },
    ),
    "attention_backward": (
        lambda **arrays: sk.attention_backward(**arrays).k,
        heads("dout", "q", "k", "v", "out") | {"lse": real(2, 2, 4) + 5, "dlse": real(2, 2, 4), "kv_lengths": LENGTHS},
    ),
    "merge_attention": (merge_attention, heads("a", "b") | {"a_lse": real(2, 2, 4), "b_lse": real(2, 2, 4)}),
    "longformer": (
        lambda **arrays: sk.longformer_attention(**arrays, window=1),
        heads("q", "k", "v", "global_q", "global_k", "global_v", "out")
        | {"mask": ROLES, "is_global": ROLES[::-1].copy()},
    ),
    "softmax": (lambda **arrays: sk.softmax(**arrays), heads("x", "out") | {"logit_scale": real(1)}),
    "post_ops": (softmax, heads("x", "w", "out")),
    "softmax_backward": (sk.softmax_backward, heads("dy", "y", "out")),
    "matmul": (sk.matmul, heads("x", "y", "out") | {"scale": real(4)}),
    "matmul_backward": (lambda **arrays: sk.matmul_backward(**arrays).x, heads("dout", "x", "y") | {"scale": real(4)}),
    "ctc_loss": (
        sk.ctc_loss,
        {"logits": real(4, 2, 3), "labels": LABELS, "input_lengths": LENGTHS, "label_lengths": LENGTHS - 2},
    ),
    "ctc_align": (lambda **arrays: sk.ctc_align(**arrays)[1], {"logits": real(4, 2, 3), "labels": LABELS}),
    "ctc_decode": (
        lambda **arrays: sk.ctc_greedy_decode(**arrays)[0],
        {"logits": real(4, 2, 3), "input_lengths": LENGTHS},
    ),
}
DIFFERENTIABLE = {
    "attention": ["k", "v", "mask", "scale"],
    "merge_attention": ["b", "a_lse", "b_lse"],
    "longformer": ["k", "v", "global_q", "global_k", "global_v"],
    "softmax": ["logit_scale"],
    "matmul": ["y", "scale"],
}
each_call = pytest.mark.parametrize("name", CALLS)
each_differentiable = pytest.mark.parametrize("name", DIFFERENTIABLE)


def to_numpy(array):
    if isinstance(array, torch.Tensor):
        return array.detach().clone().cpu().numpy()
    return array.get() if hasattr(array, "get") else getattr(array, "array", array)


def assert_any_argument_may_be(name, usual, unusual, skipped=()):
    function, arrays = CALLS[name]
    expected = to_numpy(function(**{key: usual(array) for key, array in arrays.items()}))
    for chosen in (key for key in arrays if key not in skipped):
        arguments = {key: (unusual if key == chosen else usual)(array) for key, array in arrays.items()}
        found = function(**arguments)
        np.testing.assert_allclose(to_numpy(found), expected, rtol=1e-5, atol=1e-6, err_msg=chosen)
        if "out" in arrays and "dout" not in arrays:
            assert found is arguments["out"]
        elif chosen != next(iter(arrays)):
            assert isinstance(found, type(arguments[next(iter(arrays))]))


def shifted_bytes(array):
    return np.concatenate([np.zeros(1, np.uint8), array.reshape(-1).view(np.uint8)])


def misaligned(array):
    return shifted_bytes(array)[1:].view(array.dtype).reshape(array.shape)


def packed_field(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", "u1")])
    records["value"] = array
    return records["value"]


def misaligned_tensor(array):
    return torch.from_numpy(misaligned(array))


class MisalignedProducer:
    def __init__(self, array):
        self.array = misaligned(array)

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def lazily_negated(array):
    return torch._neg_view(torch.tensor(-array))


def in_flight(array):
    return AsyncCollectiveTensor(torch.tensor(array))


@each_call
@pytest.mark.parametrize("usual", [np.array, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("unusual", [misaligned, packed_field, misaligned_tensor, MisalignedProducer])
def test_misaligned_arrays_on_the_host(name, usual, unusual):
    assert_any_argument_may_be(name, usual, unusual)


@each_call
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_misaligned_arrays_on_a_gpu(cuda, name, library):
    cupy = pytest.importorskip("cupy")
    convert = torch.from_dlpack if library == "torch" else lambda array: array

    def unusual(array):
        return convert(cupy.ndarray(array.shape, array.dtype, cupy.asarray(shifted_bytes(array)).data + 1))

    function, arrays = CALLS[name]
    expected = function(**{key: array.copy() for key, array in arrays.items()})
    found = function(**{key: unusual(array) for key, array in arrays.items()})
    found = cupy.from_dlpack(found)
    as_bytes = cupy.ndarray((*found.shape, 4), "u1", found.data, (*found.strides, 1))
    np.testing.assert_allclose(as_bytes.get().view(expected.dtype)[..., 0], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["post_ops", "matmul"])
def test_misaligned_pyopencl_arrays(name):
    if "opencl" not in sk.backends():
        pytest.skip("the OpenCL back end is not usable here")
    cl, cl_array = pytest.importorskip("pyopencl"), pytest.importorskip("pyopencl.array")
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))

    def unusual(array):
        memory = cl_array.to_device(queue, shifted_bytes(array)).data
        return cl_array.Array(queue, array.shape, array.dtype, data=memory, offset=1)

    assert_any_argument_may_be(name, lambda array: cl_array.to_device(queue, array), unusual)


def test_misaligned_bfloat16():
    x = real(3, 5).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(sk.softmax(misaligned(x)), sk.softmax(x))


def test_a_misaligned_out_is_untouched_by_an_error():
    out = misaligned(np.ones((2, 3), np.float32))
    with pytest.raises(ValueError, match="out has shape"):
        sk.softmax(real(2, 4), out=out)
    assert (out == 1).all()


@each_call
@pytest.mark.parametrize("usual", [np.array, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("unusual", [lazily_negated, in_flight])
def test_tensors_whose_memory_is_not_their_value(name, usual, unusual):
    first = next(iter(CALLS[name][1]))
    # The dispatcher's results are tensors, so it takes no NumPy array as `out`.
    assert_any_argument_may_be(name, usual, unusual, skipped=[first] if usual is np.array else [])


def gradient_of(name, chosen, convert, change=lambda _: None):
    """Only the chosen argument is a parameter. `change` may spoil each of the others before the backward."""
    function, arrays = CALLS[name]
    arguments = {key: convert(array) for key, array in arrays.items() if key not in ("out", chosen)}
    parameter = torch.nn.Parameter(torch.tensor(arrays[chosen]))
    total = function(**arguments, **{chosen: parameter}).square().sum()
    for array in arguments.values():
        change(array)
    return torch.autograd.grad(total, parameter)[0]


@each_differentiable
@pytest.mark.parametrize("convert", [np.array, packed_field, misaligned_tensor])
def test_a_parameter_among_other_arrays_gets_the_gradient_of_the_forwards_values(name, convert):
    change = (lambda _: None) if convert is misaligned_tensor else lambda array: array.fill(0)
    for chosen in DIFFERENTIABLE[name]:
        torch.testing.assert_close(gradient_of(name, chosen, convert, change), gradient_of(name, chosen, torch.tensor))


def test_a_cupy_operand_may_change_before_the_backward(cuda):
    cupy = pytest.importorskip("cupy")
    x, y = torch.tensor(real(3, 4), device="cuda", requires_grad=True), real(4, 5)
    with cupy.cuda.Stream(non_blocking=True):
        operand = cupy.asarray(y)
        total = sk.matmul(x, operand).sum()
        operand.fill(0)
    cupy.cuda.runtime.deviceSynchronize()
    np.testing.assert_allclose(to_numpy(torch.autograd.grad(total, x)[0]), np.ones((3, 5)) @ y.T, atol=1e-5)


def test_a_broadcast_mask_is_not_expanded_for_the_backward():
    q, saved = torch.zeros(1, 1, 64, 2, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        sk.attention(q, q, q, mask=np.broadcast_to(real(64), (1, 1, 64, 64)))
    assert max(tensor.untyped_storage().nbytes() for tensor in saved) == 64 * 2 * 4


@each_differentiable
def test_a_parameter_without_a_gradient_leaves_the_result_to_numpy(name):
    function, arrays = CALLS[name]
    arguments = {key: array for key, array in arrays.items() if key != "out"}
    parameters = {key: torch.nn.Parameter(torch.tensor(arrays[key])) for key in DIFFERENTIABLE[name]}
    with torch.no_grad():
        found = function(**arguments | parameters)
    assert isinstance(found, np.ndarray)
    np.testing.assert_array_equal(found, function(**arguments))


@pytest.mark.parametrize("name", ["attention", "longformer", "post_ops", "softmax_backward", "matmul"])
def test_autograd_hears_of_a_write_from_a_call_on_numpy_arrays(name):
    function, arrays = CALLS[name]
    out, weight = torch.tensor(arrays["out"]), torch.ones((), requires_grad=True)
    total = (out * weight).sum()
    function(**arrays | {"out": out})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@each_differentiable
def test_a_gradient_of_lazy_zeros(name):
    function, arrays = CALLS[name]
    tensors = {key: torch.tensor(array) for key, array in arrays.items() if key != "out"}
    first = next(iter(tensors.values())).requires_grad_()
    for extend in (lambda result: result, lambda result: torch.cat([torch.ones_like(result), result])):
        (gradient,) = torch.autograd.grad(torch.sgn(extend(function(**tensors))).sum(), first)
        assert not gradient.any()


JUNK = [5, None, "xyz", [None], [[1]], np.array(1), np.ones(3), [np.ones(3)], torch.ones(()), [torch.ones(3)], {1: 2}]


@pytest.mark.parametrize(
    "make",
    [np.array, torch.tensor, lambda x: torch.tensor(x, requires_grad=True), lazily_negated],
    ids=["numpy", "direct", "recorded", "dispatched"],
)
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, junk: sk.softmax(x, post_ops=junk), "softmax: (post_ops|a post-op) is of type"),
        (lambda x, junk: sk.softmax(x, dropout=1 if junk is None else junk), "softmax: dropout is of type"),
        (lambda x, junk: sk.attention(x, x, x, dropout=1 if junk is None else junk), "attention: dropout is of type"),
        (lambda x, junk: sk.matmul_backward(x, x, x, wanted=junk), "matmul_backward: wanted "),
        (lambda x, junk: sk.merge_attention([x], junk), "merge_attention: .*lse"),
    ],
    ids=["post_ops", "softmax_dropout", "dropout", "wanted", "lses"],
)
def test_junk_is_named(make, call, message):
    for junk in JUNK:
        with pytest.raises((TypeError, ValueError), match="^" + message):
            call(make(real(2, 2, 4, 4)), junk)
