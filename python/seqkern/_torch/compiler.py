"""The decorators of torch.compile, with the types that they lack. Importing this does not import PyTorch."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_traced(function: _Function) -> _Function:
    """Make a function, and all that it calls, run outside the graph."""
    import torch

    return cast("_Function", torch.compiler.disable(function))


def fixed_when_traced(function: _Function) -> _Function:
    """Make a function run once while it is traced, and its result a constant of the graph."""
    vars(function)["_dynamo_marked_constant"] = True  # All that `torch.compiler.assume_constant_result` does.
    return function
