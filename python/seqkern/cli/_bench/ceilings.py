"""What the machine can do at best: the fastest library's matrix product, and streams through memory."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import seqkern as sk
from seqkern.cli._bench.arrays import aligned_copy, as_tensor, random_array
from seqkern.cli._bench.contenders import TORCH
from seqkern.cli._bench.onnx_runtime import ONNX_RUNTIME, bind_node
from seqkern.cli._bench.race import Meter, Runner, is_installed, race
from seqkern.cli._problems import Bound, Call, Contender, Inputs


def _torch_product(inputs: Inputs) -> Call:
    import torch

    a, b = as_tensor(inputs["a"]), as_tensor(inputs["b"])
    return partial(torch.mm, a, b.T, out=torch.empty_like(a))


def _onednn_product(inputs: Inputs) -> Call:
    import torch

    return partial(torch.nn.functional.linear, as_tensor(inputs["a"]).to_mkldnn(), as_tensor(inputs["b"]).to_mkldnn())


def _ort_product(inputs: Inputs) -> Call:
    return bind_node("MatMul", inputs, aligned_copy(inputs["a"]))


def _numpy_product(inputs: Inputs) -> Call:
    return partial(np.matmul, inputs["a"], inputs["b"], out=aligned_copy(inputs["a"]))


def _our_product(inputs: Inputs) -> Call:
    return partial(sk.matmul, inputs["a"], inputs["b"], out=aligned_copy(inputs["a"]))


def _products(backend: str, dtype: str) -> list[Contender]:
    products = [Contender("torch", _torch_product, TORCH)]
    if backend == "cpu" and dtype == "f32":
        products += [
            Contender("oneDNN", _onednn_product, TORCH),
            Contender("ORT", _ort_product, ONNX_RUNTIME),
        ]
        if sk.get_num_threads() == len(os.sched_getaffinity(0)):  # NumPy takes every core.
            products.append(Contender("NumPy", _numpy_product))
    products = list(filter(is_installed, products))
    if products and backend == "cpu":  # A product that is slower than ours would flatter our other rows.
        products.append(Contender("seqkern", _our_product))
    return products


def product_type(backend: str, dtype: str) -> str:
    """Return the type in which the hardware multiplies this one. A library's emulation of it is no ceiling."""
    native = backend != "cpu" or (dtype == "bf16" and sk.get_cpu_isa() in ("avx512_bf16", "amx"))
    return dtype if native else "f32"


def fastest_product(meter: Meter, backend: str, dtype: str, budget: float) -> tuple[Runner, int] | None:
    """Return the fastest library's large square product and its operations, if any library has this type."""
    products = [replace(product, name=f"{product.name} {dtype} GEMM") for product in _products(backend, dtype)]
    if not products:
        return None
    # Large enough for a library's best rate, and short enough to take turns with every row.
    size = 8192 if backend == "cuda" else 3072 if sk.get_num_threads() >= 8 else 1536
    inputs = {name: random_array((size, size), dtype, backend) for name in "ab"}
    runners = [Runner(product, meter, [inputs]) for product in products]
    race([], runners, budget)
    return min(runners, key=lambda runner: runner.timing.median), 2 * size**3


# The fastest way differs among machines. In a CUDA graph, the driver's copy is at times a third slower than a kernel.
_STREAMS: dict[str, dict[str, Callable[..., Any]]] = {
    "read": {"read by a sum": lambda _, x: x.sum(), "read by a product": lambda _, x: x.mv(x[0])},
    "copy": {"copy": lambda _, x, out: out.copy_(x), "copy by a kernel": lambda torch, x, out: torch.neg(x, out=out)},
    "add": {"add": lambda torch, x, y, out: torch.add(x, y, out=out)},
}
_STREAM_ARRAYS = {"read": 1, "copy": 2, "add": 3}
_STREAM_ROW = 1024  # Elements of f32.


def streams(bound: Bound, traffic: int, backend: str) -> list[Contender]:
    """Return ways to move this many bytes in this mix of reads and writes, on as many threads as the others."""
    arrays = _STREAM_ARRAYS[bound]
    rows = max(round(traffic / (4 * _STREAM_ROW * arrays)), 1)

    def bind(way: Callable[..., Any], _: Inputs) -> Call:
        import torch

        return partial(way, torch, *(torch.rand(rows, _STREAM_ROW, device=backend) for _ in range(arrays)))

    return [Contender(name, partial(bind, way), TORCH) for name, way in _STREAMS[bound].items()]
