"""Which options of attention and Longformer run along the batch or the heads, for vmap and for DTensors."""

from typing import NamedTuple

from seqkern._options import Table
from seqkern._tables import ATTENTION, LONGFORMER


class Axes(NamedTuple):
    """The options with which a call can be joined or divided along those two."""

    table: Table

    letters: dict[str, str]
    """One for each dimension, counted from the last: b for the batch, h for the heads, and . for any other."""

    broadcast: tuple[str, ...] = ()
    """The arguments that may have one item for all."""


ATTENTION_AXES = Axes(
    ATTENTION,
    {"mask": "bh..", "q_offset": "b", "kv_lengths": "b"}
    | dict.fromkeys(("scale", "softcap", "causal", "window", "backend"), ""),
    broadcast=("k", "v", "mask", "q_offset"),
)
LONGFORMER_AXES = Axes(
    LONGFORMER,
    dict.fromkeys(("global_q", "global_k", "global_v"), "bh..")
    | {"mask": "b.", "is_global": "b."}
    | dict.fromkeys(("window", "compact_global_q", "scale", "backend"), ""),
)
