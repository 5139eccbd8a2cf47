"""CTC on PyTorch tensors, and torch.ops.seqkern.ctc_loss, ctc_align, ctc_align_frames and ctc_greedy_decode.

The three `ctc_` functions stand in for the native ones. Autocast changes nothing: sums are float32 for any input.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._tables import CTC_ALIGN, CTC_GREEDY_DECODE, CTC_LOSS
from seqkern._torch.dispatch import DIRECT, RECORDED, refuse_tangents, route
from seqkern._torch.options import OperatorWithOptions, Schema
from seqkern._torch.private import is_transformed, may_use_up_saved_tensors
from seqkern._torch.registration import Derivative, Operator
from seqkern._torch.tensors import accumulator_of, empty_dense_like
from seqkern._types import Options

_RETURN_GRAD, _NORMALIZE = CTC_LOSS.places["return_grad"], CTC_LOSS.places["normalize"]


def ctc_loss(logits: Any, options: Options) -> tuple[Any, Any]:
    """Return the loss and the gradient. The forward computes the gradient, and the backward only weighs it."""
    way = route((logits, options))
    if way == DIRECT:
        return _checked_loss(logits, options)
    # A transform hides whether the tensor that it wraps requires a gradient.
    is_training = (logits.requires_grad or is_transformed()) and torch.is_grad_enabled()
    used = CTC_LOSS.replace(options, return_grad=True) if is_training else options
    if way == RECORDED:
        loss, grad = _loss_op.record(_checked_loss(logits, used), (logits,), options)
    else:
        refuse_tangents("ctc_loss", (logits,))
        loss, grad = _loss_op(logits, used)
    return loss, grad.detach() if options[_RETURN_GRAD] else None


def ctc_align(logits: Any, options: Options, return_frame_scores: bool) -> Any:
    """Return the path, its score, and perhaps the frames' scores."""
    way = route((logits, options))
    if way == DIRECT:
        return _native.ctc_align(logits, options, return_frame_scores)
    operator = _align_frames_op if return_frame_scores else _align_op
    if way == RECORDED:
        return operator.record(_native.ctc_align(logits, options, return_frame_scores), (logits,), options)
    refuse_tangents("ctc_align", (logits,))
    return operator(logits, options)


def ctc_greedy_decode(logits: Any, options: Options) -> tuple[Any, Any]:
    """Return the labels and their counts."""
    logits = logits.detach()
    if route((logits, options)) == DIRECT:
        return _native.ctc_greedy_decode(logits, options)
    labels, lengths = _decode_op(logits, options)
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


def _checked_loss(logits: Tensor, options: Options) -> tuple[Any, Any]:
    """Run the native loss. With normalize=None it gives NaN for frames that do not sum to 1, and this says so."""
    loss, grad = _native.ctc_loss(logits, options)
    if options[_NORMALIZE] is not None or _is_capturing(logits.device):
        return loss, grad
    input_lengths = CTC_LOSS.get(options, "input_lengths")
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


def _run_loss(logits: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    loss, grad = _checked_loss(logits, options)
    return loss, logits.new_empty(0) if grad is None else grad


def _fake_loss(logits: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    grad = empty_dense_like(logits, logits.shape) if options[_RETURN_GRAD] else logits.new_empty(0)
    return _per_item(logits, accumulator_of(logits.dtype)), grad


def _fake_align(logits: Tensor, _options: Options) -> tuple[Tensor, Tensor, Tensor]:
    dtype = accumulator_of(logits.dtype)
    return _per_frame(logits), _per_item(logits, dtype), _per_frame(logits, dtype)


def _keep_gradient(arguments: Sequence[Any], results: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
    return results[1:], arguments[1][_RETURN_GRAD]


def _weigh_gradient(saved: Sequence[Tensor], is_shared: Any, _needed: Any, dloss: Any, dgrad: Any) -> list[Any]:
    if dgrad is not None:
        raise NotImplementedError("ctc_loss: a second derivative is asked for, expected only the first")
    (grad,) = saved
    if grad.dim() != 3:
        raise RuntimeError("ctc_loss: the operator ran with return_grad=False, expected True for a backward")
    if dloss is None:
        return [None]
    # New memory for the product would take longer than the whole forward.
    if not is_shared and route((dloss,)) == DIRECT and may_use_up_saved_tensors(dloss):
        return [grad.mul_(dloss.unsqueeze(1))]
    return [(grad * dloss.unsqueeze(1)).to(grad.dtype)]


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


def _keep_path(arguments: Sequence[Any], results: Sequence[Tensor]) -> tuple[Sequence[Tensor], bool]:
    logits, options = arguments
    return (logits, results[0]), CTC_ALIGN.get(options, "normalize")


_loss_op = OperatorWithOptions(
    "ctc_loss",
    _run_loss,
    _fake_loss,
    inputs="Tensor logits",
    options=Schema(CTC_LOSS),
    results="(Tensor, Tensor)",
    derivative=Derivative(_keep_gradient, _weigh_gradient, takes_none=True),
)
_align_op = OperatorWithOptions(
    "ctc_align",
    lambda logits, options: _native.ctc_align(logits, options, False),
    lambda logits, options: _fake_align(logits, options)[:2],
    inputs="Tensor logits",
    options=Schema(CTC_ALIGN),
    results="(Tensor, Tensor)",
    derivative=Derivative(_keep_path, _differentiate_scores),
)
_align_frames_op = OperatorWithOptions(
    "ctc_align_frames",
    lambda logits, options: _native.ctc_align(logits, options, True),
    _fake_align,
    inputs="Tensor logits",
    options=Schema(CTC_ALIGN),
    results="(Tensor, Tensor, Tensor)",
    derivative=Derivative(_keep_path, _differentiate_scores),
)
_decode_op = OperatorWithOptions(
    "ctc_greedy_decode",
    _native.ctc_greedy_decode,
    lambda logits, _: (_per_frame(logits), _per_item(logits, torch.int32)),
    inputs="Tensor logits",
    options=Schema(CTC_GREEDY_DECODE),
    results="(Tensor, Tensor)",
)
_send_op = Operator("send", _send, lambda values, device: values.new_empty(values.shape, device=device))
