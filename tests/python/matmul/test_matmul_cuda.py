"""What only the CUDA kernels have: many tiles a block, packed copies, cuBLASLt and graphs."""

import subprocess
import sys

import numpy as np
import pytest

import seqkern as sk
from support.accuracy import GRADIENT_TOLERANCE, RESULT_TOLERANCE

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.targets("cuda")

MIB = 2**20

SHAPES = {
    "plain": ((2048, 1024), (1024, 2304)),
    "more_items_than_a_grid_has_layers": ((70000, 40, 8), (70000, 8, 40)),
    "shared_y": ((6, 3, 384, 320), (1, 3, 320, 1000)),
    "shared_both": ((7, 1, 200, 136), (1, 9, 136, 264)),
    "three_batch_axes": ((3, 1, 5, 256, 64), (1, 4, 5, 64, 256)),
    "odd": ((1301, 777), (777, 1203)),
    "long_batch_sum": ((300, 2, 128, 64), (2, 64, 64)),
    "tiny_batch_sum": ((5000, 3, 16, 16), (3, 16, 16)),
    "tiny_in_bundles": ((9001, 20, 12), (9001, 12, 24)),
    "copies_in_pieces": ((11, 1001, 1001), (11, 1001, 1001)),
    "sum_in_parts": ((200, 140_016), (140_016, 264)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape, device="cuda").to(dtype)
    return torch.randint(0, 256, shape, device="cuda", dtype=torch.uint8).view(dtype)


def assert_within(tolerances, found, expected):
    tolerance = tolerances[np.dtype(str(found.dtype).removeprefix("torch."))]
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def check(x, y, scale=1.0, dout_size=1):
    out = sk.matmul(x, y, scale=scale)
    dout = random(out.shape, x.dtype) * dout_size
    wide = [operand.double().requires_grad_() for operand in (x, y)]
    expected = wide[0] @ wide[1] * scale
    assert_within(RESULT_TOLERANCE, out, expected)
    gradients = sk.matmul_backward(dout, x, y, scale=scale)
    for found, truth in zip(gradients, torch.autograd.grad(expected, wide, dout.double()), strict=True):
        assert_within(GRADIENT_TOLERANCE, found, truth)


@pytest.mark.parametrize("operands", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_scales", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_floats(target, name, operands, has_scales):
    x, y = (random(shape, operands) for shape in SHAPES[name])
    check(x, y, random(y.shape[-1:], torch.bfloat16) if has_scales else 0.5)


@pytest.mark.parametrize("operands", [torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("shapes", [*SHAPES.values(), ((130, 4096), (4096, 11000))], ids=[*SHAPES, "wide_copy"])
def test_integers(target, shapes, operands, by_columns):
    x, y = random(shapes[0], operands), random(shapes[1], torch.int8)
    expected = x.double() @ y.double()
    out = torch.empty_like(expected.mT, dtype=torch.int32, memory_format=torch.contiguous_format).mT
    assert (sk.matmul(x, y, dtype=torch.int32, out=out if by_columns else None) == expected).all()
    scale = random(y.shape[-1:], torch.float32)
    assert_within(RESULT_TOLERANCE, sk.matmul(x, y, scale=scale), expected * scale)


@pytest.mark.parametrize(("operand_size", "scale_size", "dout_size"), [(2**-7, 2**20, 2**-10), (8, 2**-22, 2**12)])
def test_scales_outside_the_range_of_float16(target, operand_size, scale_size, dout_size):
    x, y = (random(shape, torch.float16) * operand_size for shape in ((512, 256), (256, 640)))
    check(x, y, random((640,), torch.float32) * scale_size, dout_size)


@pytest.mark.parametrize("operands", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_equal_terms_in_more_results_than_a_piece_takes(target, operands):
    x = torch.full((1536, 20_000), 0.7, dtype=operands, device="cuda")
    found = sk.matmul(x, x, trans_y=True, dtype=torch.float32)
    assert_within(RESULT_TOLERANCE, found, x[0].double().square().sum())


def test_the_workspace_is_bounded(target):
    x = random((9001, 4001), torch.bfloat16)
    out = torch.empty(4001, 4001, dtype=x.dtype, device="cuda")
    _, peak = target.peak_memory(lambda: sk.matmul(x, x, trans_x=True, out=out))
    assert peak <= 64 * MIB < x.nbytes
    assert_within(RESULT_TOLERANCE, out, x.double().mT @ x.double())


@pytest.mark.parametrize("sizes", [(16, 16), (128, 256)], ids=str)
@pytest.mark.parametrize("operands", [torch.bfloat16, torch.int8], ids=str)
def test_more_than_2_to_the_31_elements(target, operands, sizes):
    rows, columns = sizes
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of GPU memory")
    items = int((2**31 / (rows * columns)) ** 0.5) + 2
    x, y = random((items, 1, rows, 16), operands), random((items, columns, 16), operands)
    out = sk.matmul(x, y, trans_y=True, dtype=torch.bfloat16)
    assert out.numel() > 2**31
    assert_within(RESULT_TOLERANCE, out[-1], x[-1].double() @ y.double().mT)


@pytest.mark.parametrize("operands", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["plain", "shared_both", "odd", "tiny_batch_sum", "sum_in_parts"])
def test_a_graph_replays_on_new_data(target, name, operands):
    x, y = (random(shape, operands) for shape in SHAPES[name])

    def step():
        out = sk.matmul(x, y, scale=0.01)
        return out, *sk.matmul_backward(out, x, y, scale=np.linspace(1, 2, y.shape[-1]))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.add_(1)
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.targets("cuda-plain")
def test_the_first_product_of_a_process_can_be_captured(target):
    script = """if True:
        import torch, seqkern as sk
        x, graph = torch.ones(512, 512, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = sk.matmul(x, x)
        graph.replay()
        assert (out == 512).all()
    """
    subprocess.run([sys.executable, "-c", script], check=True)
