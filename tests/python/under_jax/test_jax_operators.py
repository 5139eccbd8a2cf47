"""Each operator under jit, grad and vmap. Gradients are checked against differences of its float64 results."""

import jax
import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F8, F16, F32, F64, GRADIENT_TOLERANCE, I8, RESULT_TOLERANCE, assert_close, normal
from support.attention_reference import Attention

rng = np.random.default_rng(0)


def arrays(*shapes):
    return [normal(rng, shape, F32) for shape in shapes]


def ints(values):
    return np.array(values, np.int32)


def merged(q, k, v):
    halves = [
        sk.attention(q, k[:, :, n : n + 4], v[:, :, n : n + 4], causal=True, q_offset=-n, return_lse=True)
        for n in (0, 4)
    ]
    return sk.merge_attention(*zip(*halves, strict=True))


QKV = arrays((2, 4, 7, 8), (2, 2, 9, 8), (2, 2, 9, 16))
TOKENS = arrays(*[(2, 2, 11, 8)] * 5)
LOGITS, LABELS = *arrays((9, 2, 5)), ints([[0, 1, 1], [2, 3, -1]])
LOSS = [*arrays((2, 5, 8), (13, 8), (13,)), ints([[0, 12, -100, 3, 3], [5, 6, 7, -100, 1]])]
IS_GLOBAL, PADDING = np.arange(22).reshape(2, 11) % 5 == 0, np.arange(22).reshape(2, 11) < 19

# A function and its arrays. Every floating one gets a gradient.
CASES = {
    "attention": (
        lambda q, k, v, mask, lengths: sk.attention(
            q, k, v, mask=mask, kv_lengths=lengths, q_offset="last", window=(4, 1), softcap=3.0, return_lse=True
        ),
        [*QKV, *arrays((2, 1, 7, 9)), ints([9, 8])],
    ),
    "attention, shared keys and dropout": (
        lambda q, k, v, seed: sk.attention(q, k, v, kv_lengths=[9, 5], dropout=sk.Dropout(0.3, seed + 0, 2**40)),
        [QKV[0], QKV[1][:1], QKV[2][:1], ints(-5)],
    ),
    "attention, channel scales": (
        lambda q, k, v, scale: sk.attention(q, k, v, scale=scale),
        [*QKV, np.array([0, 1e-30, -0.01, 0.3, 1, 0.2, 0.1, -0.4], F32)],
    ),
    "attention, only lse and one scale": (
        lambda q, k, scale: sk.attention(q, k, k, scale=scale, return_lse=True)[1],
        [*QKV[:2], np.array(0.3, F32)],
    ),
    "attention, blocks, a bias and sinks": (
        lambda q, k, v, visible, bias, sinks: sk.attention(
            q, k, v, mask=sk.BlockMask(visible, (4, 3)), distance_bias=bias, sinks=sinks, return_lse=True
        ),
        [
            *QKV,
            np.arange(12).reshape(2, 1, 2, 3) % 4 > 0,
            np.linspace(-1, 1, 20, dtype=F32).reshape(4, 5),
            np.arange(4, dtype=F32),
        ],
    ),
    "merge": (merged, QKV),
    "longformer": (
        lambda q, k, v, gq, gk, is_global, mask: sk.longformer_attention(
            q, k, v, window=2, global_q=gq, global_k=gk, is_global=is_global, mask=mask
        ),
        [*TOKENS, IS_GLOBAL, PADDING],
    ),
    "softmax": (lambda x: (sk.softmax(x, 0), sk.log_softmax(x[0, 0], logit_scale=0.5)), [LOGITS]),
    "softmax, scales and dropout": (
        lambda x, a, b, c: sk.softmax(
            x, 1, logit_scale=a, src_scale=b, dst_scale=c, dropout=sk.Dropout(0.3, 2**63 + 1)
        ),
        [LOGITS, np.array(-0.7, F32), np.array([2], F32), np.array(3, F32)],
    ),
    "softmax, blocked": (lambda x: sk.softmax(x, 1, blocked=sk.Blocked([9, 8], [[1, 5]])), [LOGITS]),
    "matmul": (
        lambda x, y, scale, bias: sk.matmul(x, y, trans_y=True, scale=scale, bias=bias),
        arrays((2, 1, 3, 8), (4, 5, 8), (5,), (1,)),
    ),
    "linear cross-entropy": (
        lambda x, weight, bias, labels: [
            sk.linear_cross_entropy(x, weight, labels, bias=bias, softcap=5.0, reduction=reduction)
            for reduction in ("mean", "none")
        ],
        LOSS,
    ),
    "ctc": (
        lambda logits, labels, lengths: (
            sk.ctc_loss(logits, labels, lengths),
            sk.ctc_align(logits, labels, lengths, return_frame_scores=True),
            sk.ctc_greedy_decode(logits, lengths),
        ),
        [LOGITS, LABELS, ints([9, 6])],
    ),
}
# These have no derivative.
PLAIN_CASES = {
    "integers": (
        lambda x, y, zeros: sk.matmul(x, y, x_zero_point=np.array(3), y_zero_point=zeros, dtype="int32"),
        [
            np.arange(6, dtype=np.uint8).reshape(2, 3),
            np.arange(12, dtype=np.int8).reshape(3, 4),
            np.arange(4, dtype=np.int8),
        ],
    ),
    "post-ops": (lambda x, w: sk.softmax(x, post_ops=[sk.Binary("mul", w), sk.Eltwise("tanh")]), arrays((3, 5), (5,))),
    "sparse labels": (
        lambda logits, values: sk.ctc_loss(logits, sk.SparseLabels([[0, 0], [1, 0]], values), return_grad=True),
        [LOGITS, ints([1, 2])],
    ),
    "explicit backwards": (
        lambda x: (
            sk.attention_backward(x, x, x, x, *sk.attention(x, x, x, return_lse=True), wanted="k"),
            sk.softmax_backward(x, sk.softmax(x)),
            sk.matmul_backward(x, x, x[0, 0, :8], wanted=("y", "bias")),
            sk.linear_cross_entropy_backward(2.0, x[0, 0, :2], x[0, 0], [1, 2]),
        ),
        TOKENS[:1],
    ),
    "pages": (
        lambda q, k, v, pages, lengths: sk.attention(q, k, v, causal=True, pages=pages, kv_lengths=lengths),
        [*QKV, ints([[1, 0], [0, -1]]), ints([15, 8])],
    ),
    **{
        f"{stored} cache": (
            lambda q, k, v, scale: sk.attention(q, k, v, k_scale=scale, v_scale=0.5, sinks=[0, 1, 2, 3]),
            [QKV[0], *((4 * x).astype(stored) for x in QKV[1:]), np.array([[0.2], [0.3]], F32)],
        )
        for stored in (I8, F8)
    },
    "empty": (lambda q, k: sk.attention(q, k, k), arrays((2, 2, 3, 8), (2, 2, 0, 8))),
}


