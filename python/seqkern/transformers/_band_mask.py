"""A mask that is a description for our attention, and the mask of "eager" for any other code in a model."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from seqkern._torch.private import DisableTorchFunctionSubclass, no_torch_function, tree_map_only
from seqkern.transformers._documents import same_document, starts_of_last_rows

Sides = tuple[int | None, int | None]
_PARTS = ("hidden_score", "q_offset", "kv_lengths", "visible", "starts")
_aten = torch.ops.aten
_QUESTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point}
_QUESTIONS |= {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")}


class BandMask(Tensor):
    """An additive (batch, 1, queries, keys) mask whose elements are made only if they are used.

    They are 0 or the scalar `hidden_score`. `window`, `q_offset`, `kv_lengths` and the boolean `visible` say where, as
    options of `attention`. The usual offset, keys - queries, is left out, so that one compiled layer serves all sizes.
    `starts` are those of the keys' packed documents, among which each stretch of padding counts as one.
    """

    window: Sides | None  # None if only the elements are known.
    hidden_score: Tensor
    q_offset: Tensor | None
    kv_lengths: Tensor | None
    visible: Tensor | None
    starts: Tensor | None
    _elements: Tensor | None = None
    _viewed: "BandMask | None" = None  # The mask whose last rows this one shares.

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(
        cls,
        shape: tuple[int, ...],
        window: Sides | None,
        hidden_score: Tensor,
        q_offset: Tensor | None = None,
        kv_lengths: Tensor | None = None,
        visible: Tensor | None = None,
        starts: Tensor | None = None,
    ) -> Self:
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=hidden_score.dtype, device=hidden_score.device)
        mask.window, mask.hidden_score = window, hidden_score
        mask.q_offset, mask.kv_lengths, mask.visible, mask.starts = q_offset, kv_lengths, visible, starts
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        # The compiler logs its inputs, whose elements it cannot read.
        return f"BandMask(shape={tuple(self.shape)}, dtype={self.dtype}, window={self.window})"

    @property
    def is_described(self) -> bool:
        """Tell whether the description still holds.

        Reading must not end that, or a checkpointed layer would make another call when it runs again. Inference
        tensors are never checkpointed, and do not count their writes.
        """
        if self._viewed is not None:
            return self._viewed.is_described
        return self._elements is None or not (self.window is None or self.is_inference() or self._version)

    @property
    def elements(self) -> Tensor:
        """Return the ordinary tensor that this one stands for."""
        if self._viewed is not None:
            return self._viewed.elements[:, :, self._viewed.size(2) - self.size(2) :]
        if self._elements is None:
            self._elements = self._make_elements()
        return self._elements

    def _make_elements(self) -> Tensor:
        left, right = self.window or (None, None)
        keys = torch.arange(self.size(3), device=self.device)
        first = self.size(3) - self.size(2) if self.q_offset is None else self.q_offset
        positions = torch.arange(self.size(2), device=self.device).unsqueeze(1) + first
        is_visible = torch.ones(self.shape, dtype=torch.bool, device=self.device)
        if left is not None:
            is_visible = is_visible & (keys >= positions - left)
        if right is not None:
            is_visible = is_visible & (keys <= positions + right)
        if self.kv_lengths is not None:
            is_visible = is_visible & (keys < self.kv_lengths.view(-1, 1, 1, 1))
        if self.visible is not None:
            is_visible = is_visible & self.visible
        if self.starts is not None:
            batch, _, rows, columns = self.shape
            q_starts = starts_of_last_rows(self.starts, rows, columns)
            is_visible = is_visible & same_document(q_starts, self.starts, batch, rows, columns)
        return torch.where(is_visible, 0, self.hidden_score)

    def _drop_description(self) -> None:
        if self._viewed is not None:
            self._viewed._drop_description()
        else:
            self._elements, self.window = self.elements, None

    def _last_rows(self, start: int) -> "BandMask":
        batch, heads, queries, keys = self.shape
        q_offset = None if self.q_offset is None else self.q_offset + start
        visible = self.visible if self.visible is None or self.visible.size(2) == 1 else self.visible[:, :, start:]
        shape = (batch, heads, queries - start, keys)
        view = BandMask(shape, self.window, self.hidden_score, q_offset, self.kv_lengths, visible, self.starts)
        view._viewed = self
        return view

    def _converted(self, keywords: dict[str, Any]) -> "BandMask":
        score = _aten._to_copy(self.hidden_score, **keywords)
        parts = (self.q_offset, self.kv_lengths, self.visible, self.starts)
        return BandMask(self.shape, self.window, score, *(None if x is None else x.to(score.device) for x in parts))

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        mask, kwargs = args[0], kwargs or {}
        # The description outlasts what checkpointing, device_map, mixed precision and logits_to_keep do to a mask.
        if isinstance(mask, cls) and mask.is_described:
            if func in (_aten.alias.default, _aten.detach.default):
                return mask._last_rows(0)
            if func is _aten._to_copy.default and (kwargs.get("dtype") or mask.dtype).is_floating_point:
                return mask._converted(kwargs)
            if func is _aten.slice.Tensor and len(args) == 4 and args[1] == 2:
                start, end, queries = args[2] or 0, args[3], mask.size(2)
                if (end is None or end >= queries) and -queries <= start < queries:
                    return mask._last_rows(start + queries if start < 0 else start)
        # A checkpoint that offloads its inputs runs its layer again on such a copy, so the first run must match that.
        if func is _aten.copy_.default and isinstance(args[1], cls):
            args[1]._drop_description()
        args, kwargs = tree_map_only(cls, lambda mask: mask.elements, (args, kwargs))
        return func(*args, **kwargs)

    # These two let the mask enter and leave compiled code, which needs at least one tensor inside it.
    def __tensor_flatten__(self) -> tuple[list[str], Sides | None]:
        if not self.is_described:
            return ["hidden_score", "elements"], None
        return [name for name in _PARTS if getattr(self, name) is not None], self.window

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], window: Sides | None, shape: tuple[int, ...], _strides: Any
    ) -> "BandMask":
        mask = BandMask(shape, window, tensors["hidden_score"], *map(tensors.get, _PARTS[1:]))
        mask._elements = tensors.get("elements")
        return mask


class ExportedMask(BandMask):
    """A mask under `torch.export`, which records each operator before a subclass is asked, and keeps unused results."""

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in _QUESTIONS:
            args, kwargs = tree_map_only(cls, cls._given_away, (args, kwargs))
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def _given_away(self) -> Tensor:
        self._drop_description()  # The model may write to the elements.
        return self.elements


def is_of_newest_tokens(mask: Tensor | None, query: Tensor, key: Tensor) -> bool:
    """Tell an untraced step of decoding, of which the mask's `window` and `visible` say all."""
    if is_dynamo_compiling() or type(mask) is not BandMask:
        return False
    is_unread = mask._elements is None and mask._viewed is None
    (batch, _, queries, _), (key_batch, _, keys, _) = query.shape, key.shape
    is_step = queries == 1 and batch == key_batch and mask.shape == (batch, 1, 1, keys)
    return is_step and is_unread and mask.q_offset is mask.kv_lengths is mask.starts is None


def mask_options(mask: Tensor, query: Tensor, key: Tensor) -> dict[str, Any]:
    """Return the keywords of `attention` for any mask. It is no method, as torch.compile would not enter one."""
    if not isinstance(mask, BandMask):
        return {"mask": mask}
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    if not mask.is_described or mask.shape != (batch, 1, queries, keys):
        return {"mask": mask.expand(mask.shape)}  # The elements, without a copy.
    q_offset = keys - queries if mask.q_offset is None else mask.q_offset
    options = {"window": mask.window, "q_offset": q_offset, "kv_lengths": mask.kv_lengths, "mask": mask.visible}
    return options if mask.starts is None else {**options, "kv_starts": mask.starts}
