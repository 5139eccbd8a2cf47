"""Softmax's rows of the benchmark table, with their floors and targets."""

from collections.abc import Iterator
from dataclasses import replace

from seqkern.cli._accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE, relative_error
from seqkern.cli._operators.softmax import contenders
from seqkern.cli._operators.softmax.problem import Problem, Shape
from seqkern.cli._problems import Contender, Goal, Row

# A case's name is words joined by hyphens. Each but "forward" sets the Problem's field of that name.
BOTH = ("forward", "backward")

CPU_ROWS = (Shape((4096, 1024)), Shape((64, 131072)), Shape((262144, 32)))
CPU_INNER = (Shape((32, 256, 1024), 1), Shape((32, 256, 1024), 1, block=16))
CPU_EXTRAS = (
    ("forward", Shape((100003, 10))),
    ("forward", Shape((20011, 197))),
    ("log-forward", Shape((80, 50257))),
    ("log-backward", Shape((80, 50257))),
    ("forward", Shape((1, 4000037))),
    ("forward", Shape((4, 21, 50176), 1)),
    ("backward", Shape((32, 256, 1024), 1)),
    ("forward", Shape((8, 151936))),  # Sampling from Qwen's vocabulary
    ("log-backward", Shape((256, 32000))),  # Llama 2's loss
    ("forward", Shape((32768, 8))),  # Mixtral's router
)

GPU_SHORT = Shape((2**20, 128))
GPU_LONG = (Shape((32768, 4096)), Shape((2048, 50257)), Shape((1024, 131072)))
GPU_INNER = Shape((128, 1024, 1024), 1)
GPU_VERY_LONG = Shape((4, 2**24))
GPU_EXTRAS = (
    ("forward", Shape((4000037, 10))),
    ("forward", Shape((400009, 197))),
    ("log-forward", Shape((2048, 50257))),
    ("forward", Shape((64, 21, 50176), 1)),
    ("forward", Shape((128, 512, 1024), 1, block=16)),
    ("backward", GPU_INNER),
    ("backward", GPU_VERY_LONG),
)
# The same three models. These rows do without torch.compile, which takes seconds for each shape.
GPU_EAGER_EXTRAS = (
    ("forward", Shape((32, 151936))),
    ("log-backward", Shape((4096, 32000))),
    ("forward", Shape((262144, 8))),
)


def _peers(problem: Problem) -> list[Contender]:
    peers = [contenders.pytorch(problem)]
    is_plain = not problem.backward and not problem.dropout
    if is_plain and problem.backend == "cuda":
        peers.append(contenders.pytorch(problem, compiled=True))
    # On the CPU, ONNX Runtime has neither bf16 nor a backward.
    if is_plain and problem.backend == "cpu" and problem.dtype == "f32":
        peers.append(contenders.onnx_runtime(problem))
    return [contenders.unblocked(peer, problem.shape) for peer in peers] if problem.shape.block else peers


def _row(
    backend: str, case: str, shape: Shape, dtype: str, floor: Goal | None = None, target: Goal | None = None
) -> Row:
    problem = Problem(backend, shape, dtype, **{word: True for word in case.split("-") if word != "forward"})
    return Row(
        operator="softmax",
        backend=backend,
        case=case,
        shape=str(shape),
        dtype=dtype,
        work=problem.traffic,
        unit="B",
        make_inputs=problem.make_inputs,
        ours=contenders.ours(problem),
        peers=_peers(problem),
        tolerance=(GRADIENT_TOLERANCE if problem.backward else RESULT_TOLERANCE)[dtype],
        floor=floor,
        target=target,
        difference=contenders.difference_where_kept if problem.dropout else relative_error,
    )


def _cpu_rows(dtype: str) -> Iterator[Row]:
    yield from (_row("cpu", case, shape, dtype, Goal(1), Goal(1.3)) for case in BOTH for shape in CPU_ROWS)
    yield from (_row("cpu", "forward", shape, dtype, Goal(1.5), Goal(2.5)) for shape in CPU_INNER)
    yield _row("cpu", "dropout", CPU_ROWS[0], dtype, Goal(3), Goal(6))
    yield from (_row("cpu", case, shape, dtype) for case, shape in CPU_EXTRAS)


def _gpu_rows(backend: str, dtype: str, shares: dict[Shape, tuple[float, float]]) -> Iterator[Row]:
    """Yield rows whose goals are shares of the copy rate."""
    for shape, (floor, target) in shares.items():
        for case in ("forward",) if shape in (GPU_INNER, GPU_VERY_LONG) else BOTH:
            yield _row(backend, case, shape, dtype, Goal(0, floor), Goal(0, target))
    dropout_goals = (Goal(2), Goal(3)) if backend == "cuda" else ()
    yield _row(backend, "dropout", GPU_LONG[0], dtype, *dropout_goals)
    yield from (_row(backend, case, shape, dtype) for case, shape in GPU_EXTRAS)
    for case, shape in GPU_EAGER_EXTRAS:
        row = _row(backend, case, shape, dtype)
        yield replace(row, peers=row.peers[:1])


def benchmarks() -> Iterator[Row]:
    """Yield the rows of all back ends. Nothing is allocated or imported until a row runs."""
    yield from _cpu_rows("f32")
    yield from _cpu_rows("bf16")
    long_rows = dict.fromkeys(GPU_LONG, (0.7, 0.9))
    yield from _gpu_rows(
        "cuda", "bf16", {GPU_SHORT: (0.88, 0.95), **long_rows, GPU_INNER: (0.55, 0.75), GPU_VERY_LONG: (0.45, 0.6)}
    )
    up_to_4096 = dict.fromkeys((GPU_SHORT, GPU_LONG[0]), (0.6, 0.85))
    others = dict.fromkeys((*GPU_LONG[1:], GPU_INNER, GPU_VERY_LONG), (0.35, 0.6))
    yield from _gpu_rows("opencl", "f32", up_to_4096 | others)
