"""Attention's rows of the benchmark table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from seqkern.cli._accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE
from seqkern.cli._operators.attention import contenders, peers
from seqkern.cli._operators.attention.patterns import PATTERNS
from seqkern.cli._operators.attention.problem import Problem, Shape
from seqkern.cli._problems import Bound, Row

DROPOUT_P = 0.1

# A case's name is these words, joined by hyphens. The others ("forward", "decode", "tiny", "ampere") set no option.
OPTIONS: dict[str, dict[str, Any]] = {
    "causal": {"causal": True},
    "window": {"causal": True, "window": 512},
    "cap": {"softcap": 30.0},
    "mask": {"mask": True},
    "dropout": {"dropout": DROPOUT_P},
    "train": {"train": True},
    "deterministic": {"deterministic": True},
    **{pattern: {"pattern": pattern} for pattern in PATTERNS},
}
SPARSE_CASES = (*PATTERNS, *(f"train-{pattern}" for pattern in PATTERNS))
DROPOUT_CASES = ("dropout", "train-dropout")
# Results agree within twice this. One that drops nothing would differ by p.
DROPOUT_TOLERANCE = DROPOUT_P / 4

CPU_SHAPES = (Shape(1, 12, 512, 64), Shape(1, 12, 2048, 64), Shape(1, 16, 1024, 128))
CPU_EXTRAS = (
    ("forward", Shape(2, 5, 777, 80)),
    ("causal", Shape(1, 7, 1000, 96, packed=True)),
    ("forward", Shape(1, 4, 650, 256)),
    ("train-causal", Shape(2, 5, 777, 80)),
    ("decode", Shape(3, 14, 1501, 64, kv_heads=2, queries=1)),
    ("forward", Shape(8, 12, 197, 64)),  # ViT-B/16
    ("forward", Shape(2, 8, 77, 40, queries=4096)),  # Stable Diffusion's cross attention
    ("window", Shape(1, 4, 1536, 256, kv_heads=1)),  # Gemma 3 1B
    ("decode", Shape(2, 16, 4096, 576, kv_heads=1, queries=1, value_channels=512, latent=True)),  # DeepSeek-V2-Lite
)

CUDA_SHAPES = (Shape(4, 16, 4096, 128), Shape(1, 16, 16384, 128), Shape(4, 32, 4096, 64), Shape(32, 12, 512, 64))
CUDA_EXTRAS = (
    ("forward", Shape(4, 16, 3001, 80), "bf16"),
    ("causal", Shape(4, 16, 3001, 96, packed=True), "f16"),
    ("causal", Shape(2, 32, 4096, 128, kv_heads=8), "bf16"),
    ("forward", Shape(4, 8, 4096, 256), "bf16"),
    ("train-causal", Shape(4, 16, 3001, 80), "bf16"),
    ("train-causal", Shape(2, 32, 4096, 128, kv_heads=8), "bf16"),
    ("train", Shape(4, 8, 4096, 256), "bf16"),
    ("decode", Shape(7, 28, 9001, 64, kv_heads=4, queries=1), "bf16"),
    ("train", Shape(128, 16, 197, 64), "bf16"),  # ViT-L/16
    ("forward", Shape(16, 10, 77, 64, queries=4096), "f16"),  # SDXL's cross attention
    ("window", Shape(8, 4, 8192, 256, kv_heads=1), "bf16"),  # Gemma 3 1B
    ("train-causal-deterministic", Shape(2, 32, 8192, 128, kv_heads=8), "bf16"),
    ("causal", Shape(2, 32, 4096, 192, value_channels=128), "bf16"),  # DeepSeek-V3's heads
    ("train-causal", Shape(2, 32, 4096, 192, value_channels=128), "bf16"),
    ("causal", Shape(2, 8, 4096, 512), "bf16"),
    ("train-causal", Shape(2, 8, 4096, 512), "bf16"),
    ("decode", Shape(1, 32, 2048, 128, kv_heads=8, queries=1), "bf16"),
    ("decode", Shape(32, 16, 4096, 576, kv_heads=1, queries=1, value_channels=512, latent=True), "bf16"),
    ("decode", Shape(32, 128, 4096, 576, kv_heads=1, queries=1, value_channels=512, latent=True), "bf16"),
)

OPENCL_EXTRAS = (
    ("forward", Shape(4, 16, 3001, 80), "f32"),
    ("forward", Shape(4, 8, 2048, 256), "f32"),
    ("forward", Shape(4, 16, 2048, 128), "f16"),
    ("mask", Shape(4, 16, 2048, 128), "f32"),
    ("train", Shape(4, 16, 2048, 128), "f32"),
    ("train-causal", Shape(4, 32, 2048, 64), "f32"),
    ("decode", Shape(1, 32, 32768, 128, kv_heads=8, queries=1), "f32"),
    ("forward", Shape(64, 12, 197, 64), "f32"),  # ViT-B/16
    ("forward", Shape(8, 20, 1500, 64, queries=100), "f32"),  # Whisper's cross attention
)


def _work(problem: Problem, case: str) -> tuple[int, Bound | None]:
    """Return the bytes of a row that reading bounds, or else its operations, and the bound."""
    if case == "tiny" or problem.pattern:
        return 0, None
    # With many heads on one latent cache, the products take longer than the reads.
    if case == "decode" and problem.shape.heads < 64 * problem.shape.k[1]:
        return problem.traffic, "read"
    # In f32 our CUDA kernels use the tensor cores, and cuBLAS does not.
    return problem.flops, None if (problem.backend, problem.dtype) == ("cuda", "f32") else "product"


def _row(backend: str, case: str, shape: Shape, dtype: str, *, is_extra: bool = False) -> Row:
    options = {name: value for word in case.split("-") for name, value in OPTIONS.get(word, {}).items()}
    problem = Problem(backend, shape, dtype, **options)
    ours = contenders.ours(problem)
    if case.startswith("ampere"):
        ours = replace(ours, settings=contenders.ampere_path)
    work, bound = _work(problem, case)
    row = Row(
        operator="attention",
        backend=backend,
        case=case,
        shape=str(shape),
        dtype=dtype,
        work=work,
        unit="B" if bound == "read" else "FLOP",
        make_inputs=problem.make_inputs,
        ours=contenders.deterministic(ours) if problem.deterministic else ours,
        peers=(peers.on_cpu if backend == "cpu" else peers.on_gpu)(problem, case),
        tolerance=(GRADIENT_TOLERANCE if problem.train else RESULT_TOLERANCE)[dtype],
        bound=bound,
        is_extra=is_extra,
    )
    if not problem.dropout:
        return row
    difference = partial(contenders.difference_beyond_dropout, problem.dropout)
    return replace(row, tolerance=DROPOUT_TOLERANCE, difference=difference)


def _cpu_rows(dtype: str) -> Iterator[Row]:
    for case in ("forward", "causal", "cap-mask", "train", "train-causal"):
        yield from (_row("cpu", case, shape, dtype) for shape in CPU_SHAPES)
    yield from (_row("cpu", case, CPU_SHAPES[2], dtype) for case in DROPOUT_CASES)
    yield from (_row("cpu", case, CPU_SHAPES[1], dtype, is_extra=True) for case in SPARSE_CASES)
    yield _row("cpu", "decode", Shape(1, 32, 4096, 128, kv_heads=8, queries=1), dtype)
    yield from (_row("cpu", "tiny", Shape(1, 1, 4, 16, tensors=tensors), dtype) for tensors in (False, True))
    yield from (_row("cpu", case, shape, dtype, is_extra=True) for case, shape in CPU_EXTRAS)


def _cuda_rows() -> Iterator[Row]:
    first = CUDA_SHAPES[:1]
    decode = [Shape(batch, 32, keys, 128, kv_heads=8, queries=1) for batch, keys in ((1, 32768), (32, 4096))]
    for cases, shapes, dtype in (
        (("forward", "causal", "train", "train-causal"), CUDA_SHAPES, "bf16"),
        (("mask",), first, "bf16"),
        (("forward",), first, "f32"),
        (("ampere", "ampere-causal", "ampere-train", "ampere-train-causal"), first, "bf16"),
        (("decode",), decode, "bf16"),
        (("cap", "cap-mask", "train-cap", "train-cap-mask"), first, "bf16"),
        (DROPOUT_CASES, (CUDA_SHAPES[0], CUDA_SHAPES[3]), "bf16"),
        (SPARSE_CASES, (Shape(1, 16, 8192, 128),), "bf16"),
    ):
        yield from (_row("cuda", case, shape, dtype) for case in cases for shape in shapes)
    yield from (_row("cuda", *extra, is_extra=True) for extra in CUDA_EXTRAS)


def _opencl_rows() -> Iterator[Row]:
    yield from (_row("opencl", case, shape, "f32") for case in ("forward", "causal") for shape in CUDA_SHAPES)
    yield from (_row("opencl", *extra, is_extra=True) for extra in OPENCL_EXTRAS)


def benchmarks() -> Iterator[Row]:
    """Yield the rows of all back ends. Nothing is allocated or imported until a row runs."""
    yield from _cpu_rows("f32")
    yield from _cpu_rows("bf16")
    yield from _cuda_rows()
    yield from _opencl_rows()
