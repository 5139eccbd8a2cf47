"""The formulas of docs/softmax.md."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from seqkern._tables import SOFTMAX
from seqkern._torch.arguments import named
from seqkern._torch.formulas.philox import dropout_factors
from seqkern._torch.known import SOFTMAX_OPTIONS
from seqkern._torch.tensors import accumulator_of, converted, result_type
from seqkern._types import Options


def _named(given: Options, is_export: bool) -> dict[str, Any]:
    if is_export:
        return named(SOFTMAX, given, SOFTMAX_OPTIONS, "ONNX")
    return named(SOFTMAX, given, (*SOFTMAX_OPTIONS, "dropout"), "forward mode or a second derivative")


def forward(x: Tensor, _wants_mask: bool, given: Options, *, is_export: bool = False) -> tuple[Tensor]:
    """Return the result."""
    options = _named(given, is_export)
    axis, dtype = options["axis"], result_type(x, options["dtype"])
    x = _times(x.to(accumulator_of(torch.promote_types(x.dtype, dtype))), options["logit_scale"])
    if options["inf_as_zero"]:
        has_values = (x != -math.inf).any(axis, keepdim=True)
        x = x.where(has_values, 0)
    y = x.log_softmax(axis) if options["log"] else x.softmax(axis)
    if options["inf_as_zero"]:
        y = y.where(has_values, -math.inf if options["log"] else 0)
    return (converted(_after_softmax(y, options), dtype),)


def backward(dy: Tensor, y: Tensor, given: Options, *, is_export: bool = False) -> tuple[Tensor]:
    """Return the gradient of x."""
    options = _named(given, is_export)
    axis, wide = options["axis"], accumulator_of(torch.promote_types(dy.dtype, y.dtype))
    dy, y = _after_softmax(dy.to(wide), options), y.to(wide)
    dx = dy - y.exp() * dy.sum(axis, keepdim=True) if options["log"] else y * (dy - (dy * y).sum(axis, keepdim=True))
    return (_times(dx, options["logit_scale"]),)


def refuse_post_ops(*_arguments: Any) -> NoReturn:
    """Stand in for the formula of a call with post-ops."""
    raise NotImplementedError("softmax: post_ops is given, expected none for ONNX")


def _after_softmax(y: Tensor, options: dict[str, Any]) -> Tensor:
    scales = options["src_scale"], options["dst_scale"]
    src, dst = (x.to(y.device, torch.float64) if isinstance(x, Tensor) else x for x in scales)
    y = _times(y, src / dst)
    if options["dropout"] is None:
        return y
    places = torch.arange(y.numel(), device=y.device)
    factors = dropout_factors(options["dropout"], places.new_zeros(1), places, y.dtype).view(y.shape)
    return y.where(factors != 0, 0) * factors


def _times(x: Tensor, scale: Any) -> Tensor:
    """Multiply, and keep the infinities of a mask out of the scale's derivative."""
    if not isinstance(scale, Tensor):
        return x if scale == 1 else x * scale
    scale, is_masked = scale.to(x).reshape(()), x.abs() == math.inf
    return torch.where(is_masked, x * scale.detach(), x.where(~is_masked, 0) * scale)
