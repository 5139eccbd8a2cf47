"""Softmax on PyTorch tensors, and torch.ops.seqkern.softmax, softmax_post_ops and softmax_backward."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._softmax_options import Sum
from seqkern._tables import SOFTMAX
from seqkern._torch import vmap
from seqkern._torch.arguments import is_dtensor
from seqkern._torch.dispatch import DIRECT, RECORDED, check_fits, copy_into, note_write, route
from seqkern._torch.formulas import softmax as formula
from seqkern._torch.formulas.pieces import one_piece
from seqkern._torch.options import OperatorWithOptions, Schema
from seqkern._torch.post_ops import POST_OPS_SCHEMA, flatten_post_ops, operands_of, unflatten_post_ops
from seqkern._torch.private import is_any_autocast_enabled
from seqkern._torch.registration import Derivative, Rules
from seqkern._torch.tensors import DTYPES, accumulator_of, as_tensor, empty_dense_like, products, result_type
from seqkern._types import Options

_SCHEMA = Schema(SOFTMAX)
_GRADIENT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_RESULT_TYPES = (*_GRADIENT_TYPES, torch.int8, torch.uint8)
_POST_OPS, _DROPOUT = SOFTMAX.places["post_ops"], SOFTMAX.places["dropout"]
_NO_POST_OPS = SOFTMAX.defaults["post_ops"]
_scales_of = itemgetter(*SOFTMAX.differentiable)


def softmax(x: Any, options: Options, out: Any) -> Any:
    """Stand in for the native function of this name."""
    if is_any_autocast_enabled() and out is None and _autocast_widens(x) and SOFTMAX.get(options, "dtype") is None:
        options = SOFTMAX.replace(options, dtype=DTYPES.index(torch.float32))
    post_ops, dropout = options[_POST_OPS], options[_DROPOUT]
    mask = None if dropout is None else getattr(dropout, "mask", None)
    operands = () if post_ops is _NO_POST_OPS else operands_of(post_ops)
    way = route((x, out, options, operands))
    if way == DIRECT:
        result = _native.softmax(x, options, out)
        if out is not None or mask is not None:
            note_write(out)
            note_write(mask)
        return result

    values = (x, out, *options, *operands)
    if post_ops and _needs_gradient(values):
        raise ValueError("softmax: post_ops are given with a tensor that requires a gradient, expected only one")
    if out is not None:
        options = _with_result_type(options, out, _RESULT_TYPES)
        x = x.clone() if _needs_gradient(values) else x  # The backward may need it, and it may be out.
    # The native call writes the mask, which has to wait if `out` may yet be refused.
    if way == RECORDED and (out is None or mask is None):
        result = _forward_op.record(_native.softmax(x, options, None), (x,), options)
        if mask is not None:
            note_write(mask)
        return result if out is None else copy_into("softmax", out, result)
    if any(map(is_dtensor, values)):
        from seqkern._torch import dtensor

        result = dtensor.softmax(partial(softmax, out=None), x, options)
        return result if out is None else copy_into("softmax", out, result)
    return _dispatch(x, options, out, mask)


def _needs_gradient(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _dispatch(x: Tensor, options: Options, out: Any, mask: Any) -> Any:
    if post_ops := options[_POST_OPS]:
        old = out if any(isinstance(post_op, Sum) for post_op in post_ops) else None
        result, kept = _post_ops_op(x, old, *flatten_post_ops(post_ops), mask is not None, options)
    else:
        result, kept = _forward_op(x, mask is not None, options)
    if mask is not None:
        check_fits("softmax", "dropout's mask", mask, kept)
    if out is not None:
        result = copy_into("softmax", out, result)
    if mask is not None:
        mask.copy_(kept)
    return result


def softmax_backward(dy: Any, y: Any, options: Options, out: Any) -> Any:
    """Stand in for the native function of this name. The gradient is not differentiable in turn."""
    with torch.no_grad():
        return _backward(dy, y, options, out)


def _backward(dy: Tensor, y: Any, options: Options, out: Any = None) -> Any:
    if route((dy, y, out, options)) == DIRECT:
        dx = _native.softmax_backward(dy, y, options, out)
        note_write(out)
        return dx
    dx = _backward_op(dy, as_tensor(y), _with_result_type(options, out, _GRADIENT_TYPES))
    return dx if out is None else copy_into("softmax_backward", out, dx)


def _autocast_widens(x: Tensor) -> bool:
    """Tell whether autocast would give `torch.softmax` a float32 result, which on the CPU it does not."""
    return x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")


def _with_result_type(options: Options, out: Any, allowed: tuple[torch.dtype, ...]) -> Options:
    if not isinstance(out, Tensor) or out.dtype not in allowed or SOFTMAX.get(options, "dtype") is not None:
        return options
    return SOFTMAX.replace(options, dtype=DTYPES.index(out.dtype))


def _run_forward(x: Tensor, wants_mask: bool, options: Options, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    mask = _new_mask(x, wants_mask)
    if wants_mask and options[_DROPOUT] is not None:
        options = SOFTMAX.replace(options, dropout=replace(options[_DROPOUT], mask=mask))
    return _native.softmax(x, options, out), mask


def _run_post_ops(x: Tensor, old: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    *post_ops, wants_mask, options = arguments
    out = None if old is None else copy_into("softmax", _new_result(x, options), old)
    return _run_forward(x, wants_mask, SOFTMAX.replace(options, post_ops=unflatten_post_ops(*post_ops)), out)


def _fake_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, wants_mask, options = arguments
    return _new_result(x, options), _new_mask(x, wants_mask)


def _new_mask(x: Tensor, wanted: bool) -> Tensor:
    return empty_dense_like(x, x.shape, torch.uint8) if wanted else x.new_empty(0, dtype=torch.uint8)


def _new_result(like: Tensor, options: Options) -> Tensor:
    return empty_dense_like(like, like.shape, result_type(like, SOFTMAX.get(options, "dtype")))


def _is_one(scale: Any) -> bool:
    return isinstance(scale, (float, int)) and scale == 1


def _keep(arguments: Sequence[Any], results: Any) -> tuple[Any, Any]:
    """Keep the result where it is the softmax itself, and enough. Otherwise keep x, from which one pass gives that."""
    x, options = arguments[0], arguments[-1]
    (held, rest), (logit_scale, src, dst) = _SCHEMA.hold(options), _scales_of(options)
    if options[_DROPOUT] is None and _is_one(src) and _is_one(dst) and not getattr(logit_scale, "requires_grad", False):
        return (None, results[0] if isinstance(results, tuple) else results, *held), (x.dtype, rest)
    return (x, None, *held), (x.dtype, rest)


def _differentiate(saved: Any, others: Any, needed: Sequence[bool], dy: Tensor, *_dmask: Any) -> tuple[Any, ...]:
    """Return the gradients of x and of the three scales."""
    (x, y, *held), (x_dtype, rest) = saved, others
    options = _SCHEMA.restore(held, rest)
    scales = _scales_of(options)
    needs_dx, needs_dlogit, needs_dsrc, needs_ddst = needed[:4]
    common = torch.promote_types(x_dtype, dy.dtype)
    wide = DTYPES.index(accumulator_of(common))
    unscaled = SOFTMAX.replace(options, src_scale=1.0, dst_scale=1.0, dtype=wide)
    dx = dlogit = dsrc = ddst = None
    if y is None and (needs_dx or needs_dlogit):
        # Scales may be what keeps the result inside a narrow type's range, and dlogit's terms nearly cancel.
        dtype = DTYPES.index(common) if all(map(_is_one, scales[1:])) and not needs_dlogit else wide
        y = softmax(x, SOFTMAX.replace(unscaled, dropout=None, dtype=dtype), None)
    if needs_dx:
        dx = _backward(dy, y, SOFTMAX.replace(options, dtype=DTYPES.index(x_dtype)))
    if needs_dlogit:
        dlogits = _backward(dy, y, SOFTMAX.replace(options, logit_scale=1.0, dtype=wide))
        dlogit = products(dlogits, _centred(x, unscaled)).sum()
    if needs_dsrc or needs_ddst:
        total = products(softmax(x, unscaled, None), dy).sum()
        src, dst = (_like(total, scale) for scale in scales[1:])
        dsrc, ddst = total / dst, -total * src / dst / dst
    dscales = [
        gradient.to(scale).reshape(scale.shape) if need and gradient is not None else None
        for gradient, scale, need in zip((dlogit, dsrc, ddst), scales, needed[1:4], strict=True)
    ]
    return dx, *dscales


def _centred(x: Tensor, options: Options) -> Any:
    """Shift each row so that its likeliest values are near 0.

    A row's gradient sums to 0 but for rounding, which an offset such as a mask's -1e9 would magnify.
    """
    logit_scale = SOFTMAX.get(options, "logit_scale")
    sign = torch.ones_like(logit_scale).copysign(logit_scale.detach())
    shifted = softmax(x, SOFTMAX.replace(options, log=True, logit_scale=sign, dropout=None), None)
    return shifted * _like(shifted, sign)


def _like(number: Tensor, scale: Any) -> Any:
    return scale.to(number).reshape(()) if isinstance(scale, Tensor) else scale


def _rules(compute: Callable[..., Any], fold: Callable[..., Any]) -> Rules:
    return Rules(partial(one_piece, compute), partial(compute, is_export=True), fold)


_forward_op = OperatorWithOptions(
    "softmax",
    _run_forward,
    _fake_forward,
    inputs="Tensor x",
    options=_SCHEMA,
    extras="bool wants_mask",
    results="(Tensor, Tensor)",
    derivative=Derivative(_keep, _differentiate),
    rules=_rules(formula.forward, vmap.softmax),
)
_post_ops_op = OperatorWithOptions(
    "softmax_post_ops",
    _run_post_ops,
    _fake_forward,
    inputs=f"Tensor x, Tensor? old, {POST_OPS_SCHEMA}",
    options=_SCHEMA,
    extras="bool wants_mask",
    results="(Tensor, Tensor)",
    rules=Rules(whole=formula.refuse_post_ops),
)
_backward_op = OperatorWithOptions(
    "softmax_backward",
    lambda dy, y, options: _native.softmax_backward(dy, y, options, None),
    lambda dy, _y, options: _new_result(dy, options),
    inputs="Tensor dy, Tensor y",
    options=_SCHEMA,
    results="Tensor",
    rules=_rules(formula.backward, vmap.softmax_backward),
)
