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
        indices: (N, 2) pairs of (item, position), in any order. An item's positions are 0, 1, 2 and so on.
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
    normalize: bool
    backend: str | None


class _AlignKeywords(TypedDict, total=False):
    blank: int
    normalize: bool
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
    normalize: bool = True,
    return_grad: bool = False,
    backend: str | None = None,
) -> Any:
    """Compute each item's negative log-likelihood of its labels.

    Args:
        logits: (T, B, C), in float64, float32, float16 or bfloat16.
        labels: A list of lists; (B, L) with `label_lengths`, or padded with negative values; (N), concatenated, with
            `label_lengths`; or `SparseLabels`.
        input_lengths: (B). The frames of each item. The default is T.
        label_lengths: (B). The labels of each item.
        blank: The blank's class, counted from the end when negative.
        collapse_repeated: Whether each run of equal labels first becomes one.
        merge_repeated: Whether a run of equal frames emits one label, as in standard CTC, or one for each frame.
        infeasible: What an item with too few frames for its labels gives: a ValueError, 0 or +inf.
        normalize: Whether to take each frame's softmax, or its scores as they are.
        return_grad: Whether to return d loss[b] / d logits too.
        backend: One of `backends()`. The default is where the data lives.

    Returns:
        The (B) losses in float32 (float64 for float64), or (losses, gradient).
    """
    compute = _torch.ctc.ctc_loss if is_tensor(logits) else _native.ctc_loss
    rules = (collapse_repeated, merge_repeated, infeasible, return_grad, _flag("ctc_loss", normalize))
    loss, grad = compute(logits, (*_parts(labels, label_lengths), input_lengths, blank, backend, *rules))
    return (loss, grad) if return_grad else loss


@overload
def ctc_align(
    logits: ArrayT,
    labels: _Labels,
    input_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    *,
    return_frame_scores: Literal[False] = False,
    **_: Unpack[_AlignKeywords],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def ctc_align(
    logits: ArrayT,
    labels: _Labels,
    input_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    *,
    return_frame_scores: Literal[True],
    **_: Unpack[_AlignKeywords],
) -> tuple[ArrayT, ArrayT, ArrayT]: ...
@overload
def ctc_align(
    logits: ArrayT,
    labels: _Labels,
    input_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    *,
    return_frame_scores: bool,
    **_: Unpack[_AlignKeywords],
) -> tuple[ArrayT, ...]: ...
def ctc_align(
    logits: Array,
    labels: _Labels,
    input_lengths: Integers | None = None,
    label_lengths: Integers | None = None,
    *,
    blank: int = -1,
    normalize: bool = True,
    return_frame_scores: bool = False,
    backend: str | None = None,
) -> Any:
    """Find each item's likeliest path that emits its labels. The other arguments are those of `ctc_loss`.

    Returns:
        The paths, (B, T) int32 classes with -1 past each length, and their (B) log-probabilities. An item without a
        path has all -1 and -inf. `return_frame_scores` adds each frame's share of its path's score, (B, T).
    """
    compute = _torch.ctc.ctc_align if is_tensor(logits) else _native.ctc_align
    options = (*_parts(labels, label_lengths), input_lengths, blank, backend, _flag("ctc_align", normalize))
    return compute(logits, options, bool(return_frame_scores))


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
    return compute(logits, (input_lengths, blank, backend, merge_repeated))


def _flag(operator: str, normalize: Any) -> bool:
    """Refuse the None of PyTorch's drop-ins, which would count as False here."""
    if normalize is None:
        raise TypeError(f"{operator}: normalize is None, expected True or False")
    return bool(normalize)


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
