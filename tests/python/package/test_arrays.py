"""The kinds of host array, and what each may be used for."""

import re
import threading
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import seqkern as sk


class Producer:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((2, 3, 5, 8), dtype=np.float32)


@pytest.mark.parametrize("wrap", [Producer, OldProducer, torch.from_numpy])
def test_kinds_mix_and_the_first_decides(x, wrap):
    expected = sk.attention(x, x, x)
    out = sk.attention(x, wrap(x), wrap(x), kv_lengths=wrap(np.array([5, 5])))
    assert type(out) is np.ndarray
    np.testing.assert_array_equal(out, expected)
    out = sk.attention(wrap(x), x, x)
    assert type(out) is (torch.Tensor if wrap is torch.from_numpy else np.ndarray)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_jax(x, name):
    jax = pytest.importorskip("jax")
    x = x.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    y = jax.device_put(x, jax.devices("cpu")[0])
    out, lse = sk.attention(y, y, y, return_lse=True)
    gradients = sk.attention_backward(y, y, y, y, out, lse)
    expected = sk.attention(x, x, x, return_lse=True)
    for found, wanted in zip(
        (out, lse, *gradients[:3]), (*expected, *sk.attention_backward(x, x, x, x, *expected)[:3]), strict=True
    ):
        assert isinstance(found, jax.Array)
        assert found.dtype == wanted.dtype
        np.testing.assert_array_equal(np.asarray(found), wanted)
    with pytest.raises(ValueError, match="attention: out is read-only"):
        sk.attention(y, y, y, out=out)


def test_bfloat16_is_the_same_in_numpy_and_torch(x):
    array, tensor = x.astype(ml_dtypes.bfloat16), torch.from_numpy(x).bfloat16()
    out = sk.attention(array, array, array)
    assert out.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(out.astype(np.float32), sk.attention(tensor, tensor, tensor).float())


@pytest.mark.parametrize("wrap", [np.asarray, Producer])
def test_inputs_are_not_copied(x, wrap):
    keys = np.broadcast_to(x[:, :, :1, ::-1], (2, 3, 50_000, 8))
    tracemalloc.start()
    out = sk.attention(x, wrap(keys), wrap(keys))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < keys.nbytes / 10
    np.testing.assert_allclose(out, keys[:, :, :5], rtol=1e-3)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_merging_heads_is_free(x, wrap):
    q = wrap(np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2))
    assert np.asarray(sk.attention(q, q, q[..., :3])).swapaxes(1, 2).flags.c_contiguous


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, Producer])
def test_out_is_written_and_returned(x, wrap):
    memory = np.zeros((2, 3, 5, 16), np.float32)
    out = wrap(memory[..., ::2])
    assert sk.attention(x, x, x, out=out) is out
    np.testing.assert_array_equal(memory[..., ::2], sk.attention(x, x, x))
    assert not memory[..., 1::2].any()


@pytest.mark.parametrize("wrap", [np.asarray, Producer])
def test_a_read_only_out_is_refused(x, wrap):
    out = np.zeros_like(x)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="attention: out is read-only"):
        sk.attention(x, x, x, out=wrap(out))
    assert not out.any()


def test_small_arguments_take_many_forms(x):
    expected = sk.attention(x, x, x, kv_lengths=[3, 4], q_offset=1, causal=True, scale=0.5)
    for lengths, offset, scale in [
        ((3, 4), [1, 1], [0.5] * 8),
        (range(3, 5), np.int8(1), np.float32(0.5)),
        ([np.uint8(3), torch.tensor(4)], np.array(1), np.array(0.5)),
        (torch.tensor([3, 4], dtype=torch.int16), torch.tensor(1), torch.tensor(0.5)),
    ]:
        out = sk.attention(x, x, x, kv_lengths=lengths, q_offset=offset, causal=True, scale=scale)
        np.testing.assert_allclose(out, expected, atol=1e-6)


def test_dropout_numbers_take_many_forms(x):
    expected = sk.attention(x, x, x, dropout=sk.Dropout(0.5, 2**64 - 2, 3))
    for dropout in [sk.Dropout(0.5, -2, np.int32(3)), sk.Dropout(np.float32([0.5]), torch.tensor(-2), np.array([3]))]:
        np.testing.assert_array_equal(sk.attention(x, x, x, dropout=dropout), expected)


