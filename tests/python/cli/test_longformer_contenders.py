"""Longformer's contenders compute the same thing, on problems much smaller than the benchmark's."""

import numpy as np
import pytest

from seqkern.cli._accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE, relative_error
from seqkern.cli._operators.attention.problem import Shape
from seqkern.cli._operators.longformer import contenders, model
from seqkern.cli._operators.longformer.problem import Problem

pytest.importorskip("transformers")


patterns = pytest.mark.parametrize(
    "pattern", [{}, {"window": 32, "globals": 64, "padded": True}, {"window": 8, "globals": 0}], ids=str
)


@patterns
@pytest.mark.parametrize("tokens", [150, 700])
def test_the_work_counts_each_visible_pair_once(tokens, pattern):
    problem = Problem("cpu", Shape(2, 3, tokens, 8), "f32", **pattern)
    places, is_global = np.arange(tokens), problem.is_global[0]
    visible = (abs(places - places[:, None]) <= problem.window) | is_global | is_global[:, None]
    assert problem.flops == 3 * (visible & problem.mask[:, None] & problem.mask[..., None]).sum() * 4 * 8


@patterns
def test_the_transformers_layer_agrees_on_every_call(pattern):
    problem = Problem("cpu", Shape(2, 3, 1024, 8), "f32", **pattern)
    inputs = problem.make_inputs()
    ours, peer = contenders.ours(problem).bind(inputs), contenders.transformers_layer(problem).bind(inputs)
    for _ in range(2):
        assert relative_error(peer(), ours()) <= RESULT_TOLERANCE["f32"]


@pytest.mark.parametrize("train", [False, True], ids=["forward", "train"])
def test_only_one_model_is_patched_and_both_agree(monkeypatch, train):
    monkeypatch.setattr(model, "LAYERS", 1)
    inputs = model.make_inputs(Problem("cpu", Shape(2, 2, 512, 8), "f32", train))
    patched, unpatched = model.PATCHED.bind(inputs), model.UNPATCHED.bind(inputs)
    assert type(inputs["model"].encoder.layer[0].attention.self).__module__.startswith("transformers")
    assert 0 < relative_error(patched(), unpatched()) <= (GRADIENT_TOLERANCE if train else RESULT_TOLERANCE)["f32"]
