"""Matmul's rows of the benchmark table."""

from collections.abc import Iterator
from dataclasses import replace

import seqkern as sk
from seqkern.cli._accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE
from seqkern.cli._bench.ceilings import product_type
from seqkern.cli._bench.contenders import widened
from seqkern.cli._operators.matmul import contenders
from seqkern.cli._operators.matmul.problem import Dims, Problem
from seqkern.cli._problems import Bound, Contender, Row

Shapes = tuple[Dims, Dims]

CPU_PLAIN = {
    "square": ((2048, 2048), (2048, 2048)),
    "batched": ((96, 512, 64), (96, 64, 512)),
    "vector": ((1, 4096), (4096, 4096)),
}
CPU_SPECIAL = {"tiny": ((4096, 16, 16), (4096, 16, 16)), "broadcast": ((32, 8, 128, 256), (1, 8, 256, 256))}

# Linear layers that decode: one of a 7B model, and SmolLM2-135M's feed-forward layer.
CPU_DECODING = [
    ((rows, depth), (depth, columns)) for depth, columns in ((4096, 4096), (576, 1536)) for rows in (1, 4, 16, 64)
]

# A case that ends in "T" has y transposed, and one that starts with "train" has the backward too.
CPU_EXTRAS = (
    ("square-T", ((1001, 1537), (1537, 777))),
    ("deep", ((80, 65536), (65536, 96))),
    ("tiny", ((20000, 5, 7), (20000, 7, 3))),
    ("train-broadcast", ((12, 1, 100, 80), (1, 10, 80, 300))),
    ("linear-T", ((4, 197, 768), (768, 3072))),  # ViT-B/16's feed-forward layer
    ("batched", ((96, 197, 197), (96, 197, 64))),  # Its attention weights and values
    ("few-rows-T", ((4, 512), (512, 32128))),  # T5-small's vocabulary, with four beams
)

GPU_BATCHED = ((384, 512, 64), (384, 64, 512))
GPU_BROADCASTS = (((64, 16, 256, 1024), (1, 16, 1024, 1024)), ((64, 1, 256, 512), (1, 32, 512, 256)))
GPU_TINY = ((65536, 16, 16), (65536, 16, 16))
CUDA_SQUARE = ((8192, 8192), (8192, 8192))
OPENCL_SQUARE = ((4096, 4096), (4096, 4096))
GPU_EXTRAS = (
    ("square-T", ((3001, 4097), (4097, 2500)), "bf16"),
    ("vector-T", ((1, 8192), (8192, 8192)), "bf16"),
    ("train-tiny", GPU_TINY, "bf16"),
    ("tiny", ((200000, 5, 7), (200000, 7, 3)), "f32"),
    ("train-broadcast", ((12, 1, 100, 80), (1, 10, 80, 300)), "f16"),
    ("train-linear-T", ((64, 197, 768), (768, 3072)), "bf16"),  # ViT-B/16's feed-forward layer
    ("batched", ((768, 197, 197), (768, 197, 64)), "f16"),  # Its attention weights and values
    ("few-rows-T", ((16, 4096), (4096, 32000)), "bf16"),  # Llama 2's vocabulary
)


def _cpu_peers(problem: Problem, is_memory_bound: bool) -> list[Contender]:
    if problem.dtype == "int8":
        # Below AVX-512, PyTorch multiplies bytes in a scalar loop that takes seconds.
        torch = [contenders.TORCH_INT_MM] if sk.get_cpu_isa().startswith(("avx512", "amx")) else []
        return [*torch, *(contenders.ort_integer(problem, unsigned_y=flag) for flag in (False, True))]
    openvino = [] if problem.train else [contenders.openvino(problem)]
    if problem.dtype == "f32":
        # On the CPU, ONNX Runtime has neither bf16 nor a backward.
        return [contenders.TORCH_MATMUL, *([] if problem.train else [contenders.ort(problem)]), *openvino]
    if product_type("cpu", problem.dtype) == problem.dtype:
        return [contenders.TORCH_MATMUL, *openvino]
    # Where the CPU lacks this type's products, the peers emulate them so slowly that a user would convert.
    converted = map(widened, _cpu_peers(replace(problem, dtype="f32"), is_memory_bound))
    return [*([contenders.TORCH_MATMUL] if is_memory_bound else []), *converted]


