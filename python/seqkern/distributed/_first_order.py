"""Refuses second derivatives."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from seqkern._torch.private import DisableAutocast


class FirstOrder(torch.autograd.Function):
    """Runs a backward as a function of its seeds and saved tensors, which raises if it is differentiated in turn.

    `once_differentiable` looks only at the seeds, so under it a gradient penalty would silently count as a constant.
    """

    @staticmethod
    def forward(ctx: Any, operator: str, backward: Callable[..., Any], *tensors: Any) -> Any:
        """Return the gradients."""
        ctx.operator = operator
        with DisableAutocast():  # Under it, torch.cat and others refuse the 16-bit type that it does not use.
            return backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        """Raise."""
        raise NotImplementedError(
            f"distributed.{ctx.operator}: a gradient is differentiated, expected first derivatives only"
        )
