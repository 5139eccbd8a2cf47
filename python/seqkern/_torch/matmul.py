"""matmul on PyTorch tensors, and torch.ops.seqkern.matmul and matmul_backward."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd.graph import increment_version

from seqkern import _native
from seqkern._torch.dispatch import DIRECT, RECORDED, autocast, copy_into, flatten_small, refuse_tangents, route
from seqkern._torch.tensors import DTYPES, accumulator_of, as_tensor, fake_dense_like


def matmul(
    x: Any, y: Any, trans_x: bool, trans_y: bool, scale: Any, dtype: int | None, out: Any, backend: str | None
) -> Any:
    """Stand in for the native function of this name."""
    if _is_any_autocast_enabled() and out is None:
        x, y = autocast(x), autocast(y)
    way = route((x, y, scale, out))
    if way == DIRECT:
        result = _native.matmul(x, y, trans_x, trans_y, scale, dtype, out, backend)
        if out is not None and isinstance(out, Tensor):
            increment_version(out)
        return result
    if dtype is None and isinstance(out, Tensor) and out.dtype in DTYPES:
        dtype = DTYPES.index(out.dtype)
    if way == RECORDED:
        made = _native.matmul(x, y, trans_x, trans_y, scale, dtype, None, backend)
        result = _Recorded.apply(x, as_tensor(y), *_flatten(scale), trans_x, trans_y, backend, (made,))
    else:
        refuse_tangents("matmul", (x, y, scale))
        result = _forward(x, _operand("matmul", "y", y), *_flatten(scale), trans_x, trans_y, backend, dtype)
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
    backend: str | None,
) -> tuple[Any, Any]:
    """Stand in for the native function of this name. The gradients are not differentiable in turn."""
    with torch.no_grad():
        if route((dout, x, y, scale)) == DIRECT:
            return _native.matmul_backward(dout, x, y, trans_x, trans_y, scale, wants_x, wants_y, backend)
        x, y = _operand("matmul_backward", "x", x), _operand("matmul_backward", "y", y)
        return _gradients(dout, x, y, (*_flatten(scale), trans_x, trans_y, backend), wants_x, wants_y)


def _operand(operator: str, name: str, value: Any) -> Tensor:
    tensor = as_tensor(value)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operator}: {name} is of type {type(value).__name__}, expected an array")
    return tensor


def _flatten(scale: Any) -> tuple[Tensor | None, Any]:
    number, vector = flatten_small(scale, real=True)
    return vector, number if vector is None else 1.0


@torch.library.custom_op("seqkern::matmul", mutates_args=())
def _forward(
    x: Tensor,
    y: Tensor,
    scales: Tensor | None,
    scale: float,
    trans_x: bool,
    trans_y: bool,
    backend: str | None,
    dtype: int | None,
) -> Tensor:
    result: Tensor = _native.matmul(x, y, trans_x, trans_y, scale if scales is None else scales, dtype, None, backend)
    return result


@_forward.register_fake
def _(
    x: Tensor, y: Tensor, _scales: Any, _scale: float, trans_x: bool, trans_y: bool, _backend: Any, dtype: Any
) -> Any:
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
    shape = (*batches, *rows, *columns)
    usual = x.dtype if x.is_floating_point() else torch.float32
    return x.new_empty(shape, dtype=usual if dtype is None else DTYPES[dtype])


@torch.library.custom_op("seqkern::matmul_backward", mutates_args=())
def _backward(
    x: Tensor,
    y: Tensor,
    scales: Tensor | None,
    scale: float,
    trans_x: bool,
    trans_y: bool,
    backend: str | None,
    dout: Tensor,
    wanted: list[bool],
) -> list[Tensor]:
    factor = scale if scales is None else scales
    gradients = _native.matmul_backward(dout, x, y, trans_x, trans_y, factor, wanted[0], wanted[1], backend)
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _(x: Tensor, y: Tensor, *others: Any) -> list[Tensor]:
    return [fake_dense_like(like, like.shape) for flag, like in zip(others[-1], (x, y), strict=True) if flag]


def _gradients(dout: Tensor, x: Tensor, y: Tensor, options: Any, wants_x: bool, wants_y: bool) -> tuple[Any, Any]:
    """Run the backward. The options are the operators' arguments from `scales` to `backend`."""
    scales, scale, trans_x, trans_y, backend = options
    if not (wants_x or wants_y):
        return None, None
    if route((dout, x, y, scales)) == DIRECT:
        factor = scale if scales is None else scales
        return _native.matmul_backward(dout, x, y, trans_x, trans_y, factor, wants_x, wants_y, backend)
    results = _backward(x, y, *options, dout, [wants_x, wants_y])
    return results[0] if wants_x else None, results[-1] if wants_y else None


def _product_gradients(ctx: Any, dout: Tensor, x: Tensor, y: Tensor, scales: Any, needed: Any) -> tuple[Any, Any, Any]:
    """Return the gradients of x, y and the scales in a product with the options that `ctx` holds."""
    dx = dy = dscales = None
    if needed[0] or needed[1]:
        dx, dy = _gradients(dout.to(x.dtype), x, y, (scales, *ctx.options), needed[0], needed[1])
    if needed[2]:
        # The saved result would not do, as it is lost where a scale is zero.
        wide = DTYPES.index(accumulator_of(x.dtype))
        terms = _forward(x, y, None, *ctx.options, wide) * dout
        dscales = torch.atleast_1d(terms).sum_to_size(scales.shape).to(scales)
    return dx, dy, dscales


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:7]


def _differentiate(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
    x, y, scales = ctx.saved_tensors
    return *_product_gradients(ctx, dout, x, y, scales, ctx.needs_input_grad), *[None] * 5


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], inputs[7])
    ctx.options, ctx.wanted = inputs[3:7], inputs[8]


def _differentiate_backward(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    """Use that the sum of dx * u is that of dout * matmul(u, y), and likewise for dy."""
    x, y, scales, dout = ctx.saved_tensors
    needs_x, needs_y, needs_scales = ctx.needs_input_grad[:3]
    terms = []
    if ctx.wanted[0]:
        terms.append((cotangents[0], y, (False, needs_y, needs_scales)))
    if ctx.wanted[1]:
        terms.append((x, cotangents[-1], (needs_x, False, needs_scales)))
    shares = [
        (
            *_product_gradients(ctx, dout, left, right, scales, needed),
            _forward(left, right, scales, *ctx.options, None) if ctx.needs_input_grad[7] else None,
        )
        for left, right, needed in terms
    ]
    present = ([share for share in column if share is not None] for column in zip(*shares, strict=True))
    dx, dy, dscales, ddout = (sum(parts[1:], parts[0]) if parts else None for parts in present)
    return dx, dy, dscales, None, None, None, None, ddout, None


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(_differentiate_backward, setup_context=_save_backward)


class _Recorded(torch.autograd.Function):
    """Gives a gradient to a result that the native module has made, which takes the place of the operator's dtype."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        (result,) = arguments[-1]
        _save(ctx, arguments, result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return _differentiate(ctx, *gradients)
