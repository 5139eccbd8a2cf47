"""Bad input gets an error that names the operator and the argument. `Target.call` checks that nothing is written."""

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import F8, F16, F32, F64, I8
from support.attention_problem import Problem, random_qkv
from support.errors import cases, ones
from support.layouts import blank
from support.targets import BEST_CPU, one_of_each_backend

pytestmark = one_of_each_backend

VISIBLE = ones(2, 3, dtype=bool)
CACHE = {"k": ones(2, 2, 5, 8, dtype=F8), "v": ones(2, 2, 5, 6, dtype=F8)}

bad_inputs = cases(
    ({"q": ones(4, 3, 8)}, ValueError, "q has shape.*rank 4"),
    ({"k": ones(1, 2, 2, 5, 8)}, ValueError, "k has shape.*rank 4"),
    ({"v": ones(5, 6)}, ValueError, "v has shape.*rank 4"),
    ({"k": ones(3, 2, 5, 8), "v": ones(3, 2, 5, 6)}, ValueError, "k has batch 3.*2"),
    ({"k": ones(2, 3, 5, 8), "v": ones(2, 3, 5, 6)}, ValueError, "k has 3 heads.*4"),
    ({"k": ones(2, 0, 5, 8), "v": ones(2, 0, 5, 6)}, ValueError, "k has 0 heads.*4"),
    ({"k": ones(2, 2, 5, 7)}, ValueError, "k has 7 channels.*8"),
    ({"v": ones(1, 2, 5, 6)}, ValueError, "v has batch 1.*2"),
    ({"v": ones(2, 1, 5, 6)}, ValueError, "v has 1 heads.*2"),
    ({"v": ones(2, 2, 6, 6)}, ValueError, "v has 6 rows.*5"),
    ({"q": ones(2, 4, 3, 8, dtype=np.int32)}, TypeError, "q has type int32"),
    ({"q": ones(2, 4, 3, 8, dtype=np.complex64)}, TypeError, r"\bq\b.*complex"),
    ({"k": ones(2, 2, 5, 8, dtype=F16)}, TypeError, "k has type float16.*float32"),
    ({"v": ones(2, 2, 5, 6, dtype=F64)}, TypeError, "v has type float64.*float32"),
    ({"k": "keys"}, TypeError, r"\bk\b.*str"),
    ({"v": None}, TypeError, r"\bv\b.*None"),
    ({"mask": ones(3, 5, dtype=np.int64)}, TypeError, "mask has type int64.*!= 0"),
    ({"mask": ones(3, 5, dtype=np.uint8)}, TypeError, "mask has type uint8.*!= 0"),
    ({"mask": ones(3, 5, dtype=F16)}, TypeError, "mask has type float16"),
    ({"mask": ones(3, 4)}, ValueError, "mask has shape.*3, 4.*broadcasts"),
    ({"mask": ones(2, 3, 5)}, ValueError, "mask has shape.*2, 3, 5.*broadcasts"),
    ({"mask": ones(1, 1, 1, 3, 5)}, ValueError, "mask has shape.*1, 1, 1, 3, 5"),
    ({"scale": np.nan}, ValueError, "scale is nan"),
    ({"scale": 1e39}, ValueError, "scale is 1e.39"),
    ({"scale": ones(7)}, ValueError, "scale has shape.*7.*8"),
    ({"scale": [1] * 7 + [np.nan]}, ValueError, "scale is nan"),
    ({"scale": [1e39] * 8}, ValueError, "scale is 1e.39"),
    ({"scale": "large"}, TypeError, "scale"),
    ({"softcap": -1.0}, ValueError, "softcap is -1"),
    ({"softcap": np.nan}, ValueError, "softcap is nan"),
    ({"window": -1}, ValueError, "window.*-1"),
    ({"window": (2, -3)}, ValueError, "window.*-3"),
    ({"window": (1, 2, 3)}, ValueError, "window.*3"),
    ({"window": 1.5}, TypeError, "window"),
    ({"q_offset": [1, 2, 3]}, ValueError, "q_offset has shape.*3.*2"),
    ({"q_offset": ones(2)}, TypeError, "q_offset has type float32"),
    ({"q_offset": "first"}, ValueError, "q_offset is 'first', expected 'last'"),
    ({"q_offset": 0.5}, TypeError, "q_offset"),
    ({"q_offset": 2**64}, ValueError, "q_offset"),
    ({"kv_lengths": [5]}, ValueError, "kv_lengths has shape.*1.*2"),
    ({"kv_lengths": [5, 6]}, ValueError, r"kv_lengths\[1\] is 6.*5"),
    ({"kv_lengths": [-1, 5]}, ValueError, r"kv_lengths\[0\] is -1"),
    ({"kv_lengths": [1.5, 2.0]}, TypeError, "kv_lengths"),
    ({"mask": sk.BlockMask(ones(2, 3), 2)}, TypeError, "mask has type float32, expected bool for a mask of blocks"),
    ({"mask": sk.BlockMask(ones(3, 5), 1)}, TypeError, "mask has type float32, expected bool"),
    ({"mask": sk.BlockMask(None, 2)}, TypeError, "the mask's visible.*None"),
    ({"mask": sk.BlockMask(VISIBLE, 3)}, ValueError, "mask has shape.*2, 3.*1, 2.*each block"),
    ({"mask": sk.BlockMask(VISIBLE, 0)}, ValueError, "blocks have a size of 0"),
    ({"mask": sk.BlockMask(VISIBLE, (2, -2))}, ValueError, "blocks have a size of -2"),
    ({"mask": sk.BlockMask(VISIBLE, (2, 2, 2))}, ValueError, "size has 3 sides"),
    ({"mask": sk.BlockMask(VISIBLE, 2.0)}, TypeError, "the mask's size"),
    ({"distance_bias": ones(5)}, ValueError, r"distance_bias has shape \(5"),
    ({"distance_bias": ones(4, 6)}, ValueError, r"distance_bias has shape.*4, 6.*2R \+ 1"),
    ({"distance_bias": ones(2, 5)}, ValueError, "distance_bias has shape.*2, 5.*4 or 1"),
    ({"distance_bias": ones(4, 5, dtype=F16)}, TypeError, "distance_bias has type float16"),
    ({"sinks": ones(2)}, ValueError, "sinks has shape.*2.*4"),
    ({"sinks": ones(4, dtype=F64)}, TypeError, "sinks has type float64"),
    ({"sinks": 1.0}, TypeError, "sinks.*a list or an array"),
    ({"k_scale": 0.5}, ValueError, "k_scale is given"),
    ({"v_scale": ones(2, 1)}, ValueError, "v_scale is given"),
    ({"q": ones(2, 4, 3, 8, dtype=F8)}, TypeError, "q has type float8_e4m3fn"),
    ({"k": ones(2, 2, 5, 8, dtype=F8)}, TypeError, "v has type float32.*float8_e4m3fn"),
    ({"v": ones(2, 2, 5, 6, dtype=I8)}, TypeError, "v has type int8.*float32"),
    ({"k": ones(2, 2, 5, 8, dtype=np.uint8)}, TypeError, "k has type uint8"),
    ({"mask": ones(3, 5, dtype=F8)}, TypeError, "mask has type float8_e4m3fn"),
    ({"dropout": 0.5}, TypeError, "dropout"),
    ({"backend": "abacus"}, (ValueError, RuntimeError), "abacus"),
)


