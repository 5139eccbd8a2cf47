"""seqkern and its peers, each called in the fastest way that we know."""

from functools import partial
from typing import Any

import numpy as np

import seqkern as sk
from seqkern.cli._bench.arrays import aligned_array, as_tensor
from seqkern.cli._bench.contenders import TORCH, bind_torch
from seqkern.cli._bench.onnx_runtime import ONNX_RUNTIME, bind_node
from seqkern.cli._bench.open_vino import OPENVINO, bind_graph, constant
from seqkern.cli._operators.matmul.problem import Problem
from seqkern.cli._problems import Call, Contender, Inputs


def ours(problem: Problem) -> Contender:
    """Call seqkern: through autograd on tensors, and with the explicit backward on other arrays."""

    def bind(inputs: Inputs) -> Call:
        x, y = inputs["x"], inputs["y"]
        if problem.dtype == "int8":
            return partial(sk.matmul, x, y, dtype="int32")
        if not problem.train:
            return partial(sk.matmul, x, y)
        if problem.backend == "cuda":
            return bind_torch(sk.matmul, inputs, "xy")
        return lambda: (sk.matmul(x, y), *sk.matmul_backward(inputs["dout"], x, y))

    return Contender("seqkern", bind, TORCH if problem.backend == "cuda" else ())


def _bind_torch_matmul(inputs: Inputs) -> Call:
    import torch

    return bind_torch(torch.matmul, inputs, "xy")


def _bind_torch_einsum(inputs: Inputs) -> Call:
    import torch

    return bind_torch(partial(torch.einsum, "...mk,...kn->...mn"), inputs, "xy")


def _bind_torch_int_mm(inputs: Inputs) -> Call:
    """Call PyTorch's private product of bytes, which takes only one pair of matrices."""
    import torch

    x, y = as_tensor(inputs["x"]), as_tensor(inputs["y"])
    if x.dim() == 2:
        return partial(torch._int_mm, x, y)
    out = x.new_empty((*x.shape[:-1], y.shape[-1]), dtype=torch.int32)
    items = list(zip(x, y, out, strict=True))

    def run() -> Any:
        for left, right, result in items:
            torch._int_mm(left, right, out=result)
        return out

    return run


def _bind_ours_in_bf16(inputs: Inputs) -> Call:
    return partial(sk.matmul, inputs["x"].bfloat16(), inputs["y"].bfloat16())


TORCH_MATMUL = Contender("torch", _bind_torch_matmul, TORCH)
TORCH_EINSUM = Contender("torch einsum", _bind_torch_einsum, TORCH)
TORCH_INT_MM = Contender("torch _int_mm", _bind_torch_int_mm, TORCH)
OURS_IN_BF16 = Contender("seqkern in bf16", _bind_ours_in_bf16, TORCH)


def ort(problem: Problem) -> Contender:
    """Call ONNX Runtime's MatMul, or FusedMatMul for a transposed y. A single y is a weight, which it packs."""
    is_weight = len(problem.y) == 2

    def bind(inputs: Inputs) -> Call:
        out = aligned_array(problem.out, np.float32)
        if is_weight:
            return bind_node("MatMul", {"x": inputs["x"]}, out, {"y": inputs["y"]})
        if not problem.trans_y:
            return bind_node("MatMul", inputs, out)
        return bind_node("FusedMatMul", inputs | {"y": inputs["y"].mT}, out, domain="com.microsoft", transB=1)

    return Contender("ORT, packed weights" if is_weight else "ORT", bind, ONNX_RUNTIME)


def openvino(problem: Problem) -> Contender:
    """Call OpenVINO's MatMul. A single y is a weight, which it packs beforehand."""
    is_weight = len(problem.y) == 2

    def bind(inputs: Inputs) -> Call:
        x, y = inputs["x"], inputs["y"].mT if problem.trans_y else inputs["y"]

        def build(ops: Any, left: Any, right: Any = None) -> Any:
            return ops.matmul(left, constant(y) if is_weight else right, False, problem.trans_y)

        return bind_graph(build, [x] if is_weight else [x, y], aligned_array(problem.out, x.dtype))

    return Contender("OpenVINO, packed weights" if is_weight else "OpenVINO", bind, OPENVINO)


def ort_integer(problem: Problem, *, unsigned_y: bool) -> Contender:
    """Call MatMulInteger, whose fast kernels want x as uint8 with a zero point. Without VNNI a signed y saturates."""

    def bind(inputs: Inputs) -> Call:
        zero = np.array(128, np.uint8)
        x, y = (inputs[name].view(np.uint8) ^ zero for name in "xy")
        feeds = {"x": x, "y": y, "x0": zero, "y0": zero} if unsigned_y else {"x": x, "y": inputs["y"], "x0": zero}
        return bind_node("MatMulInteger", feeds, aligned_array(problem.out, np.int32))

    return Contender("ORT u8 u8" if unsigned_y else "ORT u8 s8", bind, ONNX_RUNTIME)
