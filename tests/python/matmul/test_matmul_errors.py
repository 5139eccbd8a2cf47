"""Bad arguments. The target checks that a call that raises has written nothing."""

import numpy as np
import pytest

from support.accuracy import BF16, F16, F64, I8, I32, U8
from support.errors import cases, ones

QUANTISED = {"x": ones(2, 3, 4, dtype=U8), "y": ones(4, 5, dtype=I8)}

BAD_SHAPES = (
    ({"y": ones(6, 5)}, ValueError, r"inner sizes, but dimension 2 of x is 4 and dimension 0 of y is 6"),
    ({"trans_x": True}, ValueError, r"inner sizes, but dimension 1 of x is 3"),
    ({"trans_y": True}, ValueError, r"inner sizes, .* dimension 1 of y is 5"),
    ({"y": ones(5)}, ValueError, r"x has shape \(2, 3, 4\) and y \(5\), expected equal inner"),
    (
        {"y": ones(6, 7, 4, 5)},
        ValueError,
        r"\(2, 3, 4\) and y \(6, 7, 4, 5\), .* broadcast, but dimension 0 of x is 2 and dimension 1 of y is 7",
    ),
    ({"y": ones(0, 4, 5)}, ValueError, "broadcast, .* of y is 0"),
    ({"x": ones()}, ValueError, "x is a scalar"),
    ({"y": ones()}, ValueError, "y is a scalar"),
    ({"y": 2.0}, TypeError, "y is of type float, expected an array"),
    ({"scale": np.inf}, ValueError, "scale is inf, expected a finite"),
    ({"scale": np.nan}, ValueError, "scale is nan"),
    ({"scale": 1e39}, ValueError, r"scale is 1e\+39, .* in the range of float32"),
    ({"scale": [1, 2, 3, 4, -1e39]}, ValueError, r"scale is -1e\+39, .* in the range of float32"),
    ({"scale": "2"}, TypeError, "scale is of type str"),
    ({"scale": [1, 2, 3]}, ValueError, r"scale has shape \(3\), expected one value or \(5\)"),
    ({"scale": ones(3, 5)}, ValueError, r"scale has shape \(3, 5\)"),
    ({"scale": ones(5, dtype=I32)}, TypeError, "scale has type int32"),
)


@cases(
    *BAD_SHAPES,
    ({"y": ones(4, 5, dtype=F16)}, TypeError, "x has type float32 and y float16, expected one floating type"),
    ({"y": ones(4, 5, dtype=I8)}, TypeError, "x has type float32 and y int8"),
    (QUANTISED | {"y": ones(4, 5)}, TypeError, "x has type uint8 and y float32"),
    ({"bias": ones(3)}, ValueError, r"bias has shape \(3\), expected one value or \(5\)"),
    ({"bias": ones(5, dtype=I32)}, TypeError, "bias has type int32"),
    ({"bias": 1.0}, TypeError, "bias is of type float, expected a list or an array"),
    (QUANTISED | {"dtype": I32, "bias": ones(5)}, ValueError, "a bias is given for an int32 result"),
    ({"x_zero_point": 1}, ValueError, "x_zero_point is 1, expected 0 for the floating type float32"),
    ({"y_zero_point": [0] * 5}, ValueError, "y_zero_point is a vector, expected 0 for the floating type"),
    (QUANTISED | {"out_zero_point": 1}, ValueError, "out_zero_point is 1, expected 0 for the floating type"),
    (QUANTISED | {"x_zero_point": -1}, ValueError, "x_zero_point is -1, expected 0 to 255"),
    (QUANTISED | {"x_zero_point": 0.5}, TypeError, "x_zero_point is of type float"),
    (QUANTISED | {"x_zero_point": ones(3, dtype=U8)}, ValueError, "x_zero_point has .* size 3, expected one value"),
    (QUANTISED | {"y_zero_point": 128}, ValueError, "y_zero_point is 128, expected -128 to 127"),
    (QUANTISED | {"y_zero_point": [0, 0, 0, 0, 128]}, ValueError, "y_zero_point is 128, expected -128 to 127"),
    (QUANTISED | {"y_zero_point": [1, 2]}, ValueError, r"y_zero_point has shape \(2\), expected one value or \(5\)"),
    (QUANTISED | {"y_zero_point": ones(5)}, TypeError, "y_zero_point has type float32, expected an integer type"),
    (QUANTISED | {"out_zero_point": 256, "dtype": U8}, ValueError, "out_zero_point is 256, expected 0 to 255"),
    ({"x": ones(3, 4, dtype=I32), "y": ones(4, 5, dtype=I32)}, TypeError, "x has type int32 and y int32"),
    ({"x": ones(3, 4, dtype=bool), "y": ones(4, 5, dtype=bool)}, TypeError, "x has type bool"),
    ({"dtype": BF16}, TypeError, "the result has type bfloat16, expected the same for an x of type float32"),
    ({"dtype": "complex64"}, TypeError, "dtype is 'complex64'"),
    (QUANTISED | {"dtype": F64}, TypeError, "the result has type float64, expected float32, bfloat16"),
    (QUANTISED | {"dtype": I32, "scale": 0.5}, ValueError, "a scale is given for an int32 result"),
    ({"out": ones(2, 3, 6)}, ValueError, r"out has shape \(2, 3, 6\), expected \(2, 3, 5\)"),
    ({"out": ones(2, 3, 5, dtype=F16)}, TypeError, "the result has type float16"),
    (QUANTISED | {"out": ones(2, 3, 5), "dtype": I8}, TypeError, "out has type float32, expected int8, as dtype"),
)
def test_forward(target, bad, error, pattern):
    with pytest.raises(error, match=f"^matmul: .*{pattern}"):
        target.matmul(**{"x": ones(2, 3, 4), "y": ones(4, 5)} | bad)
    assert (target.matmul(ones(2, 3, 4), ones(4, 5)) == 4).all()


@cases(
    *BAD_SHAPES,
    ({"dout": ones(3, 5)}, ValueError, r"dout has shape \(3, 5\), expected \(2, 3, 5\)"),
    ({"dout": ones(2, 3, 5, dtype=F16)}, TypeError, "dout has type float16, expected float32"),
    (QUANTISED, TypeError, "x has type uint8, expected float64"),
    ({"wanted": ["scale"]}, ValueError, "wanted has 'scale'"),
)
def test_backward(target, bad, error, pattern):
    with pytest.raises(error, match=f"^matmul_backward: .*{pattern}"):
        target.matmul_backward(**{"dout": ones(2, 3, 5), "x": ones(2, 3, 4), "y": ones(4, 5)} | bad)


@pytest.mark.parametrize("name", ["x", "y", "scale", "bias"])
def test_out_may_not_overlap_an_input(target, name):
    memory = ones(7, 4)
    arguments = {"x": ones(4, 4), "y": ones(4, 4), name: memory[3] if name in ("scale", "bias") else memory[:4]}
    with pytest.raises(ValueError, match=f"^matmul: out overlaps {name}"):
        target.matmul(**arguments, out=memory[3:])
