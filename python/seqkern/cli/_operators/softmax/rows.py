"""Softmax's rows of the benchmark table."""

from collections.abc import Iterator
from dataclasses import replace

from seqkern.cli._accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE, relative_error
from seqkern.cli._operators.softmax import contenders
from seqkern.cli._operators.softmax.problem import Problem, Shape
from seqkern.cli._problems import Contender, Row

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
    if is_plain and problem.backend != "opencl":
        peers.append(contenders.pytorch(problem, compiled=True))
    # QuACK holds a row in the shared memory of one cluster.
    suits_quack = problem.shape.axis == -1 and problem.shape.sizes[-1] <= 2**18 and not (problem.log or problem.dropout)
    if suits_quack and problem.backend == "cuda":
        peers.append(contenders.quack(problem))
    if is_plain and problem.backend == "cpu":
        peers.append(contenders.openvino(problem))
    # On the CPU, ONNX Runtime has neither bf16 nor a backward.
    if is_plain and problem.backend == "cpu" and problem.dtype == "f32":
        peers.append(contenders.onnx_runtime(problem))
    return [contenders.unblocked(peer, problem.shape) for peer in peers] if problem.shape.block else peers


def _row(backend: str, case: str, shape: Shape, dtype: str, *, is_extra: bool = False) -> Row:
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
        bound="add" if problem.backward else "copy",
        is_extra=is_extra,
        difference=contenders.difference_where_kept if problem.dropout else relative_error,
    )


def _cpu_rows(dtype: str) -> Iterator[Row]:
    yield from (_row("cpu", case, shape, dtype) for case in BOTH for shape in CPU_ROWS)
    yield from (_row("cpu", "forward", shape, dtype) for shape in CPU_INNER)
    yield _row("cpu", "dropout", CPU_ROWS[0], dtype)
    yield from (_row("cpu", case, shape, dtype, is_extra=True) for case, shape in CPU_EXTRAS)


def _gpu_rows(backend: str, dtype: str) -> Iterator[Row]:
    yield from (_row(backend, case, shape, dtype) for shape in (GPU_SHORT, *GPU_LONG) for case in BOTH)
    yield from (_row(backend, "forward", shape, dtype) for shape in (GPU_INNER, GPU_VERY_LONG))
    yield _row(backend, "dropout", GPU_LONG[0], dtype, is_extra=backend == "opencl")
    yield from (_row(backend, case, shape, dtype, is_extra=True) for case, shape in GPU_EXTRAS)
    for case, shape in GPU_EAGER_EXTRAS:
        row = _row(backend, case, shape, dtype, is_extra=True)
        yield replace(row, peers=[peer for peer in row.peers if peer.name != "torch.compile"])


def benchmarks() -> Iterator[Row]:
    """Yield the rows of all back ends. Nothing is allocated or imported until a row runs."""
    yield from _cpu_rows("f32")
    yield from _cpu_rows("bf16")
    yield from _gpu_rows("cuda", "bf16")
    yield from _gpu_rows("opencl", "f32")
