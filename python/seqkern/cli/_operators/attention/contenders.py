"""seqkern and its peers, each called in the fastest way that we know."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import seqkern as sk
from seqkern._libraries import is_tensor
from seqkern.cli._bench.arrays import aligned_array, as_tensor
from seqkern.cli._bench.contenders import (
    FLASH_ATTENTION_4,
    TORCH,
    bind_compiled,
    bind_flash_window,
    bind_torch,
    only_sdpa_kernel,
)
from seqkern.cli._bench.onnx_runtime import ONNX_RUNTIME, bind_node
from seqkern.cli._operators.attention.patterns import rule_beside
from seqkern.cli._operators.attention.problem import Problem
from seqkern.cli._problems import Call, Contender, Inputs


def _given(**options: Any) -> dict[str, Any]:
    """Leave out the options that are off, as a user would: each keyword shows in the time of a tiny call."""
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _mask(inputs: Inputs) -> Any:
    return as_tensor(inputs["mask"]) if "mask" in inputs else None


def ours(problem: Problem) -> Contender:
    """Call seqkern: through autograd on tensors, and with the explicit backward on other arrays."""
    # Like its peers, training in 16 bits takes autograd: the explicit backward of a rounded out has a pass more.
    trains_halves = problem.train and problem.dtype == "bf16" and find_spec("torch") is not None

    def bind(inputs: Inputs) -> Call:
        window = problem.window and (problem.window - 1, 0)
        options = _given(mask=inputs.get("mask"), causal=problem.causal, window=window, softcap=problem.softcap)
        if problem.dropout:
            options["dropout"] = sk.Dropout(problem.dropout, 1)
        q, k, v = (inputs[name] for name in "qkv")
        if is_tensor(q) or trains_halves:
            return bind_torch(partial(sk.attention, **options), inputs)
        if not problem.train:
            return partial(sk.attention, q, k, v, **options)

        def step() -> tuple[Any, ...]:
            out, lse = sk.attention(q, k, v, return_lse=True, **options)
            return out, *sk.attention_backward(inputs["dout"], q, k, v, out, lse, **options)[:3]

        return step

    return Contender("seqkern", bind, TORCH if problem.backend == "cuda" or problem.shape.tensors else ())


@contextmanager
def ampere_path() -> Iterator[None]:
    """Keep seqkern off the Hopper kernels."""
    sk.set_cuda_path("ampere")
    try:
        yield
    finally:
        sk.set_cuda_path(None)


def sdpa(problem: Problem) -> Contender:
    """Call PyTorch's scaled_dot_product_attention, which needs a mask for a window."""

    def bind(inputs: Inputs) -> Call:
        import torch
        from torch.nn.functional import scaled_dot_product_attention

        q, mask = as_tensor(inputs["q"]), _mask(inputs)
        if problem.window:
            hidden = q.new_full((q.shape[2], q.shape[2]), -torch.inf)
            mask = hidden.triu(1) + hidden.tril(-problem.window)
        grouped = q.shape[1] != inputs["k"].shape[1]
        options = _given(attn_mask=mask, is_causal=problem.causal and not problem.window, enable_gqa=grouped)
        if problem.dropout:
            options["dropout_p"] = problem.dropout
        return bind_torch(partial(scaled_dot_product_attention, **options), inputs)

    return Contender("torch SDPA", bind, TORCH)


def sdpa_kernel(problem: Problem, name: str) -> Contender:
    """Call scaled_dot_product_attention, held to one of its CUDA kernels."""
    return replace(sdpa(problem), name=name, settings=partial(only_sdpa_kernel, name))


def flash_window(window: int) -> Contender:
    """Call FlashAttention-2, the one kernel in PyTorch that skips what a window hides without being compiled."""
    return Contender("FlashAttention-2", partial(bind_flash_window, left=window - 1, right=0), TORCH)


def flash_4(problem: Problem) -> Contender:
    """Call FlashAttention-4, on views that have the tokens before the heads."""

    def bind(inputs: Inputs) -> Call:
        from flash_attn.cute import flash_attn_func

        window = problem.window and (problem.window - 1, 0)
        options = _given(
            causal=problem.causal, window_size=window, softcap=problem.softcap, deterministic=problem.deterministic
        )

        def forward(*qkv: Any) -> Any:
            out, _ = flash_attn_func(*(x.transpose(1, 2) for x in qkv), **options)
            return out.transpose(1, 2)

        return bind_torch(forward, inputs)

    return Contender("FlashAttention-4", bind, FLASH_ATTENTION_4)


