"""The report as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from seqkern.cli._bench.runs import Run

_STEADY, _NOISY = "#0072b2", "#cccccc"


def _hardware(machine: dict[str, str], backend: str) -> str:
    if backend == "cpu" and "cpu" in machine:
        return f"{machine['cpu']}, {machine.get('threads')} threads"
    return machine.get(f"{backend}:0", machine.get("name", backend)).split(",")[0]


def draw(runs: Sequence[Run], path: Path) -> None:
    """Write a bar for each row that has a ratio, with its interval. The file's extension gives its format."""
    rows = [(_hardware(run.machine, row.backend), row) for run in runs for row in run.results]
    bars = [(hardware, row.label, row.figures) for hardware, row in rows if row.figures and row.figures.ratio]
    figure = Figure(figsize=(12, 1.6 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.use_sticky_edges = False
    for place, (_, _, figures) in enumerate(bars):
        axes.barh(place, (figures.ratio or 1) - 1, left=1, height=0.72, color=_NOISY if figures.noisy else _STEADY)
        if figures.interval:
            axes.plot(figures.interval, (place, place), "|-", color="black", linewidth=0.8)
        caption = ("noisy" if figures.noisy else f"{figures.ratio:.2f}") + f" against {figures.peer}"
        axes.text(1.01, place, caption, va="center", fontsize=8, transform=axes.get_yaxis_transform())

    labels = [f"{hardware}: " * (len(runs) > 1) + label for hardware, label, _ in bars]
    axes.set_yticks(range(len(bars)), labels, fontsize=8)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xlabel("fastest peer's time / seqkern's time (above 1, seqkern is faster), with its 95% interval")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("seqkern on " + " and ".join(dict.fromkeys(hardware for hardware, _ in rows)), wrap=True)
    figure.savefig(path, dpi=130)
