"""The linear cross-entropy's rows of the benchmark table, and their contenders."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import seqkern as sk
from seqkern.cli._accuracy import GRADIENT_TOLERANCE
from seqkern.cli._bench.arrays import as_tensor, random_array
from seqkern.cli._bench.contenders import TORCH, bind_compiled, bind_torch
from seqkern.cli._problems import Call, Contender, Inputs, Row


class Shape(NamedTuple):
    """The sizes of a language model's head."""

    tokens: int
    channels: int
    classes: int


SMOLLM2_135M = Shape(2048, 576, 49_152)
LLAMA_1B = Shape(16_384, 2048, 128_256)
BERT = Shape(4096, 768, 30_522)

_MASKED_STEP = 7  # A masked language model has a label for about one token in seven.
_PYTORCH_CHUNKS = (512, 2048)  # Its own choice, 32 tokens for SmolLM2, is several times slower.


def _make_inputs(backend: str, case: str, shape: Shape, dtype: str) -> Inputs:
    x, weight = (random_array((rows, shape.channels), dtype, backend) for rows in (shape.tokens, shape.classes))
    weight[...] = weight * shape.channels**-0.5  # Unit-normal logits, which the peers can round to 16 bits.
    labels: Any = np.random.default_rng(0).integers(shape.classes, size=shape.tokens)
    if case == "train-masked":
        labels[np.arange(shape.tokens) % _MASKED_STEP > 0] = -100
    return {"x": x, "weight": weight, "labels": labels if isinstance(x, np.ndarray) else as_tensor(labels).to(x.device)}


def _step(loss_of: Callable[..., Any], case: str, inputs: Inputs, bind: Callable[..., Call] = bind_torch) -> Call:
    import torch

    tensors = {name: as_tensor(array) for name, array in inputs.items()}
    if case != "forward":
        tensors["dout"] = torch.ones((), device=tensors["x"].device)

    def loss(x: Any, weight: Any = tensors["weight"]) -> Any:
        return loss_of(x, weight, tensors["labels"]).float()

    return bind(loss, tensors, ["x"] if case == "train-frozen" else ["x", "weight"])


def _eager(x: Any, weight: Any, labels: Any) -> Any:
    from torch.nn import functional

    return functional.cross_entropy(functional.linear(x, weight), labels)


def _fused(chunk: int, x: Any, weight: Any, labels: Any) -> Any:
    import torch

    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, acc_policy="compact")
    return torch.nn.functional.linear_cross_entropy(x, weight, labels, options=options)


def _forward(inputs: Inputs) -> Call:
    return partial(sk.linear_cross_entropy, **inputs)


def _row(backend: str, case: str, shape: Shape, dtype: str, *, is_extra: bool = True) -> Row:
    products = {"forward": 1, "train-frozen": 2}.get(case, 3)
    tokens = math.ceil(shape.tokens / _MASKED_STEP) if case == "train-masked" else shape.tokens
    peers = [
        Contender("torch", partial(_step, _eager, case), TORCH),
        Contender("torch.compile", partial(_step, _eager, case, bind=bind_compiled), TORCH),
        *(Contender(f"torch, fused by {n}", partial(_step, partial(_fused, n), case), TORCH) for n in _PYTORCH_CHUNKS),
    ]
    training = Contender("seqkern", partial(_step, sk.linear_cross_entropy, case), TORCH)
    return Row(
        operator="linear_cross_entropy",
        backend=backend,
        case=case,
        shape="x".join(map(str, shape)),
        dtype=dtype,
        work=2 * products * tokens * shape.channels * shape.classes,
        unit="FLOP",
        make_inputs=partial(_make_inputs, backend, case, shape, dtype),
        ours=Contender("seqkern", _forward) if case == "forward" else training,
        peers=peers,
        tolerance=GRADIENT_TOLERANCE[dtype],
        bound="product",
        is_extra=is_extra,
    )


def benchmarks() -> Iterator[Row]:
    """Yield the rows of all back ends. Nothing large is allocated, and nothing imported, until a row runs."""
    yield _row("cpu", "train", SMOLLM2_135M, "f32", is_extra=False)
    for backend, shape in (("cpu", SMOLLM2_135M), ("cuda", LLAMA_1B)):
        yield _row(backend, "train", shape, "bf16", is_extra=False)
        yield from (_row(backend, case, shape, "bf16") for case in ("train-frozen", "forward"))
        yield _row(backend, "train-masked", BERT, "bf16")
    yield _row("opencl", "forward", SMOLLM2_135M, "f32")
