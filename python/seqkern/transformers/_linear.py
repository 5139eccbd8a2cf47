"""Linear layers on our matmul."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx.experimental.symbolic_shapes import has_static_value
from transformers.pytorch_utils import Conv1D

from seqkern import get_cpu_isa, matmul
from seqkern._torch.dispatch import autocast
from seqkern._torch.private import (
    is_any_autocast_enabled,
    is_exporting,
    is_in_forward_mode,
    is_jit_tracing,
    is_transformed,
)
from seqkern.transformers._speed import why_slower_layer, why_unsupported

_PLAIN = (Tensor, nn.Parameter)


class LinearForward:
    """The `forward` of one layer, as an attribute of that layer.

    The layer keeps its class, since quantizers and adapters look for exactly `nn.Linear`. It is held weakly, so that
    deleting a model frees its weights at once.
    """

    def __init__(self, layer: nn.Module, linear: bool | None) -> None:
        self._layer: Any = weakref.ref(layer)
        self.linear = linear
        self.latest: tuple[int, torch.dtype] | None = None  # The rows and type of the latest plain call.
        self._declined: tuple[Any, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._layer(), self.linear)

    def __call__(self, input: Tensor) -> Tensor:
        """Compute the layer's result."""
        layer = self._layer()
        if (self.linear or (self.linear is None and input.is_cpu)) and self._takes(layer, input):
            bias = autocast(layer.bias) if is_any_autocast_enabled() else layer.bias
            return matmul(input, layer.weight, trans_y=not isinstance(layer, Conv1D), bias=bias)
        return type(layer).forward(layer, input)  # type: ignore[no-any-return]

    def _takes(self, layer: Any, x: Tensor) -> bool:
        if is_compiling():
            if not is_plain_call(layer, x) or (self.linear is None and is_exporting()):  # It may run elsewhere.
                return False
            return not self.why_not(layer.weight, _static_rows(x), product_type(layer.weight))
        if is_jit_tracing():
            return False
        # Deciding takes some microseconds, which a layer that is left to PyTorch must not lose in every call.
        call = x.numel(), x.dtype, x.device, is_any_autocast_enabled(), get_cpu_isa()
        if call == self._declined or not is_plain_call(layer, x):
            return False
        weight = layer.weight
        self.latest = rows, dtype = x.numel() // x.size(-1), product_type(weight)
        reason = self.why_not(weight, rows, dtype)
        self._declined = call if reason else None
        return not reason

    def why_not(self, weight: Tensor, rows: int | None, dtype: torch.dtype) -> str | None:
        """Say why a call is left to PyTorch. `rows` is None for many."""
        if self.linear is not None:
            return why_unsupported(weight.device.type, dtype) if self.linear else "linear=False"
        return why_slower_layer(rows, weight, dtype) if weight.is_cpu else "linear=None means on the CPU only"

    def install(self) -> None:
        """Become the layer's `forward`."""
        layer = self._layer()
        vars(layer).update({_slot(layer): self, "_replicate_for_data_parallel": self._replicate})

    def _replicate(self) -> nn.Module:
        """Serve `nn.DataParallel`, whose shallow copies would otherwise compute with the first device's weights."""
        layer = self._layer()
        replica: nn.Module = type(layer)._replicate_for_data_parallel(layer)
        type(self)(replica, self.linear).install()
        return replica


def _static_rows(x: Tensor) -> int | None:
    """Count the tokens of a traced call, unless their number is dynamic: to choose by it would constrain it."""
    rows = x.numel() // x.size(-1)
    return rows if has_static_value(rows) else None


def _slot(layer: nn.Module) -> str:
    """The hooks of a model loaded with `device_map` take the place of `forward`, and call what was there."""
    return "_old_forward" if "_hf_hook" in vars(layer) else "forward"


def forward_of(layer: nn.Module) -> LinearForward | None:
    """Return what we have put in a layer."""
    forward = vars(layer).get(_slot(layer))
    return forward if isinstance(forward, LinearForward) else None


def is_linear(layer: nn.Module) -> bool:
    """Tell a linear layer, even one that we cannot take. GPT-2's `Conv1D` is one with a transposed weight."""
    return isinstance(layer, nn.Linear | Conv1D)


def why_foreign(layer: nn.Module) -> str | None:
    """Say why a linear layer cannot be given our `forward`."""
    if not _has_usual_forward(layer):
        return f"{type(layer).__name__} has a forward of its own"
    if _computes_weight(layer):
        return "its weight is parametrized"
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention uses its weight without calling it"
    forward = getattr(layer, _slot(layer), None)
    if not (forward_of(layer) or getattr(forward, "__func__", None) is type(layer).forward):
        return "other code has replaced its forward"
    return None


def _has_usual_forward(layer: nn.Module) -> bool:
    forward = type(layer).forward
    return forward is nn.Linear.forward or forward is Conv1D.forward


def _computes_weight(layer: nn.Module) -> bool:
    """Such a weight must be read just once in a call: `spectral_norm` advances its iteration each time."""
    return hasattr(type(layer), "weight")


def is_plain(tensor: Tensor) -> bool:
    """Tell an ordinary tensor from one that is sharded, quantized, sparse or nested."""
    return type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_nested


def is_plain_call(layer: Any, x: Tensor) -> bool:
    """Tell a call that we can make from one that only PyTorch can, or for which it has its own error."""
    if _computes_weight(layer) or not _has_usual_forward(layer):
        return False
    weight = layer.weight
    return (
        is_plain(x)
        and is_plain(weight)
        and weight.dim() == 2
        and x.shape[-1:] == (weight.size(0 if isinstance(layer, Conv1D) else 1),)
        and x.numel() > 0
        and x.device == weight.device
        and (x.dtype == weight.dtype or product_type(x) == product_type(weight))
        and not (is_transformed() or is_in_forward_mode())
    )


def product_type(operand: Tensor) -> torch.dtype:
    """Return the type in which a linear layer takes an operand."""
    dtype = operand.dtype
    if is_any_autocast_enabled() and dtype.is_floating_point and dtype != torch.float64 and not operand.is_meta:
        device = operand.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    return dtype


def remove_forward(layer: nn.Module) -> None:
    """Undo `LinearForward.install`."""
    if forward_of(layer):
        del layer._replicate_for_data_parallel
        if _slot(layer) == "forward":
            del layer.forward
        else:
            layer._old_forward = type(layer).forward.__get__(layer)
