import numpy as np
import pytest

from support.accuracy import F16, F64
from support.errors import cases, ones
from support.targets import on_host, one_of_each_backend

GOOD = {"x": ones(2, 3, 4), "weight": ones(5, 4), "labels": np.zeros((2, 3), int)}


def split(arguments):
    options = {**GOOD, **arguments}
    return [options.pop(name) for name in GOOD], options


@one_of_each_backend
@cases(
    (
        {"labels": [[0, 1, 2], [3, -100, 5]]},
        ValueError,
        r"labels has 5 for token \(1, 2\), expected a class in \[0, 5\)",
    ),
    ({"x": ones(2, 4), "labels": on_host([0, -1])}, ValueError, "labels has -1 for token 1, expected"),
    ({"labels": np.zeros(6, int)}, ValueError, r"labels has shape \(6,?\), expected \(2, 3\)"),
    ({"labels": ones(2, 3)}, TypeError, "labels has type float32"),
    ({"labels": None}, TypeError, "labels is"),
    ({"x": ones()}, ValueError, "x is a scalar"),
    ({"x": ones(2, 3, 4, dtype=np.int8)}, TypeError, "x has type int8"),
    ({"weight": ones(4, 5)}, ValueError, r"weight has shape \(4, 5\), expected \(classes, 4\)"),
    ({"weight": ones(5, 4, dtype=F16)}, TypeError, "weight has type float16"),
    ({"bias": ones(4)}, ValueError, "bias has shape"),
    ({"bias": ones(5, dtype=F16)}, TypeError, "bias has type float16"),
    ({"logit_scale": np.inf}, ValueError, "logit_scale is inf"),
    ({"softcap": 0}, ValueError, "softcap is 0"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
    ({"label_smoothing": np.nan}, ValueError, "label_smoothing is nan"),
    ({"ignore_index": 0.5}, TypeError, "ignore_index is"),
    ({"reduction": "max"}, ValueError, "reduction is 'max'"),
)
def test_bad_arguments(target, bad, error, pattern):
    inputs, options = split(bad)
    with pytest.raises(error, match=f"^linear_cross_entropy: {pattern}"):
        target.linear_cross_entropy(*inputs, **options)
    with pytest.raises(error, match=f"^linear_cross_entropy_backward: {pattern}"):
        target.linear_cross_entropy_backward(1.0, *inputs, **options)


@one_of_each_backend
@cases(
    ({"dloss": ones(2, 3)}, ValueError, r"dloss has shape \(2, 3\), expected \(\)"),
    ({"dloss": ones(3), "reduction": "none"}, ValueError, r"dloss has shape \(3,?\), expected \(2, 3\)"),
    ({"dloss": ones(dtype=np.int32)}, TypeError, "dloss has type int32"),
    ({"dloss": None}, TypeError, "dloss is"),
    ({"dloss": 1.0, "wanted": ["labels"]}, ValueError, "wanted has 'labels'"),
)
def test_bad_arguments_of_the_backward(target, bad, error, pattern):
    inputs, options = split(bad)
    with pytest.raises(error, match=f"^linear_cross_entropy_backward: {pattern}"):
        target.linear_cross_entropy_backward(options.pop("dloss"), *inputs, **options)


@pytest.mark.targets("cuda-plain", "opencl-full")
def test_a_gpu_refuses_f64(target):
    with pytest.raises(RuntimeError, match=r"^linear_cross_entropy: the \w+ back end lacks float64"):
        target.linear_cross_entropy(ones(1, 1, dtype=F64), ones(1, 1, dtype=F64), [0])
