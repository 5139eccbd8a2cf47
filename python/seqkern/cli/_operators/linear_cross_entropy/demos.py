"""The linear cross-entropy's built-in problem, and its answers from the whole logits."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import seqkern as sk
from seqkern.cli._accuracy import DTYPES, GRADIENT_TOLERANCE, RESULT_TOLERANCE
from seqkern.cli._problems import Demo

_TOKENS, _CHANNELS, _CLASSES = 100, 64, 1000


def demos() -> Iterator[Demo]:
    """Yield the mean loss in bf16, and its gradients."""
    rng = np.random.default_rng(0)
    shapes = (_TOKENS, _CHANNELS), (_CLASSES, _CHANNELS), _CLASSES
    x, weight, bias = (rng.standard_normal(shape).astype(DTYPES["bf16"]) for shape in shapes)
    labels = rng.integers(_CLASSES, size=_TOKENS)
    wide_x, wide_weight, wide_bias = (array.astype(np.float64) for array in (x, weight, bias))
    logits = wide_x @ wide_weight.T + wide_bias
    log_probs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    targets = labels[:, None] == np.arange(_CLASSES)
    dlogits = (np.exp(log_probs) - targets) / _TOKENS

    problem = f"{_TOKENS} tokens, {_CHANNELS} channels, {_CLASSES} classes"
    forward = partial(sk.linear_cross_entropy, x, weight, labels, bias=bias)
    loss = np.asarray(-log_probs[targets].mean())
    yield Demo("linear_cross_entropy", problem, "bf16", forward, loss, RESULT_TOLERANCE["f32"])
    backward = partial(sk.linear_cross_entropy_backward, 1.0, x, weight, labels, bias=bias)
    gradients = (dlogits @ wide_weight, dlogits.T @ wide_x, dlogits.sum(0))
    yield Demo("linear_cross_entropy_backward", problem, "bf16", backward, gradients, GRADIENT_TOLERANCE["bf16"])
