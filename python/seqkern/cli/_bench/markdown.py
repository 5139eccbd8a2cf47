"""The report as Markdown, in pieces that can be printed as the rows finish."""

from collections import Counter
from collections.abc import Iterable, Sequence

from seqkern.cli._bench.results import Figures, Result
from seqkern.cli._text import duration, with_unit

_COLUMNS = {
    "case": 19,
    "shape": 21,
    "type": 4,
    "seqkern": 7,
    "fastest peer": 27,
    "its time": 8,
    "ratio": 5,
    "95% interval": 19,
    "peak MiB": 11,
    "rate": 13,
    "ceiling": 7,
}


def _line(cells: Iterable[str], backend: str) -> str:
    widths = [*_COLUMNS.values()] + [17] * (backend != "cpu")
    return "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=False)) + " |"


def _rate(per_second: float, unit: str) -> str:
    return with_unit(per_second / 1e9, (f"G{unit}/s", f"T{unit}/s"))


def _certainty(figures: Figures) -> str:
    if figures.interval:
        text = " to ".join(f"{end:.2f}" if figures.peer else duration(end) for end in figures.interval)
    elif figures.quartiles:
        text = "none; quartiles {:.2f} to {:.2f}".format(*figures.quartiles)
    else:
        text = "none" if figures.spread is None else f"none; spread {figures.spread:.0%}"
    return text + ", noisy" * figures.noisy


def _cells(result: Result, figures: Figures) -> list[str]:
    ours, theirs, *_ = *figures.seconds, 0.0, 0.0  # A summary may lack either time.
    return [
        duration(ours) if ours else "",
        figures.peer or "",
        duration(theirs) if theirs else "",
        f"{figures.ratio:.2f}" if figures.ratio else "",
        _certainty(figures),
        " / ".join(f"{peak:.0f}" for peak in figures.peak_mib),
        _rate(result.work / ours, result.unit) if result.work and ours else "",
        f"{figures.share:.0%}" if figures.share else "",
        " / ".join(map(duration, figures.whole_seconds)),
    ]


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
    cells = _cells(result, figures) if (figures := result.figures) else ["failed", *[""] * len(_COLUMNS)]
    return _line([result.case, result.shape, result.dtype, *cells], result.backend)


def _outcome(figures: Figures | None) -> str:
    if figures is None:
        return "failed"
    if figures.noisy:
        return "noisy"
    if figures.peer is None:
        return "without a peer"
    if figures.interval is None:
        return "without an interval"
    low, high = figures.interval
    return "ahead" if low > 1 else "behind" if high < 1 else "level"


def summary(results: Sequence[Result]) -> str:
    """Return the count of each outcome, the ceilings and the notes."""
    counts = Counter(_outcome(result.figures) for result in results)
    lines = ["Rows: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())]
    ceilings: dict[str, list[Result]] = {}
    for result in results:
        if result.ceiling:
            ceilings.setdefault(f"{result.backend}, {result.ceiling_name}", []).append(result)
    for name, group in ceilings.items():
        rates = sorted(result.ceiling or 0 for result in group)
        ends = dict.fromkeys(_rate(rate, group[0].unit) for rate in (rates[0], rates[-1]))
        lines.append(f"Ceiling ({name}): {' to '.join(ends)}")
    for result in results:
        notes = list(result.notes)
        if (figures := result.figures) and figures.checked is False:
            notes.append("no peer has checked the result")
        if result.is_starved:
            notes.append(f"a thread waited for a core {result.starvation:.0%} of the time")
        if faster := result.beats_ceiling:
            notes.append(f"no share, as {' and '.join(faster)} beat the ceiling")
        lines += [f"{result.label}: {note}" for note in notes]
    return "\n" + "\n".join(f"- {line}" for line in lines)
