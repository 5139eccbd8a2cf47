"""Longformer's rows of the benchmark table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from seqkern.cli._accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE
from seqkern.cli._bench.ceilings import product_type
from seqkern.cli._bench.contenders import widened
from seqkern.cli._operators.attention.problem import Shape
from seqkern.cli._operators.longformer import contenders, model
from seqkern.cli._operators.longformer.problem import Problem
from seqkern.cli._problems import Contender, Row

LENGTHS = (4096, 8192, 16384, 32768, 65536)
CUDA_SHAPES = (Shape(8, 12, 4096, 64), Shape(2, 12, 16384, 64))
CUDA_EXTRAS = (Shape(8, 12, 4001, 64, packed=True), Shape(8, 8, 4096, 96), Shape(8, 6, 4096, 128))

# Other patterns: LED's, a long question before documents of unequal lengths, and ModernBERT's local layers.
CPU_PATTERNS = (
    Problem("cpu", Shape(1, 12, 2048, 64), "f32", window=512, globals=1),
    Problem("cpu", Shape(2, 12, 1024, 64), "f32", window=128, globals=64, padded=True),
    Problem("cpu", Shape(1, 12, 4096, 64), "f32", window=64, globals=0),
)
CUDA_PATTERNS = (
    Problem("cuda", Shape(2, 16, 7001, 64), "bf16", window=512, globals=1),
    Problem("cuda", Shape(8, 12, 2048, 64), "bf16", window=128, globals=64, padded=True),
    Problem("cuda", Shape(8, 12, 8192, 64), "bf16", window=64, globals=0),
)


def _peers(problem: Problem, is_usual: bool) -> list[Contender]:
    if problem.backend == "cpu":
        layer = contenders.transformers_layer(problem)
        peers = [layer, *[contenders.flex_and_sdpa(problem, "FlashAttention-2")] * is_usual]
        return peers if product_type("cpu", problem.dtype) == problem.dtype else [layer, *map(widened, peers)]
    if problem.backend == "cuda" and is_usual:
        return [contenders.flex_and_sdpa(problem, kernel) for kernel in ("cuDNN", "FlashAttention-2")]
    if not problem.globals:
        return [contenders.flash_window(problem)]
    kernel = "mem-efficient" if problem.dtype == "f32" else "FlashAttention-2"
    return [contenders.as_many_pairs(problem, kernel), contenders.masked_sdpa(problem)]


def _row(case: str, problem: Problem, *, is_extra: bool = True) -> Row:
    """Extras get no peers here: one takes only some lengths, and another compiles anew for each shape."""
    return Row(
        operator="longformer",
        backend=problem.backend,
        case=f"train-{case}".removesuffix("-forward") if problem.train else case,
        shape=str(problem),
        dtype=problem.dtype,
        work=problem.flops,
        unit="FLOP",
        make_inputs=problem.make_inputs,
        ours=contenders.ours(problem),
        peers=[] if is_extra else _peers(problem, is_usual=True),
        tolerance=(GRADIENT_TOLERANCE if problem.train else RESULT_TOLERANCE)[problem.dtype],
        bound="product",
        is_extra=is_extra,
    )


def _pattern_row(problem: Problem) -> Row:
    return replace(_row("forward", problem), peers=_peers(problem, is_usual=False))


def _model_row(problem: Problem) -> Row:
    row = _row("model", problem)
    return replace(
        row,
        work=0,
        bound=None,
        make_inputs=partial(model.make_inputs, problem),
        ours=model.PATCHED,
        peers=[model.UNPATCHED],
        tolerance=row.tolerance * model.LAYERS**0.5,  # Each layer rounds independently.
        waits_for_gpu=True,
    )


def benchmarks() -> Iterator[Row]:
    """Yield the rows of all back ends. Nothing large is allocated, and nothing imported, until a row runs."""
    base = Problem("cpu", Shape(1, 12, 4096, 64), "f32")
    for dtype in ("f32", "bf16"):
        yield _row("forward", replace(base, dtype=dtype), is_extra=False)
    yield _row("forward", replace(base, train=True))
    yield _row("forward", replace(base, shape=Shape(2, 5, 3001, 80, packed=True)))
    yield from map(_pattern_row, CPU_PATTERNS)
    yield from (_row("length", replace(base, shape=Shape(1, 12, tokens, 64))) for tokens in LENGTHS)
    yield _model_row(base)

    for train in (False, True):
        on_cuda = partial(Problem, "cuda", dtype="bf16", train=train)
        yield from (_row("forward", on_cuda(shape), is_extra=False) for shape in CUDA_SHAPES)
        yield from (_row("forward", on_cuda(shape)) for shape in CUDA_EXTRAS)
        yield from (_row("length", on_cuda(Shape(2, 12, tokens, 64))) for tokens in LENGTHS)
        yield _model_row(on_cuda(Shape(4, 12, 4096, 64)))
    yield from map(_pattern_row, CUDA_PATTERNS)

    on_opencl = partial(Problem, "opencl", dtype="f32")
    yield from (_row("forward", on_opencl(shape), is_extra=False) for shape in CUDA_SHAPES)
    yield _row("forward", on_opencl(CUDA_EXTRAS[-1]))
    yield _row("forward", on_opencl(CUDA_SHAPES[0], train=True))
    yield from (_pattern_row(replace(problem, backend="opencl", dtype="f32")) for problem in CUDA_PATTERNS[:2])
