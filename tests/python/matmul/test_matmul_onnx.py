"""The conformance cases of ONNX's products, as the onnx package generates them."""

import numpy as np

from support.accuracy import F64, RESULT_TOLERANCE, assert_close
from support.onnx_cases import onnx_cases


@onnx_cases("matmul")
def test_matmul(target, case):
    x, y = case.inputs
    assert_close("Y", target.matmul(x, y), case.outputs[0], RESULT_TOLERANCE[x.dtype])


@onnx_cases("matmulinteger")
def test_matmul_integer(target, case):
    x, y, x_zero_point, y_zero_point = case.inputs
    found = target.matmul(x, y, x_zero_point=x_zero_point, y_zero_point=y_zero_point, dtype="int32")
    np.testing.assert_array_equal(found, case.outputs[0], strict=True)


@onnx_cases("qlinearmatmul")
def test_qlinear_matmul(target, case):
    x, x_scale, x_zero_point, y, y_scale, y_zero_point, out_scale, out_zero_point = case.inputs
    found = target.matmul(
        x,
        y,
        scale=x_scale.astype(F64) * y_scale / out_scale,
        x_zero_point=x_zero_point,
        y_zero_point=y_zero_point,
        out_zero_point=out_zero_point,
        dtype=out_zero_point.dtype,
    )
    np.testing.assert_array_equal(found, case.outputs[0], strict=True)
