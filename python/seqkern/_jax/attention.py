"""The derivatives of attention, Longformer and merging. A new option of theirs needs nothing here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from seqkern._attention import AttentionBiasGradients
from seqkern._jax.arguments import TokensFirst
from seqkern._jax.derivative import Needed, differentiable, wide
from seqkern._jax.primitive import Batching, run
from seqkern._longformer import LongformerGradients
from seqkern._options import Kind, Table
from seqkern._tables import ATTENTION, LONGFORMER
from seqkern._types import Options


@dataclass(frozen=True)
class AttentionLike:
    """Stands in for a native function that makes (out, lse) from q, k, v and options."""

    table: Table

    gradients: Sequence[str]
    """What the native backward can compute, in its order."""

    per_item: dict[str, int]
    """Options whose first axis is the batch when they have this rank. `vmap` loops over a call with other arrays."""

    tokens_first: bool = False
    """Whether q, k, v and the result lie in memory as (B, T, H, D), so that a transposition to that order is free."""

    def __call__(self, q: Any, k: Any, v: Any, options: Options, return_lse: bool, out: Any) -> Any:
        inputs = {"q": q, "k": k, "v": v, "out": out}
        results = differentiable(self.table, inputs, options, self._forward, self._backward)
        return results if return_lse else results[0]

    def _forward(self, needed: Needed, q: Any, k: Any, v: Any, out: Any, options: Options) -> tuple[Any, Any]:
        name, qkv, batching = self.table.operator, self._stored(q, k, v), self._batching(q, k, v, options)
        if needed and out is None and getattr(q, "itemsize", None) == 2:
            results = run(f"{name}_with_remainder", *qkv, options, batching=batching)
        else:
            results = (*run(name, *qkv, options, True, out, batching=batching), None)
        return results[:2], results

    def _backward(
        self, needed: Needed, saved: Any, cotangents: Any, q: Any, k: Any, v: Any, _: None, options: Options
    ) -> Any:
        (out, lse, remainder), (dout, dlse) = saved, cotangents
        dout = jnp.zeros_like(out) if dout is None else dout

        def gradients(q: Any, options: Options, wanted: Needed) -> dict[str, Any]:
            arrays = (*self._stored(dout, q, k, v, out), lse, dlse, *self._stored(remainder))
            flags, batching = [name in wanted for name in self.gradients], self._batching(q, k, v, options)
            found = run(f"{self.table.operator}_backward", *arrays, options, flags, False, batching=batching)
            # Longformer's floating mask counts only by its signs.
            return {"mask": None, **dict(zip(self.gradients, found, strict=True))}

        if "scale" not in needed:
            return gradients(q, options, needed)
        # The scale's gradient is the sum of q * dq / scale, which fails where a scale is zero or tiny. The scores stay
        # the same if q takes over the part of such a scale that is a power of two.
        scale = self.table.get(options, "scale").astype(lse.dtype)
        moved = jnp.where(scale == 0, 0, jnp.ldexp(jnp.ones_like(scale), jnp.minimum(jnp.frexp(scale)[1] + 3, 0)))
        kept = jnp.where(moved > 0, scale / moved, 1 / 16)
        found = gradients((q * moved).astype(q.dtype), self.table.replace(options, scale=kept), {"q", *needed})
        terms = jnp.where(found["q"] == 0, 0, wide(found["q"]) * q)  # A query that sees nothing may hold NaN.
        return {**found, "q": found["q"] * moved, "scale": terms.sum((0, 1, 2)) / kept}

    def _stored(self, *arrays: Any) -> list[Any]:
        return [TokensFirst(x.swapaxes(1, 2)) if self.tokens_first and x is not None else x for x in arrays]

    def _batching(self, q: Any, k: Any, v: Any, options: Options) -> Batching:
        def is_per_item(value: Any, rank: int | None) -> bool:
            return isinstance(value, jax.Array) and value.ndim == rank and len(value) == len(q)

        folds = all(is_per_item(x, 4) for x in (q, k, v)) and all(
            isinstance(value, int | float | str | None)
            or row.kind in (Kind.WINDOW, Kind.SIZES)
            or is_per_item(value, self.per_item.get(row.name))
            for row, value in zip(self.table.rows, options, strict=True)
        )
        return "fold" if folds else "loop"


attention = AttentionLike(ATTENTION, AttentionBiasGradients._fields, {"mask": 4, "kv_lengths": 1, "q_offset": 1})
longformer_attention = AttentionLike(
    LONGFORMER, LongformerGradients._fields, {"global_q": 4, "global_k": 4, "global_v": 4, "mask": 2, "is_global": 2}
)


def merge_attention(outs: Any, lses: Any, backend: Any) -> Any:
    """Stand in for the native function of this name."""

    def forward(_needed: Needed, outs: Any, lses: Any, _options: Options) -> tuple[Any, Any]:
        results = run("merge_attention", outs, lses, backend, batching="fold")
        return results, results[0]

    return differentiable(Table("merge_attention"), {"outs": outs, "lses": lses}, (), forward, _merge_backward)


def _merge_backward(_needed: Needed, out: Any, cotangents: Any, outs: Any, lses: Any, _options: Options) -> Any:
    """Take the weights from the parts, and centre the gains again, as both results have been rounded."""
    dout, dlse = (0.0 if x is None else wide(x) for x in cotangents)
    counts = jnp.stack(lses) != -jnp.inf
    weights = jnp.where(counts, jax.nn.softmax(jnp.stack(lses), axis=0), 0)
    gains = jnp.where(counts, (dout * (wide(jnp.stack(outs)) - out)).sum(-1), 0)
    dlses = jnp.where(counts, weights * (dlse + gains - (weights * gains).sum(0)), 0)
    return {"outs": [jnp.broadcast_to(weight[..., None] * dout, out.shape) for weight in weights], "lses": list(dlses)}
