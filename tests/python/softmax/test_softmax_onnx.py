"""The conformance cases of ONNX's Softmax and LogSoftmax, as the onnx package generates them."""

import importlib
from unittest import mock

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import RESULT_TOLERANCE, assert_close

onnx = pytest.importorskip("onnx")


def generate_cases():
    cases = []

    def record(node, inputs, outputs, name, rtol=1e-3, atol=1e-7, **_):
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        options = {"log": node.op_type == "LogSoftmax", **attributes}
        cases.append(pytest.param(*inputs, options, *outputs, rtol, atol, id=name.removeprefix("test_")))

    # Importing a module makes its cases.
    with mock.patch("onnx.backend.test.case.node.expect", record):
        for name in ("softmax", "logsoftmax"):
            importlib.import_module(f"onnx.backend.test.case.node.{name}")
    assert cases
    return cases


@pytest.mark.parametrize(("x", "options", "expected", "rtol", "atol"), generate_cases())
def test_case(target, x, options, expected, rtol, atol):
    out = target.call(sk.softmax, np.ascontiguousarray(x), **options)
    np.testing.assert_allclose(out, expected, rtol, atol)
    assert_close("out", out, expected, RESULT_TOLERANCE[x.dtype])
