"""FlashInfer's kernels of decoding. Each gets the keys in pages, and its plan, beforehand."""

from typing import Any

from seqkern.cli._bench.contenders import TORCH
from seqkern.cli._problems import Call, Contender, Inputs

_FLASHINFER = (*TORCH, "flashinfer")
_PAGE = 16
_WORKSPACE_BYTES = 2**27  # The size that it recommends.


def _workspace() -> Any:
    import torch

    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _steps(count: int, step: int = 1) -> Any:
    import torch

    return step * torch.arange(count, dtype=torch.int32, device="cuda")


def _pool(cache: Any) -> Any:
    """Copy (B, H, T, D) into (pages, page size, H, D), with zeros up to the end of each item's last page."""
    from torch.nn.functional import pad

    _, heads, keys, channels = cache.shape
    return pad(cache, (0, 0, 0, -keys % _PAGE)).transpose(1, 2).contiguous().view(-1, _PAGE, heads, channels)


def _page_table(cache: Any) -> tuple[Any, Any]:
    """Return where each item's pages start, and the pages."""
    items, pages = cache.shape[0], -(-cache.shape[2] // _PAGE)
    return _steps(items + 1, pages), _steps(items * pages)


def _bind_decoding(inputs: Inputs) -> Call:
    import flashinfer

    q, k, v = (inputs[name] for name in "qkv")
    items, kv_heads, keys, channels = k.shape
    starts, pages = _page_table(k)
    in_last_page = starts.new_full((items,), (keys - 1) % _PAGE + 1)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True, backend="fa2")
    wrapper.plan(starts, pages, in_last_page, q.shape[1], kv_heads, channels, _PAGE, q_data_type=q.dtype)
    query, pools = q[:, :, 0], (_pool(k), _pool(v))
    return lambda: wrapper.run(query, pools)[:, :, None]


def _bind_latent(inputs: Inputs) -> Call:
    import flashinfer

    q, k = inputs["q"], inputs["k"]
    items, _, keys, channels = k.shape
    parts = inputs["v"].shape[3], channels - inputs["v"].shape[3]  # The compressed channels, and the rotary ones.
    starts, pages = _page_table(k)
    table = _steps(items + 1), starts, pages, starts.new_full((items,), keys)
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(_workspace())
    wrapper.plan(*table, q.shape[1], *parts, _PAGE, False, channels**-0.5, q.dtype, k.dtype)
    arrays = [part.contiguous() for whole in (q[:, :, 0], _pool(k)[:, :, 0]) for part in whole.split(parts, -1)]
    return lambda: wrapper.run(*arrays)[:, :, None]


DECODING = Contender("FlashInfer", _bind_decoding, _FLASHINFER)
LATENT = Contender("FlashInfer", _bind_latent, _FLASHINFER)
