"""seqkern's Longformer attention and its peers, each called in the fastest way that we know."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import seqkern as sk
from seqkern._libraries import is_tensor
from seqkern.cli._bench.arrays import as_tensor
from seqkern.cli._bench.contenders import TORCH, TRANSFORMERS, bind_flash_window, bind_torch, only_sdpa_kernel
from seqkern.cli._operators.longformer.problem import GLOBALS, WINDOW, Problem
from seqkern.cli._problems import Call, Contender, Inputs


def ours(problem: Problem) -> Contender:
    """Call seqkern: through autograd on tensors, and with the explicit backward on other arrays."""

    def bind(inputs: Inputs) -> Call:
        roles = {"is_global": problem.is_global} if problem.globals else {}
        if problem.padded:
            roles["mask"] = problem.mask
        options: dict[str, Any] = {"window": problem.window, "compact_global_q": problem.globals > 0, **roles}

        def forward(*arrays: Any) -> Any:
            return sk.longformer_attention(**dict(zip(problem.arrays, arrays, strict=True)), **options)

        if is_tensor(inputs["q"]):
            options |= {name: as_tensor(flags).to(inputs["q"].device) for name, flags in roles.items()}
            return bind_torch(forward, inputs, problem.arrays)
        arguments = options | {name: inputs[name] for name in problem.arrays}
        if not problem.train:
            return partial(sk.longformer_attention, **arguments)

        def step() -> tuple[Any, ...]:
            out, lse = sk.longformer_attention(**arguments, return_lse=True)
            return out, *sk.longformer_attention_backward(inputs["dout"], out=out, lse=lse, **arguments)

        return step

    return Contender("seqkern", bind, TORCH if problem.backend == "cuda" else ())


@dataclass(frozen=True)
class _Queries:
    """The layer scales its queries in place. This gives it the same pass over memory, and keeps the queries."""

    tensor: Any

    def __itruediv__(self, divisor: float) -> Any:
        return self.tensor / divisor


def transformers_layer(problem: Problem) -> Contender:
    """Call transformers' LongformerSelfAttention, whose six projections only hand over results made beforehand."""

    def bind(inputs: Inputs) -> Call:
        from transformers import LongformerConfig, LongformerSelfAttention

        batch, heads, tokens, channels = problem.shape.q
        sizes: dict[str, Any] = {"hidden_size": heads * channels, "num_attention_heads": heads}
        config = LongformerConfig(**sizes, attention_window=[2 * problem.window])
        layer = LongformerSelfAttention(config, layer_id=0).eval()
        projections = (layer.query, layer.key, layer.value, layer.query_global, layer.key_global, layer.value_global)
        for projection, name in zip(projections, problem.arrays, strict=False):
            states = as_tensor(inputs[name]).permute(2, 0, 1, 3).flatten(2).contiguous()
            result = _Queries(states) if name.endswith("q") else states
            vars(projection)["forward"] = lambda _, result=result: result

        hidden, is_global = states.new_zeros(batch, tokens, heads * channels), as_tensor(problem.is_global)
        # Positive for a global token, and negative for padding.
        roles = is_global.to(hidden.dtype).masked_fill(as_tensor(~problem.mask), -1)
        call = partial(layer, hidden, roles, roles < 0, is_global, is_global_attn=problem.globals > 0)
        return lambda: call()[0].unflatten(2, (heads, channels)).transpose(1, 2)

    return Contender("transformers layer", bind, TRANSFORMERS)


def _is_visible(_item: Any, _head: Any, query: Any, key: Any) -> Any:
    """Give the usual pattern. With one function for all rows, FlexAttention can share its compilations."""
    return ((query - key).abs() <= WINDOW) | (key < GLOBALS)


def flex_and_sdpa(problem: Problem, kernel: str) -> Contender:
    """Call compiled FlexAttention with a block mask made beforehand, then a kernel of SDPA for the global rows."""

    def bind(inputs: Inputs) -> Call:
        import torch
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        device, tokens = inputs["q"].device, problem.shape.keys
        blocks = create_block_mask(_is_visible, None, None, tokens, tokens, device=device)
        positions = torch.arange(GLOBALS, device=device)

        # PyTorch keeps a few compilations for each function's code. This one's are shared by all that are bound here,
        # and do not count against those of attention's rows.
        @torch.compile(dynamic=False, fullgraph=True)
        def ordinary_rows(q: Any, k: Any, v: Any, blocks: Any) -> Any:
            return flex_attention(q, k, v, block_mask=blocks)

        def forward(q: Any, k: Any, v: Any, *twins: Any) -> Any:
            out = ordinary_rows(q, k, v, blocks)
            with only_sdpa_kernel(kernel):
                global_rows = torch.nn.functional.scaled_dot_product_attention(*twins)
            # FlexAttention's backward needs its own result unchanged.
            return (out.index_copy if problem.train else out.index_copy_)(2, positions, global_rows)

        call = bind_torch(forward, inputs, problem.arrays)
        call()  # The compiler's memory is not that of a call.
        return call

    return Contender(f"Flex + {'SDPA' if problem.backend == 'cpu' else kernel}", bind, TORCH)


def flash_window(problem: Problem) -> Contender:
    """Call FlashAttention-2 with its window, which is all that a problem without global tokens or padding needs."""
    return Contender("FlashAttention-2", partial(bind_flash_window, left=problem.window, right=problem.window), TORCH)


def masked_sdpa(problem: Problem) -> Contender:
    """Call the memory-efficient kernel on all pairs with a mask, and again for the global rows."""

    def bind(inputs: Inputs) -> Call:
        import torch
        from torch.nn.functional import scaled_dot_product_attention as sdpa

        device, count = inputs["q"].device, problem.globals
        tokens = torch.arange(problem.shape.keys, device=device)
        visible = ((tokens[count:, None] - tokens).abs() <= problem.window) | (tokens < count)
        present = as_tensor(problem.mask).to(device)[:, None, None] if problem.padded else None
        mask = torch.where(visible if present is None else visible & present, 0, -torch.inf).to(inputs["q"].dtype)

        def forward(q: Any, k: Any, v: Any, global_q: Any, global_k: Any, global_v: Any) -> Any:
            out = torch.cat([sdpa(global_q, global_k, global_v, present), sdpa(q[:, :, count:], k, v, mask)], 2)
            return out if present is None else out * present.mT

        return bind_torch(forward, inputs, problem.arrays)

    return Contender("mem-efficient, masked", bind, TORCH, partial(only_sdpa_kernel, "mem-efficient"))


def as_many_pairs(problem: Problem, kernel: str) -> Contender:
    """Call a kernel of SDPA on a dense problem that has as many pairs as Longformer sees."""

    def bind(inputs: Inputs) -> Call:
        from torch.nn.functional import scaled_dot_product_attention as sdpa

        # Many queries against few keys, so that the kernel's last wave of blocks is a small part of its time.
        keys, channels = 4 * problem.window, problem.shape.channels
        q = inputs["q"].reshape(1, 1, -1, channels)[:, :, : problem.pairs // keys]
        return partial(sdpa, q, inputs["k"][:1, :1, :keys], inputs["v"][:1, :1, :keys])

    return Contender(f"{kernel}, as many pairs", bind, TORCH, partial(only_sdpa_kernel, kernel), is_yardstick=True)
