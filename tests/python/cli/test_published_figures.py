"""The README and docs/performance.md quote what docs/performance.json holds, and no noisy row of it."""

from seqkern.cli import main
from seqkern.cli._bench.runs import load
from support.checkout import CHECKOUT

DATA = CHECKOUT / "docs" / "performance.json"


def rows_under(head, page):
    """The cells of all tables whose first line starts so."""
    tables = [block for block in (CHECKOUT / page).read_text().split("\n\n") if block.startswith(head)]
    return [[cell.strip(" *") for cell in line.split("|")[1:-1]] for text in tables for line in text.splitlines()[2:]]


def steady_rows():
    for run in load(DATA):
        for row in run.results:
            if row.figures.ratio and not row.figures.noisy:
                machine = "OpenCL" if row.backend == "opencl" else run.machine["name"].partition(",")[0]
                yield machine, row.shape, row.dtype, row.figures.peer, f"{row.figures.ratio:.2f}"


def test_the_performance_page_quotes_steady_rows():
    rows = rows_under("| Machine | Case | Shape | Type | Time | Against | Ratio |", "docs/performance.md")
    assert rows
    assert not {(cells[0], *cells[2:4], *cells[5:7]) for cells in rows} - set(steady_rows())


def test_the_readme_quotes_steady_rows_with_their_peers():
    measured = {(machine, ratio, peer) for machine, *_, peer, ratio in steady_rows()}
    rows = rows_under("| | H200 | Against | 2 Zen 5 cores |", "README.md")
    assert rows
    for _, gpu_ratios, gpu_peer, *on_cpu in rows:
        assert {("Zen 5", *on_cpu), *(("H200", end, gpu_peer) for end in gpu_ratios.split(" to "))} <= measured


def test_the_readme_quotes_steady_whole_models():
    rows = rows_under("| Model | On | Time | Speed-up |", "README.md")
    measured = {(shape.rpartition("-")[0], ratio) for _, shape, *_, ratio in steady_rows()}
    assert rows
    assert {(cells[0].partition(",")[0], cells[3]) for cells in rows} <= measured


def test_a_summary_may_have_quartiles_or_lack_its_times(capsys):
    assert main(["bench", "--load", str(DATA), "--operator", "beam_search", "softmax"]) == 0
    rows = [[cell.strip() for cell in line.split("|")[4:9]] for line in capsys.readouterr().out.splitlines()]
    assert ["1.49 ms", "flashlight", "", "6.00", "none; quartiles 5.90 to 6.20"] in rows
    assert ["", "QuACK", "", "0.95", "none"] in rows


def test_a_row_without_samples_is_reported_without_an_interval(capsys):
    choice = ["--operator", "attention", "--backend", "cuda", "--case", "forward", "--shape", "32x12x512x64"]
    assert main(["bench", "--load", str(DATA), *choice]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "32x12x512x64" in line]
    assert [cell.strip() for cell in line.split("|")[4:9]] == ["61.8 us", "cuDNN", "", "1.26", "none; spread 1%"]
