"""The decorators of torch.compile, with the types that they lack."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_traced(function: _Function) -> _Function:
    """Make a function, and all that it calls, run outside the graph."""
    return cast("_Function", torch.compiler.disable(function))


def fixed_when_traced(function: _Function) -> _Function:
    """Make a function run once while it is traced, and its result a constant of the graph."""
    return cast("_Function", torch.compiler.assume_constant_result(function))
