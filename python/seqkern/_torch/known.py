"""The options that vmap.py, dtensor.py and flops.py know, and for softmax and matmul the formulas too.

An option that a table gains belongs here only once they are right for it. Until then it is looped over or refused.
"""

from typing import NamedTuple

from seqkern._options import Table
from seqkern._tables import ATTENTION, LONGFORMER

SOFTMAX_OPTIONS = ("logit_scale", "src_scale", "dst_scale", "axis", "log", "inf_as_zero", "dtype", "backend")
_ZERO_POINTS = ("x_zero_point", "y_zero_point", "out_zero_point")
MATMUL_OPTIONS = ("scale", "trans_x", "trans_y", "backend", "dtype", "bias", *_ZERO_POINTS)


class Axes(NamedTuple):
    """The options with which a call can be joined or divided along its batch and its heads."""

    table: Table

    letters: dict[str, str]
    """One for each dimension, counted from the last: b for the batch, h for the heads, and . for any other."""

    broadcast: tuple[str, ...] = ()
    """The arguments that may have one item, or one head, for all."""

    def batched_rank(self, name: str) -> int:
        """Return the rank of an option that starts with the batch, and 0 for any other."""
        letters = self.letters.get(name, "")
        return len(letters) if letters.startswith("b") else 0


ATTENTION_AXES = Axes(
    ATTENTION,
    {"mask": "bh..", "q_offset": "b", "kv_lengths": "b", "distance_bias": "h.", "sinks": "h"}
    | dict.fromkeys(("scale", "softcap", "causal", "window", "backend", "batch_invariant", "mask_block"), ""),
    broadcast=("k", "v", "mask", "q_offset", "distance_bias"),
)
LONGFORMER_AXES = Axes(
    LONGFORMER,
    dict.fromkeys(("global_q", "global_k", "global_v"), "bh..")
    | {"mask": "b.", "is_global": "b."}
    | dict.fromkeys(("window", "compact_global_q", "scale", "backend"), ""),
)
