"""CTC on PyTorch tensors, and torch.ops.seqkern.ctc_loss, ctc_align, ctc_align_frames and ctc_greedy_decode.

The three `ctc_` functions stand in for the native ones. Autocast changes nothing: sums are float32 for any input.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._torch.dispatch import DIRECT, RECORDED, refuse_tangents, route
from seqkern._torch.private import is_transformed
from seqkern._torch.registration import Derivative, Operator
from seqkern._torch.tensors import accumulator_of, empty_dense_like, listed_or_tensor

_LABELS = "Tensor labels, Tensor? label_lengths, Tensor? indices"
_COMMON = "Tensor? input_lengths, SymInt blank, str? backend"


def ctc_loss(logits: Any, *arguments: Any) -> tuple[Any, Any]:
    """Return the loss and the gradient. The forward computes the gradient, and the backward only weighs it."""
    way = route((logits, arguments))
    if way == DIRECT:
        return _checked_loss(logits, *arguments)
    return_grad, normalize = arguments[-2:]
    # A transform hides whether the tensor that it wraps requires a gradient.
    may_require_grad = logits.requires_grad or is_transformed()
    options = *arguments[4:-2], return_grad or (may_require_grad and torch.is_grad_enabled()), normalize
    if way == RECORDED:
        loss, grad = _loss_op.record(_checked_loss(logits, *arguments[:4], *options), logits)
    else:
        refuse_tangents("ctc_loss", (logits,))
        loss, grad = _loss_op(logits, *map(listed_or_tensor, arguments[:4]), *options)
    return loss, grad.detach() if return_grad else None


def ctc_align(logits: Any, *arguments: Any) -> Any:
    """Return the path, its score, and perhaps the frames' scores."""
    way = route((logits, arguments))
    if way == DIRECT:
        return _native.ctc_align(logits, *arguments)
    operator = _align_frames_op if arguments[-1] else _align_op
    if way == RECORDED:
        return operator.record(_native.ctc_align(logits, *arguments), logits, arguments[-2])
    refuse_tangents("ctc_align", (logits,))
    return operator(logits, *map(listed_or_tensor, arguments[:4]), *arguments[4:-1])


def ctc_greedy_decode(logits: Any, input_lengths: Any, *options: Any) -> tuple[Any, Any]:
    """Return the labels and their counts."""
    logits = logits.detach()
    if route((logits, input_lengths)) == DIRECT:
        return _native.ctc_greedy_decode(logits, input_lengths, *options)
    labels, lengths = _decode_op(logits, listed_or_tensor(input_lengths), *options)
    return labels, lengths


def send(values: Tensor, device: torch.device) -> Tensor:
    """Move a short vector to a device, also while a graph is being captured."""
    if values.is_cpu and device.type == "cuda":
        return _send(values, device) if route((values,)) == DIRECT else _send_op(values, device)
    return values.to(device)


def _send(values: Tensor, device: torch.device) -> Tensor:
    if _is_capturing(device):  # A graph cannot copy from pageable memory, but it keeps its kernels' parameters.
        return torch.stack([values.new_full((), value, device=device) for value in values.tolist()])
    return values.to(device, non_blocking=True)


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _checked_loss(logits: Tensor, *arguments: Any) -> tuple[Any, Any]:
    """Run the native loss. With normalize=None it gives NaN for frames that do not sum to 1, and this says so."""
    loss, grad = _native.ctc_loss(logits, *arguments)
    if arguments[-1] is not None or _is_capturing(logits.device):
        return loss, grad
    input_lengths = arguments[3]
    for item in (item for item, value in enumerate(loss.tolist()) if math.isnan(value)):
        own = logits.detach()[: None if input_lengths is None else int(input_lengths[item]), item]
        log_sums = own.double().logsumexp(1)
        # The margin is for the kernels' rounding.
        if frames := (log_sums.abs() > 0.99 * _native.CTC_LOG_SUM_TOLERANCE).nonzero().flatten().tolist():
            raise ValueError(
                f"ctc_loss: the probabilities of frame {frames[0]} of item {item} add up to "
                f"{log_sums[frames[0]].exp():.4g}, expected 1. Pass normalize=True for logits, or normalize=False "
                "for scores that are to be taken as they are"
            )
    return loss, grad


