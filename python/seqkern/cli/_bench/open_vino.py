"""A small graph of OpenVINO as a call."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import seqkern as sk
from seqkern.cli._bench.arrays import aligned_copy

OPENVINO = ("openvino",)
_TYPES = {"float32": "f32", "bfloat16": "bf16", "int32": "i32"}

# OpenVINO reports every import over the network, unless this package is missing.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def element_type(array: Any) -> Any:
    """Return OpenVINO's name for the array's type."""
    import openvino

    return getattr(openvino.Type, _TYPES[array.dtype.name])


def _tensor(array: Any) -> Any:
    """Return a tensor on the memory of a contiguous array, which the caller keeps."""
    import openvino

    return openvino.Tensor(array.view("u1"), openvino.Shape(array.shape), element_type(array))


def constant(array: Any) -> Any:
    """Return a node that holds a copy of the array. As a weight, OpenVINO packs it once."""
    import openvino

    contiguous = aligned_copy(array)
    return openvino.op.Constant(_tensor(contiguous), shared_memory=False)


def bind_model(model: Any, inputs: Sequence[Any], out: Any) -> Callable[[], Any]:
    """Return a call that runs the model from an empty state, and returns `out`. It copies and allocates no array."""
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": sk.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # It would pin the calling thread, which the other contenders share.
        # Left to itself it computes f32 in bf16, and keeps a cache in 8 bits.
        "INFERENCE_PRECISION_HINT": element_type(out),
        "KV_CACHE_PRECISION": element_type(out),
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    arrays = [*map(aligned_copy, inputs), out]  # The call holds them, as the request does not.
    for index, array in enumerate(arrays[:-1]):
        request.set_input_tensor(index, _tensor(array))
    request.set_output_tensor(_tensor(out))
    has_state = bool(model.get_sinks())
    infer = super(openvino.InferRequest, request).infer  # Without the Python wrapper's handling of inputs.

    def run() -> Any:
        if has_state:
            request.reset_state()
        infer({}, True, False)
        return arrays[-1]

    return run


def bind_graph(build: Callable[..., Any], inputs: Sequence[Any], out: Any) -> Callable[[], Any]:
    """Bind the graph that `build` makes, given the module of operations and then a node for each input."""
    import openvino

    nodes = [openvino.opset13.parameter(array.shape, element_type(array)) for array in inputs]
    return bind_model(openvino.Model([build(openvino.opset13, *nodes)], nodes), inputs, out)
