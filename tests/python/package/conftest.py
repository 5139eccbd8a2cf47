import re

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def native_calls(monkeypatch, capfd):
    """Gives a function that returns the lines that the C++ operators have traced since it was last called."""
    monkeypatch.setenv("SEQKERN_VERBOSE", "1")
    return lambda: re.findall(r"^seqkern: (.*)$", capfd.readouterr().err, re.MULTILINE)


@pytest.fixture(params=["kernel", "mask"])
def packed_route(request, monkeypatch):
    """Runs a test also on the mask that stands in for packed sequences on CUDA."""
    if request.param == "mask":
        monkeypatch.setattr("seqkern._packed.substitute.is_needed", lambda _: True)
