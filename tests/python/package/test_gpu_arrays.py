"""Arrays on a GPU: their kinds, their streams and CUDA graphs; and host arrays sent there."""

import numpy as np
import pytest
import torch

import seqkern as sk
from seqkern.torch import scaled_dot_product_attention
from support.tensors import assert_within, qkv, randn

pytestmark = pytest.mark.usefixtures("cuda")


def delay_stream():
    """Keeps PyTorch's current stream busy, so that work on a wrong stream would run first."""
    torch.cuda._sleep(50_000_000)


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((2, 3, 40, 16), dtype=np.float32)


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max(), rtol=0)


def test_torch_runs_on_the_current_stream():
    source, k, v = qkv(device="cuda", grad=True)
    expected = sk.attention(source, k, v)
    (expected_dk,) = torch.autograd.grad(expected.square().sum(), k)
    q = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_stream()
        out = sk.attention(q.copy_(source.detach()), k, v, kv_lengths=[7, 7])
        (dk,) = torch.autograd.grad(out.square().sum(), k)
        assert_within(out, expected, 2e-5)
        assert_within(dk, expected_dk, 1e-4)


def test_the_workspace_comes_from_torch():
    q, k, v = qkv(1, 8192, 64, device="cuda", dtype=torch.bfloat16)
    out = torch.empty_like(q)
    torch.cuda.reset_peak_memory_stats()
    sk.attention(q, k, v, out=out)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_training_step_replays_with_an_advancing_offset(dtype):
    inputs = qkv(130, 200, 64, device="cuda", dtype=dtype)
    offset = torch.zeros((), dtype=torch.int64, device="cuda")

    def train(offset):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        dropout = sk.Dropout(0.2, 5, offset)
        out = sk.attention(*leaves, causal=True, kv_lengths=[200, 150], q_offset="last", dropout=dropout)
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    graph, results = captured(lambda: train(offset.add_(1)))
    for _ in range(3):
        inputs[0].mul_(-1.1)
        graph.replay()
        for found, expected in zip(results, train(offset.item()), strict=True):
            assert_within(found, expected, torch.finfo(dtype).eps * 8)
    assert offset.item() == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("side_by_side", [False, True])
def test_longformer_replays_with_the_global_tokens_of_the_moment(dtype, side_by_side):
    # With the longer heads and with twins, Hopper runs the global rows beside the others.
    tokens, twins = (600, ("global_k", "global_v")) if side_by_side else (300, ())
    q, k, v, dout, *more = (randn(2, 2, tokens, 64, seed=seed, device="cuda", dtype=dtype) for seed in range(6))
    is_global = torch.zeros(2, tokens, dtype=torch.bool, device="cuda")
    mask_on_host = torch.arange(tokens) < torch.tensor([[tokens], [250]])
    options = {"window": 20, "is_global": is_global, "mask": mask_on_host} | dict(zip(twins, more, strict=False))

    def train():
        out, lse = sk.longformer_attention(q, k, v, return_lse=True, **options)
        gradients = sk.longformer_attention_backward(dout, q, k, v, out, lse, **options)
        return out, *(gradient for gradient in gradients if gradient is not None)

    graph, results = captured(train)
    for distance in (100, 2, 1, 30):
        is_global.zero_()[:, ::distance] = True
        graph.replay()
        for found, expected in zip(results, train(), strict=True):
            assert_within(found, expected, torch.finfo(dtype).eps * 8)


def test_the_drop_in_draws_a_new_dropout_on_each_replay():
    inputs = qkv(device="cuda")
    graph, out = captured(lambda: scaled_dot_product_attention(*inputs, dropout_p=0.5, enable_gqa=True))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


def test_cupy(x):
    cupy = pytest.importorskip("cupy")
    view = np.s_[:, :, ::-1, 1::2]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.asarray(x)
        y = cupy.zeros_like(source)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            delay_stream()
        y[...] = source
        q = y.swapaxes(1, 2)[view]
        out, lse = sk.attention(q, q, q, return_lse=True)
        dq = sk.attention_backward(q, q, q, q, out, lse).q
        assert isinstance(out, cupy.ndarray)
        assert out.swapaxes(1, 2).flags.c_contiguous
        assert sk.attention(q, q, q, out=out) is out
        h = x.swapaxes(1, 2)[view]
        expected = sk.attention(h, h, h, return_lse=True)
        assert_same(out.get(), expected[0])
        assert_same(dq.get(), sk.attention_backward(h, h, h, h, *expected).q)


def test_jax(x):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    slowly_copy = jax.jit(lambda y: jax.lax.fori_loop(0, 2000, lambda _, z: jax.numpy.flip(z), y))
    y = slowly_copy(x)
    out = sk.attention(y, y, y, kv_lengths=jax.numpy.array([40, 9]))
    assert isinstance(out, jax.Array)
    assert out.device == y.device
    assert_same(np.asarray(out * 1), sk.attention(x, x, x, kv_lengths=[40, 9]))
    with pytest.raises(ValueError, match="out is read-only"):
        sk.attention(y, y, y, out=out)


