"""The names that PyTorch does not promise to keep."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active as is_transformed
from torch._C import _DisableAutocast as DisableAutocast
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_cpu  # type: ignore[attr-defined]
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._functorch import config as functorch_config
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.checkpoint import CheckpointPolicy

__all__ = [
    "DisableAutocast",
    "TreeSpec",
    "empty_strided_cpu",
    "is_any_autocast_enabled",
    "is_transformed",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
    "unwrap_dead_wrappers",
]


def is_watched() -> bool:
    """Tell whether a tracer, a mode or a transform needs to see each operator."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or (_is_torch_function_mode_enabled() and _has_watching_mode())
        or is_transformed()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def _has_watching_mode() -> bool:
    """Tell whether a function mode may want to see the operator. That of `torch.set_default_device` does not."""
    modes = _get_current_function_mode_stack()
    return any(type(mode) is not DeviceContext for mode in modes)


def is_in_forward_mode() -> bool:
    """Tell whether tensors may have tangents."""
    return forward_ad._current_level >= 0


def is_under_func_grad() -> bool:
    """Tell whether `torch.func.grad` or `vjp` is at work, and not `functionalize`, which takes no autograd.Function."""
    if is_dynamo_compiling() or not is_transformed():
        return False
    kinds = [level.key() for level in get_interpreter_stack() or ()]
    return TransformType.Grad in kinds and TransformType.Functionalize not in kinds


def compiler_keeps_nothing() -> bool:
    """Tell whether a compiled backward will recompute everything from the inputs, despite `never_recompute`."""
    return is_dynamo_compiling() and functorch_config.activation_memory_budget == 0


def never_recompute(operator: Any) -> None:
    """Make a compiled forward keep a custom operator's result for its backward, outside of checkpointed regions."""

    def trace(mode: Any, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        result = mode.__torch_dispatch__(function, types, arguments, keywords)
        for node in mode.tracer.graph.find_nodes(op="call_function", target=function, sort=False):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        return result

    torch.library.register_torch_dispatch(operator, ProxyTorchDispatchMode, trace)