def _bound(case: str) -> Bound | None:
    if "vector" in case:
        return "read"
    if "tiny" in case:
        return "add" if case == "tiny" else None  # Training reads some arrays twice.
    return "product"


def _row(backend: str, case: str, shapes: Shapes, dtype: str, *, is_extra: bool = False) -> Row:
    problem = Problem(backend, *shapes, dtype, trans_y=case.endswith("-T"), train=case.startswith("train"))
    is_memory_bound = "vector" in case or "tiny" in case
    if dtype == "int8":
        # No library's product of bytes would serve as a ceiling on every machine.
        work, tolerance = 0, 0.0
    else:
        work = problem.traffic if is_memory_bound else problem.flops
        tolerance = (GRADIENT_TOLERANCE if problem.train else RESULT_TOLERANCE)[dtype]
    gpu_peer = contenders.TORCH_INT_MM if dtype == "int8" else contenders.TORCH_MATMUL
    return Row(
        operator="matmul",
        backend=backend,
        case=case.removesuffix("-T"),
        shape=str(problem),
        dtype=dtype,
        work=work,
        unit="B" if is_memory_bound else "FLOP",
        make_inputs=problem.make_inputs,
        ours=contenders.ours(problem),
        peers=_cpu_peers(problem, is_memory_bound) if backend == "cpu" else [gpu_peer],
        tolerance=tolerance,
        bound=_bound(case) if work else None,
        is_extra=is_extra,
    )


def _cpu_rows() -> Iterator[Row]:
    for dtype in ("f32", "bf16", "int8"):
        yield from (_row("cpu", case, shapes, dtype) for case, shapes in CPU_PLAIN.items())
        if dtype != "int8":
            for case, shapes in CPU_SPECIAL.items():
                yield from (_row("cpu", name, shapes, dtype) for name in (case, f"train-{case}"))
            for x, y in CPU_DECODING:
                yield _row("cpu", "vector-T" if x[0] == 1 else "few-rows-T", (x, y), dtype, is_extra=x[0] != 16)
            yield from (_row("cpu", case, shapes, dtype, is_extra=True) for case, shapes in CPU_EXTRAS)


def _cuda_rows() -> Iterator[Row]:
    yield _row("cuda", "square", CUDA_SQUARE, "bf16")
    yield _row("cuda", "batched", GPU_BATCHED, "bf16")
    for case in ("square", "square-T"):
        row = _row("cuda", case, CUDA_SQUARE, "int8")
        yield replace(row, peers=[contenders.OURS_IN_BF16], tolerance=RESULT_TOLERANCE["bf16"])
    for shapes in GPU_BROADCASTS:
        yield _row("cuda", "broadcast", shapes, "bf16")
        yield _row("cuda", "train-broadcast", shapes, "bf16")
    yield _row("cuda", "tiny", GPU_TINY, "bf16")
    # einsum does not expand an operand, but may copy both.
    for shapes in GPU_BROADCASTS:
        yield replace(_row("cuda", "as-einsum", shapes, "bf16", is_extra=True), peers=[contenders.TORCH_EINSUM])
    yield _row("cuda", "square", OPENCL_SQUARE, "f32", is_extra=True)
    yield from (_row("cuda", *extra, is_extra=True) for extra in GPU_EXTRAS)


def _opencl_rows() -> Iterator[Row]:
    yield _row("opencl", "square", OPENCL_SQUARE, "f32")
    yield _row("opencl", "batched", GPU_BATCHED, "f32")
    yield from (_row("opencl", "broadcast", shapes, "f32") for shapes in GPU_BROADCASTS)
    yield _row("opencl", "tiny", GPU_TINY, "f32")
    yield from (_row("opencl", case, shapes, "f32", is_extra=True) for case, shapes, _ in GPU_EXTRAS)


def benchmarks() -> Iterator[Row]:
    """Yield the rows of all back ends. Nothing is allocated or imported until a row runs."""
    yield from _cpu_rows()
    yield from _cuda_rows()
    yield from _opencl_rows()
