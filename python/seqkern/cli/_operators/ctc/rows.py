"""CTC's rows of the benchmark table."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from seqkern.cli._accuracy import DTYPES, GRADIENT_TOLERANCE
from seqkern.cli._bench.arrays import as_tensor, random_array
from seqkern.cli._operators.ctc import contenders
from seqkern.cli._problems import Bound, Inputs, Row


class Shape(NamedTuple):
    """The sizes of the longest item."""

    frames: int
    batch: int
    classes: int
    labels: int


CPU_SHAPES = (Shape(500, 32, 32, 150), Shape(400, 32, 1024, 80), Shape(200, 16, 5000, 40))
GPU_SHAPES = (Shape(500, 32, 32, 150), Shape(400, 64, 1024, 80), Shape(200, 64, 5000, 40), Shape(3000, 8, 32, 900))
AN_HOUR = Shape(180_000, 1, 32, 50_000)

EXTRAS = (
    ("loss-batch-first", Shape(733, 13, 29, 211)),
    ("loss-batch-first", Shape(3000, 1, 32, 900)),
    ("loss-ragged", Shape(375, 24, 500, 90)),  # A Conformer on LibriSpeech, with 500 word pieces
    ("loss-ragged", Shape(150, 16, 4233, 25)),  # One on AISHELL's characters
    ("loss", Shape(26, 512, 37, 8)),  # A CRNN that reads words in pictures
)


def _lengths(longest: int, batch: int) -> np.ndarray:
    """Return the lengths of a ragged batch: from a third of the longest to all of it, in no order."""
    return np.random.default_rng(0).permutation(np.linspace(longest // 3, longest, batch, dtype=np.int32))


def _make_inputs(backend: str, case: str, shape: Shape, dtype: str) -> Inputs:
    frames, batch, classes, count = shape
    if case.endswith("batch-first"):
        logits = random_array((batch, frames, classes), dtype, backend).swapaxes(0, 1)
    else:
        logits = random_array((frames, batch, classes), dtype, backend)
    integers = {"labels": np.random.default_rng(0).integers(1, classes, (batch, count), np.int32)}
    if case.endswith("ragged"):
        integers |= {"input_lengths": _lengths(frames, batch), "label_lengths": _lengths(count, batch)}
    if not isinstance(logits, np.ndarray):
        integers = {name: as_tensor(array).to(logits.device) for name, array in integers.items()}
    return {"logits": logits, **integers}


def _error_of_pytorch(shape: Shape) -> float:
    """It adds f32 log-probabilities as large as the loss, and rounds them in every frame."""
    return 2**-24 * shape.frames * math.log(shape.classes) * math.sqrt(shape.frames)


def _bound(kind: str, shape: Shape) -> Bound | None:
    if kind == "decode":
        return "read"
    # With few classes the time goes to the recursion over the frames, and memory is no limit.
    return "copy" if kind == "loss" and shape.classes > shape.labels else None


def _row(backend: str, case: str, shape: Shape, dtype: str = "f32", *, is_extra: bool = True) -> Row:
    kind, _, variant = case.partition("-")
    has_gradient = kind in ("loss", "autograd")
    suits_cudnn = backend != "cpu" and shape.labels < 256 and variant != "ragged"
    peers = [contenders.PYTORCH] + [contenders.CUDNN] * suits_cudnn
    all_frames = shape.frames * shape.batch
    frames_read = int(_lengths(shape.frames, shape.batch).sum()) if variant == "ragged" else all_frames
    return Row(
        operator="ctc",
        backend=backend,
        case=case,
        shape="x".join(map(str, shape)),
        dtype=dtype,
        work=(frames_read + all_frames * has_gradient) * shape.classes * DTYPES[dtype].itemsize,
        unit="B",
        make_inputs=partial(_make_inputs, backend, case, shape, dtype),
        ours=contenders.OURS[kind],
        peers=peers if has_gradient else [],
        tolerance=GRADIENT_TOLERANCE[dtype] + _error_of_pytorch(shape),
        bound=_bound(kind, shape),
        is_extra=is_extra,
    )


def benchmarks() -> Iterator[Row]:
    """Yield the rows of all back ends. Nothing large is allocated, and nothing imported, until a row runs."""
    for backend, shapes in (("cpu", CPU_SHAPES), ("cuda", GPU_SHAPES), ("opencl", GPU_SHAPES)):
        row = partial(_row, backend)
        yield from (row("loss", shape, is_extra=False) for shape in shapes)
        yield row("loss", shapes[1], "bf16")
        yield from (row(case, shape) for case, shape in EXTRAS)
        yield row("align", shapes[0])
        yield row("decode", shapes[1])
        if backend != "opencl":
            yield from (row("autograd", shape) for shape in shapes[:2])
            yield row("align", AN_HOUR)