def in_float64(values):
    """Also widen a seed, which NumPy's arrays must have in 64 bits."""
    return [x.astype(F64) if x.dtype == F32 else x.astype(np.int64) if x.shape == () else x for x in values]


def assert_all_close(found, expected):
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if one.dtype == F32:
            assert_close("a result", np.asarray(one), other, GRADIENT_TOLERANCE[F32])
        else:
            np.testing.assert_array_equal(one, other)


def loss_of(function, values):
    """Weighs the floating results at random. Returns that function of the floating arrays, and those."""
    places = [place for place, x in enumerate(values) if x.dtype == F32]

    def loss(floats, others=values):
        results = jax.tree.leaves(
            function(*(floats[places.index(i)] if i in places else x for i, x in enumerate(others)))
        )
        weigh = np.random.default_rng(1).standard_normal
        return sum((x * weigh(x.shape, F32)).sum() for x in results if x.dtype in (F32, F64))

    return loss, [values[place] for place in places]


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name):
    function, values = CASES[name]
    loss, floats = loss_of(function, values)
    results, gradients = jax.jit(lambda a, b: (function(*b), jax.grad(loss)(a, b)))(floats, values)
    wide, wide_floats = in_float64(values), in_float64(floats)
    assert_all_close(results, function(*wide))
    for place, gradient in enumerate(map(np.asarray, gradients)):
        step = 1e-6 * np.random.default_rng(place).standard_normal(gradient.shape)
        up, down = (
            loss([np.asarray(x + sign * step) if i == place else x for i, x in enumerate(wide_floats)], wide)
            for sign in (1, -1)
        )
        terms = gradient * step
        assert abs(terms.sum() - (up - down) / 2) < GRADIENT_TOLERANCE[F32] * np.linalg.norm(terms), place


@pytest.mark.parametrize("name", PLAIN_CASES)
def test_results_without_gradients(name):
    function, values = PLAIN_CASES[name]
    assert_all_close(jax.jit(function)(*values), function(*values))


@pytest.mark.parametrize(
    "name",
    [
        "attention",
        "attention, shared keys and dropout",
        "attention, blocks, a bias and sinks",
        "merge",
        "longformer",
        "softmax",
        "ctc",
    ],
)
def test_vmap_gives_each_sample_its_own_gradients(name):
    function, values = CASES[name]
    loss, (first, *shared) = loss_of(function, values)
    step = jax.jit(lambda x, others: jax.value_and_grad(loss)([x, *shared], others))
    samples = [first, first * 0.5, first[::-1]]
    expected = jax.tree.map(lambda *parts: np.stack(parts), *(step(x, values) for x in samples))
    assert_all_close(jax.vmap(step, (1, None))(np.stack(samples, 1), values), expected)


@pytest.mark.parametrize("stored", [I8, F8], ids=str)
def test_an_8_bit_cache_has_no_gradient(stored):
    k = QKV[1].astype(stored)
    with pytest.raises(TypeError, match="8-bit keys have no backward"):
        jax.grad(lambda q: sk.attention(q, k, k).sum())(QKV[0])


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_16_bit_attention_of_values_with_a_large_mean(dtype):
    q, k, v, dout = (normal(np.random.default_rng(n), (2, 2, 200, 64), dtype) for n in range(4))
    v = (v + 30).astype(dtype)

    @jax.jit
    def step(q, k, v):
        out, pull_back = jax.vjp(lambda *qkv: sk.attention(*qkv, causal=True), q, k, v)
        return out, *pull_back(dout)

    out, *gradients = map(np.asarray, step(q, k, v))
    reference = Attention(q, k, v, causal=True)
    assert_close("out", out, reference.out, RESULT_TOLERANCE[dtype])
    expected = reference.gradients(dout)
    for name, gradient in zip("qkv", gradients, strict=True):
        assert gradient.dtype == dtype
        assert_close(name, gradient, expected[name], GRADIENT_TOLERANCE[dtype])
