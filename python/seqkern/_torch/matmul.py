"""matmul on PyTorch tensors, and torch.ops.seqkern.matmul and matmul_backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._torch.dispatch import (
    DIRECT,
    RECORDED,
    autocast,
    copy_into,
    note_write,
    refuse_tangents,
    route,
)
from seqkern._torch.private import is_any_autocast_enabled
from seqkern._torch.registration import Derivative, Operator
from seqkern._torch.tensors import (
    DTYPES,
    accumulator_of,
    as_tensor,
    empty_dense_like,
    number_or_tensor,
    required_tensor,
    result_type,
)

# Both operators' arguments start with these.
_PRODUCT = "Tensor x, Tensor y, Tensor? scales, float scale, bool trans_x, bool trans_y, str? backend"
# The forward's end with these, which a saved program may lack.
_SHIFTS = (
    "Tensor? bias=None, Tensor? y_zero_points=None, "
    "SymInt x_zero_point=0, SymInt y_zero_point=0, SymInt out_zero_point=0"
)
_NO_SHIFTS = (None, None, 0, 0, 0)


def matmul(
    x: Any,
    y: Any,
    trans_x: bool,
    trans_y: bool,
    scale: Any,
    bias: Any,
    x_zero_point: Any,
    y_zero_point: Any,
    out_zero_point: Any,
    dtype: int | None,
    out: Any,
    backend: str | None,
) -> Any:
    """Stand in for the native function of this name."""
    if is_any_autocast_enabled() and out is None:
        x, y = autocast(x), autocast(y)
    shifts = (bias, x_zero_point, y_zero_point, out_zero_point)
    way = route((x, y, scale, out, *shifts))
    if way == DIRECT:
        result = _native.matmul(x, y, trans_x, trans_y, scale, *shifts, dtype, out, backend)
        if out is not None:
            note_write(out)
        return result
    if dtype is None and isinstance(out, Tensor) and out.dtype in DTYPES:
        dtype = DTYPES.index(out.dtype)
    if way == RECORDED:
        made = _native.matmul(x, y, trans_x, trans_y, scale, *shifts, dtype, None, backend)
        result = _forward_op.record(
            made, x, as_tensor(y), *_flatten(scale), trans_x, trans_y, backend, dtype, *_flatten_shifts(*shifts)
        )
    else:
        refuse_tangents("matmul", (x, y, scale, bias))
        y = required_tensor("matmul", "y", y)
        result = _forward_op(x, y, *_flatten(scale), trans_x, trans_y, backend, dtype, *_flatten_shifts(*shifts))
    return result if out is None else copy_into("matmul", out, result)


def matmul_backward(
    dout: Any,
    x: Any,
    y: Any,
    trans_x: bool,
    trans_y: bool,
    scale: Any,
    wants_x: bool,
    wants_y: bool,
    wants_bias: bool,
    backend: str | None,
) -> tuple[Any, Any, Any]:
    """Stand in for the native function of this name. The gradients are not differentiable in turn."""
    with torch.no_grad():
        if route((dout, x, y, scale)) == DIRECT:
            return _native.matmul_backward(dout, x, y, trans_x, trans_y, scale, wants_x, wants_y, wants_bias, backend)
        x, y = required_tensor("matmul_backward", "x", x), required_tensor("matmul_backward", "y", y)
        dx, dy = _gradients(dout, (x, y, *_flatten(scale), trans_x, trans_y, backend), wants_x, wants_y)
        return dx, dy, _column_sums(dout, dout.dtype) if wants_bias else None


def _flatten(scale: Any) -> tuple[Tensor | None, Any]:
    number, vector = number_or_tensor(scale, real=True)
    return vector, number if vector is None else 1.0


def _flatten_shifts(bias: Any, x_zero_point: Any, y_zero_point: Any, out_zero_point: Any) -> tuple[Any, ...]:
    number, biases = number_or_tensor(bias, real=True)
    if number is not None:
        raise TypeError(f"matmul: bias is of type {type(bias).__name__}, expected a list or an array")
    y_number, y_vector = number_or_tensor(y_zero_point)
    x_number, out_number = (
        point.item() if hasattr(point, "item") else point for point in (x_zero_point, out_zero_point)
    )
    return biases, y_vector, x_number, y_number if y_vector is None else 0, out_number


def _column_sums(dout: Tensor, dtype: torch.dtype) -> Tensor:
    rows = torch.atleast_2d(dout)
    return rows.sum(tuple(range(rows.dim() - 1)), dtype=torch.promote_types(dout.dtype, dtype)).to(dtype)


def _native_arguments(product: Sequence[Any]) -> tuple[Any, Any, bool, bool, Any]:
    x, y, scales, scale, trans_x, trans_y, _backend = product
    return x, y, trans_x, trans_y, scale if scales is None else scales


def _run_forward(*arguments: Any) -> Any:
    product, dtype, given = arguments[:7], arguments[7], arguments[8:]
    bias, y_zero_points, x_zero_point, y_zero_point, out_zero_point = (*given, *_NO_SHIFTS[len(given) :])
    shifts = (bias, x_zero_point, y_zero_point if y_zero_points is None else y_zero_points, out_zero_point)
    return _native.matmul(*_native_arguments(product), *shifts, dtype, None, product[-1])


def _fake_forward(x: Tensor, y: Tensor, *others: Any) -> Tensor:
    _scales, _scale, trans_x, trans_y, _backend, dtype = others[:6]
    for name, operand in (("x", x), ("y", y)):
        if operand.dim() == 0:
            raise ValueError(f"matmul: {name} is a scalar, expected rank 1 or more")
    shapes = f"matmul: x has shape {tuple(x.shape)} and y {tuple(y.shape)}"
    if x.size(-2 if trans_x and x.dim() > 1 else -1) != y.size(-1 if trans_y or y.dim() == 1 else -2):
        raise ValueError(f"{shapes}, expected equal inner sizes")
    try:
        batches = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except RuntimeError as error:
        raise ValueError(f"{shapes}, expected batch sizes that broadcast") from error
    rows = [x.size(-1 if trans_x else -2)] if x.dim() > 1 else []
    columns = [y.size(-2 if trans_y else -1)] if y.dim() > 1 else []
    return x.new_empty((*batches, *rows, *columns), dtype=result_type(x, dtype))


def _run_backward(*arguments: Any) -> list[Tensor]:
    *product, dout, (wants_x, wants_y) = arguments
    gradients = _native.matmul_backward(dout, *_native_arguments(product), wants_x, wants_y, False, product[-1])
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(x: Tensor, y: Tensor, *others: Any) -> list[Tensor]:
    return [empty_dense_like(like, like.shape) for flag, like in zip(others[-1], (x, y), strict=True) if flag]


def _gradients(dout: Tensor, product: Sequence[Any], wants_x: bool, wants_y: bool) -> tuple[Any, Any]:
    if not (wants_x or wants_y):
        return None, None
    if route((dout, *product[:3])) == DIRECT:
        return _native.matmul_backward(dout, *_native_arguments(product), wants_x, wants_y, False, product[-1])[:2]
    results = _backward_op(*product, dout, [wants_x, wants_y])
    return results[0] if wants_x else None, results[-1] if wants_y else None


def _differentiate(
    tensors: Any, options: Any, needed: Sequence[bool], dout: Tensor, shifts: Sequence[Any] = ()
) -> tuple[Any, Any, Any]:
    """Return the gradients of x, y and the scales."""
    x, y, scales = tensors
    dx = dy = dscales = None
    if needed[0] or needed[1]:
        # bfloat16 has the range of a float32 dout, and faster products. float16 lacks that range.
        narrowed = dout.to(x.dtype) if x.dtype == torch.bfloat16 else dout
        dx, dy = _gradients(narrowed, (*tensors, *options), needed[0], needed[1])
    if needed[2]:
        # The saved result would not do, as it is lost where a scale is zero.
        terms = _forward_op(x, y, None, *options, DTYPES.index(accumulator_of(x.dtype)), *shifts) * dout
        dscales = torch.atleast_1d(terms).sum_to_size(scales.shape).to(scales)
    return dx, dy, dscales


def _keep_forward(arguments: Sequence[Any], _result: Any) -> tuple[Any, Any]:
    bias, y_zero_points, *zero_points = arguments[8:]
    form = None if bias is None else (bias.shape, bias.dtype, bias.device)
    return (*arguments[:3], y_zero_points), (arguments[3:7], form, zero_points)


def _differentiate_forward(saved: Any, others: Any, needed: Sequence[bool], dout: Tensor) -> tuple[Any, ...]:
    (*tensors, y_zero_points), (options, bias_form, zero_points) = saved, others
    gradients = _differentiate(tensors, options, needed, dout, (None, y_zero_points, *zero_points))
    if bias_form is None or not needed[8]:
        return gradients
    shape, dtype, device = bias_form
    return *gradients, None, None, None, None, None, _column_sums(dout, dtype).sum_to_size(shape).to(device)


def _keep_backward(arguments: Sequence[Any], _results: Any) -> tuple[Any, Any]:
    x, y, scales, *options, dout, wanted = arguments
    return (x, y, scales, dout), (*options, wanted)


def _differentiate_backward(saved: Any, others: Any, needed: Sequence[bool], *cotangents: Tensor) -> tuple[Any, ...]:
    """Use that the sum of dx * u is that of dout * matmul(u, y), and likewise for dy."""
    (x, y, scales, dout), (*options, (has_dx, has_dy)) = saved, others
    needs_x, needs_y, needs_scales = needed[:3]
    terms = []
    if has_dx:
        terms.append(((cotangents[0], y, scales), (False, needs_y, needs_scales)))
    if has_dy:
        terms.append(((x, cotangents[-1], scales), (needs_x, False, needs_scales)))
    dtype = DTYPES.index(dout.dtype)
    shares = [
        (*_differentiate(tensors, options, needs, dout), _forward_op(*tensors, *options, dtype) if needed[7] else None)
        for tensors, needs in terms
    ]
    present = ([share for share in column if share is not None] for column in zip(*shares, strict=True))
    dx, dy, dscales, ddout = (sum(parts[1:], parts[0]) if parts else None for parts in present)
    return dx, dy, dscales, None, None, None, None, ddout


_forward_op = Operator(
    "matmul",
    _run_forward,
    _fake_forward,
    schema=f"({_PRODUCT}, SymInt? dtype, {_SHIFTS}) -> Tensor",
    derivative=Derivative(_keep_forward, _differentiate_forward),
)
_backward_op = Operator(
    "matmul_backward",
    _run_backward,
    _fake_backward,
    schema=f"({_PRODUCT}, Tensor dout, bool[] wanted) -> Tensor[]",
    derivative=Derivative(_keep_backward, _differentiate_backward),
)
