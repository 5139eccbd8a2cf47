"""What the scripts share that time one of our calls beside another."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from seqkern.cli._accuracy import relative_error
from seqkern.cli._bench.measure import Bench
from seqkern.cli._bench.race import Runner, race
from seqkern.cli._problems import Call, Contender, Inputs

Bind = Callable[[Inputs], Call]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that `Comparison` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="cpu", choices=("cpu", "cuda", "opencl"))
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--budget", type=float, default=1.5, help="seconds for a row")
    return parser


def runner_on(bench: Bench, contender: Contender, input_sets: Sequence[Inputs]) -> Runner:
    """Bind a contender to tensors, or to copies of them on the bench's OpenCL device."""
    if not bench._opencl_meter:
        return Runner(contender, bench._meter, input_sets)
    arrays = [{name: x if x.is_cuda else x.numpy() for name, x in inputs.items()} for inputs in input_sets]
    return Runner(bench._opencl_meter.on_device(contender), bench._opencl_meter, arrays)


class Comparison:
    """Prints a Markdown table, with these columns before the measured ones."""

    def __init__(self, arguments: argparse.Namespace, *columns: str) -> None:
        self._bench = Bench(arguments.backend, 0)
        self._budget = arguments.budget
        self.kind: dict[str, Any] = {"device": self._bench._peer_backend, "dtype": getattr(torch, arguments.dtype)}
        print(f"| {' | '.join(columns)} | Time | Ratio | Quartiles |\n" + "| --- " * (len(columns) + 3) + "|")

    def add(
        self, cells: str, make: Callable[[], Inputs], bind: Bind, bind_yardstick: Bind, *, agree: bool, work: float = 1
    ) -> None:
        """Print a row. `agree` says that the results must, and the ratio is multiplied by `work`."""
        input_sets = self._bench._meter.input_sets(make)
        # The meter counts all arrays against a GPU's cache, of which a call may read as little as a third.
        input_sets += [make() for _ in range(2 * len(input_sets) if self.kind["device"] == "cuda" else 0)]
        own, yardstick = (runner_on(self._bench, Contender("seqkern", b), input_sets) for b in (bind, bind_yardstick))
        assert not agree or relative_error(own.result, yardstick.result) < 1.6e-2
        race([own, yardstick], [], self._budget)
        turns = zip(yardstick.timing.samples, own.timing.samples, strict=True)
        low, ratio, high = statistics.quantiles(work * theirs / ours for theirs, ours in turns)
        print(f"| {cells} | {1e3 * own.timing.median:.3g} ms | {ratio:.2f} | {low:.2f} to {high:.2f} |", flush=True)
