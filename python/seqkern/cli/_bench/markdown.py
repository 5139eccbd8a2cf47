"""The report as Markdown, in pieces that can be printed as the rows finish."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from seqkern.cli._bench.results import Result, Timing
from seqkern.cli._problems import Goal
from seqkern.cli._text import duration, with_unit

_COLUMNS = {
    "case": 19,
    "shape": 21,
    "type": 4,
    "seqkern": 13,
    "rate": 13,
    "ceiling": 7,
    "fastest peer": 27,
    "its time": 13,
    "ratio": 5,
    "floor": 9,
    "target": 9,
    "verdict": 11,
    "peak MiB": 11,
}


def _line(cells: Iterable[str], backend: str) -> str:
    widths = [*_COLUMNS.values()] + [17] * (backend != "cpu")
    return "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=False)) + " |"


def _rate(per_second: float, unit: str) -> str:
    return with_unit(per_second / 1e9, (f"G{unit}/s", f"T{unit}/s"))


def _time(timing: Timing | None) -> str:
    return f"{duration(timing.median)} ±{timing.spread:.0%}" if timing else ""


def _goal(goal: Goal | None) -> str:
    parts = [f"{goal.ratio:g}" * (goal.ratio > 0), f"{goal.share:.0%}" * (goal.share > 0)] if goal else []
    return ", ".join(filter(None, parts))


def preamble(machine: dict[str, str]) -> str:
    """Return the facts about the machine as a list."""
    return "\n".join(f"- {name}: {value}" for name, value in machine.items())


def heading(result: Result) -> str:
    """Return the start of the table for this result's operator and back end."""
    names = [*_COLUMNS, "whole call"]
    rule = _line(["---"] * len(names), result.backend)
    return f"\n## {result.operator}, {result.backend}\n\n{_line(names, result.backend)}\n{rule}"


def row(result: Result) -> str:
    """Return one line of the table. A pair of figures is ours and then the fastest peer's."""
    ours, peer = result.ours, result.fastest_peer
    pair = [timing for timing in (ours, peer) if timing]
    cells = [
        result.case,
        result.shape,
        result.dtype,
        _time(ours),
        _rate(result.work / ours.median, result.unit) if ours and result.work else "",
        f"{result.share:.0%}" if result.share else "",
        peer.name if peer else "",
        _time(peer),
        f"{result.ratio:.2f}" if result.ratio else "",
        _goal(result.floor),
        _goal(result.target),
        result.verdict,
        " / ".join(f"{timing.peak_bytes / 2**20:.0f}" for timing in pair if timing.peak_bytes is not None),
        " / ".join(duration(statistics.median(timing.call_samples)) for timing in pair if timing.call_samples),
    ]
    return _line(cells, result.backend)


def summary(results: Sequence[Result]) -> str:
    """Return the count of each verdict, the ceilings and the notes."""
    counts = Counter(result.verdict for result in results)
    lines = ["Verdicts: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items())]
    ceilings: dict[str, list[Result]] = {}
    for result in results:
        if result.ceiling:
            ceilings.setdefault(f"{result.backend}, {result.ceiling_name}", []).append(result)
    for name, group in ceilings.items():
        rates = sorted(result.ceiling or 0 for result in group)
        ends = dict.fromkeys(_rate(rate, group[0].unit) for rate in (rates[0], rates[-1]))
        lines.append(f"Ceiling ({name}): {' to '.join(ends)}")
    for result in results:
        lines += [f"{result.label}: {note}" for note in result.notes]
    return "\n" + "\n".join(f"- {line}" for line in lines)
