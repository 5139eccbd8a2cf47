"""The conformance cases of ONNX's MatMul operator, as the onnx package generates them."""

from support.accuracy import RESULT_TOLERANCE, assert_close
from support.onnx_cases import onnx_cases


@onnx_cases("matmul")
def test_case(target, case):
    x, y = case.inputs
    assert_close("Y", target.matmul(x, y), case.outputs[0], RESULT_TOLERANCE[x.dtype])
