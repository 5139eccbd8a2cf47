"""matmul on PyTorch tensors, and torch.ops.seqkern.matmul and matmul_backward."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._tables import MATMUL, MATMUL_BACKWARD
from seqkern._torch import vmap
from seqkern._torch.arguments import is_dtensor
from seqkern._torch.dispatch import DIRECT, RECORDED, autocast, copy_into, note_write, route
from seqkern._torch.formulas import matmul as formula
from seqkern._torch.options import OperatorWithOptions, Schema
from seqkern._torch.private import is_any_autocast_enabled
from seqkern._torch.registration import Derivative, Rules
from seqkern._torch.tensors import DTYPES, accumulator_of, as_tensor, empty_dense_like, required_tensor, result_type
from seqkern._types import Options

_SCHEMA, _BACKWARD_SCHEMA = Schema(MATMUL), Schema(MATMUL_BACKWARD)
_BIAS = MATMUL.places["bias"]
_backward_options = itemgetter(*(MATMUL.places[name] for name in MATMUL_BACKWARD.names))


def matmul(x: Any, y: Any, options: Options, out: Any) -> Any:
    """Stand in for the native function of this name."""
    if is_any_autocast_enabled() and out is None:
        x, y = autocast(x), autocast(y)
    way = route((x, y, out, options))
    if way == DIRECT:
        result = _native.matmul(x, y, options, out)
        if out is not None:
            note_write(out)
        return result
    if out is not None and isinstance(out, Tensor) and out.dtype in DTYPES and MATMUL.get(options, "dtype") is None:
        options = MATMUL.replace(options, dtype=DTYPES.index(out.dtype))
    if way == RECORDED:
        result = _forward_op.record(_native.matmul(x, y, options, None), (x, as_tensor(y)), options)
    elif any(map(is_dtensor, (x, y, *options))):
        from seqkern._torch import dtensor

        result = dtensor.matmul(
            partial(matmul, out=None), x, required_tensor("matmul", "y", y), _SCHEMA.as_tensors(options)
        )
    else:
        result = _forward_op(x, required_tensor("matmul", "y", y), options)
    return result if out is None else copy_into("matmul", out, result)


def matmul_backward(dout: Any, x: Any, y: Any, options: Options, wanted: Sequence[bool]) -> tuple[Any, Any, Any]:
    """Stand in for the native function of this name. The gradients are not differentiable in turn."""
    with torch.no_grad():
        if route((dout, x, y, options)) == DIRECT:
            return _native.matmul_backward(dout, x, y, options, wanted)
        x, y = required_tensor("matmul_backward", "x", x), required_tensor("matmul_backward", "y", y)
        dx, dy = _gradients(dout, x, y, options, wanted[0], wanted[1])
        return dx, dy, _column_sums(dout, dout.dtype) if wanted[2] else None


def _column_sums(dout: Tensor, dtype: torch.dtype) -> Any:
    rows = torch.atleast_2d(dout)
    return rows.sum(tuple(range(rows.dim() - 1)), dtype=torch.promote_types(dout.dtype, dtype)).to(dtype)


def _fake_forward(x: Tensor, y: Tensor, options: Options) -> Tensor:
    trans_x, trans_y = MATMUL.get(options, "trans_x"), MATMUL.get(options, "trans_y")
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
    return x.new_empty((*batches, *rows, *columns), dtype=result_type(x, MATMUL.get(options, "dtype")))


def _run_backward(x: Tensor, y: Tensor, dout: Tensor, wanted: list[bool], options: Options) -> list[Tensor]:
    gradients = _native.matmul_backward(dout, x, y, options, (*wanted, False))
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(x: Tensor, y: Tensor, _dout: Tensor, wanted: list[bool], _options: Options) -> list[Tensor]:
    return [empty_dense_like(like, like.shape) for flag, like in zip(wanted, (x, y), strict=True) if flag]


def _gradients(dout: Tensor, x: Tensor, y: Tensor, options: Options, wants_x: bool, wants_y: bool) -> tuple[Any, Any]:
    if not (wants_x or wants_y):
        return None, None
    if route((dout, x, y, options)) == DIRECT:
        return _native.matmul_backward(dout, x, y, options, (wants_x, wants_y, False))[:2]
    results = _backward_op(x, y, dout, [wants_x, wants_y], options)
    return results[0] if wants_x else None, results[-1] if wants_y else None


def _differentiate_product(x: Tensor, y: Tensor, options: Options, needed: Sequence[bool], dout: Tensor) -> list[Any]:
    """Return the gradients of x, y and the scales, from the forward's options without a bias."""
    dx = dy = dscales = None
    if needed[0] or needed[1]:
        # bfloat16 has the range of a float32 dout, and faster products. float16 lacks that range.
        narrowed = dout.to(x.dtype) if x.dtype == torch.bfloat16 else dout
        dx, dy = _gradients(narrowed, x, y, _backward_options(options), needed[0], needed[1])
    if needed[2]:
        # The saved result would not do, as it is lost where a scale is zero.
        unscaled = MATMUL.replace(options, scale=1.0, dtype=DTYPES.index(accumulator_of(x.dtype)))
        scales = MATMUL.get(options, "scale")
        dscales = torch.atleast_1d(_forward_op(x, y, unscaled) * dout).sum_to_size(scales.shape).to(scales)
    return [dx, dy, dscales]


