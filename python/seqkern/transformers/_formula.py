"""The steps between a head and its loss that `linear_cross_entropy` can stand for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqkern import linear_cross_entropy
from seqkern._torch.private import DisableAutocast

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten._unsafe_view.default)
_COPIES = (_aten.clone.default, _aten.alias.default)


@dataclass(frozen=True)
class Formula:
    """Logits as `scale * z`, or with a cap `cap * tanh(scale * z)`, where `z = x @ weight.T + bias`.

    Operators are noted below autograd, so what they do to `x` and `bias` is kept for later, in `row_steps` and `shift`.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    row_steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    shift: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Formula":
        """Multiply the logits."""
        return replace(self, scale=self.scale * factor) if self.cap is None else replace(self, cap=self.cap * factor)

    def with_rows(self, step: Callable[[Tensor], Tensor]) -> "Formula":
        """Pick or arrange the tokens as `step` does those of x."""
        return replace(self, row_steps=(*self.row_steps, step))


class Step(NamedTuple):
    """An operator that can wait: how to compute it from the logits, its result without values, and its formula."""

    compute: Callable[[Tensor], Tensor]
    like: Tensor
    formula: Formula | None


def follow(logits: Tensor, formula: Formula | None, func: Any, rest: Sequence[Any], options: Any) -> Step | None:
    """Describe `func(logits, *rest, **options)`, or return None if it has to be computed now."""
    is_shift = func is _aten.add.Tensor and not options and _is_constant_bias(rest[0], logits)
    if is_shift:
        rest = [rest[0].clone()]
    elif not _can_wait(logits, func, rest, options):
        return None
    span = logits.storage_offset() + sum(
        (size - 1) * step for size, step in zip(logits.shape, logits.stride(), strict=True)
    )
    like = torch.empty(span + 1, dtype=logits.dtype, device="meta")
    like = like.as_strided(logits.shape, logits.stride(), logits.storage_offset())
    if func is _aten._to_copy.default:
        like = like.to(options.get("dtype") or like.dtype, copy=True)
    else:
        like = func(like, rest[0].to("meta")) if is_shift else func(like, *rest, **options)
    # A small part that a program keeps must not keep a copy of the weight alive.
    if like.shape[-1:] != logits.shape[-1:] or 2 * like.numel() < logits.numel():
        return None
    after = formula and _after(formula, func, rest, like.shape[:-1])
    return Step(lambda values: func(values, *rest, **options), like, after)


def _can_wait(logits: Tensor, func: Any, rest: Sequence[Any], options: Any) -> bool:
    if func is _aten._to_copy.default:
        dtype = options.get("dtype") or logits.dtype
        is_wider = dtype.is_floating_point and torch.promote_types(dtype, logits.dtype) == dtype
        return is_wider and options.get("device", logits.device) == logits.device and "memory_format" not in options
    if func in (_aten.mul.Tensor, _aten.div.Tensor):
        return isinstance(rest[0], int | float) and 0 < rest[0] < math.inf
    if func is _aten.slice.Tensor:
        return bool(rest) and rest[0] % logits.dim() < logits.dim() - 1
    return func in (*_VIEWS, *_COPIES, _aten.tanh.default, _aten.detach.default)


def _is_constant_bias(other: Any, logits: Tensor) -> bool:
    return (
        type(other) is Tensor
        and not other.requires_grad
        and other.is_floating_point()
        and other.device == logits.device
        and other.dim() <= logits.dim()
        and other.shape[-1:] == logits.shape[-1:] == (other.numel(),)
    )


def _after(formula: Formula, func: Any, rest: Sequence[Any], tokens: torch.Size) -> Formula | None:
    if func in _VIEWS:
        return formula.with_rows(lambda x: x.reshape(*tokens, -1))
    if func is _aten.slice.Tensor:
        return formula.with_rows(lambda x: func(x, *rest))
    if func in (_aten.mul.Tensor, _aten.div.Tensor):
        return formula.times(rest[0] if func is _aten.mul.Tensor else 1 / rest[0])
    if func is _aten.tanh.default and formula.cap is None:
        return replace(formula, cap=1.0)
    if func is _aten.add.Tensor and formula.shift is None and (formula.scale, formula.cap) == (1, None):
        return replace(formula, shift=rest[0].flatten())
    return formula if func in (*_COPIES, _aten._to_copy.default) else None


def cross_entropy(
    logits: Tensor,
    formula: Formula,
    labels: Any,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **others: Any,
) -> Tensor | None:
    """Compute PyTorch's `cross_entropy` from the formula, or return None for a form of it that we do not have."""
    has_classes = type(labels) is Tensor and labels.dtype == torch.int64 and labels.device == logits.device
    if not (has_classes and logits.dim() == 2 and labels.shape == logits.shape[:1]):
        return None
    if reduction not in ("mean", "sum", "none") or any(option is not None for option in others.values()):
        return None
    x, bias = formula.x, formula.bias
    for step in formula.row_steps:
        x = step(x)
    if formula.shift is not None:
        bias = (formula.shift if bias is None else bias + formula.shift).to(x.dtype)
    is_autocast = torch.is_autocast_enabled(logits.device.type)
    with DisableAutocast():
        loss: Tensor = linear_cross_entropy(
            x,
            formula.weight,
            labels,
            bias=bias,
            logit_scale=formula.scale * (formula.cap or 1.0),
            softcap=formula.cap,
            label_smoothing=label_smoothing,
            ignore_index=ignore_index,
            reduction=reduction,
        )
    if reduction == "mean":  # PyTorch's mean over no tokens is NaN, which Trainer leaves out of its log.
        loss = loss + torch.where((labels != ignore_index).any(), 0.0, math.nan)
    return loss.to(torch.promote_types(logits.dtype, torch.float32) if is_autocast else logits.dtype)
