"""OpenVINO and torch.compile compute what their rows ask, on problems much smaller than the benchmark's."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from seqkern.cli._operators.attention import rows as attention
from seqkern.cli._operators.matmul import rows as matmul
from seqkern.cli._operators.softmax import rows as softmax

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")
types = pytest.mark.parametrize("dtype", ["f32", "bf16"])


def agreeing_peers(row, prefix):
    inputs = row.make_inputs()
    expected = row.ours.bind(inputs)()
    peers = [peer for peer in row.peers if peer.name.startswith(prefix)]
    for peer in peers:
        call = peer.bind(inputs)
        for _ in range(2):  # No state is left over.
            assert row.difference(expected, call()) <= 2 * row.tolerance, peer.name
    return len(peers)


@needs_openvino
@types
@pytest.mark.parametrize(
    ("case", "shape", "count"),
    [
        ("forward", attention.Shape(2, 3, 70, 64), 3),
        ("forward", attention.Shape(2, 3, 7, 40, queries=50), 2),
        ("causal", attention.Shape(2, 3, 70, 24, packed=True), 2),
        ("decode", attention.Shape(2, 6, 90, 64, kv_heads=2, queries=1), 2),
    ],
    ids=str,
)
def test_openvino_attention(case, shape, count, dtype):
    assert agreeing_peers(attention._row("cpu", case, shape, dtype), "OpenVINO") == count


@needs_openvino
@pytest.mark.parametrize("case", ["forward", "log-forward"])
@pytest.mark.parametrize("shape", [softmax.Shape((9, 70)), softmax.Shape((3, 32, 5), 1)], ids=str)
def test_openvino_softmax(case, shape):
    assert agreeing_peers(softmax._row("cpu", case, shape, "f32"), "OpenVINO") == 1


@needs_openvino
@types
@pytest.mark.parametrize(
    ("case", "shapes"), [("linear-T", ((2, 5, 48), (48, 40))), ("broadcast", ((3, 2, 5, 48), (1, 2, 48, 40)))], ids=str
)
def test_openvino_matmul(case, shapes, dtype):
    assert agreeing_peers(matmul._row("cpu", case, shapes, dtype), "OpenVINO") == 1


def test_compiled_attention():
    row = attention._row("cpu", "cap-mask", attention.Shape(1, 2, 40, 16), "f32")
    assert agreeing_peers(row, "torch.compile") == 1


@needs_openvino
def test_openvino_is_imported_without_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('The telemetry was imported.')")
    subprocess.run([sys.executable, "-c", "import seqkern.cli, openvino"], cwd=tmp_path, check=True)
