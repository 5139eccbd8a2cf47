"""CTC's built-in problems. No two neighbouring labels are equal, which keeps the answers' recursion short."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import seqkern as sk
from seqkern.cli._accuracy import DTYPES, GRADIENT_TOLERANCE, RESULT_TOLERANCE
from seqkern.cli._problems import Demo

_FRAMES, _ITEMS, _CLASSES, _LABELS = 300, 4, 32, 80


def _arrivals(scores: Any, combine: np.ufunc) -> Any:
    """Combine the paths that arrive in each state, from the (T, B, states) log-probabilities of the states."""
    row = np.full((_ITEMS, scores.shape[2] + 2), -np.inf)
    row[:, 2] = 0
    skip = np.where(np.arange(scores.shape[2]) % 2, 0, -np.inf)
    arrivals = np.empty_like(scores)
    for frame, score in enumerate(scores):
        arrivals[frame] = combine(combine(row[:, 2:], row[:, 1:-1]), row[:, :-2] + skip)
        row[:, 2:] = arrivals[frame] + score
    return arrivals


def _answers(logits: Any, labels: Any) -> tuple[Any, Any, Any]:
    """Return the losses, their gradient and the best paths' scores."""
    log_probs = logits - np.logaddexp.reduce(logits, 2, keepdims=True)
    states = np.zeros((_ITEMS, 2 * _LABELS + 1), int)
    states[:, 1::2] = labels
    scores = np.take_along_axis(log_probs, states[None], 2)
    through = _arrivals(scores, np.logaddexp) + scores + _arrivals(scores[::-1, :, ::-1], np.logaddexp)[::-1, :, ::-1]
    total = np.logaddexp.reduce(through[0], 1)
    occupancy = np.einsum("tbs,bsc->tbc", np.exp(through - total[:, None]), np.eye(_CLASSES)[states], optimize=True)
    return -total, np.exp(log_probs) - occupancy, (_arrivals(scores, np.maximum) + scores)[-1, :, -2:].max(1)


def _decoded(logits: Any) -> Any:
    labels = np.full((_ITEMS, _FRAMES), -1)
    for row, path in zip(labels, logits.argmax(2).T, strict=True):
        kept = path[(path != 0) & (np.diff(path, prepend=0) != 0)]
        row[: len(kept)] = kept
    return labels


def _one_result(operator: Any, index: int, *arguments: Any, backend: str) -> Any:
    return operator(*arguments, blank=0, backend=backend)[index]


def demos() -> Iterator[Demo]:
    """Yield the loss in two types, an alignment and a decoding."""
    rng = np.random.default_rng(0)
    labels = 1 + rng.integers(1, _CLASSES - 1, (_ITEMS, _LABELS)).cumsum(1) % (_CLASSES - 1)
    problem = f"{_FRAMES} frames, {_LABELS} labels, {_CLASSES} classes"
    for dtype in ("bf16", "f32"):
        logits = rng.standard_normal((_FRAMES, _ITEMS, _CLASSES)).astype(DTYPES[dtype])
        loss, grad, score = _answers(logits.astype(np.float64), labels)
        call = partial(sk.ctc_loss, logits, labels, blank=0, return_grad=True)
        yield Demo("ctc_loss", problem, dtype, call, (loss, grad), GRADIENT_TOLERANCE[dtype])
    align = partial(_one_result, sk.ctc_align, 1, logits, labels)
    yield Demo("ctc_align", problem, "f32", align, score, RESULT_TOLERANCE["f32"])
    decode = partial(_one_result, sk.ctc_greedy_decode, 0, logits)
    yield Demo("ctc_greedy_decode", problem, "f32", decode, _decoded(logits), 0)
