"""The conformance cases of ONNX's Softmax and LogSoftmax, as the onnx package generates them."""

import numpy as np

from support.accuracy import RESULT_TOLERANCE, assert_close
from support.onnx_cases import onnx_cases


@onnx_cases("softmax", "logsoftmax")
def test_case(target, case):
    (x,), (expected,) = case.inputs, case.outputs
    out = target.softmax(np.ascontiguousarray(x), log=case.node.op_type == "LogSoftmax", **case.attributes)
    np.testing.assert_allclose(out, expected, case.rtol, case.atol)
    assert_close("out", out, expected, RESULT_TOLERANCE[x.dtype])