def _keep(arguments: Sequence[Any], _result: Any) -> tuple[Any, Any]:
    x, y, options = arguments
    bias_form = None
    if (bias := options[_BIAS]) is not None:  # No gradient depends on its values.
        options = MATMUL.replace(options, bias=None)
        bias_form = (bias.shape, bias.dtype, bias.device) if isinstance(bias, Tensor) else None
    held, rest = _SCHEMA.hold(options)
    return (x, y, *held), (rest, bias_form)


def _differentiate(saved: Any, others: Any, needed: Sequence[bool], dout: Tensor) -> list[Any]:
    (x, y, *held), (rest, bias_form) = saved, others
    gradients = _differentiate_product(x, y, _SCHEMA.restore(held, rest), needed, dout)
    if needed[3]:
        shape, dtype, device = bias_form
        gradients.append(_column_sums(dout, dtype).sum_to_size(shape).to(device))
    return gradients


def _keep_backward(arguments: Sequence[Any], _results: Any) -> tuple[Any, Any]:
    x, y, dout, wanted, options = arguments
    held, rest = _BACKWARD_SCHEMA.hold(options)
    return (x, y, dout, *held), (rest, wanted)


def _differentiate_backward(saved: Any, others: Any, needed: Sequence[bool], *cotangents: Tensor) -> list[Any]:
    """Use that the sum of dx * u is that of dout * matmul(u, y), and likewise for dy."""
    (x, y, dout, *held), (rest, (has_dx, has_dy)) = saved, others
    shared = dict(zip(MATMUL_BACKWARD.names, _BACKWARD_SCHEMA.restore(held, rest), strict=True))
    options = MATMUL.make(**shared, dtype=DTYPES.index(dout.dtype))
    needs_x, needs_y, needs_dout, needs_scales = needed
    terms = []
    if has_dx:
        terms.append((cotangents[0], y, (False, needs_y, needs_scales)))
    if has_dy:
        terms.append((x, cotangents[-1], (needs_x, False, needs_scales)))
    shares = [
        (*_differentiate_product(a, b, options, needs, dout), _forward_op(a, b, options) if needs_dout else None)
        for a, b, needs in terms
    ]
    present = ([share for share in column if share is not None] for column in zip(*shares, strict=True))
    dx, dy, dscales, ddout = (sum(parts[1:], parts[0]) if parts else None for parts in present)
    return [dx, dy, ddout, dscales]


_forward_op = OperatorWithOptions(
    "matmul",
    lambda x, y, options: _native.matmul(x, y, options, None),
    _fake_forward,
    inputs="Tensor x, Tensor y",
    options=_SCHEMA,
    results="Tensor",
    derivative=Derivative(_keep, _differentiate),
    rules=Rules(formula.pieces, formula.whole, vmap.matmul),
)
_backward_op = OperatorWithOptions(
    "matmul_backward",
    _run_backward,
    _fake_backward,
    inputs="Tensor x, Tensor y",
    options=_BACKWARD_SCHEMA,
    extras="Tensor dout, bool[] wanted",
    results="Tensor[]",
    derivative=Derivative(_keep_backward, _differentiate_backward),
    rules=Rules(formula.backward_pieces, fold=vmap.matmul_backward),
)
