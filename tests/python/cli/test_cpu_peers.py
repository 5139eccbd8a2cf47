"""The peers compute what their rows ask, on problems much smaller than the benchmark's."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from seqkern.cli._operators.attention import patterns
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


@pytest.mark.parametrize("case", [*attention.SPARSE_CASES, *attention.DROPOUT_CASES])
def test_sparse_masks_and_dropout(case):
    assert agreeing_peers(attention._row("cpu", case, attention.Shape(2, 4, 300, 32), "f32"), "torch SDPA") == 1


@pytest.mark.parametrize(
    ("pattern", "share"), [("blocks", 0.1), ("prefix", 0.53), ("documents", 0.065), ("neighbourhood", 0.07)]
)
def test_a_pattern_is_sparse_and_the_same_for_tensors(pattern, share):
    torch = pytest.importorskip("torch")
    mask = patterns.dense_mask(pattern, 2048, np.empty(0))
    assert mask.mean() == pytest.approx(share, abs=0.01)
    assert mask.diagonal().all()
    assert np.array_equal(patterns.dense_mask(pattern, 2048, torch.empty(0)), mask)


def test_a_peer_that_drops_nothing_differs():
    row = attention._row("cpu", "dropout", attention.Shape(2, 4, 300, 32), "f32")
    plain = attention._row("cpu", "forward", attention.Shape(2, 4, 300, 32), "f32")
    with pytest.raises(AssertionError, match="torch SDPA"):
        agreeing_peers(replace(row, peers=plain.peers), "torch SDPA")


def test_latent_decoding():
    shape = attention.Shape(2, 4, 90, 72, kv_heads=1, queries=1, value_channels=64, latent=True)
    row = attention._row("cpu", "decode", shape, "f32")
    assert agreeing_peers(row, "torch") == 2
    assert row.work == 4 * 2 * (4 * 72 + 90 * 72 + 4 * 64)


@needs_openvino
def test_openvino_is_imported_without_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('The telemetry was imported.')")
    subprocess.run([sys.executable, "-c", "import seqkern.cli, openvino"], cwd=tmp_path, check=True)
