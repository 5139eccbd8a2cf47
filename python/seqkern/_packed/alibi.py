"""FlashAttention's `alibi_slopes` as a `distance_bias`."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from seqkern._packed.flash import attend, require_shape
from seqkern._torch.dropout import draw_dropout
from seqkern._torch.tensors import accumulator_of

_Inputs = tuple[Tensor, Tensor, Tensor]
_Results = tuple[Tensor, Tensor]


def checked_slopes(caller: str, slopes: Any, q: Tensor, items: int) -> Tensor | None:
    """Return one row of slopes for all items, or one for each. As in FlashAttention, they get no gradient."""
    if slopes is None:
        return None
    is_per_item = isinstance(slopes, Tensor) and slopes.dim() == 2
    require_shape(caller, (items, q.size(-2)) if is_per_item else (q.size(-2),), alibi_slopes=slopes)
    if not slopes.is_floating_point():
        raise TypeError(f"{caller}: alibi_slopes has type {slopes.dtype}, expected a floating one")
    if is_per_item and (items <= 1 or slopes.stride(0) == 0):
        slopes = slopes[:1].sum(0)
    return slopes.detach().to(q.device, accumulator_of(q.dtype))  # type: ignore[no-any-return]


def attend_with_slopes(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, **options: Any) -> _Results:
    """Call `attend`. The items of a call share its table, so slopes for each item need another way."""
    if slopes is None:
        return attend(q, k, v, **options)
    if slopes.dim() == 1:
        return attend(q, k, v, distance_bias=_table(slopes, q, k, options), **options)
    if q.dim() == 4 and q.size(1) == 1 and "kv_lengths" in options:
        options["mask"] = _bias_of_last_query(slopes, k, options)
        return attend(q, k, v, **options)
    if q.dim() == 4 and "kv_lengths" not in options and _have_groups_alike(q, k, v):
        return _with_items_as_heads(q, k, v, slopes, options)
    return _item_by_item(q, k, v, slopes, options)


def _bias_of_last_query(slopes: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """Make the mask of a step of decoding, which is no larger than the items' tables would be."""
    distances = torch.arange(_key_count(k, options), device=k.device) - (options["kv_lengths"].view(-1, 1, 1, 1) - 1)
    bias: Tensor = distances.clamp(max=0) * slopes[:, :, None, None]
    return bias.where(options["mask"], -math.inf) if "mask" in options else bias


def _have_groups_alike(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return k.shape[::2] == v.shape[::2] and k.size(0) == q.size(0) and k.size(2) > 0 and q.size(2) % k.size(2) == 0


def _with_items_as_heads(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, options: dict[str, Any]) -> _Results:
    """Copy the items into one that has all their heads."""
    q, k, v = (x.transpose(0, 1).flatten(1, 2).unsqueeze(0) for x in (q, k, v))
    out, lse = attend_with_slopes(q, k, v, slopes.flatten(), **options)
    return out[0].unflatten(1, slopes.shape).transpose(0, 1).contiguous(), lse[0].unflatten(0, slopes.shape)


def _item_by_item(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, options: dict[str, Any]) -> _Results:
    items = zip(_items(q, k, v, options), slopes, strict=True)
    results = [attend_with_slopes(*inputs, row, **own) for (inputs, own), row in items]
    outs, lses = zip(*results, strict=True)
    if q.dim() == 4:
        return torch.cat(outs), torch.cat(lses)
    out, lse, before = torch.cat(outs, 1).squeeze(0), torch.cat(lses, 2).squeeze(0), int(options["q_starts"][0])
    outside = before, q.size(0) - before - out.size(0)
    return pad(out, (0, 0, 0, 0, *outside)), pad(lse, outside, value=-math.inf)


def _key_count(k: Tensor, options: dict[str, Any]) -> int:
    pages: Tensor | None = options.get("pages")
    return k.size(-3) * (1 if pages is None else pages.size(1))


def _table(slopes: Tensor, q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """Reach as far as any query may see. The last query stands at the last key."""
    queries, keys, (left, right) = q.size(-3), _key_count(k, options), options["window"]
    behind = keys if left is None else min(left, keys)
    ahead = 0 if options["causal"] else queries if right is None else min(right, queries)
    radius = max(behind, ahead)
    return torch.arange(-radius, radius + 1, device=slopes.device).abs() * -slopes.unsqueeze(1)


def _items(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Iterator[tuple[_Inputs, dict[str, Any]]]:
    """Yield the q, k, v and options of each item, as a batch of one."""
    shared = {name: value for name, value in options.items() if name not in ("q_starts", "kv_starts")}
    by_item = {name: shared[name] for name in ("pages", "kv_lengths", "mask") if shared.get(name) is not None}
    queries = _split("q", q, options.get("q_starts"), q.size(0))
    keys, values = (
        [x] * len(queries) if "pages" in by_item else _split("k", x, options.get("kv_starts"), q.size(0))
        for x in (k, v)
    )
    for item, inputs in enumerate(zip(queries, keys, values, strict=True)):
        own = {name: value[item : item + 1] for name, value in by_item.items()}
        if (dropout := options.get("dropout")) is not None:
            own["dropout"] = draw_dropout(dropout.p, q)
        yield inputs, shared | own


def _split(name: str, x: Tensor, starts: Tensor | None, batch: int) -> list[Tensor]:
    if starts is None:
        if x.size(0) not in (1, batch):
            raise ValueError(f"attention: k or v has {x.size(0)} items, expected 1 or q's {batch}")
        return list(x.expand(batch, -1, -1, -1).chunk(batch))
    sizes = [end - start for start, end in itertools.pairwise([0, *starts.tolist(), x.size(0)])]
    if min(sizes) < 0:
        raise ValueError(
            f"flash_attn_varlen_func: cu_seqlens_{name} falls, or leaves 0 to {x.size(0)}, expected neither"
        )
    return list(torch.split(x.unsqueeze(0), sizes, 1)[1:-1])
