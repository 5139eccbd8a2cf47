"""OpenVINO's three kernels of attention. Which is the fastest depends on the shape and the type."""

from typing import Any

import numpy as np

from seqkern.cli._bench.arrays import aligned_array
from seqkern.cli._bench.open_vino import OPENVINO, bind_graph, bind_model, element_type
from seqkern.cli._operators.attention.problem import Problem
from seqkern.cli._problems import Call, Contender, Inputs


def _result_for(q: Any) -> Any:
    return aligned_array(q.shape, q.dtype)


def sdpa(problem: Problem) -> Contender:
    """Call its ScaledDotProductAttention."""

    def build(ops: Any, q: Any, k: Any, v: Any) -> Any:
        return ops.scaled_dot_product_attention(q, k, v, causal=problem.causal)

    def bind(inputs: Inputs) -> Call:
        return bind_graph(build, [inputs[name] for name in "qkv"], _result_for(inputs["q"]))

    return Contender("OpenVINO SDPA", bind, OPENVINO)


def _bind_chain(inputs: Inputs) -> Call:
    def build(ops: Any, q: Any, keys: Any, v: Any) -> Any:
        return ops.matmul(ops.softmax(ops.matmul(q, keys, False, False), -1), v, False, False)

    q, k, v = (inputs[name] for name in "qkv")
    keys = (k.astype(np.float32) * q.shape[3] ** -0.5).astype(k.dtype).mT
    return bind_graph(build, [q, keys, v], _result_for(q))


# Two products and a softmax, of which it generates one kernel. Its keys are scaled and transposed beforehand.
CHAIN = Contender("OpenVINO chain", _bind_chain, OPENVINO)


def stateful(problem: Problem) -> Contender:
    """Call its kernel for language models, which it takes only where k and v are appended to a cache of its own."""

    def bind(inputs: Inputs) -> Call:
        import openvino

        ops, kind = openvino.opset13, element_type(inputs["q"])
        batch, heads, _, channels = problem.shape.k
        shape = openvino.PartialShape([-1, heads, -1, channels])
        q, k, v = (ops.parameter(shape, kind) for _ in range(3))
        beams = ops.parameter([-1], np.int32)

        def cached(name: str, new: Any) -> Any:
            info = openvino.op.util.VariableInfo()
            info.variable_id, info.data_shape, info.data_type = name, shape, kind
            variable = openvino.op.util.Variable(info)
            past = ops.read_value(ops.broadcast(ops.constant(0, kind), [batch, heads, 0, channels]), variable)
            whole = ops.concat([ops.gather(past, beams, 0), new], 2)
            return whole, ops.assign(whole, variable)

        caches, stores = zip(cached("k", k), cached("v", v), strict=True)
        out = ops.result(ops.scaled_dot_product_attention(q, *caches, causal=problem.causal))
        arrays = [*(inputs[name] for name in "qkv"), np.arange(batch, dtype=np.int32)]
        return bind_model(openvino.Model([out], list(stores), [q, k, v, beams]), arrays, _result_for(inputs["q"]))

    return Contender("OpenVINO stateful", bind, OPENVINO)
