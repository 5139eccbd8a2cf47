"""Attention in float64 NumPy, straight from its definition, with the whole score matrix in memory."""

import numpy as np

import seqkern as sk
from support.accuracy import F64, accumulator, sum_to
from support.philox import weight_factors


def visible_keys(shape, *, causal=False, window=None, q_offset=None):
    """Which keys lie in each query's band: (B or 1, 1, Tq, Tk)."""
    _, _, queries, keys = shape
    left, right = window if isinstance(window, tuple) else (window, window)
    # Python integers: offsets and windows may lie at the ends of int64.
    offsets = np.array(keys - queries if q_offset is None else q_offset, object).reshape(-1, 1, 1, 1)
    ahead = np.arange(keys) - np.arange(queries)[:, None]

    def near(bound):
        return np.clip(bound, -queries, keys).astype(np.int64)

    visible = np.ones((len(offsets), 1, queries, keys), bool)
    if causal:
        visible &= ahead <= near(offsets)
    if right is not None:
        visible &= ahead <= near(offsets + right)
    if left is not None:
        visible &= ahead >= near(offsets - left)
    return visible


def by_element(mask, queries, keys):
    """A BlockMask as the boolean mask that it stands for. Any other mask stays as it is."""
    if not isinstance(mask, sk.BlockMask):
        return mask
    visible, (height, width) = np.asarray(mask.visible), np.broadcast_to(mask.size, 2).tolist()
    visible = visible.reshape((1,) * (4 - visible.ndim) + visible.shape)
    visible = np.broadcast_to(visible, (*visible.shape[:2], -(-queries // height), -(-keys // width)))
    return visible[:, :, np.arange(queries) // height][..., np.arange(keys) // width]


def dequantized(rows, scale):
    """What 8-bit keys or values stand for. A number is rounded to f32, as an array would be."""
    if scale is None:
        return rows
    with np.errstate(invalid="ignore"):
        return rows.astype(F64) * np.asarray(scale, np.float32).astype(F64)[..., None]


def distance_columns(shape, reach, q_offset=None):
    """Which column of a distance bias each score takes: (B or 1, Tq, Tk)."""
    _, _, queries, keys = shape
    offsets = np.array(keys - queries if q_offset is None else q_offset, object).reshape(-1, 1, 1)
    offsets = np.clip(offsets, -queries - reach, keys + reach).astype(np.int64)
    return reach + np.clip(np.arange(keys) - np.arange(queries)[:, None] - offsets, -reach, reach)


class Attention:
    """Has the forward's `out` and `lse`, and gives its gradients.

    With `rounded=True` it is instead the plain formula as a program would write it: in f32, and with the gradient of
    the scores rounded to q's type. No kernel need be much better than that.
    """

    def __init__(
        self,
        q,
        k,
        v,
        *,
        mask=None,
        scale=None,
        softcap=None,
        kv_lengths=None,
        k_scale=None,
        v_scale=None,
        distance_bias=None,
        sinks=None,
        batch_invariant=False,
        dropout=None,
        rounded=False,
        first_item=0,
        **band,
    ):
        batch, heads, queries, channels = q.shape
        self.kv_batch, self.kv_heads, keys, _ = k.shape
        self.group = heads // max(self.kv_heads, 1)
        self.mask = mask = by_element(mask, queries, keys)
        self.distance_bias, self.sinks = distance_bias, sinks
        k, v = dequantized(k, k_scale), dequantized(v, v_scale)
        self.real = real = accumulator(q.dtype) if rounded else F64
        self.dscores_type = q.dtype if rounded else F64
        shape = (batch, heads, queries, keys)

        lengths = np.full(batch, keys) if kv_lengths is None else np.asarray(kv_lengths, np.int64)
        if isinstance(band.get("q_offset"), str):
            band["q_offset"] = (lengths - queries).tolist()
        visible = (np.arange(keys) < lengths.reshape(batch, 1, 1, 1)) & visible_keys(shape, **band)
        if mask is not None:
            visible = visible & (mask if mask.dtype == bool else mask.astype(F64) != -np.inf)
        if distance_bias is not None:
            columns = distance_columns(shape, distance_bias.shape[1] // 2, band.get("q_offset"))
            rows = np.arange(len(distance_bias)).reshape(-1, 1, 1)
            self.bias_places = rows * distance_bias.shape[1] + columns[:, None]
            bias = distance_bias.astype(real).ravel()[self.bias_places]
            visible = visible & (bias != -np.inf)
        self.visible = visible = np.broadcast_to(visible, shape)

        seen = visible.any(2)[..., None]
        self.k, self.v = (np.where(seen, x.astype(real).repeat(self.group, axis=1), 0) for x in (k, v))
        self.scale = np.asarray(max(channels, 1) ** -0.5 if scale is None else scale).astype(real)
        self.q = np.where(visible.any(3)[..., None], q.astype(real), 0) * self.scale

        scores = self.q @ self.k.mT
        self.slope = 1
        if softcap:
            ratio = np.tanh(scores / softcap)
            scores, self.slope = softcap * ratio, 1 - ratio**2
        if mask is not None and mask.dtype != bool:
            scores = scores + mask.astype(real)
        if distance_bias is not None:
            scores = scores + bias
        sink = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks)
        sink = np.broadcast_to(sink.astype(real).reshape(heads, 1, 1), (*shape[:3], 1))
        scores = np.concatenate([np.where(visible, scores, -np.inf), sink], -1)

        top = scores.max(-1, keepdims=True)
        empty = np.isneginf(top)
        terms = np.exp(scores - np.where(empty, 0, top))
        total = np.where(empty, 1, terms.sum(-1, keepdims=True))
        self.weights, self.sink_weights = terms[..., :-1] / total, terms[..., -1:] / total
        self.lse = (top + np.log(total))[..., 0]

        self.keep = 1
        if dropout is not None:
            self.keep = weight_factors(dropout, shape, first_item).astype(real)
        self.out = (self.weights * self.keep) @ self.v

    def gradients(self, dout, dlse=None):
        """By name: q, k, v and, if they are given and floating, mask, distance_bias and sinks."""
        dout = dout.astype(self.real)
        dweights = (dout @ self.v.mT) * self.keep
        mean = (self.weights * dweights).sum(-1, keepdims=True)
        dlse = 0 if dlse is None else dlse.astype(self.real)[..., None]
        dscores = self.weights * (dweights - mean) + self.weights * dlse
        dproducts = (dscores * self.slope).astype(self.dscores_type).astype(self.real)
        gradients = {
            "q": dproducts @ self.k * self.scale,
            "k": self._sum_over_users(dproducts.mT @ self.q),
            "v": self._sum_over_users((self.weights * self.keep).mT @ dout),
        }
        if self.mask is not None and self.mask.dtype != bool:
            gradients["mask"] = sum_to(self.mask.shape, dscores)
        if self.distance_bias is not None:
            places = np.broadcast_to(self.bias_places, dscores.shape).ravel()
            sums = np.bincount(places, dscores.ravel(), self.distance_bias.size)
            gradients["distance_bias"] = sums.reshape(self.distance_bias.shape)
        if self.sinks is not None:
            gradients["sinks"] = (self.sink_weights * (dlse - mean)).sum((0, 2, 3))
        return gradients

    @property
    def unseen(self):
        """Marks the rows of k and v that no query sees."""
        return self._sum_over_users(self.visible.any(2)[..., None])[..., 0] == 0

    def _sum_over_users(self, gradient):
        batch, _, keys, channels = gradient.shape
        by_head = gradient.reshape(batch, self.kv_heads, self.group, keys, channels).sum(2)
        return sum_to((self.kv_batch, self.kv_heads, keys, channels), by_head)
