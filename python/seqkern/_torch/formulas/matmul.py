"""The formulas of docs/matmul.md."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqkern._tables import MATMUL, MATMUL_BACKWARD
from seqkern._torch.arguments import named
from seqkern._torch.formulas.pieces import Piece, one_piece, pulled_back
from seqkern._torch.known import MATMUL_OPTIONS
from seqkern._torch.tensors import accumulator_of, converted, result_type
from seqkern._types import Options


def pieces(x: Tensor, y: Tensor, given: Options) -> list[Piece]:
    """Serve forward mode."""
    return one_piece(partial(whole, purpose="forward mode"), x, y, given)


def backward_pieces(x: Tensor, y: Tensor, dout: Tensor, wanted: list[bool], given: Options) -> Iterator[Piece]:
    """Serve forward mode over a backward."""
    options = MATMUL.make(**dict(zip(MATMUL_BACKWARD.names, given, strict=True)))
    inputs = [operand for flag, operand in zip(wanted, (x, y), strict=True) if flag]
    return pulled_back(pieces(x, y, options), inputs, [dout])


def whole(x: Tensor, y: Tensor, given: Options, purpose: str = "ONNX") -> tuple[Tensor]:
    """Return the result."""
    options = named(MATMUL, given, MATMUL_OPTIONS, purpose)
    dtype, scale, bias = result_type(x, options["dtype"]), options["scale"], options["bias"]
    x, y = (
        value.transpose(-1, -2) if options[flag] and value.dim() > 1 else value
        for value, flag in ((x, "trans_x"), (y, "trans_y"))
    )
    is_scaled = isinstance(scale, Tensor) or scale != 1
    if not x.is_floating_point():
        x, y = (value.long() for value in (x, y))
        x, y = x - options["x_zero_point"], y - _like(y, options["y_zero_point"])
    elif is_scaled or bias is not None or dtype != x.dtype:  # The product must not be rounded before those.
        x, y = (value.to(accumulator_of(x.dtype)) for value in (x, y))
    result = x @ y
    if dtype == torch.int32:
        return (result + options["out_zero_point"],)
    result = result.to(accumulator_of(dtype))
    if is_scaled:
        result = result * _like(result, scale)
    if bias is not None:
        result = result + _like(result, bias)
    return (converted(result, dtype, options["out_zero_point"]),)


def _like(result: Tensor, vector: Any) -> Any:
    if not isinstance(vector, Tensor):
        return vector
    return vector.to(result) if result.dim() else vector.to(result).reshape(())
