"""Connectionist temporal classification. docs/ctc.md defines what is computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from seqkern import _native, _torch
from seqkern._libraries import is_tensor
from seqkern._types import Array, ArrayT, Integers

_LISTS = (list, tuple, range)


@dataclass(frozen=True)
class SparseLabels:
    """Labels as TensorFlow holds them.

    Attributes:
        indices: (N, 2) pairs of (item, position). Items rise, and each one's positions count up from 0.
        values: (N) labels.
    """

    indices: Array | Sequence[Sequence[int]]
    values: Integers


_Labels: TypeAlias = Integers | Sequence[Integers] | SparseLabels
_Infeasible: TypeAlias = Literal["error", "zero", "inf"]


class _Keywords(TypedDict, total=False):
    blank: int
    collapse_repeated: bool
    merge_repeated: bool
    infeasible: _Infeasible
    backend: str | None


@overload
def ctc_loss(
    logits: ArrayT,
    labels: _Labels,
    input_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    *,
    return_grad: Literal[False] = False,
    **_: Unpack[_Keywords],
) -> ArrayT: ...
@overload
def ctc_loss(
    logits: ArrayT,
    labels: _Labels,
    input_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    *,
    return_grad: Literal[True],
    **_: Unpack[_Keywords],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def ctc_loss(
    logits: ArrayT,
    labels: _Labels,
    input_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    *,
    return_grad: bool,
    **_: Unpack[_Keywords],
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
def ctc_loss(
    logits: Array,
    labels: _Labels,
    input_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    *,
    blank: int = -1,
    collapse_repeated: bool = False,
    merge_repeated: bool = True,
    infeasible: _Infeasible = "error",
    return_grad: bool = False,
    backend: str | None = None,
) -> Any:
    """Compute each item's negative log-likelihood of its labels.

    Args:
        logits: (T, B, C), in float64, float32, float16 or bfloat16. The softmax is part of the operator.
        labels: A list of lists; (B, L) with `label_lengths`, or padded with negative values; (N), concatenated, with
            `label_lengths`; or `SparseLabels`.
        input_lengths: (B). The frames of each item. The default is T.
        label_lengths: (B). The labels of each item.
        blank: The blank's class, counted from the end when negative.
        collapse_repeated: Whether each run of equal labels first becomes one.
        merge_repeated: Whether a run of equal frames emits one label, as in standard CTC, or one for each frame.
        infeasible: What an item with too few frames for its labels gives: a ValueError, 0 or +inf.
        return_grad: Whether to return d loss[b] / d logits too.
        backend: One of `backends()`. The default is where the data lives.

    Returns:
        The (B) losses in float32 (float64 for float64), or (losses, gradient).
    """
    compute = _torch.ctc.ctc_loss if is_tensor(logits) else _native.ctc_loss
    options = (bool(collapse_repeated), bool(merge_repeated), infeasible, bool(return_grad))
    loss, grad = compute(logits, *_parts(labels, label_lengths), input_lengths, blank, backend, *options)
    return (loss, grad) if return_grad else loss


def ctc_align(
    logits: ArrayT,
    labels: _Labels,
    input_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    *,
    blank: int = -1,
    backend: str | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Find each item's likeliest path that emits its labels. The arguments are those of `ctc_loss`.

    Returns:
        The paths, (B, T) int32 classes with -1 past each length, and their (B) log-probabilities. An item without a
        path has all -1 and -inf.
    """
    compute = _torch.ctc.ctc_align if is_tensor(logits) else _native.ctc_align
    return compute(logits, *_parts(labels, label_lengths), input_lengths, blank, backend)


def ctc_greedy_decode(
    logits: ArrayT,
    input_lengths: Integers | None = None,
    *,
    blank: int = -1,
    merge_repeated: bool = True,
    backend: str | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Read labels off each frame's likeliest class. The arguments are those of `ctc_loss`.

    Returns:
        The labels, (B, T) int32 padded with -1, and their (B) int32 counts.
    """
    compute = _torch.ctc.ctc_greedy_decode if is_tensor(logits) else _native.ctc_greedy_decode
    return compute(logits, input_lengths, blank, backend, bool(merge_repeated))


def _parts(labels: Any, lengths: Any) -> tuple[Any, Any, Any]:
    """Return the values, lengths and indices, with rows of different lengths in a form that an array can hold."""
    if isinstance(labels, SparseLabels):
        return labels.values, lengths, labels.indices
    if not isinstance(labels, _LISTS) or not all(isinstance(row, _LISTS) or getattr(row, "ndim", 0) for row in labels):
        return labels, lengths, None
    rows = [_as_list(row) for row in labels]
    counts = [len(row) for row in rows]
    if lengths is None and len(set(counts)) != 1:
        return [label for row in rows for label in row], counts, None
    width = max([0, *counts])
    return [[*row, *[-1] * (width - len(row))] for row in rows], lengths, None


def _as_list(row: Any) -> Any:
    if isinstance(row, _LISTS):
        return row
    return (row if hasattr(row, "tolist") else row.get()).tolist()  # pyopencl's arrays have only `get`.