@pytest.fixture
def inputs():
    return {"q": ones(2, 4, 3, 8), "k": ones(2, 2, 5, 8), "v": ones(2, 2, 5, 6), "out": blank((2, 4, 3, 6), F32)}


@pytest.fixture
def backward_inputs(inputs):
    return inputs | {"out": ones(2, 4, 3, 6), "dout": ones(2, 4, 3, 6), "lse": ones(2, 4, 3)}


@bad_inputs
def test_bad_inputs_of_the_forward(target, inputs, bad, error, pattern):
    with pytest.raises(error, match=f"^attention: .*{pattern}"):
        target.attention(**inputs | bad)
    assert np.allclose(target.attention(**inputs), 1)


@bad_inputs
def test_bad_inputs_of_the_backward(target, backward_inputs, bad, error, pattern):
    with pytest.raises(error, match=f"^attention_backward: .*{pattern}"):
        target.attention_backward(**backward_inputs | bad)


@cases(
    ({"v": ones(2, 2, 5, 6, dtype=I8)}, TypeError, "v has type int8.*float8_e4m3fn"),
    ({"q": ones(2, 4, 3, 8, dtype=F64)}, TypeError, "k has type float8_e4m3fn.*float64"),
    ({"k_scale": np.nan}, ValueError, "k_scale is nan"),
    ({"v_scale": 1e39}, ValueError, "v_scale is 1e.39"),
    ({"k_scale": [1.0, 2.0]}, TypeError, "k_scale.*a number or a float32 array"),
    ({"k_scale": ones(2, 1, dtype=F16)}, TypeError, "k_scale has type float16"),
    ({"v_scale": ones(2)}, ValueError, r"v_scale has shape.*heads alone that is \(2, 1\)"),
    ({"v_scale": ones(2, 2, 5, 1)}, ValueError, "v_scale has shape.*2, 2, 5, 1"),
)
def test_bad_8_bit_caches(target, inputs, bad, error, pattern):
    with pytest.raises(error, match=f"^attention: .*{pattern}"):
        target.attention(**inputs | CACHE | bad)


@cases(
    ({"out": ones(2, 4, 3, 8)}, ValueError, "out has shape.*8.*6"),
    ({"out": ones(2, 4, 3, 6, dtype=F16)}, TypeError, "out has type float16.*float32"),
    ({"out": np.lib.stride_tricks.as_strided(ones(72), (2, 4, 3, 6), (0, 72, 24, 4))}, ValueError, "out.*overlap"),
)
def test_bad_destinations(target, inputs, bad, error, pattern):
    with pytest.raises(error, match=f"^attention: .*{pattern}"):
        target.attention(**inputs | bad)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_attention_does_not_run_in_place(target, name):
    arrays = dict(zip("qkv", random_qkv(F32, queries=5, keys=5), strict=True))
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        target.attention(**arrays, out=arrays[name])


