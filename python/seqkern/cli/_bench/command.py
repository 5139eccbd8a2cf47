"""The arguments of `seqkern bench`, and its run from the chosen rows to the report."""

import argparse
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import seqkern as sk
from seqkern.cli._bench import choice, markdown
from seqkern.cli._bench.measure import Bench
from seqkern.cli._bench.race import has_module
from seqkern.cli._bench.results import Result
from seqkern.cli._bench.runs import Run, as_json, load
from seqkern.cli._info import describe_machine
from seqkern.cli._problems import Row

# These take seconds to import, and may fail to, so their distributions are asked for the version.
_DISTRIBUTIONS = {"flash_attn.cute": "flash-attn-4", "flashinfer": "flashinfer-python", "quack": "quack-kernels"}
_Source = tuple[dict[str, str], Iterable[Result]]  # A machine, and its results as they come.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    choice.add_arguments(parser)
    parser.add_argument("--budget", type=float, default=1, metavar="SECONDS", help="timing for each row (default: 1)")
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads of every library (default: seqkern's)")
    parser.add_argument("--json", metavar="FILE", help="also save every sample; '-' prints JSON in place of Markdown")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios, as .png, .svg or .pdf")
    parser.add_argument(
        "--load", nargs="+", type=Path, metavar="FILE", help="report what --json saved, and run nothing"
    )


def _check(arguments: argparse.Namespace) -> None:
    """Find what would otherwise fail only after minutes of timing."""
    if not 0 <= arguments.budget < math.inf:
        raise ValueError(f"bench: --budget is {arguments.budget}, expected 0 or more seconds")
    for option, path in (("json", arguments.json), ("chart", arguments.chart)):
        if path and not Path(path).parent.is_dir():
            raise ValueError(f"bench: --{option} is {path}, expected a file in a folder that exists")
    if arguments.chart and arguments.chart.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"bench: --chart is {arguments.chart}, expected a name that ends in .png, .svg or .pdf")
    if arguments.chart and not find_spec("matplotlib"):
        raise RuntimeError("bench: --chart needs matplotlib, which the package's `bench` extra installs")


def _measure(rows: list[Row], budget: float) -> Iterator[Result]:
    start = time.perf_counter()
    for backend, numbered in groupby(enumerate(rows, 1), lambda item: item[1].backend):
        bench = Bench(backend, budget)
        for number, row in numbered:
            print(f"[{number}/{len(rows)}, {time.perf_counter() - start:.1f} s] {row.label}", file=sys.stderr)
            yield bench.measure(row)


def _version(module: str) -> str:
    if not has_module(module):
        return "not installed"
    if module not in _DISTRIBUTIONS:
        return str(import_module(module).__version__)
    return next((found.version for found in metadata.distributions(name=_DISTRIBUTIONS[module])), "unknown")


def _measured_run(arguments: argparse.Namespace) -> _Source:
    rows = choice.runnable(choice.chosen_rows(arguments), bool(arguments.backend))
    # Pinned before PyTorch is imported, which changes OpenMP's default.
    sk.set_num_threads(sk.get_num_threads() if arguments.threads is None else arguments.threads)
    libraries = sorted({name for row in rows for peer in row.peers for name in peer.needs})
    versions = {_DISTRIBUTIONS.get(name, name): _version(name) for name in libraries}
    return describe_machine() | versions | {"budget": f"{arguments.budget:g} s"}, _measure(rows, arguments.budget)


def _saved_runs(arguments: argparse.Namespace) -> list[_Source]:
    runs = [run for path in arguments.load for run in load(path)]
    chosen = set(map(id, choice.filtered([result for run in runs for result in run.results], arguments)))
    sources = [(run.machine, [result for result in run.results if id(result) in chosen]) for run in runs]
    return [(machine, results) for machine, results in sources if results]


def _report(sources: Sequence[_Source], json_path: str | None) -> list[Run]:
    """Print and save each result as it comes, so that a run that is cut short loses nothing."""
    runs: list[Run] = []

    def show(text: str) -> None:
        if json_path != "-":
            print(text, flush=True)

    def save() -> None:
        if json_path and json_path != "-":
            Path(json_path).write_text(as_json(runs))

    for machine, incoming in sources:
        show("\n---\n\n" * bool(runs) + markdown.preamble(machine))
        results: list[Result] = []
        runs.append(Run(machine, results))
        for result in incoming:
            if not results or (results[-1].operator, results[-1].backend) != (result.operator, result.backend):
                show(markdown.heading(result))
            results.append(result)
            show(markdown.row(result))
            if isinstance(incoming, Iterator):  # It is still being measured.
                save()
        show(markdown.summary(results))
    save()
    if json_path == "-":
        print(as_json(runs))
    return runs


def run(arguments: argparse.Namespace) -> int:
    """Measure and report. The status is 1 if a row fails or is wrong; speed has no part in it."""
    _check(arguments)
    if arguments.list:
        for row in choice.chosen_rows(arguments):
            print(f"{row.label}: {'; '.join(peer.name for peer in row.peers) or 'alone'}")
        return 0

    runs = _report(_saved_runs(arguments) if arguments.load else [_measured_run(arguments)], arguments.json)
    if arguments.chart:
        from seqkern.cli._bench import chart

        chart.draw(runs, arguments.chart)
    return int(any(result.figures is None for run in runs for result in run.results))
