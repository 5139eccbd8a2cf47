"""seqkern and its peers, each called in the fastest way that we know."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import seqkern as sk
from seqkern.cli._accuracy import DTYPES, relative_error
from seqkern.cli._bench.arrays import aligned_array, as_tensor
from seqkern.cli._bench.contenders import TORCH, bind_compiled
from seqkern.cli._bench.onnx_runtime import ONNX_RUNTIME, bind_node
from seqkern.cli._bench.open_vino import OPENVINO, bind_graph
from seqkern.cli._operators.softmax.problem import DROPOUT_P, Problem, Shape
from seqkern.cli._problems import Call, Contender, Inputs


def ours(problem: Problem) -> Contender:
    """Call seqkern, which makes a new result each time."""
    shape = problem.shape
    operator: Any = sk.softmax_backward if problem.backward else sk.softmax
    dropout = sk.Dropout(DROPOUT_P, 1) if problem.dropout else None
    blocked = sk.Blocked(shape.sizes, [(1, shape.block)]) if shape.block else None

    def bind(inputs: Inputs) -> Call:
        return partial(operator, *inputs.values(), shape.axis, log=problem.log, dropout=dropout, blocked=blocked)

    return Contender("seqkern", bind, TORCH if problem.backend == "cuda" else ())


def pytorch(problem: Problem, *, compiled: bool = False) -> Contender:
    """Call PyTorch's softmax, followed by its dropout, or the kernel that its autograd calls."""

    def bind(inputs: Inputs) -> Call:
        import torch

        axis, tensors = problem.shape.axis, [as_tensor(array) for array in inputs.values()]
        first = tensors[0]
        # On the CPU its allocator may hand a large result back to the system, and it would be timed on page faults.
        is_given_out = problem.backend == "cpu" and not compiled
        out = as_tensor(aligned_array(first.shape, DTYPES[problem.dtype])) if is_given_out else None
        if problem.backward and problem.log:
            return partial(torch._log_softmax_backward_data, first, tensors[1], axis, first.dtype, out=out)
        if problem.backward:
            return partial(torch._softmax_backward_data, first, tensors[1], axis, first.dtype, grad_input=out)
        softmax = torch.log_softmax if problem.log else torch.softmax

        def forward(x: Any) -> Any:
            y = softmax(x, axis) if out is None else softmax(x, axis, out=out)
            return torch.dropout(y, DROPOUT_P, True) if problem.dropout else y

        return bind_compiled(forward, inputs, "x") if compiled else partial(forward, *tensors)

    return Contender("torch.compile" if compiled else "torch", bind, TORCH)


def quack(problem: Problem) -> Contender:
    """Call QuACK's softmax of a matrix's rows, or the kernel that its autograd calls."""

    def bind(inputs: Inputs) -> Call:
        from quack.softmax import softmax_bwd, softmax_fwd

        return partial(softmax_bwd if problem.backward else softmax_fwd, *inputs.values())

    return Contender("QuACK", bind, (*TORCH, "quack"))


def onnx_runtime(problem: Problem) -> Contender:
    """Call ONNX Runtime's Softmax or LogSoftmax."""

    def bind(inputs: Inputs) -> Call:
        out = aligned_array(inputs["x"].shape, DTYPES["f32"])
        return bind_node("LogSoftmax" if problem.log else "Softmax", inputs, out, axis=problem.shape.axis)

    return Contender("ORT", bind, ONNX_RUNTIME)


def openvino(problem: Problem) -> Contender:
    """Call OpenVINO's Softmax or LogSoftmax."""

    def build(ops: Any, x: Any) -> Any:
        return (ops.log_softmax if problem.log else ops.softmax)(x, problem.shape.axis)

    def bind(inputs: Inputs) -> Call:
        return bind_graph(build, [inputs["x"]], aligned_array(inputs["x"].shape, inputs["x"].dtype))

    return Contender("OpenVINO", bind, OPENVINO)


def unblocked(peer: Contender, shape: Shape) -> Contender:
    """Give the peer a plain copy of a blocked x, made outside the timing, and view its result as blocked."""

    def bind(inputs: Inputs) -> Call:
        x = inputs["x"]
        plain = x.swapaxes(2, 3).reshape(shape.sizes)
        call = peer.bind({"x": plain})
        return lambda: call().reshape(*x.shape[:2], shape.block, -1).swapaxes(2, 3)

    return replace(peer, name=f"{peer.name}, plain layout", bind=bind)


def difference_where_kept(found: Any, expected: Any) -> float:
    """Compare results of dropout with different masks: they must drop as much, and agree on what both keep."""
    expected = as_tensor(expected)
    found = as_tensor(found).to(expected.device)
    shares = [float(result.count_nonzero()) / result.numel() for result in (found, expected)]
    if abs(shares[0] - shares[1]) > 0.01:
        return math.inf
    return relative_error(found * (expected != 0), expected * (found != 0))
