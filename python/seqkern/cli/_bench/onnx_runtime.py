"""One operator of ONNX Runtime as a call."""

import os
from collections.abc import Callable
from typing import Any

import seqkern as sk
from seqkern.cli._bench.arrays import aligned_copy
from seqkern.cli._problems import Inputs

ONNX_RUNTIME = ("onnx", "onnxruntime")

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It would report its use over the network.


def bind_node(
    operator: str, inputs: Inputs, out: Any, weights: Inputs | None = None, **attributes: Any
) -> Callable[[], Any]:
    """Return a call that runs one node and returns `out`. Its arrays are bound, so it copies and allocates none.

    `weights` are further inputs that are constant, so that it may pack them beforehand.
    """
    import onnxruntime
    from onnx import helper, numpy_helper

    def declare(name: str, array: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    constants = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    node = helper.make_node(operator, [*inputs, *(weights or ())], ["out"], **attributes)
    graph = helper.make_graph(
        [node], operator, [declare(*item) for item in inputs.items()], [declare("out", out)], constants
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = sk.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, aligned_copy(array))
    binding.bind_ortvalue_output("out", onnxruntime.OrtValue.ortvalue_from_numpy(out))

    def run() -> Any:
        session.run_with_iobinding(binding)
        return out

    return run
