"""Draws docs/speed.svg from the table of ratios in README.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

CHECKOUT = Path(__file__).parents[1]
COLOURS = ("#0072b2", "#e69f00")


def read_table() -> list[list[str]]:
    """Return the cells of the operators' table, its head first."""
    section = (CHECKOUT / "README.md").read_text().split("## Speed")[1].split("\n## ")[0]
    table = next(block for block in section.split("\n\n") if block.startswith("| |"))
    lines = [line for line in table.splitlines() if "---" not in line]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def main() -> None:
    """Draw a bar for each ratio, with the name of its peer. That of a range is pale beyond its lower end."""
    head, *rows = read_table()
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for machine, colour in enumerate(COLOURS):
        column = 1 + 2 * machine  # Its peers are in the next one.
        places = [row + (machine - 0.5) * 0.4 for row in range(len(rows))]
        ranges = [[float(end) for end in row[column].split(" to ")] for row in rows]
        axes.barh(places, [ends[-1] - 1 for ends in ranges], 0.37, 1, color=colour, alpha=0.4)
        axes.barh(places, [ends[0] - 1 for ends in ranges], 0.37, 1, color=colour, label=head[column])
        for place, ends, row in zip(places, ranges, rows, strict=True):
            axes.text(
                1.03 * max(ends[-1], 1), place, f"{row[column]} against {row[column + 1]}", va="center", fontsize=8
            )
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.set_xlim(0.8, 2.5 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed against the strongest peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "seqkern"}):
        figure.savefig(CHECKOUT / "docs" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
