"""Attention's rows of the benchmark table."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from seqkern.cli._accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE
from seqkern.cli._bench.ceilings import product_type
from seqkern.cli._bench.contenders import widened
from seqkern.cli._operators.attention import contenders, open_vino
from seqkern.cli._operators.attention.problem import Problem, Shape
from seqkern.cli._problems import Bound, Contender, Row

# A case's name is these words, joined by hyphens. The others ("forward", "decode", "tiny", "ampere") set no option.
OPTIONS: dict[str, dict[str, Any]] = {
    "causal": {"causal": True},
    "window": {"causal": True, "window": 512},
    "cap": {"softcap": 30.0},
    "mask": {"mask": True},
    "train": {"train": True},
}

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


def _cpu_peers(problem: Problem, case: str) -> list[Contender]:
    sdpa, unfused = contenders.sdpa(problem), contenders.unfused(problem)
    if case == "tiny":
        return [sdpa]
    if product_type("cpu", problem.dtype) != problem.dtype:
        # Where the CPU lacks this type's products, the peers emulate them so slowly that a user would convert.
        native = [] if problem.softcap else [contenders.folded(sdpa) if case == "decode" else sdpa]
        return [*native, *map(widened, _cpu_peers(replace(problem, dtype="f32"), case))]
    if problem.window:
        return [sdpa]
    # On the CPU, ONNX Runtime has neither bf16 nor a backward.
    has_ort = problem.dtype == "f32" and not problem.train
    ort = [contenders.ort_attention(problem), contenders.ort_multi_head(problem)] if has_ort else []
    if problem.softcap:
        return [unfused, contenders.unfused(problem, compiled=True), *ort[:1]]
    # OpenVINO has no backward either.
    vino = [] if problem.train else [open_vino.sdpa(problem), *[open_vino.CHAIN] * (not problem.causal)]
    if case == "decode":
        return [sdpa, *ort[:1], *map(contenders.folded, [sdpa, unfused, *ort, *vino])]
    is_prefill = not problem.train and not problem.shape.queries
    return [sdpa, unfused, *ort, *vino, *[open_vino.stateful(problem)] * is_prefill]


def _cuda_peers(problem: Problem, case: str) -> list[Contender]:
    cudnn, flash, efficient = (
        contenders.sdpa_kernel(problem, name) for name in ("cuDNN", "FlashAttention-2", "mem-efficient")
    )
    if case.startswith("ampere"):
        return [flash]
    if problem.dtype == "f32":
        return [contenders.folded(efficient) if case == "decode" else efficient]
    if problem.window:
        return [contenders.flash_window(problem.window)]
    if problem.softcap:
        return [contenders.flex(problem)]
    if case == "decode":
        return [cudnn, flash, contenders.folded(cudnn)]
    return [cudnn, efficient if problem.mask else flash]


def _bound(problem: Problem, case: str) -> Bound | None:
    if case == "decode":
        return "read"
    # In f32 our CUDA kernels use the tensor cores, and cuBLAS does not.
    return None if case == "tiny" or (problem.backend, problem.dtype) == ("cuda", "f32") else "product"


def _row(backend: str, case: str, shape: Shape, dtype: str, *, is_extra: bool = False) -> Row:
    options = {name: value for word in case.split("-") for name, value in OPTIONS.get(word, {}).items()}
    problem = Problem(backend, shape, dtype, **options)
    ours = contenders.ours(problem)
    return Row(
        operator="attention",
        backend=backend,
        case=case,
        shape=str(shape),
        dtype=dtype,
        work={"tiny": 0, "decode": problem.traffic}.get(case, problem.flops),
        unit="B" if case == "decode" else "FLOP",
        make_inputs=problem.make_inputs,
        ours=replace(ours, settings=contenders.ampere_path) if case.startswith("ampere") else ours,
        peers=(_cpu_peers if backend == "cpu" else _cuda_peers)(problem, case),
        tolerance=(GRADIENT_TOLERANCE if problem.train else RESULT_TOLERANCE)[dtype],
        bound=_bound(problem, case),
        is_extra=is_extra,
    )


def _cpu_rows(dtype: str) -> Iterator[Row]:
    for case in ("forward", "causal", "cap-mask", "train", "train-causal"):
        yield from (_row("cpu", case, shape, dtype) for shape in CPU_SHAPES)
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
