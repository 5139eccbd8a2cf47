"""Which peers race on a problem of attention."""

from dataclasses import replace

from seqkern.cli._bench.ceilings import product_type
from seqkern.cli._bench.contenders import widened
from seqkern.cli._operators.attention import contenders, flash_infer, open_vino
from seqkern.cli._operators.attention.problem import Problem
from seqkern.cli._problems import Contender


def on_cpu(problem: Problem, case: str) -> list[Contender]:
    """Return those that can compute the problem, and could be the fastest."""
    sdpa, unfused = contenders.sdpa(problem), contenders.unfused(problem)
    if case == "tiny":
        return [sdpa]
    if product_type("cpu", problem.dtype) != problem.dtype:
        # Where the CPU lacks this type's products, the peers emulate them so slowly that a user would convert.
        native = [] if problem.softcap else [contenders.folded(sdpa) if case == "decode" else sdpa]
        return [*native, *map(widened, on_cpu(replace(problem, dtype="f32"), case))]
    if problem.pattern and not problem.train:  # On the CPU, FlexAttention has no backward.
        return [sdpa, contenders.sparse_flex(problem.pattern)]
    if problem.window or problem.pattern or problem.dropout:
        return [sdpa]
    if problem.shape.latent:
        return [contenders.folded(sdpa), contenders.folded(unfused)]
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


def on_gpu(problem: Problem, case: str) -> list[Contender]:
    """Return the same on CUDA. They serve the OpenCL rows too."""
    cudnn, flash, efficient = (
        contenders.sdpa_kernel(problem, name) for name in ("cuDNN", "FlashAttention-2", "mem-efficient")
    )
    if case.startswith("ampere"):
        return [flash]
    if problem.dtype == "f32":
        return [contenders.folded(efficient) if case == "decode" else efficient]
    if problem.pattern:
        return [contenders.sparse_flex(problem.pattern)]
    if problem.shape.latent:
        return [contenders.folded(contenders.unfused(problem)), flash_infer.LATENT]
    if case == "decode":
        return [cudnn, flash, contenders.folded(cudnn), flash_infer.DECODING]
    if problem.shape.channels > 256:
        return [efficient]
    has_flash_4 = problem.backend == "cuda" and not problem.mask and not problem.dropout
    flash_4 = [contenders.flash_4(problem)] * has_flash_4
    if problem.window:
        return [contenders.flash_window(problem.window), *flash_4]
    if problem.softcap:
        return [contenders.flex(problem), *flash_4]
    if problem.deterministic:
        return [contenders.deterministic(flash), *flash_4]
    return [cudnn, efficient if problem.mask or problem.shape.value_channels else flash, *flash_4]