BAD_ARGUMENTS = [
    ({"k": [[1.0]]}, TypeError, "k is of type list, expected an array"),
    ({"v": None}, TypeError, "v is of type NoneType"),
    ({"k": np.zeros(1, np.complex64)}, TypeError, "k has type complex64, expected a real type"),
    ({"k": np.zeros(1, ">f4")}, TypeError, "k has type >f4"),
    ({"k": np.zeros(1, ml_dtypes.float8_e5m2)}, TypeError, "k has type float8_e5m2"),
    ({"k": np.zeros(1, object)}, TypeError, "k has type object"),
    ({"k": torch.zeros(1, dtype=torch.complex64)}, TypeError, "k has type torch.complex64"),
    ({"k": torch.eye(2).to_sparse()}, TypeError, "k cannot be shared through DLPack"),
    ({"k": np.zeros((1,) * 9)}, ValueError, "k has rank 9, expected at most 8"),
    ({"scale": "1"}, TypeError, "scale is of type str, expected a number"),
    ({"softcap": [1]}, TypeError, "softcap is of type list, expected a number"),
    ({"softcap": torch.ones((), requires_grad=True)}, TypeError, "softcap is of type Tensor, expected a number"),
    ({"window": 1.5}, TypeError, "window is of type float, expected an integer"),
    ({"window": (1, 2, 3)}, ValueError, "window has 3 sides"),
    ({"q_offset": 2**70}, ValueError, "q_offset is 1180591620717411303424, expected an integer that fits"),
    ({"kv_lengths": 3}, TypeError, "kv_lengths is of type int, expected a list or an array"),
    ({"kv_lengths": [1, 2.5]}, TypeError, "an item of kv_lengths is of type float"),
    ({"dropout": 0.1}, TypeError, "dropout is of type float, expected a seqkern.Dropout"),
    ({"dropout": sk.Dropout(0.1, 2**64)}, ValueError, "dropout's seed is 18446744073709551616"),
    ({"dropout": sk.Dropout(np.zeros(1), 1)}, TypeError, "dropout's p has type float64, expected float32"),
    ({"dropout": sk.Dropout(0.1, np.arange(2))}, ValueError, r"dropout's seed has shape \(2\), expected one element"),
    ({"dropout": sk.Dropout(0.1, 1, mask=np.zeros(1))}, ValueError, "dropout has a mask"),
    ({"out": [0]}, TypeError, "out is of type list"),
    ({"backend": "gpu"}, ValueError, "backend is 'gpu'"),
    ({"backend": 0}, TypeError, "backend is of type int"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_ARGUMENTS, ids=[row[2] for row in BAD_ARGUMENTS])
def test_errors_name_the_argument(x, arguments, error, message):
    for q in (x, torch.from_numpy(x), torch.from_numpy(x).requires_grad_()):
        with pytest.raises(error, match="^attention: " + message):
            sk.attention(**{"q": q, "k": x, "v": x, **arguments})


@pytest.mark.parametrize(
    "call",
    [
        lambda x, name: sk.softmax(x, backend=name),
        lambda x, name: sk.softmax(x, post_ops=[sk.Eltwise(name)]),
        lambda x, name: sk.ctc_loss(x[0], [[0]] * 5, infeasible=name),
        lambda _, name: sk.set_cpu_isa(name),
    ],
    ids=["backend", "post_op", "infeasible", "setting"],
)
def test_a_name_that_utf_8_cannot_encode_is_shown_escaped(x, call):
    with pytest.raises(ValueError, match=r"caf\\udce9"):
        call(x, b"caf\xe9".decode(errors="surrogateescape"))


@pytest.mark.parametrize("name", ["cuda", "opencl"])
def test_a_missing_back_end_is_named(x, name):
    if name in sk.backends():
        pytest.skip(f"{name} is usable here")
    with pytest.raises(RuntimeError, match=f"attention: the {name} back end is missing"):
        sk.attention(x, x, x, backend=name)


@pytest.mark.parametrize("expand", [np.broadcast_to, lambda x, shape: torch.from_numpy(x).expand(shape)])
def test_an_impossible_result_is_a_memory_error(x, expand):
    with pytest.raises(MemoryError):
        sk.attention(expand(x[:, :, :1], (2, 3, 2**48, 8)), x, x)


@pytest.mark.parametrize("rows", [512, 513, 515])
def test_a_large_numpy_result_starts_on_a_cache_line(rows):
    out = sk.softmax(np.zeros((512, rows), np.float32).T)
    assert out.ctypes.data % 64 == 0
    assert out.flags.f_contiguous
    assert out.flags.writeable
    assert (out == 1 / 512).all()


def test_other_threads_run_during_a_call():
    q = np.ones((1, 1, 4096, 64), np.float32)
    out = np.zeros_like(q)
    worker = threading.Thread(target=sk.attention, args=(q, q, q), kwargs={"out": out})
    seen_half_written = False
    worker.start()
    while worker.is_alive() and not seen_half_written:
        seen_half_written = len(set(out[0, 0, ::256, 0].astype(bool).tolist())) == 2
    worker.join()
    assert seen_half_written


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux with huge pages")
def test_a_large_tensor_result_asks_for_huge_pages():
    result = sk.softmax(torch.zeros(1, 1).expand(2048, 4096))
    middle = result[1024].data_ptr()
    areas = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.DOTALL | re.MULTILINE
    )
    (flags,) = (flags for start, end, flags in areas if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()
    assert (result == 1 / 4096).all()
