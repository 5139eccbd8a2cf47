"""Draws docs/speed.svg from the table of ratios in README.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

CHECKOUT = Path(__file__).parents[1]
COLOURS = ("#0072b2", "#e69f00", "#009e73")


def read_table() -> list[list[str]]:
    """Return the cells of the speed table, its head first."""
    section = (CHECKOUT / "README.md").read_text().split("## Speed")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("|") and "---" not in line]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def main() -> None:
    """Draw a solid bar to each cell's lowest ratio, and a pale one to its highest."""
    head, *rows = read_table()
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for column, colour in enumerate(COLOURS, 1):
        places = [row + (column - 2) * 0.27 for row in range(len(rows))]
        ranges = [[float(number) for number in row[column].split(" to ")] for row in rows]
        axes.barh(places, [ends[-1] - 1 for ends in ranges], 0.25, 1, color=colour, alpha=0.35)
        axes.barh(places, [ends[0] - 1 for ends in ranges], 0.25, 1, color=colour, label=head[column])
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.set_xlim(left=0.8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed against the fastest peer: the worst shape, and in pale the best")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "seqkern"}):
        figure.savefig(CHECKOUT / "docs" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
