"""The linear cross-entropy on PyTorch tensors, and torch.ops.seqkern.linear_cross_entropy and its backward.

The forward of a mean or a sum makes the gradients too, which spares the backward the logits' product. They wait in
float32, so that none underflows before the loss's own gradient, with any loss scale in it, has been applied. A large
weight's may wait in bfloat16, which has the same range.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqkern import _native
from seqkern._libraries import dtype_index
from seqkern._tables import LINEAR_CROSS_ENTROPY
from seqkern._torch.dispatch import DIRECT, DISPATCHED, autocast, refuse_tangents, route
from seqkern._torch.options import OperatorWithOptions, Schema
from seqkern._torch.private import is_exporting, may_use_up_saved_tensors
from seqkern._torch.registration import Derivative, record
from seqkern._torch.tensors import accumulator_of, as_tensor, empty_dense_like, required_tensor
from seqkern._types import Options

_NAME = "linear_cross_entropy"
_SCHEMA = Schema(LINEAR_CROSS_ENTROPY)


def linear_cross_entropy(x: Tensor, weight: Any, options: Options) -> Any:
    """Return the loss."""
    given = _inputs(x, weight, options)
    x, weight, options = autocast(x), autocast(weight), _SCHEMA.autocast(options)
    way = route((x, weight, options))
    # An exported program may never be differentiated.
    is_early = torch.is_grad_enabled() and _is_reduced(options) and not is_exporting()
    wanted = [is_early and isinstance(value, Tensor) and value.requires_grad for value in given]
    if way == DISPATCHED:
        refuse_tangents(_NAME, given)
        return _forward_op(x, required_tensor(_NAME, "weight", weight), wanted, options)[0]
    is_converted = x is not given[0] or weight is not given[1]
    loss, *gradients = _native.linear_cross_entropy(x, weight, wanted, options, not is_converted)
    if way == DIRECT:
        return loss
    # Under autocast the float32 gradients go straight to the tensors that were given.
    made = [
        None if gradient is None else (gradient, value.dtype) for gradient, value in zip(gradients, given, strict=True)
    ]
    return record(_in_place, loss, (x, as_tensor(weight), [made] if is_early else [], options), given)


def linear_cross_entropy_backward(dloss: Any, x: Tensor, weight: Any, wanted: Sequence[bool], options: Options) -> Any:
    """Stand in for the native function of this name. The gradients are not differentiable in turn."""
    with torch.no_grad():
        return _gradients(dloss, x, weight, wanted, options)


def _inputs(x: Any, weight: Any, options: Options) -> tuple[Any, Any, Any]:
    return x, weight, LINEAR_CROSS_ENTROPY.get(options, "bias")


def _is_reduced(options: Options) -> bool:
    return bool(LINEAR_CROSS_ENTROPY.get(options, "reduction") != "none")


def _gradients(dloss: Any, x: Tensor, weight: Any, wanted: Sequence[bool], options: Options) -> Sequence[Any]:
    flags = [bool(flag) and value is not None for flag, value in zip(wanted, _inputs(x, weight, options), strict=False)]
    if route((x, weight, dloss, options)) == DIRECT:
        return _native.linear_cross_entropy_backward(dloss, x, weight, flags, options)
    name = f"{_NAME}_backward"
    if isinstance(dloss, int | float):
        dloss = torch.tensor(dloss, dtype=torch.float64, device="cpu")
    dloss, weight = required_tensor(name, "dloss", dloss), required_tensor(name, "weight", weight)
    results = _backward_op(x, weight, dloss, flags, options)
    return [result if flag else None for flag, result in zip(flags, results, strict=True)]


def _keep_once(arguments: Sequence[Any], _loss: Tensor) -> tuple[Sequence[Any], Any]:
    x, weight, unused, options = arguments
    tensors, rest = _SCHEMA.hold(options)
    return (x, weight, *tensors), (unused, rest)


def _used_up(dloss: Tensor, gradient: Tensor, dtype: torch.dtype) -> Any:
    """Scale and round in one pass, where PyTorch would take two."""
    return _native.scale_gradient(gradient, dloss, None if dtype == gradient.dtype else dtype_index(_NAME, dtype))


def _scale_in_place(saved: Sequence[Any], others: Any, needed: Sequence[bool], dloss: Tensor) -> Sequence[Any]:
    """Scale the forward's gradients. The last backward uses them up."""
    (x, weight, *tensors), (unused, rest) = saved, others
    if unused and not torch.is_grad_enabled() and route((dloss,)) == DIRECT:
        if may_use_up_saved_tensors(dloss):
            return [None if made is None else _used_up(dloss, *made) for made in unused.pop()]
        return [None if made is None else made[0].to(dloss.dtype) * dloss for made in unused[0]]
    return _gradients(dloss, x, weight, needed, _SCHEMA.restore(tensors, rest))


def _keep(arguments: Sequence[Any], results: Sequence[Tensor]) -> tuple[Sequence[Any], Any]:
    x, weight, made, options = arguments
    tensors, rest = _SCHEMA.hold(options)
    return (x, weight, *results[1:], *tensors), (made, rest)


def _differentiate(saved: Sequence[Any], others: Any, needed: Sequence[bool], dloss: Any, *seconds: Any) -> Any:
    if any(second is not None for second in seconds):
        raise NotImplementedError(f"{_NAME}: a second derivative is asked for, expected only the first")
    if dloss is None:
        return []
    (x, weight, dx, dweight, dbias, *tensors), (made, rest) = saved, others
    options = _SCHEMA.restore(tensors, rest)
    # A transform hides from the forward whether the tensor that it wraps requires a gradient.
    if not _is_reduced(options) or any(need and not flag for need, flag in zip(needed, made, strict=True)):
        return _gradients(dloss, x, weight, needed, options)
    parts = zip(needed, (dx, dweight, dbias), _inputs(x, weight, options), strict=True)
    return [(gradient * dloss).to(value.dtype) if need else None for need, gradient, value in parts]


def _present(like: Tensor, results: Sequence[Any]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if result is None else result for result in results)


def _fake_gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool], options: Options, *, wide: bool) -> Any:
    results = [
        empty_dense_like(value, value.shape, accumulator_of(value.dtype) if wide else None)
        if flag and value is not None
        else None
        for flag, value in zip(wanted, _inputs(x, weight, options), strict=True)
    ]
    return _present(x, results)


def _fake_forward(x: Tensor, weight: Tensor, wanted: Sequence[bool], options: Options) -> Any:
    loss = x.new_empty(() if _is_reduced(options) else x.shape[:-1], dtype=accumulator_of(x.dtype))
    return loss, *_fake_gradients(x, weight, wanted, options, wide=True)


_in_place = Derivative(_keep_once, _scale_in_place)

_forward_op = OperatorWithOptions(
    _NAME,
    lambda x, *others: _present(x, _native.linear_cross_entropy(x, *others, False)),
    _fake_forward,
    inputs="Tensor x, Tensor weight",
    options=_SCHEMA,
    extras="bool[] wanted",
    results="(Tensor, Tensor, Tensor, Tensor)",
    derivative=Derivative(_keep, _differentiate, takes_none=True),
)
_backward_op = OperatorWithOptions(
    f"{_NAME}_backward",
    lambda x, weight, dloss, *others: _present(x, _native.linear_cross_entropy_backward(dloss, x, weight, *others)),
    lambda x, weight, _dloss, *others: _fake_gradients(x, weight, *others, wide=False),
    inputs="Tensor x, Tensor weight, Tensor dloss",
    options=_SCHEMA,
    extras="bool[] wanted",
    results="(Tensor, Tensor, Tensor)",
)
