"""float8 serves only as attention's keys and values. Any other argument of that type is refused by name."""

import numpy as np
import pytest
import torch

import seqkern as sk
from support.accuracy import F8
from support.attention_problem import as_tensor
from support.errors import ones

X, ROWS, MATRIX, VECTOR, NUMBER = ones(1, 1, 2, 2), ones(1, 1, 2), ones(2, 2), ones(2), ones()
FLAGS, LABELS, ONE = (ones(*shape, dtype=np.int32) for shape in ((1, 2), (1, 1), (1,)))
QKV = {"q": X, "k": X, "v": X}
RESULTS = {"dout": X, "out": X, "lse": ROWS, "dlse": ROWS}
LONGFORMER = QKV | {"window": 1, "global_q": X, "global_k": X, "global_v": X, "is_global": FLAGS, "mask": FLAGS}
LOSS = {"x": MATRIX, "weight": MATRIX, "labels": FLAGS[0], "bias": VECTOR}
CTC = {"logits": ones(2, 1, 3), "input_lengths": ONE}
GOOD_CALLS = {
    "attention": QKV | {"scale": VECTOR, "kv_lengths": ONE, "distance_bias": ones(1, 3), "sinks": ones(1)},
    "attention_backward": QKV | RESULTS,
    "longformer_attention": LONGFORMER,
    "longformer_attention_backward": LONGFORMER | RESULTS,
    "softmax": {"x": X, "out": X.copy(), "logit_scale": NUMBER},
    "softmax_backward": {"dy": X, "y": X},
    "matmul": {"x": MATRIX, "y": MATRIX, "scale": VECTOR, "bias": VECTOR, "out": MATRIX.copy()},
    "matmul_backward": {"x": MATRIX, "y": MATRIX, "dout": MATRIX},
    "linear_cross_entropy": LOSS,
    "linear_cross_entropy_backward": LOSS | {"dloss": NUMBER},
    "ctc_loss": CTC | {"labels": LABELS},
    "ctc_align": CTC | {"labels": LABELS},
    "ctc_greedy_decode": CTC,
    "ctc_beam_search": CTC,
}


@pytest.mark.parametrize("convert", [np.asarray, as_tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("operator", GOOD_CALLS)
def test_each_array_is_refused(operator, convert):
    def call(arguments):
        getattr(sk, operator)(**{name: convert(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()})

    good = GOOD_CALLS[operator]
    call(good)
    for name, value in good.items():
        if isinstance(value, np.ndarray):
            with pytest.raises(TypeError, match=f"^{operator}: .*float8_e4m3fn"):
                call(good | {name: value.astype(F8)})


@pytest.mark.parametrize("dtype", [F8, torch.float8_e4m3fn], ids=str)
def test_no_result_has_it(dtype):
    with pytest.raises(TypeError, match=r"^softmax: .*float8_e4m3fn"):
        sk.softmax(X, dtype=dtype)
    with pytest.raises(TypeError, match=r"^matmul: .*float8_e4m3fn"):
        sk.matmul(X, X, dtype=dtype)


def test_it_is_no_part_to_merge_no_zero_point_and_no_operand_of_a_post_op():
    with pytest.raises(TypeError, match=r"^matmul: y_zero_point has type float8_e4m3fn"):
        sk.matmul(X.astype(np.int8), X.astype(np.int8), y_zero_point=VECTOR.astype(F8))
    with pytest.raises(TypeError, match=r"^merge_attention: .*float8_e4m3fn"):
        sk.merge_attention([X.astype(F8)], [ROWS])
    with pytest.raises(TypeError, match=r"^softmax: .*float8_e4m3fn"):
        sk.softmax(X, post_ops=[sk.Binary("add", X.astype(F8))])
