"""CTC on PyTorch tensors, and torch.ops.seqkern.ctc_loss, ctc_align and ctc_greedy_decode.

The three public functions stand in for the native ones. Autocast changes nothing: sums are float32 for any input.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active

from seqkern import _native
from seqkern._torch.dispatch import DIRECT, RECORDED, refuse_tangents, route
from seqkern._torch.registration import Derivative, Operator
from seqkern._torch.tensors import accumulator_of, empty_dense_like, listed_or_tensor

_LABELS = "Tensor labels, Tensor? label_lengths, Tensor? indices"
_COMMON = "Tensor? input_lengths, SymInt blank, str? backend"


def ctc_loss(logits: Any, *arguments: Any) -> tuple[Any, Any]:
    """Return the loss and the gradient. The forward computes the gradient, and the backward only weighs it."""
    way = route((logits, *arguments[:4]))
    if way == DIRECT:
        return _native.ctc_loss(logits, *arguments)
    *options, return_grad = arguments[4:]
    # A transform hides whether the tensor that it wraps requires a gradient.
    may_require_grad = logits.requires_grad or _are_functorch_transforms_active()
    needs_grad = return_grad or (may_require_grad and torch.is_grad_enabled())
    if way == RECORDED:
        loss, grad = _loss_op.record(_native.ctc_loss(logits, *arguments[:4], *options, needs_grad), logits)
    else:
        refuse_tangents("ctc_loss", (logits,))
        loss, grad = _loss_op(logits, *map(listed_or_tensor, arguments[:4]), *options, needs_grad)
    return loss, grad.detach() if return_grad else None


def ctc_align(logits: Any, *arguments: Any) -> tuple[Any, Any]:
    """Return the path and its score."""
    way = route((logits, *arguments[:4]))
    if way == DIRECT:
        return _native.ctc_align(logits, *arguments)
    if way == RECORDED:
        path, score = _align_op.record(_native.ctc_align(logits, *arguments), logits)
    else:
        refuse_tangents("ctc_align", (logits,))
        path, score = _align_op(logits, *map(listed_or_tensor, arguments[:4]), *arguments[4:])
    return path, score


def ctc_greedy_decode(logits: Any, input_lengths: Any, *options: Any) -> tuple[Any, Any]:
    """Return the labels and their counts."""
    logits = logits.detach()
    if route((logits, input_lengths)) == DIRECT:
        return _native.ctc_greedy_decode(logits, input_lengths, *options)
    labels, lengths = _decode_op(logits, listed_or_tensor(input_lengths), *options)
    return labels, lengths


def _per_item(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits.new_empty(logits.size(1), dtype=dtype)


def _per_frame(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.size(1), logits.size(0), dtype=torch.int32)


def _run_loss(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    loss, grad = _native.ctc_loss(logits, *arguments)
    return loss, logits.new_empty(0) if grad is None else grad


def _fake_loss(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    grad = empty_dense_like(logits, logits.shape) if arguments[-1] else logits.new_empty(0)
    return _per_item(logits, accumulator_of(logits.dtype)), grad


def _weigh_gradient(saved: Sequence[Tensor], _others: None, _needed: Any, dloss: Any, dgrad: Any) -> list[Any]:
    if dgrad is not None:
        raise NotImplementedError("ctc_loss: a second derivative is asked for, expected only the first")
    (grad,) = saved
    if grad.dim() != 3:
        raise RuntimeError("ctc_loss: the operator ran with return_grad=False, expected True for a backward")
    return [None if dloss is None else (grad * dloss.unsqueeze(1)).to(grad.dtype)]


def _differentiate_score(saved: Sequence[Tensor], _others: None, _needed: Any, _dpath: Any, dscore: Any) -> list[Any]:
    logits, path = saved
    classes = path.T.unsqueeze(2)
    chosen = classes == torch.arange(logits.size(2), device=logits.device)
    slope = chosen.to(dscore.dtype) - logits.softmax(2, dtype=dscore.dtype)
    return [torch.where(classes >= 0, slope * dscore.unsqueeze(1), 0).to(logits.dtype)]


_loss_op = Operator(
    "ctc_loss",
    _run_loss,
    _fake_loss,
    schema=f"(Tensor logits, {_LABELS}, {_COMMON}, bool collapse_repeated, bool merge_repeated, str infeasible, "
    "bool return_grad) -> (Tensor, Tensor)",
    derivative=Derivative(lambda _, results: (results[1:], None), _weigh_gradient, takes_none=True),
)
_align_op = Operator(
    "ctc_align",
    lambda *arguments: _native.ctc_align(*arguments),
    lambda logits, *_: (_per_frame(logits), _per_item(logits, accumulator_of(logits.dtype))),
    schema=f"(Tensor logits, {_LABELS}, {_COMMON}) -> (Tensor, Tensor)",
    derivative=Derivative(lambda arguments, results: ((arguments[0], results[0]), None), _differentiate_score),
)
_decode_op = Operator(
    "ctc_greedy_decode",
    lambda *arguments: _native.ctc_greedy_decode(*arguments),
    lambda logits, *_: (_per_frame(logits), _per_item(logits, torch.int32)),
    schema=f"(Tensor logits, {_COMMON}, bool merge_repeated) -> (Tensor, Tensor)",
)
