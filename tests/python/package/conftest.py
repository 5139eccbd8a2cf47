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
