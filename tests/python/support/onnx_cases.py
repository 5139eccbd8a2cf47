"""The conformance cases that the onnx package generates."""

import importlib
from typing import Any, NamedTuple
from unittest import mock

import pytest

onnx = pytest.importorskip("onnx")


class Case(NamedTuple):
    node: Any
    inputs: list
    outputs: list
    name: str
    rtol: float
    atol: float

    @property
    def attributes(self):
        return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in self.node.attribute}


def onnx_cases(*operators):
    """Gives a test each `case` of these operators."""
    cases = []

    def record(node, inputs, outputs, name, rtol=1e-3, atol=1e-7, **_):
        cases.append(Case(node, inputs, outputs, name.removeprefix("test_"), rtol, atol))

    # Importing a module makes its cases. The package's own collector would make those of every operator.
    with mock.patch("onnx.backend.test.case.node.expect", record):
        for operator in operators:
            importlib.import_module(f"onnx.backend.test.case.node.{operator}")
    assert cases
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])
