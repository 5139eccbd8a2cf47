"""The conformance cases of ONNX's Attention operator, as the onnx package generates them.

Every case is run and its output Y checked. Their other outputs cannot apply:

- qk_matmul_output is the score matrix, which we never store.
- present_key and present_value are concatenations, which are left to the caller.
"""

import numpy as np

from support.accuracy import RESULT_TOLERANCE, assert_close
from support.onnx_cases import onnx_cases

INPUTS = ("q", "k", "v", "mask", "past_k", "past_v", "lengths")
TRANSLATED = {"scale", "softcap", "is_causal", "q_num_heads", "kv_num_heads", "left_window_size", "right_window_size"}
WITHOUT_EFFECT = {"qk_matmul_output_mode", "softmax_precision"}  # Our softmax is always f32 or wider.


def split_heads(array, heads):
    return array if array.ndim == 4 else array.reshape(*array.shape[:2], heads, -1).swapaxes(1, 2)


@onnx_cases("attention")
def test_case(target, case):
    roles = [role for role, label in zip(INPUTS, case.node.input, strict=False) if label]
    arrays, attributes, expected = dict(zip(roles, case.inputs, strict=True)), case.attributes, case.outputs[0]
    assert set(attributes) <= TRANSLATED | WITHOUT_EFFECT
    q, expected = (split_heads(array, attributes.get("q_num_heads")) for array in (arrays["q"], expected))
    k, v = (split_heads(arrays[name], attributes.get("kv_num_heads")) for name in "kv")
    mask, lengths = arrays.get("mask"), arrays.get("lengths")

    q_offset = 0 if lengths is None else lengths - q.shape[2]
    if "past_k" in arrays:
        q_offset = arrays["past_k"].shape[2]
        k, v = np.concatenate([arrays["past_k"], k], 2), np.concatenate([arrays["past_v"], v], 2)
    if mask is not None and mask.shape[-1] < k.shape[2]:  # ONNX hides the keys that a short mask leaves out.
        k, v = k[:, :, : mask.shape[-1]], v[:, :, : mask.shape[-1]]
        lengths = None if lengths is None else np.minimum(lengths, mask.shape[-1])
    sides = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))

    out = target.attention(
        q,
        k,
        v,
        mask=mask,
        scale=attributes.get("scale"),
        softcap=attributes.get("softcap"),
        causal=bool(attributes.get("is_causal")),
        window=tuple(None if side < 0 else side for side in sides),
        q_offset=q_offset,
        kv_lengths=lengths,
    )
    assert_close("Y", out, expected, RESULT_TOLERANCE[q.dtype])
