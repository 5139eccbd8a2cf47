"""The rows of whole models: what each runs, and on which shapes."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from seqkern.cli._accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE
from seqkern.cli._bench.contenders import TRANSFORMERS
from seqkern.cli._operators.models.models import BERT, LLAMA, SMOLLM, SPECIAL_TOKENS, WAV2VEC2, Model
from seqkern.cli._problems import Call, Contender, Inputs, Row

_NEW_TOKENS = 32


def _prefill(model: Any, ids: Any) -> Any:
    return model(ids, logits_to_keep=1).logits


def _encode(model: Any, inputs: Any) -> Any:
    return model(inputs)[0]


def _generate(model: Any, ids: Any) -> Any:
    """Return the first step's logits. With random weights, rounding soon picks other tokens."""
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    return model.generate(ids, do_sample=False, return_dict_in_generate=True, output_logits=True, **lengths).logits[0]


def _train(model: Any, ids: Any) -> Any:
    """Return the loss, and a gradient that has come through every layer."""
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    gradient = model.model.layers[0].mlp.down_proj.weight.grad
    model.zero_grad()
    return loss.detach(), gradient


_STEPS = {"prefill": _prefill, "encode": _encode, "generate": _generate, "train": _train}


def _make_inputs(model: Model, backend: str, dtype: str, shape: tuple[int, int], is_training: bool) -> Inputs:
    import torch

    built = model.build(backend, dtype).train(is_training).requires_grad_(is_training)
    if built.main_input_name == "input_ids":
        return {"model": built, "x": torch.randint(SPECIAL_TOKENS, built.config.vocab_size, shape, device=backend)}
    return {"model": built, "x": torch.randn(shape, device=backend, dtype=built.dtype)}


def _copy_of(model: Any) -> Any:
    """Share the weights. Both sides run a copy, as the host takes 2% longer over one than over the original."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _bind_unpatched(step: Callable[..., Any], inputs: Inputs) -> Call:
    return partial(step, _copy_of(inputs["model"]), inputs["x"])


def _bind_patched(step: Callable[..., Any], inputs: Inputs) -> Call:
    from seqkern.transformers import patch

    return partial(step, patch(_copy_of(inputs["model"])), inputs["x"])


def _row(backend: str, dtype: str, case: str, model: Model, batch: int, length: int) -> Row:
    is_training = case == "train"
    return Row(
        operator="model",
        backend=backend,
        case=case,
        shape=f"{model.name}-{batch}x{length}",
        dtype=dtype,
        work=0,
        unit="FLOP",
        make_inputs=partial(_make_inputs, model, backend, dtype, (batch, length), is_training),
        ours=Contender("seqkern", partial(_bind_patched, _STEPS[case]), TRANSFORMERS),
        peers=[Contender("transformers, sdpa", partial(_bind_unpatched, _STEPS[case]), TRANSFORMERS)],
        # Each layer rounds independently.
        tolerance=(GRADIENT_TOLERANCE if is_training else RESULT_TOLERANCE)[dtype] * model.layers**0.5,
        is_extra=True,
        waits_for_gpu=True,
    )


def benchmarks() -> Iterator[Row]:
    """Yield the rows of all back ends. Nothing large is allocated, and nothing imported, until a row runs."""
    for dtype in ("f32", "bf16"):
        on_cpu = partial(_row, "cpu", dtype)
        yield on_cpu("prefill", SMOLLM, 1, 2048)
        yield on_cpu("generate", SMOLLM, 1, 32)
        yield on_cpu("train", SMOLLM, 1, 512)
        yield on_cpu("encode", BERT, 3, 512)
        yield on_cpu("encode", WAV2VEC2, 1, 160000)  # Ten seconds.

    on_cuda = partial(_row, "cuda", "bf16")
    yield from (on_cuda("train", LLAMA, *shape) for shape in ((4, 2048), (1, 16384)))
    yield from (on_cuda("generate", LLAMA, batch, 512) for batch in (1, 8))
