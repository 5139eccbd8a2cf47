"""Every call of each operator, at any size, for the tests of what a process is left with. Needs no PyTorch."""

import numpy as np

import seqkern as sk

CHANNELS = 32


def attention(x):
    options = {"causal": True, "kv_lengths": [x.shape[2] - 1], "window": 64, "dropout": sk.Dropout(0.1, 1)}
    out, lse = sk.attention(x, x, x, return_lse=True, **options)
    gradients = sk.attention_backward(x, x, x, x, out, lse, **options)
    return out, gradients.q, gradients.k, gradients.v, *sk.merge_attention([out, x], [lse, lse])


def longformer(x):
    options = {"window": 16, "is_global": [[1] + [0] * (x.shape[2] - 1)], "global_k": x}
    out, lse = sk.longformer_attention(x, x, x, return_lse=True, **options)
    gradients = sk.longformer_attention_backward(x, x, x, x, out, lse, **options)
    return out, gradients.q, gradients.k, gradients.v, gradients.global_k


def softmax(x):
    y = sk.softmax(x)
    one_row = sk.log_softmax(x.reshape(-1), post_ops=[sk.Binary("mul", 2), sk.Eltwise("tanh")])
    return y, one_row, sk.softmax_backward(x, y)


def matmul(x):
    weights = x[0, 0, :CHANNELS]
    out = sk.matmul(x, weights, trans_y=True, scale=[0.5] * len(weights))
    return out, *sk.matmul_backward(out, x, weights, trans_y=True)


def linear_cross_entropy(x):
    weight = x[0, 0, :1024]
    labels = [[[token % 7 for token in range(x.shape[2])]] * 2]
    gradients = sk.linear_cross_entropy_backward(1.0, x, weight, labels)
    return sk.linear_cross_entropy(x, weight, labels), gradients.x, gradients.weight


def ctc(x):
    logits = x.reshape(-1, 1, CHANNELS)  # One item, which the threads then share.
    labels = [[label % 7 for label in range(len(logits) // 16 + 1)]]
    loss_and_gradient = sk.ctc_loss(logits, labels, return_grad=True)
    return *loss_and_gradient, *sk.ctc_align(logits, labels), *sk.ctc_greedy_decode(logits)


WORKLOADS = (attention, longformer, softmax, matmul, linear_cross_entropy, ctc)


def make_input(tokens):
    return np.random.default_rng(0).standard_normal((1, 2, tokens, CHANNELS), np.float32)


def assert_all_equal(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)
