"""The report as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from seqkern.cli._bench.results import Result

_COLOURS = {"target": "#0072b2", "floor": "#8ecae6", "below floor": "#e69f00", "extra": "#bbbbbb"}


def draw(results: Sequence[Result], machine: dict[str, str], path: Path) -> None:
    """Write a bar for each row that has a ratio. The file's extension gives its format."""
    bars = [(result, result.ratio) for result in results if result.ratio]
    figure = Figure(figsize=(12, 1.6 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.use_sticky_edges = False
    for place, (result, ratio) in enumerate(bars):
        axes.barh(place, ratio - 1, left=1, height=0.72, color=_COLOURS[result.verdict])
        peer = result.fastest_peer.name if result.fastest_peer else ""
        caption = f"{ratio:.2f} against {peer}" + (f"; {result.share:.0%} of the ceiling" if result.share else "")
        axes.text(1.01, place, caption, va="center", fontsize=8, transform=axes.get_yaxis_transform())
    marks = []
    for name, marker in (("floor", "|"), ("target", "x")):
        goals = [(goal.ratio, place) for place, (result, _) in enumerate(bars) if (goal := getattr(result, name))]
        ratios, places = [ratio for ratio, _ in goals], [place for _, place in goals]
        marks += axes.plot(ratios, places, marker, color="black", markersize=6, label=f"{name} ratio")

    labels = [result.label for result, _ in bars]
    axes.set_yticks(range(len(bars)), labels, fontsize=8)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xlabel("fastest peer's time / seqkern's time (above 1, seqkern is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    hardware = {
        "cpu": f"{machine['cpu']}, {machine['threads']} threads",
        "opencl": machine.get("opencl:0", "").split(",")[0],
        "cuda": machine.get("cuda:0", "").split(",")[0],
    }
    figure.suptitle("seqkern on " + " and ".join(dict.fromkeys(hardware[result.backend] for result in results)))
    verdicts = [Patch(color=colour, label=verdict) for verdict, colour in _COLOURS.items()]
    figure.legend(handles=[*verdicts, *marks], loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    figure.savefig(path, dpi=130)
