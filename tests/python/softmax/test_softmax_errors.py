"""Bad input gets an error that names the operator and the cause. `Target.call` checks that nothing is written."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import F16, F32, F64, U8
from support.errors import cases, ones
from support.softmax_problem import Problem, random_values
from support.targets import BEST_CPU, on_host

pytestmark = pytest.mark.targets(BEST_CPU, "cuda-plain", "opencl")


shared_by_both = cases(
    ({"axis": 3}, ValueError, r"axis is 3, expected -3 to 2 for shape \(2, 3, 4\)"),
    ({"axis": -4}, ValueError, "axis is -4"),
    ({"axis": 2**32}, ValueError, "axis is 4294967296"),
    ({"axis": 1.0}, TypeError, "axis is of type float"),
    ({"axis": None}, TypeError, "axis is of type NoneType"),
    ({"dropout": sk.Dropout(-0.1, 1)}, ValueError, "p is -0.1, expected 0 to 1"),
    ({"dropout": sk.Dropout(1.5, 1)}, ValueError, "p is 1.5"),
    ({"dropout": sk.Dropout(on_host([np.nan], F32), 1)}, ValueError, "p is nan"),
    ({"dropout": 0.5}, TypeError, "dropout is of type float"),
    ({"dst_scale": 0}, ValueError, "dst_scale is 0"),
    ({"dst_scale": on_host([0], F32)}, ValueError, "dst_scale is 0, expected"),
    ({"logit_scale": np.inf}, ValueError, "logit_scale is inf.*finite"),
    ({"src_scale": ones(2)}, ValueError, r"src_scale has shape \(2\), expected one element"),
    ({"src_scale": ones(1, dtype=np.int32)}, TypeError, "src_scale has type int32"),
    ({"src_scale": "1"}, TypeError, "src_scale is of type str"),
    ({"blocked": sk.Blocked((2, 13), [(1, 4)])}, ValueError, r"shape \(2, 3, 4\), expected \(2, 4, 4\).*\(2, 13\)"),
    ({"blocked": sk.Blocked((2, 8), [(1, 4)])}, ValueError, r"expected \(2, 2, 4\) for the blocked shape"),
    ({"blocked": sk.Blocked((2, 3, 4), [(1, 4)])}, ValueError, r"expected \(2, 1, 4, 4\)"),
    ({"blocked": sk.Blocked((2, 12), [(2, 4)])}, ValueError, "block on axis 2"),
    ({"blocked": sk.Blocked((2, 12), [(1, 0)])}, ValueError, "block of size 0"),
    ({"blocked": sk.Blocked((2, -1), [(1, 4)])}, ValueError, "no negative size"),
    ({"blocked": sk.Blocked((2, 12), [(1, 1)] * 7)}, ValueError, "at most 8 dimensions"),
    ({"blocked": sk.Blocked((2, 12), [(1, 4, 2)])}, ValueError, "a block has 3 items"),
    ({"blocked": sk.Blocked((2, 12), [(1, 4)]), "axis": 2}, ValueError, r"axis is 2.*\(2, 12\)"),
    ({"blocked": (2, 12)}, TypeError, "blocked is of type tuple"),
    ({"dtype": np.int32}, TypeError, "dtype is int32"),
    ({"dtype": "quad"}, TypeError, "dtype is 'quad'"),
    ({"dtype": F16, "out": ones(2, 3, 4)}, TypeError, "out has type float32, expected float16"),
    ({"out": ones(2, 3, 5)}, ValueError, r"out has shape \(2, 3, 5\), expected \(2, 3, 4\)"),
    ({"out": ones(2, 3, 4, dtype=np.int64)}, TypeError, "out has type int64"),
    ({"backend": "tpu"}, ValueError, "backend is 'tpu'"),
)


@shared_by_both
def test_bad_options(target, bad, error, pattern):
    x = random_values((2, 3, 4))
    with pytest.raises(error, match=f"^softmax: .*{pattern}"):
        target.softmax(x, **bad)
    with pytest.raises(error, match=f"^softmax_backward: .*{pattern}"):
        target.softmax_backward(x, x, **bad)
    Problem(x).check_forward(target)


@cases(
    ({"x": ones(2, 3, 4, dtype=np.int32)}, TypeError, "x has type int32"),
    ({"x": [1.0, 2.0]}, TypeError, "x is of type list"),
    ({"post_ops": [sk.Eltwise("cube")]}, ValueError, "unknown 'cube', expected one of relu, .* round"),
    ({"post_ops": [sk.Eltwise("add")]}, ValueError, "unknown 'add'"),
    ({"post_ops": [sk.Binary("pow", ones(4))]}, ValueError, "unknown 'pow', expected one of add, .* ne"),
    ({"post_ops": [sk.Eltwise(None)]}, TypeError, "name is of type NoneType"),
    ({"post_ops": ["relu"]}, TypeError, "post-op is of type str"),
    ({"post_ops": sk.Sum()}, TypeError, "post_ops is of type Sum"),
    ({"post_ops": [sk.Eltwise("abs")] * 33}, ValueError, "33 items, expected at most 32"),
    ({"post_ops": [sk.Binary("add", ones(4))] * 33}, ValueError, "post_ops has 33 items"),
    ({"post_ops": [sk.Eltwise("clip")]}, ValueError, r"post-op 0 \(clip\) has no alpha"),
    ({"post_ops": [sk.Eltwise("abs"), sk.Eltwise("pow", 1)]}, ValueError, r"post-op 1 \(pow\) has no beta"),
    ({"post_ops": [sk.Eltwise("clip", 2, 1)]}, ValueError, "expected alpha <= beta"),
    ({"post_ops": [sk.Eltwise("soft_relu", 0)]}, ValueError, r"\(soft_relu\) has alpha 0"),
    ({"post_ops": [sk.Binary("add", ones(3))]}, ValueError, r"\(add\) has shape \(3\).*broadcasts to \(2, 3, 4\)"),
    ({"post_ops": [sk.Binary("mul", ones(1, 2, 3, 4))]}, ValueError, r"\(mul\) has shape \(1, 2, 3, 4\)"),
    ({"post_ops": [sk.Binary("add", ones(4, dtype=np.int64))]}, TypeError, "operand has type int64"),
    ({"post_ops": [sk.Sum()]}, ValueError, "out is None.*Sum"),
    ({"dropout": sk.Dropout(0.5, 1, mask=ones(2, 3, 4))}, TypeError, "mask has type float32, expected uint8"),
    ({"dropout": sk.Dropout(0.5, 1, mask=ones(2, 3, dtype=U8))}, ValueError, r"mask has shape \(2, 3\)"),
)
def test_bad_forward_arguments(target, bad, error, pattern):
    with pytest.raises(error, match=f"^softmax: .*{pattern}"):
        target.softmax(**{"x": ones(2, 3, 4)} | bad)


@cases(
    ({"y": ones(2, 4)}, ValueError, r"y has shape \(2, 4\), expected \(2, 3\)"),
    ({"y": ones(2, 3, dtype=U8)}, TypeError, "y has type uint8"),
    ({"dy": ones(2, 3, dtype=U8)}, TypeError, "dy has type uint8"),
    ({"dtype": U8}, TypeError, "dtype is uint8, expected float64, float32, float16 or bfloat16"),
    ({"out": ones(2, 3, dtype=U8)}, TypeError, "out has type uint8"),
    ({"dropout": sk.Dropout(0.5, 1, mask=ones(2, 3, dtype=U8))}, ValueError, "dropout has a mask"),
)
def test_bad_backward_arguments(target, bad, error, pattern):
    with pytest.raises(error, match=f"^softmax_backward: .*{pattern}"):
        target.softmax_backward(**{"dy": ones(2, 3), "y": ones(2, 3)} | bad)


def test_out_is_x_itself_or_apart_from_everything(target):
    x, wide, bytes_ = ones(4, 4), ones(4, dtype=F64), ones(4, dtype=U8)
    for pattern, source, options in [
        ("out overlaps x", x, {"out": x.T}),
        ("out overlaps x", x[:3], {"out": x[1:]}),
        ("out overlaps x", wide, {"out": wide.view(F32)[:4]}),
        ("out overlaps a post-op's operand", x, {"out": x, "post_ops": [sk.Binary("add", x[0])]}),
        ("mask overlaps x", bytes_, {"dropout": sk.Dropout(0.5, 1, mask=bytes_)}),
    ]:
        with pytest.raises(ValueError, match=pattern):
            target.softmax(source, **options)