def unfused(problem: Problem, *, compiled: bool = False) -> Contender:
    """Call two products and a softmax in PyTorch, with the scale and the mask folded into other passes."""

    def bind(inputs: Inputs) -> Call:
        import torch

        q = as_tensor(inputs["q"])
        scale, cap, bias = q.shape[3] ** -0.5, problem.softcap, _mask(inputs)
        if problem.causal:
            bias = q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)

        def forward(q: Any, k: Any, v: Any) -> Any:
            scores = (q * (scale / (cap or 1))) @ k.mT
            if cap:
                scores = scores.tanh_()
                scores = torch.add(bias, scores, alpha=cap, out=None if problem.train else scores)
            elif bias is not None:
                scores += bias
            return torch.softmax(scores, -1) @ v

        return (bind_compiled if compiled else bind_torch)(forward, inputs)

    return Contender("torch.compile" if compiled else "torch unfused", bind, TORCH)


def flex(problem: Problem) -> Contender:
    """Call compiled FlexAttention with the cap and the mask as its score function."""

    def bind(inputs: Inputs) -> Call:
        import torch
        from torch.nn.attention.flex_attention import flex_attention

        cap, mask = problem.softcap or 0, _mask(inputs)

        def modify(score: Any, _item: Any, _head: Any, query: Any, key: Any) -> Any:
            capped = cap * torch.tanh(score / cap)
            return capped if mask is None else capped + mask[query, key]

        compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        return bind_torch(partial(compiled, score_mod=modify), inputs)

    return Contender("FlexAttention", bind, TORCH)


def sparse_flex(pattern: str) -> Contender:
    """Call compiled FlexAttention with a block mask made beforehand."""

    def bind(inputs: Inputs) -> Call:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        q = as_tensor(inputs["q"])
        tokens = q.shape[2]
        sees = rule_beside(pattern, tokens, q)
        blocks = create_block_mask(lambda _b, _h, query, key: sees(query, key), None, None, tokens, tokens, q.device)
        return bind_compiled(lambda q, k, v: flex_attention(q, k, v, block_mask=blocks), inputs)

    return Contender("FlexAttention", bind, TORCH)


def ort_attention(problem: Problem) -> Contender:
    """Call ONNX Runtime's standard Attention operator."""

    def bind(inputs: Inputs) -> Call:
        attributes: dict[str, Any] = {"is_causal": int(problem.causal), "softcap": float(problem.softcap or 0)}
        return bind_node("Attention", inputs, aligned_array(inputs["q"].shape, np.float32), **attributes)

    return Contender("ORT Attention", bind, ONNX_RUNTIME)


def ort_multi_head(problem: Problem) -> Contender:
    """Call ONNX Runtime's MultiHeadAttention, with q and the result already in its layout, (B, T, H * D)."""

    def bind(inputs: Inputs) -> Call:
        batch, heads, queries, channels = inputs["q"].shape
        feeds = inputs | {"q": inputs["q"].swapaxes(1, 2).reshape(batch, queries, -1)}
        out = aligned_array((batch, queries, heads * channels), np.float32)
        attributes = {"num_heads": heads, "unidirectional": int(problem.causal)}
        run = bind_node("MultiHeadAttention", feeds, out, domain="com.microsoft", **attributes)
        return lambda: run().reshape(batch, queries, heads, channels).swapaxes(1, 2)

    return Contender("ORT MultiHeadAttention", bind, ONNX_RUNTIME)


def folded(peer: Contender) -> Contender:
    """Decode with the query heads of a group as the rows of one head, so that the peer reads each key once."""

    def bind(inputs: Inputs) -> Call:
        q, k = inputs["q"], inputs["k"]
        call = peer.bind(inputs | {"q": q.reshape(*k.shape[:2], -1, q.shape[3])})
        return lambda: call().reshape(*q.shape[:3], -1)

    return replace(peer, name=f"{peer.name}, heads folded", bind=bind)


def deterministic(contender: Contender) -> Contender:
    """Turn on PyTorch's deterministic algorithms, without the filling of new memory that comes with them."""

    @contextmanager
    def settings() -> Iterator[None]:
        import torch

        memory: Any = torch.utils.deterministic
        before = torch.are_deterministic_algorithms_enabled(), memory.fill_uninitialized_memory
        torch.use_deterministic_algorithms(True)
        memory.fill_uninitialized_memory = False
        try:
            with contender.settings():
                yield
        finally:
            torch.use_deterministic_algorithms(before[0])
            memory.fill_uninitialized_memory = before[1]

    return replace(contender, settings=settings)


def difference_beyond_dropout(p: float, found: Any, expected: Any) -> float:
    """Compare results of dropout with different masks, whose squared distance is 2 p of either's squared norm."""
    if isinstance(found, tuple):
        return float(np.max([difference_beyond_dropout(p, *pair) for pair in zip(found, expected, strict=True)]))
    found, expected = as_tensor(found).float(), as_tensor(expected).float()
    return abs(float((found - expected).square().sum() / expected.square().sum()) - 2 * p)