@pytest.mark.targets(BEST_CPU)
def test_a_read_only_destination(target, inputs):
    inputs["out"].flags.writeable = False
    with pytest.raises(ValueError, match=r"^attention: .*out.*read-only"):
        target.attention(**inputs)


@pytest.mark.parametrize("p", [-0.1, 1.1, np.nan])
def test_a_dropout_rate_out_of_range(target, inputs, p):
    with pytest.raises(ValueError, match=f"p is {p}.*0 to 1"):
        target.attention(**inputs, dropout=sk.Dropout(p, 0))


def test_attention_gives_no_dropout_mask(target, inputs):
    with pytest.raises(ValueError, match=r"^attention: .*mask"):
        target.attention(**inputs, dropout=sk.Dropout(0.5, 0, mask=ones(2, 4, 3, 5, dtype=np.uint8)))


@cases(
    ({"dout": ones(2, 4, 3, 8)}, ValueError, "dout has shape"),
    ({"dout": ones(2, 4, 3, 6, dtype=F16)}, TypeError, "dout has type float16"),
    ({"out": ones(2, 4, 2, 6)}, ValueError, "out has shape"),
    ({"lse": ones(2, 4, 3, 1)}, ValueError, "lse has shape"),
    ({"lse": ones(2, 4, 3, dtype=F16)}, TypeError, "lse has type float16"),
    ({"dlse": ones(2, 4)}, ValueError, "dlse has shape"),
    ({"wanted": ("q", "bias")}, ValueError, "wanted.*bias"),
    ({"wanted": ("sinks",)}, ValueError, "wanted without sinks"),
    ({"wanted": ("distance_bias",)}, ValueError, "wanted without distance_bias"),
    (CACHE, TypeError, "8-bit keys have no backward"),
    ({"wanted": ("mask",)}, ValueError, "without a mask"),
    ({"wanted": ("mask",), "mask": ones(3, 5, dtype=bool)}, TypeError, "mask has type bool"),
)
def test_bad_arguments_that_only_the_backward_has(target, backward_inputs, bad, error, pattern):
    with pytest.raises(error, match=f"^attention_backward: .*{pattern}"):
        target.attention_backward(**backward_inputs | bad)


@cases(
    ({"outs": [], "lses": []}, ValueError, "outs is empty"),
    ({"lses": [ones(1, 2, 3)]}, ValueError, "lses has 1.*2"),
    ({"outs": [ones(2, 3, 4)] * 2}, ValueError, "outs.*rank 4"),
    ({"outs": [ones(1, 2, 3, 4), ones(1, 2, 3, 5)]}, ValueError, "outs has shape"),
    ({"outs": [ones(1, 2, 3, 4), ones(1, 2, 3, 4, dtype=F16)]}, TypeError, "outs has type float16"),
    ({"lses": [ones(1, 2, 3), ones(1, 2, 4)]}, ValueError, "lses has shape"),
    ({"lses": [ones(1, 2, 3, dtype=F16)] * 2}, TypeError, "lses has type float16"),
)
def test_bad_parts_to_merge(target, bad, error, pattern):
    with pytest.raises(error, match=f"^merge_attention: .*{pattern}"):
        target.merge_attention(**{"outs": [ones(1, 2, 3, 4)] * 2, "lses": [ones(1, 2, 3)] * 2} | bad)


@pytest.mark.targets(BEST_CPU)
@pytest.mark.parametrize("backend", ["cuda", "opencl"])
def test_a_missing_back_end_is_named(target, inputs, backend):
    if backend in sk.backends():
        pytest.skip(f"{backend} is present")
    with pytest.raises(RuntimeError, match=f"(?i){backend}"):
        target.attention(**inputs, backend=backend)


@pytest.mark.targets("cuda", "opencl")
def test_a_type_that_the_back_end_lacks_is_named(target):
    with pytest.raises(RuntimeError, match="float64"):
        target.attention(*random_qkv(F64))


@pytest.mark.targets(BEST_CPU)
def test_a_result_too_large_for_memory(target):
    q, k, v = random_qkv(F32, batch=1, heads=1, queries=1)
    with pytest.raises(MemoryError):
        sk.attention(np.broadcast_to(q, (2**20, 2**10, 2**15, 64)), k, v)
    Problem(q, k, v).check(target)


@pytest.mark.targets(BEST_CPU)
def test_a_workspace_too_large_for_memory(target):
    q = np.broadcast_to(np.float32(1), (1, 1, 1, 2**46))
    with pytest.raises(MemoryError, match=r"attention: cannot allocate a workspace of \d+ bytes on cpu"):
        sk.attention(q, q, q[..., :1])