def _per_item(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits.new_empty(logits.size(1), dtype=dtype)


def _per_frame(logits: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    return logits.new_empty(logits.size(1), logits.size(0), dtype=dtype)


def _with_normalize(arguments: Sequence[Any], place: int) -> tuple[Any, ...]:
    """Put back the last argument, which the dispatcher leaves out where it has its default."""
    return (*arguments, True)[: place + 1]


def _run_loss(*arguments: Any) -> tuple[Tensor, Tensor]:
    loss, grad = _checked_loss(*_with_normalize(arguments, 11))
    return loss, arguments[0].new_empty(0) if grad is None else grad


def _fake_loss(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return_grad = arguments[9]
    grad = empty_dense_like(logits, logits.shape) if return_grad else logits.new_empty(0)
    return _per_item(logits, accumulator_of(logits.dtype)), grad


def _fake_align(logits: Tensor, *_arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    dtype = accumulator_of(logits.dtype)
    return _per_frame(logits), _per_item(logits, dtype), _per_frame(logits, dtype)


def _weigh_gradient(saved: Sequence[Tensor], _others: None, _needed: Any, dloss: Any, dgrad: Any) -> list[Any]:
    if dgrad is not None:
        raise NotImplementedError("ctc_loss: a second derivative is asked for, expected only the first")
    (grad,) = saved
    if grad.dim() != 3:
        raise RuntimeError("ctc_loss: the operator ran with return_grad=False, expected True for a backward")
    return [None if dloss is None else (grad * dloss.unsqueeze(1)).to(grad.dtype)]


def _differentiate_scores(
    saved: Sequence[Tensor], normalize: bool, _needed: Any, _dpath: Any, dscore: Any, dframes: Any = 0
) -> list[Any]:
    logits, path = saved
    classes = path.T.unsqueeze(2)
    slope = (classes == torch.arange(logits.size(2), device=logits.device)).to(dscore.dtype)
    if normalize:
        slope = slope - logits.softmax(2, dtype=dscore.dtype)
    weights = (dscore.unsqueeze(1) + dframes).T.unsqueeze(2)
    return [torch.where(classes >= 0, slope * weights, 0).to(logits.dtype)]


_of_scores = Derivative(lambda arguments, results: ((arguments[0], results[0]), arguments[-1]), _differentiate_scores)

_loss_op = Operator(
    "ctc_loss",
    _run_loss,
    _fake_loss,
    schema=f"(Tensor logits, {_LABELS}, {_COMMON}, bool collapse_repeated, bool merge_repeated, str infeasible, "
    "bool return_grad, bool? normalize=True) -> (Tensor, Tensor)",
    derivative=Derivative(lambda _, results: (results[1:], None), _weigh_gradient, takes_none=True),
)
_align_op = Operator(
    "ctc_align",
    lambda *arguments: _native.ctc_align(*_with_normalize(arguments, 7), False),
    lambda *arguments: _fake_align(*arguments)[:2],
    schema=f"(Tensor logits, {_LABELS}, {_COMMON}, bool normalize=True) -> (Tensor, Tensor)",
    derivative=_of_scores,
)
_align_frames_op = Operator(
    "ctc_align_frames",
    lambda *arguments: _native.ctc_align(*arguments, True),
    _fake_align,
    schema=f"(Tensor logits, {_LABELS}, {_COMMON}, bool normalize) -> (Tensor, Tensor, Tensor)",
    derivative=_of_scores,
)
_send_op = Operator("send", _send, lambda values, device: values.new_empty(values.shape, device=device))
_decode_op = Operator(
    "ctc_greedy_decode",
    lambda *arguments: _native.ctc_greedy_decode(*arguments),
    lambda logits, *_: (_per_frame(logits), _per_item(logits, torch.int32)),
    schema=f"(Tensor logits, {_COMMON}, bool merge_repeated) -> (Tensor, Tensor)",
)
