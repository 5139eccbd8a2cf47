"""Bad input on the host gets an error that names its cause. On a device it makes NaN of its item alone."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import BF16, F16, F32, assert_all
from support.errors import cases, ones
from support.layouts import blank
from support.longformer_problem import LongformerProblem, marked, random_inputs
from support.targets import HostArray, one_of_each_backend

SHAPE = (2, 3, 5, 8)
TWO_AND_THREE = marked(5, [0, 1], [0, 2, 4]).view(HostArray)
COMPACT = {"compact_global_q": True, "global_q": ones(2, 3, 2, 8)}

bad_inputs = cases(
    ({"window": -1}, ValueError, "window is -1.*0 or more"),
    ({"window": 1.5}, TypeError, "window.*float"),
    ({"window": (1, 2)}, TypeError, "window.*tuple"),
    ({"window": None}, TypeError, "window.*None"),
    ({"q": ones(3, 5, 8)}, ValueError, "q has shape.*rank 4"),
    ({"q": ones(*SHAPE, dtype=np.int32)}, TypeError, "q has type int32"),
    ({"k": ones(1, 3, 5, 8)}, ValueError, "k has shape.*1, 3, 5, 8.*2, 3, 5, 8"),
    ({"k": ones(2, 1, 5, 8)}, ValueError, "k has shape.*2, 1, 5, 8"),
    ({"k": ones(2, 3, 6, 8)}, ValueError, "k has shape.*2, 3, 6, 8"),
    ({"v": ones(2, 3, 5, 4)}, ValueError, "v has shape.*2, 3, 5, 4"),
    ({"v": ones(*SHAPE, dtype=F16)}, TypeError, "v has type float16.*float32"),
    ({"global_q": ones(2, 3, 2, 8)}, ValueError, "global_q has shape.*2, 3, 2, 8.*2, 3, 5, 8"),
    ({"global_k": ones(2, 3, 2, 8)}, ValueError, "global_k has shape"),
    ({"global_v": ones(3, 5, 8)}, ValueError, "global_v has shape"),
    ({"global_k": ones(*SHAPE, dtype=F16)}, TypeError, "global_k has type float16"),
    ({"global_v": "values"}, TypeError, "global_v.*str"),
    ({"is_global": ones(2, 4, dtype=bool)}, ValueError, "is_global has shape.*2, 4.*2, 5"),
    ({"is_global": [0, 0, 1, 0, 0]}, ValueError, "is_global has shape.*5.*2, 5"),
    ({"is_global": [[0] * 5, [0] * 4]}, (ValueError, TypeError), "is_global"),
    ({"is_global": ones(2, 5)}, TypeError, "is_global has type float32"),
    ({"mask": ones(1, 5, dtype=bool)}, ValueError, "mask has shape.*1, 5.*2, 5"),
    ({"mask": ones(2, 1, 1, 5, dtype=bool)}, ValueError, "mask has shape.*2, 1, 1, 5"),
    ({"mask": ones(2, 5).view(HostArray)}, ValueError, r"mask\[0, 0\] is 1.*1/0 mask"),
    ({"mask": [[0.0] * 5, [0, 0, -1, 0.5, 0]]}, ValueError, r"mask\[1, 3\] is 0.5"),
    ({"mask": [[0.0] * 5, [0, np.nan, 0, 0, 0]]}, ValueError, r"mask\[1, 1\] is nan"),
    ({"mask": [[0] * 5, [0, 0, 0, 0, -10000]]}, ValueError, r"mask\[1, 4\] is -10000.*floating type"),
    ({"compact_global_q": True}, ValueError, "compact_global_q.*without global_q"),
    (COMPACT | {"global_q": ones(2, 3, 2, 4)}, ValueError, "global_q has shape.*2, 3, 2, 4"),
    (COMPACT | {"is_global": TWO_AND_THREE}, ValueError, "global_q has 2 rows.*3.*item 1"),
    (COMPACT | {"is_global": [[1] * 5] * 2, "mask": [[1, 1, 1, 1, 0]] * 2}, ValueError, "2 rows.*4.*item 0"),
    ({"scale": np.nan}, ValueError, "scale is nan"),
    ({"dropout": 0.5}, TypeError, "dropout"),
    ({"dropout": sk.Dropout(0.5, 0, mask=ones(2, 3, 5, 5, dtype=np.uint8))}, ValueError, "mask"),
    ({"out": ones(2, 3, 4, 8)}, ValueError, "out has shape"),
)


@pytest.fixture
def inputs():
    return {name: ones(*SHAPE) for name in "qkv"} | {"window": 1, "out": blank(SHAPE, F32)}


@pytest.fixture
def backward_inputs(inputs):
    return inputs | {"out": ones(*SHAPE), "dout": ones(*SHAPE), "lse": ones(*SHAPE[:3])}


@one_of_each_backend
@bad_inputs
def test_bad_inputs(target, inputs, backward_inputs, bad, error, pattern):
    with pytest.raises(error, match=f"^longformer_attention: .*{pattern}"):
        target.longformer_attention(**inputs | bad)
    with pytest.raises(error, match=f"^longformer_attention_backward: .*{pattern}"):
        target.longformer_attention_backward(**backward_inputs | bad)
    assert np.allclose(target.longformer_attention(**inputs), 1)


@one_of_each_backend
@cases(
    ({"dout": ones(2, 3, 4, 8)}, ValueError, "dout has shape"),
    ({"lse": ones(2, 3, 5, dtype=F16)}, TypeError, "lse has type float16"),
    ({"dlse": ones(2, 3)}, ValueError, "dlse has shape"),
    ({"wanted": ("q", "mask")}, ValueError, "wanted.*mask"),
)
def test_bad_arguments_that_only_the_backward_has(target, backward_inputs, bad, error, pattern):
    with pytest.raises(error, match=f"^longformer_attention_backward: .*{pattern}"):
        target.longformer_attention_backward(**backward_inputs | bad)


@one_of_each_backend
@pytest.mark.parametrize("name", ["q", "v", "global_k"])
def test_longformer_does_not_run_in_place(target, name):
    inputs = random_inputs(F32, tokens=5)
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        target.longformer_attention(**inputs, window=1, out=inputs[name])


@pytest.mark.targets("cuda", "opencl")
@pytest.mark.parametrize("fault", ["positive_mask", "nan_mask", "negative_mask", "one_global_too_many", "all_global"])
@pytest.mark.parametrize(("dtype", "tokens"), [(F32, 150), (BF16, 150), (BF16, 530)], ids=str)
def test_a_bad_value_on_the_device_makes_nan_of_its_item_alone(target, dtype, tokens, fault):
    arguments = random_inputs(dtype, batch=3, heads=1, tokens=tokens, compact_rows=2) | {"window": 20}
    is_global, mask = marked(tokens, [0], [3, 90], [7, 149]), np.zeros((3, tokens), F32)
    if fault == "negative_mask":
        mask = np.ones((3, tokens), np.int32)
    good = LongformerProblem(**arguments, is_global=is_global.copy(), mask=mask.copy())
    array, where, value = {
        "positive_mask": (mask, 140, 1),
        "nan_mask": (mask, 0, np.nan),
        "negative_mask": (mask, 140, -10000),
        "one_global_too_many": (is_global, 149, True),
        "all_global": (is_global, slice(None), True),
    }[fault]
    array[1, where] = value
    for name, found in LongformerProblem(**arguments, is_global=is_global, mask=mask).run(target).items():
        assert_all(f"NaN in the bad item's {name}", np.isnan(found[1]))
        found[1] = good.expected[name][1]
        good.compare({name: found})
