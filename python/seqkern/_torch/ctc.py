"""CTC on PyTorch tensors, and torch.ops.seqkern.ctc_loss, ctc_align and ctc_greedy_decode.

The three public functions stand in for the native ones. Autocast changes nothing: sums are float32 for any input.
"""

from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._torch.dispatch import DIRECT, RECORDED, refuse_tangents, route
from seqkern._torch.tensors import accumulator_of, as_tensor, fake_dense_like

_LABELS = "Tensor labels, Tensor? label_lengths, Tensor? indices"
_COMMON = "Tensor? input_lengths, SymInt blank, str? backend"


def ctc_loss(logits: Any, *arguments: Any) -> tuple[Any, Any]:
    """Return the loss and the gradient. The forward computes the gradient, and the backward only weighs it."""
    way = route((logits, *arguments[:4]))
    if way == DIRECT:
        return _native.ctc_loss(logits, *arguments)
    *options, return_grad = arguments[4:]
    needs_grad = return_grad or (logits.requires_grad and torch.is_grad_enabled())
    if way == RECORDED:
        loss, grad = _RecordedLoss.apply(logits, (*arguments[:4], *options, needs_grad))
    else:
        refuse_tangents("ctc_loss", (logits,))
        loss, grad = _loss_op(logits, *map(_integers, arguments[:4]), *options, needs_grad)
    return loss, grad.detach() if return_grad else None


def ctc_align(logits: Any, *arguments: Any) -> tuple[Any, Any]:
    """Return the path and its score."""
    way = route((logits, *arguments[:4]))
    if way == DIRECT:
        return _native.ctc_align(logits, *arguments)
    if way == RECORDED:
        path, score = _RecordedAlignment.apply(logits, *arguments)
    else:
        refuse_tangents("ctc_align", (logits,))
        path, score = _align_op(logits, *map(_integers, arguments[:4]), *arguments[4:])
    return path, score


def ctc_greedy_decode(logits: Any, input_lengths: Any, *options: Any) -> tuple[Any, Any]:
    """Return the labels and their counts."""
    logits = logits.detach()
    if route((logits, input_lengths)) == DIRECT:
        return _native.ctc_greedy_decode(logits, input_lengths, *options)
    labels, lengths = _decode_op(logits, _integers(input_lengths), *options)
    return labels, lengths


def _integers(value: Any) -> Any:
    return torch.tensor(value, device="cpu") if isinstance(value, (list, tuple, range)) else as_tensor(value)


def _per_item(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits.new_empty(logits.size(1), dtype=dtype)


def _per_frame(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.size(1), logits.size(0), dtype=torch.int32)


@torch.library.custom_op(
    "seqkern::ctc_loss",
    mutates_args=(),
    schema=f"(Tensor logits, {_LABELS}, {_COMMON}, bool collapse_repeated, bool merge_repeated, str infeasible, "
    "bool return_grad) -> (Tensor, Tensor)",
)
def _loss_op(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    loss, grad = _native.ctc_loss(logits, *arguments)
    return loss, logits.new_empty(0) if grad is None else grad


@_loss_op.register_fake
def _(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    grad = fake_dense_like(logits, logits.shape) if arguments[-1] else logits.new_empty(0)
    return _per_item(logits, accumulator_of(logits.dtype)), grad


def _save_gradient(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])
    ctx.options = len(inputs) - 1


def _weigh_gradient(ctx: Any, dloss: Tensor | None, dgrad: Tensor | None) -> tuple[Tensor | None, ...]:
    if dgrad is not None:
        raise NotImplementedError("ctc_loss: a second derivative is asked for, expected only the first")
    (grad,) = ctx.saved_tensors
    if grad.dim() != 3:
        raise RuntimeError("ctc_loss: the operator ran with return_grad=False, expected True for a backward")
    return None if dloss is None else (grad * dloss.unsqueeze(1)).to(grad.dtype), *[None] * ctx.options


_loss_op.register_autograd(_weigh_gradient, setup_context=_save_gradient)


class _RecordedLoss(torch.autograd.Function):
    """The same, without the dispatcher, which takes as long as the kernels do on a GPU."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        results = _native.ctc_loss(logits, *arguments)
        _save_gradient(ctx, (logits, arguments), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _weigh_gradient(ctx, *gradients)


@torch.library.custom_op(
    "seqkern::ctc_align", mutates_args=(), schema=f"(Tensor logits, {_LABELS}, {_COMMON}) -> (Tensor, Tensor)"
)
def _align_op(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _native.ctc_align(logits, *arguments)


@_align_op.register_fake
def _(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _per_frame(logits), _per_item(logits, accumulator_of(logits.dtype))


def _save_path(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0])


def _differentiate_score(ctx: Any, _dpath: Any, dscore: Tensor) -> tuple[Tensor | None, ...]:
    logits, path = ctx.saved_tensors
    classes = path.T.unsqueeze(2)
    chosen = classes == torch.arange(logits.size(2), device=logits.device)
    slope = chosen.to(dscore.dtype) - logits.softmax(2, dtype=dscore.dtype)
    return torch.where(classes >= 0, slope * dscore.unsqueeze(1), 0).to(logits.dtype), *[None] * 6


_align_op.register_autograd(_differentiate_score, setup_context=_save_path)


class _RecordedAlignment(torch.autograd.Function):
    """The same, without the dispatcher, whose own errors would come before the operator's."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        results = _native.ctc_align(*inputs)
        _save_path(ctx, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _differentiate_score(ctx, *gradients)


@torch.library.custom_op(
    "seqkern::ctc_greedy_decode",
    mutates_args=(),
    schema=f"(Tensor logits, {_COMMON}, bool merge_repeated) -> (Tensor, Tensor)",
)
def _decode_op(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _native.ctc_greedy_decode(logits, *arguments)


@_decode_op.register_fake
def _(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _per_frame(logits), _per_item(logits, torch.int32)
