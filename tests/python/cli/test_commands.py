"""The command as a user runs it. Nothing here depends on how fast anything is."""

import json
import subprocess
import sys

import pytest

import seqkern as sk
from seqkern.cli import main

WITHOUT_PEERS = "import sys; sys.modules.update(torch=None, onnxruntime=None); import seqkern.__main__"


def run(*arguments, program=("-m", "seqkern")):
    finished = subprocess.run([sys.executable, *program, *arguments], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def table_of(markdown):
    names, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines() if "|" in line
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def test_info_names_the_back_ends_and_instruction_sets(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    for word in (sk.__version__, *sk.backends(), *sk.cpu_isas()):
        assert word in printed


def test_demo_runs_each_operator_on_each_back_end_without_pytorch():
    lines = run("demo", program=("-c", WITHOUT_PEERS)).stdout.splitlines()
    for operator in (
        "attention",
        "attention_backward",
        "merge_attention",
        "longformer_attention",
        "longformer_attention_backward",
        "ctc_loss",
        "ctc_align",
        "ctc_greedy_decode",
        "softmax",
        "softmax_backward",
        "log_softmax",
        "matmul",
        "matmul_backward",
    ):
        for backend in sk.backends():
            assert any(
                line.startswith(f"{operator} ") and f" {backend} " in line and line.endswith("ok") for line in lines
            )


def test_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(sk, "merge_attention", lambda outs, lses, backend: (outs[0], lses[0]))
    assert main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_bench_checks_every_cpu_peer_and_reports_in_every_form(tmp_path):
    for module in ("torch", "onnxruntime", "matplotlib"):
        pytest.importorskip(module)
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    choice = ["--backend", "cpu", "--dtype", "f32", "--shape", "1x12x512x64", "1x32/8*", "1x1x4x16*"]
    finished = run("bench", *choice, "--budget", "0", "--json", saved)
    assert "[8/8" in finished.stderr

    table, rows = table_of(finished.stdout), json.loads(saved.read_text())["rows"]
    cases = ["forward", "causal", "cap-mask", "train", "train-causal", "decode", "tiny", "tiny"]
    assert [line["case"] for line in table] == [row["case"] for row in rows] == cases
    for line, row in zip(table, rows, strict=True):
        assert row["notes"] == []
        assert len(row["ours"]["samples"]) >= 3
        assert line["verdict"] == row["verdict"] in ("target", "floor", "below floor")
        assert line["ratio"] == f"{row['ratio']:.2f}"
        assert line["fastest peer"] in [peer["name"] for peer in row["peers"]]
        assert (row["ceiling"] is None) == (row["case"] == "tiny")
    assert [row["work"] for row in rows[:2]] == [4 * 64 * 12 * 512 * 512, 4 * 64 * 12 * 512 * 513 // 2]
    assert rows[3]["work"] == 3.5 * rows[0]["work"]
    assert "torch SDPA, heads folded" in [peer["name"] for peer in rows[5]["peers"]]

    assert run("bench", "--load", saved, "--chart", chart).stdout == finished.stdout
    assert "cpu attention decode" in chart.read_text()


def test_bench_runs_without_any_peer():
    choice = ["--backend", "cpu", "--case", "tiny", "train", "--shape", "1x12x512x64", "1x1x4x16*", "--dtype", "bf16"]
    report = json.loads(run("bench", *choice, "--budget", "0", "--json", "-", program=("-c", WITHOUT_PEERS)).stdout)
    assert [(row["case"], row["verdict"]) for row in report["rows"]] == [("train", "no peer"), ("tiny", "no peer")]


@pytest.mark.usefixtures("cuda")
def test_bench_gives_kernel_time_and_whole_time_on_a_gpu():
    pytest.importorskip("torch")
    choice = ["--backend", "cuda", "--case", "train", "--shape", "32x12x512x64"]
    (row,) = json.loads(run("bench", *choice, "--budget", "0", "--json", "-").stdout)["rows"]
    assert row["peers"]
    assert len(row["ours"]["samples"]) == len(row["ours"]["call_samples"]) >= 3


def test_bench_lists_rows_and_peers(capsys):
    assert main(["bench", "--list", "--backend", "cuda", "--case", "causal", "--no-extras", "--peer", "cudnn"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 4
    assert lines[0] == "cuda attention causal 4x16x4096x128 bf16: cuDNN"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["bench", "--case", "casual"], "--case is 'casual', expected one of 'forward', 'causal'"),
        (["bench", "--peer", "abacus"], "--peer is 'abacus', expected one of"),
        (["bench", "--budget", "-1"], "--budget is -1"),
        (["bench", "--threads", "0"], "is 0"),
        (["bench", "--chart", "chart.doc"], "--chart is chart.doc"),
        (["bench", "--json", "no/such/folder/run.json"], "--json is no/such"),
        (["bench", "--load", "no-such-file.json"], "no-such-file.json"),
        (["bench", "--load", __file__], "is not a report"),
    ],
)
def test_bad_usage_is_explained(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
