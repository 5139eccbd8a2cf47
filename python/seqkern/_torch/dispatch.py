"""What every operator does between the caller's tensors and PyTorch's dispatcher."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from seqkern import _native
from seqkern._torch.arguments import has_tangent
from seqkern._torch.private import never_recompute
from seqkern._torch.registration import Operator

# The ways of a call, cheapest first.
DIRECT = 0  # To the native module.
RECORDED = 1  # The same, but autograd needs to hear of it.
DISPATCHED = 2  # Through the registered operator.


def route(values: tuple[Any, ...]) -> int:
    """Return the cheapest way for a call with these arguments, of which the first is a tensor.

    They must include every other tensor, which may lie in a tuple of options or in a dropout.
    """
    return DISPATCHED if is_dynamo_compiling() else _native.route(values)


def refuse_tangents(operator: str, values: tuple[Any, ...]) -> None:
    """Raise for forward-mode differentiation."""
    if has_tangent(values):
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
        raise TypeError(
            f"{operator}: {name} is of type {type(out).__name__}, expected a tensor, as PyTorch follows this call"
        )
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
    if is_dynamo_compiling() or _native.is_watched():
        return _opaque_clone(tensor.detach())  # type: ignore[no-any-return]
    return tensor.detach().clone()


# A clone that the compiler can neither remove nor make again in the backward, from a seed that it drew again too.
_opaque_clone = Operator(
    "opaque_clone",
    lambda tensor: tensor.clone(),
    lambda tensor: torch.empty_like(tensor),
    schema="(Tensor tensor) -> Tensor",
)
never_recompute(_opaque_clone.registered)
