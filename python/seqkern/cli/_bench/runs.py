"""Saved runs. A file holds one run, or a list of them, each with its machine."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seqkern.cli._bench.results import Result


@dataclass(frozen=True)
class Run:
    """The rows that were measured on one machine."""

    machine: dict[str, str]
    results: list[Result]


def as_json(runs: Sequence[Run]) -> str:
    """Return the text of a file, with a line for each row so that two versions of it can be compared."""
    texts = []
    for run in runs:
        rows = ",\n".join(json.dumps(result.to_json()) for result in run.results)
        texts.append(f'{{"machine": {json.dumps(run.machine)}, "rows": [\n{rows}\n]}}')
    return texts[0] if len(texts) == 1 else "[" + ",\n".join(texts) + "]"


def load(path: Path) -> list[Run]:
    """Return the runs of a file."""
    try:
        saved = json.loads(path.read_bytes())
        runs = saved if isinstance(saved, list) else [saved]
        loaded = [Run(dict(run["machine"]), [Result.from_json(row) for row in run["rows"]]) for run in runs]
        as_json(loaded)  # Damaged samples show now, and not halfway through the report.
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"bench: {path} is not a report that --json saved ({error!r})") from error
    return loaded
