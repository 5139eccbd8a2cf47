"""A linear layer and its cross-entropy. docs/linear-cross-entropy.md defines what is computed."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple

from seqkern import _native, _torch
from seqkern._libraries import is_tensor
from seqkern._types import Array, ArrayT
from seqkern._wanted import wanted_flags


class LinearCrossEntropyGradients(NamedTuple, Generic[ArrayT]):
    """The result of `linear_cross_entropy_backward`. A gradient that was not wanted, or has no input, is None."""

    x: ArrayT | None
    weight: ArrayT | None
    bias: ArrayT | None


def linear_cross_entropy(
    x: ArrayT,
    weight: Array,
    labels: Array | Sequence[Any],
    *,
    bias: Array | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str | None = None,
) -> ArrayT:
    """Compute the cross-entropy of cap((x @ weight.T + bias) * logit_scale), without the logits ever existing whole.

    Args:
        x: (..., D), floating.
        weight: (V, D), of x's type.
        labels: (...), integers. An array on the host or on x's device, or lists.
        bias: (V), of x's type or float32.
        logit_scale: A factor of all logits.
        softcap: If given, cap(z) is softcap * tanh(z / softcap).
        label_smoothing: The share of each target that is spread evenly over all classes.
        ignore_index: The label of tokens that do not count, and may hold anything.
        reduction: "mean" over the tokens that count, "sum", or "none".
        backend: One of `backends()`. The default is where the data lives.

    Returns:
        The loss in float32 (float64 for float64), of x's kind and device. Its shape is (), or (...) for "none".
    """
    options = (bias, labels, logit_scale, softcap, label_smoothing, ignore_index, reduction, backend)
    first: Any = x
    loss: ArrayT
    if not is_tensor(x):
        try:
            loss = _native.linear_cross_entropy(x, weight, (False, False, False), options, False)[0]
        except _native.NeedsPyTorchError:
            first = _torch.tensors.required_tensor("linear_cross_entropy", "x", x)
        else:
            return loss
    loss = _torch.linear_cross_entropy.linear_cross_entropy(first, weight, options)
    return loss


def linear_cross_entropy_backward(
    dloss: float | Array,
    x: ArrayT,
    weight: Array,
    labels: Array | Sequence[Any],
    *,
    bias: Array | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    wanted: Iterable[str] = ("x", "weight", "bias"),
    backend: str | None = None,
) -> LinearCrossEntropyGradients[ArrayT]:
    """Compute the gradients of `linear_cross_entropy` from `dloss`, a number or a floating array of the loss's shape.

    `wanted` names the gradients to compute. Each has the shape and type of its input, and x's kind and device.
    """
    flags = wanted_flags("linear_cross_entropy_backward", wanted, LinearCrossEntropyGradients._fields)
    options = (bias, labels, logit_scale, softcap, label_smoothing, ignore_index, reduction, backend)
    module: Any = _torch.linear_cross_entropy if is_tensor(x) else _native
    return LinearCrossEntropyGradients(*module.linear_cross_entropy_backward(dloss, x, weight, flags, options))
