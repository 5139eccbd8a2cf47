"""What attention and Longformer share: some queries on some keys."""

import math
from typing import Any

import torch
from torch import Tensor


def rows_in_a_piece(q: Tensor, keys: int) -> int:
    """Choose so many that a piece's scores stay in a CPU's cache, or keep a GPU busy for longer than their launches.

    Below 64, reading the keys would take longer than the products.
    """
    scores = 2**19 if q.is_cpu else 2**25
    return max(64, scores // max(q.size(0) * q.size(1) * keys, 1))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None,
    *,
    scale: Any,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    factors: Tensor | None = None,
    whole: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return (out, lse). `visible` and `bias` broadcast to the scores, and `sinks` to one column of them.

    `factors` are dropout's. `whole` is for ONNX, which has one operator for the softmax. A derivative needs lse's terms
    anyway, and reuses them.
    """
    if visible is not None:
        # What no score uses may be NaN. A row that sees nothing gets scores of 0, and is cleared at the end.
        sees, is_seen = visible.any(-1, keepdim=True), visible.any(-2).unsqueeze(-1)
        q, k, v = q.where(sees, 0), k.where(is_seen, 0), v.where(is_seen, 0)
        hidden = torch.where(sees, -math.inf, 0.0).to(q.dtype)
        bias = torch.where(visible, 0 if bias is None else bias, hidden)
    if scale is None:
        scale = torch.sym_max(q.size(-1), 1) ** -0.5
    scores = (q * (scale.to(q) if isinstance(scale, Tensor) else scale)) @ k.transpose(-1, -2)
    if softcap:
        limit = 1e150 if q.dtype == torch.float64 else 1e18
        cap = min(max(softcap, 1 / limit), limit)
        scores = (scores / cap).tanh() * cap
    if bias is not None:
        scores = scores + bias
    top = scores.detach().amax(-1, keepdim=True)
    if sinks is not None:
        top = top.maximum(sinks.detach())
    terms = (scores - top).exp()
    total = terms.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + (sinks - top).exp()
    if whole and sinks is None:
        out = scores.softmax(-1) @ v
    else:
        out = (terms if factors is None else terms * factors) @ v / total
    lse = top + total.log()
    if visible is not None:
        out, lse = out.where(sees, 0), lse.where(sees, -math.inf if sinks is None else sinks)
    return out, lse.squeeze(-1)


def merged(outs: list[Tensor], lses: list[Tensor], _backend: str | None) -> tuple[Tensor, Tensor]:
    """Merge results: that is attention with their lses for scores."""
    scores, values = torch.stack(lses, -1).unsqueeze(-2), torch.stack(outs, -2).to(lses[0].dtype)
    nothing = torch.zeros_like(scores[..., :1])
    keys = torch.zeros_like(scores).transpose(-1, -2)
    out, lse = attend(nothing, keys, values, scores != -math.inf, scale=1.0, bias=scores)
    return out.squeeze(-2), lse.squeeze(-1)
