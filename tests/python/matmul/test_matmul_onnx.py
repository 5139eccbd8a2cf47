"""The conformance cases of ONNX's MatMul operator, as the onnx package generates them."""

import importlib
from unittest import mock

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import RESULT_TOLERANCE, assert_close

pytest.importorskip("onnx")


def generate_cases():
    cases = []

    def record(node, inputs, outputs, name, **_):
        cases.append(pytest.param(*inputs, np.asarray(outputs[0]), id=name))

    with mock.patch("onnx.backend.test.case.node.expect", record):
        importlib.import_module("onnx.backend.test.case.node.matmul")
    assert cases
    return cases


@pytest.mark.parametrize(("x", "y", "expected"), generate_cases())
def test_case(target, x, y, expected):
    assert_close("Y", target.call(sk.matmul, x, y), expected, RESULT_TOLERANCE[x.dtype])
