"""While `torch.onnx.export` lowers a program, an operator is traced as its formula."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqkern._torch.arguments import dense_order
from seqkern._torch.private import DisableAutocast, trace_with


def export_as(operator: Any, whole: Callable[..., Sequence[Tensor]]) -> None:
    """Make ONNX's exporter find `whole`, which gives an operator's first results, in place of that operator."""

    def trace(mode: Any, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        if not torch.onnx.is_in_onnx_export() or mode.pre_dispatch:
            return mode.__torch_dispatch__(function, types, arguments, keywords)
        promised = function(*arguments, **keywords)
        likes = [promised] if isinstance(promised, Tensor) else promised
        with mode, DisableAutocast():
            results = [_as_promised(result, like) for result, like in zip(whole(*arguments), likes, strict=False)]
            results += [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in likes[len(results) :]]
        return results[0] if isinstance(promised, Tensor) else tuple(results)

    trace_with(operator, trace)


def _as_promised(result: Tensor, like: Tensor) -> Tensor:
    """Later views in the program rely on the strides. ONNX has none, and its optimiser removes these steps."""
    order = dense_order(like)
    dense = result.to(like.dtype).permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(axis) for axis in range(len(order))])
