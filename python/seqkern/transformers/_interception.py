"""Lets a function see the arguments of a model's every forward, and add keywords to them.

A hook alone would miss `model.forward(...)`, and `DataParallel`'s replicas would share a `forward` on the instance. So
the class's `forward` is wrapped, which does nothing more for its other instances.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

_Keywords = dict[str, Any]
_Names = tuple[str, ...]


def intercept(model: Any, look: Callable[[_Keywords], _Keywords]) -> None:
    """Give `look` each call's arguments by name, perhaps more than once. A model keeps its first such function."""
    if hasattr(model, "_seqkern_interceptor"):
        return
    model._seqkern_interceptor = interceptor = _Interceptor(model, look)
    model.register_forward_pre_hook(interceptor.before_forward, with_kwargs=True)
    # device_map, mixed precision and the compiler may have kept the method as it was before.
    for name in vars(model).keys() & {"forward", "_old_forward", "_original_forward"}:
        forward = vars(model)[name]
        vars(model)[name] = functools.update_wrapper(functools.partial(interceptor.call, forward), forward)


class _Interceptor:
    def __init__(self, model: nn.Module, look: Callable[[_Keywords], _Keywords]) -> None:
        self.look, self.names = look, tuple(inspect.signature(model.forward).parameters)
        self.owner: Any = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
        _wrap_class(self.owner)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _wrap_class(self.owner)  # A pickle may be loaded in a new process.

    def completed(self, names: _Names, args: tuple[Any, ...], kwargs: _Keywords) -> _Keywords:
        return kwargs | self.look(dict(zip(names, args, strict=False)) | kwargs)

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **self.completed(self.names, args, kwargs))

    def before_forward(self, model: nn.Module, args: tuple[Any, ...], kwargs: _Keywords) -> Any:
        """Stand in for the wrapper where other code has since replaced it."""
        if getattr(model.forward, "__func__", None) is self.owner._seqkern_forward:
            return None
        return args, self.completed(self.names, args, kwargs)


def _wrap_class(owner: Any) -> None:
    if (forward := owner.forward) is getattr(owner, "_seqkern_forward", None):
        return
    names = tuple(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def intercepted(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (interceptor := getattr(self, "_seqkern_interceptor", None)) is not None:
            kwargs = interceptor.completed(names, args, kwargs)
        return forward(self, *args, **kwargs)

    owner.forward = owner._seqkern_forward = intercepted
