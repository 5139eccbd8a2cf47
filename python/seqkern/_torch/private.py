"""The names that PyTorch does not promise to keep."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import _assert_async as assert_async
from torch._C import DisableTorchFunctionSubclass
from torch._C import _are_functorch_transforms_active as is_transformed
from torch._C import _DisableAutocast as DisableAutocast
from torch._C import _disabled_torch_function_impl as no_torch_function
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C import _is_torch_function_mode_enabled as has_function_modes
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_cpu  # type: ignore[attr-defined]
from torch._C._dynamo.guards import _empty_strided_cuda as empty_strided_cuda  # type: ignore[attr-defined]
from torch._C._functorch import TransformType, get_interpreter_stack, is_legacy_batchedtensor
from torch._compile import _disable_dynamo as never_compiled  # The public one would import the compiler at once.
from torch._functorch import config as functorch_config
from torch._functorch.utils import unwrap_dead_wrappers
from torch._guards import TracingContext
from torch._library.autograd import make_autograd_impl
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._python_dispatch import return_and_correct_aliasing as correct_aliasing
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_map, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

__all__ = [
    "DisableAutocast",
    "DisableTorchFunctionSubclass",
    "assert_async",
    "correct_aliasing",
    "count_dispatch_modes",
    "empty_strided_cpu",
    "empty_strided_cuda",
    "has_function_modes",
    "is_any_autocast_enabled",
    "is_fake",
    "is_jit_tracing",
    "is_transformed",
    "never_compiled",
    "no_torch_function",
    "tree_map",
    "tree_map_only",
    "unwrap_dead_wrappers",
]

current_gpu = getattr(torch._C, "_cuda_getDevice", None)  # A build for the CPU lacks it.
FORWARD_LEVEL = "_current_level"  # For the native module, which reads it from `forward_ad`.


def has_watching_mode() -> bool:
    """Tell whether a function mode may want to see the operator. That of `torch.set_default_device` does not."""
    modes = _get_current_function_mode_stack()
    return any(type(mode) is not DeviceContext for mode in modes)


def untransformed_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a function's `apply`, less the Python in which older releases look for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def is_exporting() -> bool:
    """Stand in for `torch.compiler.is_exporting`, which in PyTorch 2.11 is true under `torch.compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_in_forward_mode() -> bool:
    """Tell whether tensors may have tangents."""
    return forward_ad._current_level >= 0


def is_capturing_forward_mode() -> bool:
    """Tell whether forward mode is on while `torch.compile` or `torch.export` tries an operator on fake tensors."""
    return is_in_forward_mode() and TracingContext.try_get() is not None


def is_under_func_grad() -> bool:
    """Tell whether `torch.func.grad` or `vjp` is at work, and not `functionalize`, which takes no autograd.Function."""
    if is_dynamo_compiling() or not is_transformed():
        return False
    kinds = [level.key() for level in get_interpreter_stack() or ()]
    return TransformType.Grad in kinds and TransformType.Functionalize not in kinds


def teach_flop_counters(name: str, count: Callable[..., int]) -> None:
    """Tell each active `FlopCounterMode` of an operator.

    `register_flop_formula` would not do: a counter copies the formulas when it is made, which may be before our import.
    """
    for mode in () if is_dynamo_compiling() else _get_current_dispatch_mode_stack():
        if type(mode).__name__ == "_FlopCounterMode":
            mode.counter.flop_registry.setdefault(getattr(torch.ops.seqkern, name), count)  # type: ignore[attr-defined]


def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Tell whether PyTorch hands products of a 16-bit type to oneDNN on this processor."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float16 and bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def compiler_may_break_graph() -> bool:
    """Tell, while torch.compile traces, whether it is allowed to leave a call out of its graph."""
    tracer = _tracers()[0]
    is_whole = tracer.one_graph or tracer.error_on_graph_break or tracer.export
    return not is_whole and bool(tracer.output.is_root_tracer())


def compiler_sees_tensor(name: str) -> bool:
    """Tell, while torch.compile traces, whether one of the functions that it is in has a tensor of this name."""
    variables = [tracer.symbolic_locals[name] for tracer in _tracers() if name in tracer.symbolic_locals]
    return any(isinstance(variable.realize(), torch._dynamo.variables.TensorVariable) for variable in variables)


def _tracers() -> list[Any]:
    """List the interpreters of the functions that are being traced, innermost first."""
    tracers: list[Any] = [torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx]
    while caller := getattr(tracers[-1], "parent", None):
        tracers.append(caller)
    return tracers


def may_use_up_saved_tensors(gradient: torch.Tensor) -> bool:
    """Tell whether the running backward is the graph's last, and for one gradient and not a batch of them."""
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
    return not (keeps_graph or torch.is_grad_enabled() or is_legacy_batchedtensor(gradient))


def forbid_address(tensor: torch.Tensor, message: str) -> None:
    """Make all access to a tensor's storage raise this message, also through other tensors that come to share it."""
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def saving_region() -> int:
    """Identify the innermost checkpoint, or other hooks on saved tensors. It is 0 outside of all."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return id(hooks[0]) if hooks else 0


def compiler_keeps_nothing() -> bool:
    """Tell whether a compiled backward will recompute everything from the inputs, despite `never_recompute`."""
    return is_dynamo_compiling() and functorch_config.activation_memory_budget == 0


def jagged_dim(nested: Any) -> int:
    """Return the dimension of a jagged tensor whose size varies."""
    return nested._ragged_idx  # type: ignore[no-any-return]


def known_length_range(nested: Any) -> tuple[int | None, int | None]:
    """Return a jagged tensor's least and greatest length, where it knows them without waiting for its device."""
    return nested._maybe_min_seqlen, nested._maybe_max_seqlen


def never_recompute(operator: Any) -> None:
    """Make a compiled forward keep a custom operator's result for its backward, outside of checkpointed regions."""

    def trace(mode: Any, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        result = mode.__torch_dispatch__(function, types, arguments, keywords)
        for node in mode.tracer.graph.find_nodes(op="call_function", target=function, sort=False):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        return result

    trace_with(operator, trace)


def divert_derivatives(operator: Any, is_diverted: Callable[..., bool], run: Callable[..., Any]) -> None:
    """Let `run` take a custom operator's calls before `torch.func` and before autograd, where `is_diverted` says so."""
    overload = operator._opoverload

    def divert(key: str, usual: Callable[..., Any]) -> None:
        def kernel(keys: Any, *arguments: Any) -> Any:
            return run(*arguments) if is_diverted(*arguments) else usual(keys, *arguments)

        operator._lib.impl(overload, kernel, key, with_keyset=True)

    before_transforms = "FuncTorchDynamicLayerFrontMode"
    divert(before_transforms, torch.library.get_kernel(overload, before_transforms).call_boxed)
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
        divert(key, make_autograd_impl(overload, operator))


def register_pytree(kind: type, name: str, *, leaf: str, constant: str) -> None:
    """Register a class that is made from one leaf and one constant, which is a number or a tuple of them."""
    register_pytree_node(
        kind,
        lambda node: ([getattr(node, leaf)], getattr(node, constant)),
        lambda leaves, value: kind(*leaves, value),
        flatten_with_keys_fn=lambda node: ([(GetAttrKey(leaf), getattr(node, leaf))], getattr(node, constant)),
        serialized_type_name=name,
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda text: tuple(value) if isinstance(value := json.loads(text), list) else value,
    )
    torch.serialization.add_safe_globals([kind])  # A saved program holds its example inputs.


def trace_with(operator: Any, trace: Callable[..., Any]) -> None:
    """Give a custom operator its own way into the graph that a tracer records."""
    torch.library.register_torch_dispatch(operator, ProxyTorchDispatchMode, trace)
