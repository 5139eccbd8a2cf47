"""The command as a user runs it. Nothing here depends on how fast anything is."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import seqkern as sk
from seqkern.cli import main

FIRST_RELEASE = Path(__file__).with_name("first_release.json")
# A busy machine must not cut a race short.
PATIENT = "from seqkern.cli._bench import race; race._PATIENCE = 3600; import seqkern.__main__"
WITHOUT_PEERS = "import sys; sys.modules.update(torch=None, onnxruntime=None, openvino=None); import seqkern.__main__"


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


@pytest.mark.parametrize("command", ["info", "demo"])
def test_the_last_lines_say_why_a_back_end_is_missing(capsys, monkeypatch, command):
    monkeypatch.setattr("seqkern.cli._demo.OPERATORS", [])
    assert main([command]) == 0
    _, _, ending = capsys.readouterr().out.partition("Missing back ends:\n")
    causes = dict(line.strip().split(": ", 1) for line in ending.splitlines())
    assert causes.keys() == {"cuda", "opencl"} - set(sk.backends())
    assert all("make run" in cause for cause in causes.values() if "this build of seqkern has no" in cause)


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
        "linear_cross_entropy",
        "linear_cross_entropy_backward",
    ):
        for backend in sk.backends():
            assert any(
                line.startswith(f"{operator} ") and f" {backend} " in line and line.endswith("ok") for line in lines
            )


def test_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(sk, "merge_attention", lambda outs, lses, backend: (outs[0], lses[0]))
    assert main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_bench_checks_its_peers_and_reports_in_every_form(tmp_path):
    for module in ("torch", "onnxruntime", "matplotlib"):
        pytest.importorskip(module)
    saved, chart = tmp_path / "run.json", tmp_path / "run.svg"
    choice = ["--backend", "cpu", "--dtype", "f32", "--shape", "1x12x512x64", "1x32/8*", "1x1x4x16*"]
    peers = ["torch *", "ORT *"]  # The others compile first, and are tried on smaller problems.
    finished = run("bench", *choice, "--peer", *peers, "--budget", "0", "--json", saved, program=("-c", PATIENT))
    assert "[8/8" in finished.stderr

    table, rows = table_of(finished.stdout), json.loads(saved.read_text())["rows"]
    cases = ["forward", "causal", "cap-mask", "train", "train-causal", "decode", "tiny", "tiny"]
    assert [line["case"] for line in table] == [row["case"] for row in rows] == cases
    for line, row in zip(table, rows, strict=True):
        assert row["notes"] == []
        assert len(row["ours"]["samples"]) >= 6
        assert line["95% interval"] == "{:.2f} to {:.2f}".format(*row["interval"]) + ", noisy" * row["noisy"]
        assert row["share"] is None or row["share"] <= 1
        assert line["ratio"] == f"{row['ratio']:.2f}"
        assert line["fastest peer"] in [peer["name"] for peer in row["peers"]]
        assert (row["ceiling"] is None) == (row["case"] == "tiny")
    assert [row["work"] for row in rows[:2]] == [4 * 64 * 12 * 512 * 512, 4 * 64 * 12 * 512 * 513 // 2]
    assert rows[3]["work"] == 3.5 * rows[0]["work"]
    assert rows[5]["ceiling_name"].startswith("read")
    assert "torch SDPA, heads folded" in [peer["name"] for peer in rows[5]["peers"]]

    assert run("bench", "--load", saved, "--chart", chart).stdout == finished.stdout
    assert "cpu attention decode" in chart.read_text()


def test_bench_runs_without_any_peer():
    choice = ["--backend", "cpu", "--case", "tiny", "train", "--shape", "1x12x512x64", "1x1x4x16*", "--dtype", "bf16"]
    report = json.loads(run("bench", *choice, "--budget", "0", "--json", "-", program=("-c", WITHOUT_PEERS)).stdout)
    assert [(row["case"], row["ratio"]) for row in report["rows"]] == [("train", None), ("tiny", None)]
    assert report["machine"]["torch"] == "not installed"


def test_a_run_of_the_first_release_loads_whole(capsys):
    saved = json.loads(FIRST_RELEASE.read_text())
    assert main(["bench", "--load", str(FIRST_RELEASE), "--json", "-"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert again["machine"] == saved["machine"]
    for old, new in zip(saved["rows"], again["rows"], strict=True):
        assert {name: new[name] for name in old} == old | {"ratio": pytest.approx(old["ratio"], 0.01)}

    assert main(["bench", "--load", str(FIRST_RELEASE)]) == 0
    (line,) = table_of(capsys.readouterr().out)
    shown = [line[name] for name in ("seqkern", "fastest peer", "its time", "ratio", "peak MiB", "ceiling")]
    assert shown == ["487 us", "ORT", "1.00 ms", "2.04", "4 / 0", "52%"]
    assert line["95% interval"].endswith("noisy")  # It has three rounds.


def test_saved_runs_are_joined_and_filtered(capsys, tmp_path):
    other, joined = tmp_path / "other.json", tmp_path / "joined.json"
    other.write_text(FIRST_RELEASE.read_text().replace("AMD EPYC", "Abacus").replace('"tiny"', '"retired"'))
    assert main(["bench", "--load", str(FIRST_RELEASE), str(other), "--json", str(joined)]) == 0
    assert [run["machine"]["cpu"] for run in json.loads(joined.read_text())] == ["AMD EPYC", "Abacus"]
    capsys.readouterr()

    assert main(["bench", "--load", str(joined), "--case", "retired"]) == 0
    printed = capsys.readouterr().out
    assert [line["case"] for line in table_of(printed)] == ["retired"]
    assert "cpu: Abacus" in printed
    assert "EPYC" not in printed


@pytest.mark.parametrize("samples", [[], [0, 0, 0], ["fast"], None], ids=str)
def test_damaged_samples_are_refused_before_anything_is_printed(capsys, tmp_path, samples):
    saved = json.loads(FIRST_RELEASE.read_text())
    saved["rows"][0]["ours"]["samples"] = samples
    (tmp_path / "run.json").write_text(json.dumps(saved))
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--load", str(tmp_path / "run.json")])
    printed = capsys.readouterr()
    assert (printed.out, "is not a report" in printed.err) == ("", True)


@pytest.mark.usefixtures("cuda")
def test_bench_gives_kernel_time_and_whole_time_on_a_gpu():
    pytest.importorskip("torch")
    choice = ["--backend", "cuda", "--case", "train", "--shape", "32x12x512x64"]
    (row,) = json.loads(run("bench", *choice, "--budget", "0", "--json", "-").stdout)["rows"]
    assert row["peers"]
    assert len(row["ours"]["samples"]) == len(row["ours"]["call_samples"]) >= 6


def test_bench_lists_rows_and_peers(capsys):
    assert main(["bench", "--list", "--backend", "cuda", "--case", "causal", "--no-extras", "--peer", "cudnn"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 4
    assert lines[0] == "cuda attention causal 4x16x4096x128 bf16: cuDNN"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (
            ["bench", "--operator", "attention", "--case", "casual"],
            "--case is 'casual', expected one of 'forward', 'causal'",
        ),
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