def test_libraries_on_different_streams_mix(x):
    cupy = pytest.importorskip("cupy")
    q, source = cupy.asarray(x), torch.from_numpy(x).cuda()
    k = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay_stream()
        out = sk.attention(q, k.copy_(source), k)
        k.zero_()
    assert_same(out.get(), sk.attention(x, x, x))


def test_host_arrays_go_there_and_back(x, native_calls):
    k, mask = x[:, :1, ::-2], np.broadcast_to(x[0, 0, :20, 0], (40, 20))
    memory = np.zeros((2, 3, 40, 32), np.float32)
    out = memory[:, ::-1, :, ::2]
    assert sk.attention(x, k, k, mask=mask, out=out, backend="cuda") is out
    assert_same(out, sk.attention(x, k, k, mask=mask))
    assert not memory[..., 1::2].any()
    on_gpu, on_cpu = (call.split("kernel=")[1] for call in native_calls())
    assert on_gpu != on_cpu
    with pytest.raises(ValueError, match="out overlaps q"):
        sk.attention(x, k, k, out=x, backend="cuda")


def test_host_tensors_train_on_the_gpu():
    inputs = qkv(grad=True)
    runs = [torch.autograd.grad(sk.attention(*inputs, backend=name).square().sum(), inputs) for name in ("cuda", "cpu")]
    for found, expected in zip(*runs, strict=True):
        assert found.is_cpu
        assert_within(found, expected, 1e-4)


def test_only_small_arguments_may_be_on_another_device():
    q, k, v = qkv()
    lengths = torch.tensor([3, 7])
    expected = sk.attention(q, k, v, kv_lengths=lengths)
    assert torch.equal(sk.attention(q, k, v, kv_lengths=lengths.cuda()), expected)
    assert_within(sk.attention(q.cuda(), k.cuda(), v.cuda(), kv_lengths=lengths.pin_memory()), expected, 2e-5)
    with pytest.raises(ValueError, match="k is on cpu, expected cuda:0"):
        sk.attention(q.cuda(), k, v)
    with pytest.raises(ValueError, match="q is on cuda:0, expected cpu"):
        sk.attention(q.cuda(), k.cuda(), v.cuda(), backend="cpu")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2)], ids=str)
def test_a_graph_replays_with_new_starts(dtype, tolerance):
    tensors = qkv(700, 700, 64, batch=1, device="cuda", dtype=dtype, grad=True)
    starts = torch.tensor([0, 100, 350, 700, 700], device="cuda")

    def step(starts, *qkv):
        leaves = [tensor.detach().requires_grad_() for tensor in qkv]
        out = sk.attention(*leaves, q_starts=starts, causal=True)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    graph, results = captured(lambda: step(starts, *tensors))
    for new in ([0, 1, 2, 3, 700], [5, 5, 300, 431, 560], [0, 175, 350, 525, 700]):
        starts.copy_(torch.tensor(new))
        graph.replay()
        for found, expected in zip(results, step(new, *(tensor.cpu().double() for tensor in tensors)), strict=True):
            assert_within(found, expected, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1.6e-2)], ids=str)
@pytest.mark.parametrize("table_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("is_packed", [False, True], ids=["decoding", "mixed"])
def test_a_graph_replays_with_new_lengths_and_tables(is_packed, table_type, dtype, tolerance):
    q = randn(*(1, 8, 300) if is_packed else (3, 8, 1), 128, device="cuda", dtype=dtype)
    k, v = (randn(768, 2, 16, 128, device="cuda", dtype=dtype, seed=seed) for seed in (1, 2))
    options = {
        "pages": torch.zeros(3, 256, dtype=table_type, device="cuda"),
        "kv_lengths": torch.tensor([1] * 3).cuda(),
    }
    if is_packed:
        options["q_starts"] = torch.tensor([0, 1, 2, 3], device="cuda")
    graph, out = captured(lambda: sk.attention(q, k, v, causal=True, **options))
    steps = [
        ([4096, 300, 17], [0, 1, 299, 300]),
        ([0, 2500, 2501], [0, 0, 1, 2]),
        ([200, 33, 4000], [0, 200, 201, 290]),
    ]
    for seed, (lengths, starts) in enumerate(steps):
        pages = torch.randperm(768, generator=torch.Generator().manual_seed(seed)).view(3, 256)
        new = {"pages": pages, "kv_lengths": torch.tensor(lengths), "q_starts": torch.tensor(starts)}
        new = {name: new[name] for name in options}
        for name, tensor in new.items():
            options[name].copy_(tensor)
        graph.replay()
        assert_within(out, sk.attention(*(x.cpu().double() for x in (q, k, v)), causal=True, **new), tolerance)
