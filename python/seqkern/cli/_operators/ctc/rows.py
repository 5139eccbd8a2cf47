"""CTC's rows of the benchmark table, with their floors and targets."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from seqkern.cli._accuracy import DTYPES, GRADIENT_TOLERANCE
from seqkern.cli._bench.arrays import as_tensor, random_array
from seqkern.cli._operators.ctc import contenders
from seqkern.cli._problems import Goal, Inputs, Row


class Shape(NamedTuple):
    """Every item has all the frames and labels."""

    frames: int
    batch: int
    classes: int
    labels: int


CPU_SHAPES = (Shape(500, 32, 32, 150), Shape(400, 32, 1024, 80), Shape(200, 16, 5000, 40))
GPU_SHAPES = (Shape(500, 32, 32, 150), Shape(400, 64, 1024, 80), Shape(200, 64, 5000, 40), Shape(3000, 8, 32, 900))
ODD_SHAPES = (Shape(733, 13, 29, 211), Shape(3000, 1, 32, 900))
AN_HOUR = Shape(180_000, 1, 32, 50_000)


def _make_inputs(backend: str, shape: Shape, dtype: str, batch_first: bool) -> Inputs:
    frames, batch, classes, count = shape
    logits = random_array((batch, frames, classes) if batch_first else (frames, batch, classes), dtype, backend)
    labels = np.random.default_rng(0).integers(1, classes, (batch, count), np.int32)
    return {
        "logits": logits.swapaxes(0, 1) if batch_first else logits,
        "labels": labels if isinstance(logits, np.ndarray) else as_tensor(labels).to(logits.device),
    }


def _error_of_pytorch(shape: Shape) -> float:
    """It adds f32 log-probabilities as large as the loss, and rounds them in every frame."""
    return 2**-24 * shape.frames * math.log(shape.classes) * math.sqrt(shape.frames)


def _row(backend: str, case: str, shape: Shape, dtype: str = "f32", goals: tuple[float, float] | None = None) -> Row:
    kind = case.removesuffix("-batch-first")
    has_gradient = kind in ("loss", "autograd")
    peers = [contenders.PYTORCH] + [contenders.CUDNN] * (backend != "cpu" and shape.labels < 256)
    return Row(
        operator="ctc",
        backend=backend,
        case=case,
        shape="x".join(map(str, shape)),
        dtype=dtype,
        work=math.prod(shape[:3]) * DTYPES[dtype].itemsize * (1 + has_gradient),
        unit="B",
        make_inputs=partial(_make_inputs, backend, shape, dtype, batch_first=kind != case),
        ours=contenders.OURS[kind],
        peers=peers if has_gradient else [],
        tolerance=GRADIENT_TOLERANCE[dtype] + _error_of_pytorch(shape),
        floor=Goal(goals[0]) if goals else None,
        target=Goal(goals[1]) if goals else None,
    )


def benchmarks() -> Iterator[Row]:
    """Yield the rows of all back ends. Nothing large is allocated, and nothing imported, until a row runs."""
    for backend, shapes, floor, target in (
        ("cpu", CPU_SHAPES, 8, 20),
        ("cuda", GPU_SHAPES, 4, 8),
        ("opencl", GPU_SHAPES, 1.5, 3),
    ):
        row = partial(_row, backend)
        for shape in shapes:
            yield row("loss", shape, goals=(floor, 6 if backend == "cuda" and shape.classes == 5000 else target))
        yield row("loss", shapes[1], "bf16")
        yield from (row("loss-batch-first", shape) for shape in ODD_SHAPES)
        yield row("align", shapes[0])
        yield row("decode", shapes[1])
        if backend != "opencl":
            yield from (row("autograd", shape) for shape in shapes[:2])
            yield row("align", AN_HOUR)
