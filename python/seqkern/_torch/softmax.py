"""Softmax on PyTorch tensors, and torch.ops.seqkern.softmax, softmax_post_ops and softmax_backward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._softmax_options import Binary, Sum
from seqkern._torch.dispatch import DIRECT, RECORDED, check_fits, copy_into, note_write, refuse_tangents, route
from seqkern._torch.private import is_any_autocast_enabled
from seqkern._torch.registration import Derivative, Operator, join_tensors, split_tensors
from seqkern._torch.softmax_options import (
    POST_OPS_SCHEMA,
    SCHEMA,
    SoftmaxOptions,
    check_post_ops,
    flatten,
    flatten_post_ops,
    unflatten,
    unflatten_post_ops,
)
from seqkern._torch.tensors import DTYPES, accumulator_of, as_tensor, empty_dense_like, result_type
from seqkern._types import Options

_GRADIENT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_RESULT_TYPES = (*_GRADIENT_TYPES, torch.int8, torch.uint8)


def softmax(x: Any, given: Options, out: Any) -> Any:
    """Stand in for the native function of this name."""
    _, _, logit_scale, _, src_scale, post_ops, dst_scale, dropout, dtype, _, _ = given
    if is_any_autocast_enabled() and dtype is None and out is None and _autocast_widens(x):
        given = (*given[:8], DTYPES.index(torch.float32), *given[9:])
    mask = getattr(dropout, "mask", None)
    values = (x, out, dropout, logit_scale, src_scale, dst_scale)
    if isinstance(post_ops, (list, tuple)) and post_ops:
        values += tuple(post_op.w for post_op in post_ops if isinstance(post_op, Binary))
    way = route(values)
    if way == DIRECT:
        result = _native.softmax(x, given, out)
        _note_writes(out, mask)
        return result

    check_post_ops(post_ops)
    options = _with_result_type(SoftmaxOptions(*given), out, _RESULT_TYPES)
    needs_gradient = torch.is_grad_enabled() and any(isinstance(v, Tensor) and v.requires_grad for v in values)
    if post_ops and needs_gradient:
        raise ValueError("softmax: post_ops are given with a tensor that requires a gradient, expected only one")
    if needs_gradient and out is not None:
        x = x.clone()  # The backward may need it, and it may be out.
    # The native call writes the mask, which has to wait if `out` may yet be refused.
    if way == RECORDED and (out is None or mask is None):
        result = _native.softmax(x, options, None)
        _note_writes(mask)
        result = _forward_op.record(result, x, *flatten(options), False)
        return result if out is None else copy_into("softmax", out, result)
    refuse_tangents("softmax", values)
    return _dispatch(x, options, out, mask)


def _dispatch(x: Tensor, options: SoftmaxOptions, out: Any, mask: Any) -> Any:
    if post_ops := options.post_ops:
        old = out if any(isinstance(post_op, Sum) for post_op in post_ops) else None
        result, kept = _post_ops_op(x, old, *flatten_post_ops(post_ops), *flatten(options), mask is not None)
    else:
        result, kept = _forward_op(x, *flatten(options), mask is not None)
    if mask is not None:
        check_fits("softmax", "dropout's mask", mask, kept)
    if out is not None:
        result = copy_into("softmax", out, result)
    if mask is not None:
        mask.copy_(kept)
    return result


def softmax_backward(dy: Any, y: Any, given: Options, out: Any) -> Any:
    """Stand in for the native function of this name. The gradient is not differentiable in turn."""
    with torch.no_grad():
        return _backward(dy, y, SoftmaxOptions(*given), out)


def _backward(dy: Tensor, y: Any, options: SoftmaxOptions, out: Any = None) -> Any:
    if route((dy, y, out, options)) == DIRECT:
        dx = _native.softmax_backward(dy, y, options, out)
        _note_writes(out)
        return dx
    dx = _backward_op(dy, as_tensor(y), *flatten(_with_result_type(options, out, _GRADIENT_TYPES)))
    return dx if out is None else copy_into("softmax_backward", out, dx)


def _autocast_widens(x: Tensor) -> bool:
    """Tell whether autocast would give `torch.softmax` a float32 result, which on the CPU it does not."""
    return x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")


def _note_writes(*arrays: Any) -> None:
    for array in arrays:
        if array is not None:
            note_write(array)


def _with_result_type(options: SoftmaxOptions, out: Any, allowed: tuple[torch.dtype, ...]) -> SoftmaxOptions:
    if options.dtype is not None or not isinstance(out, Tensor) or out.dtype not in allowed:
        return options
    return SoftmaxOptions(*options[:8], DTYPES.index(out.dtype), *options[9:])


def _run_with_mask(x: Tensor, options: SoftmaxOptions, wants_mask: bool, out: Tensor | None) -> tuple[Tensor, Tensor]:
    mask = _new_mask(x, wants_mask)
    if wants_mask and options.dropout is not None:
        options = options._replace(dropout=replace(options.dropout, mask=mask))
    return _native.softmax(x, options, out), mask


def _new_mask(x: Tensor, wanted: bool) -> Tensor:
    return _new_result(x, DTYPES.index(torch.uint8)) if wanted else x.new_empty(0, dtype=torch.uint8)


def _new_result(like: Tensor, dtype: int | None) -> Tensor:
    return empty_dense_like(like, like.shape, result_type(like, dtype))


def _run_forward(x: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    return _run_with_mask(x, unflatten(flat[:-1]), flat[-1], None)


def _fake_forward(x: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    return _new_result(x, unflatten(flat[:-1]).dtype), _new_mask(x, flat[-1])


def _run_post_ops(x: Tensor, old: Tensor | None, *flat: Any) -> tuple[Tensor, Tensor]:
    options = unflatten(flat[3:-1])._replace(post_ops=unflatten_post_ops(*flat[:3]))
    out = None if old is None else copy_into("softmax", _new_result(x, options.dtype), old)
    return _run_with_mask(x, options, flat[-1], out)


def _is_scaled(options: SoftmaxOptions) -> bool:
    return any(isinstance(scale, Tensor) or scale != 1 for scale in (options.src_scale, options.dst_scale))


def _keep(arguments: Sequence[Any], results: Any) -> tuple[Any, Any]:
    """Keep the result where it is the softmax itself, and enough. Otherwise keep x, from which one pass gives that."""
    x, *flat, _wants_mask = arguments
    options = unflatten(flat)
    learns_logit_scale = getattr(options.logit_scale, "requires_grad", False)
    if options.dropout is not None or _is_scaled(options) or learns_logit_scale:
        return split_tensors((x, None, x.dtype, *flat))
    return split_tensors((None, results[0] if isinstance(results, tuple) else results, x.dtype, *flat))


def _differentiate(saved: Any, others: Any, needed: Sequence[bool], dy: Tensor, *_dmask: Any) -> tuple[Any, ...]:
    """Return the gradients of x and of the three scales."""
    x, y, x_dtype, *flat = join_tensors(saved, others)
    options = unflatten(flat)
    needs_dx, needs_dlogit, needs_dsrc, needs_ddst = needed[:4]
    common = torch.promote_types(x_dtype, dy.dtype)
    wide = DTYPES.index(accumulator_of(common))
    unscaled = options._replace(src_scale=1.0, dst_scale=1.0, dtype=wide)
    dx = dlogit = dsrc = ddst = None
    if y is None and (needs_dx or needs_dlogit):
        # Scales may be what keeps the result inside a narrow type's range, and dlogit's terms nearly cancel.
        dtype = wide if _is_scaled(options) or needs_dlogit else DTYPES.index(common)
        y = softmax(x, unscaled._replace(dropout=None, dtype=dtype), None)
    if needs_dx:
        dx = _backward(dy, y, options._replace(dtype=DTYPES.index(x_dtype)))
    if needs_dlogit:
        dlogit = _dot(_backward(dy, y, options._replace(logit_scale=1.0, dtype=wide)), _centred(x, unscaled))
    if needs_dsrc or needs_ddst:
        total = _dot(softmax(x, unscaled, None), dy)
        src, dst = (_like(total, scale) for scale in (options.src_scale, options.dst_scale))
        dsrc, ddst = total / dst, -total * src / dst / dst
    scales = (options.logit_scale, options.src_scale, options.dst_scale)
    dscales = [
        gradient.to(scale).reshape(scale.shape) if need and gradient is not None else None
        for gradient, scale, need in zip((dlogit, dsrc, ddst), scales, needed[1:4], strict=True)
    ]
    return dx, *dscales


def _centred(x: Tensor, options: SoftmaxOptions) -> Any:
    """Shift each row so that its likeliest values are near 0.

    A row's gradient sums to 0 but for rounding, which an offset such as a mask's -1e9 would magnify.
    """
    sign = torch.ones_like(options.logit_scale).copysign(options.logit_scale.detach())
    shifted = softmax(x, options._replace(log=True, logit_scale=sign, dropout=None), None)
    return shifted * _like(shifted, sign)


def _like(number: Tensor, scale: Any) -> Any:
    return scale.to(number).reshape(()) if isinstance(scale, Tensor) else scale


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Sum the products, of which one with a zero is zero: the other side may be a masked -inf, or padding."""
    return torch.where((a == 0) | (b == 0), 0, a * b).sum()


_forward_op = Operator(
    "softmax",
    _run_forward,
    _fake_forward,
    schema=f"(Tensor x, {SCHEMA}, bool wants_mask) -> (Tensor, Tensor)",
    derivative=Derivative(_keep, _differentiate),
)
_post_ops_op = Operator(
    "softmax_post_ops",
    _run_post_ops,
    lambda x, _old, *flat: _fake_forward(x, *flat[3:]),
    schema=f"(Tensor x, Tensor? old, {POST_OPS_SCHEMA}, {SCHEMA}, bool wants_mask) -> (Tensor, Tensor)",
)
_backward_op = Operator(
    "softmax_backward",
    lambda dy, y, *flat: _native.softmax_backward(dy, y, unflatten(flat), None),
    lambda dy, _y, *flat: _new_result(dy, unflatten(flat).dtype),
    schema=f"(Tensor dy, Tensor y, {SCHEMA}) -> Tensor",
)
