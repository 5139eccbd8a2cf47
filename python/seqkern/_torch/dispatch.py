"""What every operator does between the caller's tensors and PyTorch's dispatcher."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from seqkern._torch.registration import Operator
from seqkern._torch.tensors import number_or_tensor

# The ways of a call, cheapest first.
DIRECT = 0  # To the native module.
RECORDED = 1  # The same, but autograd needs to hear of it.
DISPATCHED = 2  # Through the registered operator.


def route(values: Sequence[Any]) -> int:
    """Return the cheapest way for a call with these arguments, of which the first is a tensor."""
    if (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or (_is_torch_function_mode_enabled() and _has_watching_mode())
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or values[0].is_meta
    ):
        return DISPATCHED
    way = DIRECT
    for value in values:
        if value is None:
            continue
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            # DLPack would hand over a lazily negated tensor without its sign.
            if value.is_neg():
                return DISPATCHED
            if value.requires_grad and is_grad_enabled():
                way = RECORDED
        elif isinstance(value, Tensor):
            return DISPATCHED
    return way


def _has_watching_mode() -> bool:
    """Tell whether a function mode may want to see the operator. That of `torch.set_default_device` does not."""
    modes = _get_current_function_mode_stack()
    return any(type(mode) is not DeviceContext for mode in modes)


def refuse_tangents(operator: str, values: Iterable[Any]) -> None:
    """Raise for forward-mode differentiation, whose tangents a registered operator would silently drop."""
    if forward_ad._current_level >= 0 and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values
    ):
        raise NotImplementedError(f"{operator}: an input has a forward-mode tangent, expected reverse mode only")


def autocast(value: Any, *, keep_float32: bool = False) -> Any:
    """Convert a floating tensor as autocast converts the inputs of a matrix product."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
        return value
    device = value.device.type
    if (keep_float32 and value.dtype == torch.float32) or value.is_meta or not torch.is_autocast_enabled(device):
        return value
    return value.to(torch.get_autocast_dtype(device))


def note_write(array: Any) -> None:
    """Tell autograd that the native module has written to an array, so that it refuses graphs that saved it."""
    if isinstance(array, Tensor):
        increment_version(array)


def check_fits(operator: str, name: str, out: Any, result: Tensor) -> None:
    """Raise unless `out` is a tensor that can take the result as it is."""
    if not isinstance(out, Tensor):
        raise TypeError(f"{operator}: {name} is of type {type(out).__name__}, expected a tensor like the first input")
    if out.dtype != result.dtype:
        raise TypeError(f"{operator}: {name} has type {out.dtype}, expected {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"{operator}: {name} has shape {tuple(out.shape)}, expected {tuple(result.shape)}")
    if out.device != result.device:
        raise ValueError(f"{operator}: {name} is on {out.device}, expected {result.device}")


def copy_into(operator: str, out: Any, result: Tensor) -> Any:
    """Serve `out=` through a functional operator, in a way that autograd and tracing can follow."""
    check_fits(operator, "out", out, result)
    return out.copy_(result)


def snapshot(tensor: Tensor) -> Tensor:
    """Copy a tensor that its owner may change before the backward."""
    copy: Tensor = _opaque_clone(tensor.detach()) if route((tensor,)) == DISPATCHED else tensor.detach().clone()
    return copy


def flatten_small(value: Any, *, real: bool = False) -> tuple[Any, Tensor | None]:
    """As `number_or_tensor`, but copy another library's array, whose changes autograd would not notice."""
    number, tensor = number_or_tensor(value, real=real)
    return number, tensor if tensor is None or isinstance(value, Tensor) else snapshot(tensor)


# A clone that the compiler cannot remove.
_opaque_clone = Operator(
    "opaque_clone",
    lambda tensor: tensor.clone(),
    lambda tensor: torch.empty_like(tensor),
    schema="(Tensor tensor) -> Tensor",
)
