"""Time the rows of `seqkern bench` on two builds, which take turns, to see what a change has cost.

    pip install --no-deps --target old git+file://$PWD@main && pip install --no-deps --target new .
    python bench/compare_builds.py old new 'attention cuda train*' 'softmax cpu *'

A pattern is matched against a row's operator, back end, case, shape and type. A ratio is the old time over the new.
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

# These run in a build's own process, and use only what every release has.
_runner: Any = None


def use_build(folder: str) -> None:
    """Make `import seqkern` find this build."""
    sys.path.insert(0, folder)


@cache
def _rows() -> dict[str, Any]:
    from seqkern.cli._operators import OPERATORS

    rows = [row for operator in OPERATORS for row in operator.benchmarks()]
    return {" ".join((row.operator, row.backend, row.case, row.shape, row.dtype)): row for row in rows}


@cache
def _bench(backend: str) -> Any:
    from seqkern.cli._bench.measure import Bench

    return Bench(backend, 0)


def row_names() -> list[str]:
    """List the build's rows."""
    return list(_rows())


def prepare(name: str, seconds: float) -> None:
    """Get ready for turns of about this length at a row."""
    from seqkern.cli._bench.race import Runner

    global _runner
    _runner, row = None, _rows()[name]
    bench = _bench(row.backend)
    meter, opencl = bench._wall_meter if row.waits_for_gpu else bench._meter, bench._opencl_meter
    input_sets = meter.input_sets(row.make_inputs)
    _runner = Runner(opencl.on_device(row.ours) if opencl else row.ours, opencl or meter, input_sets)
    _runner.prepare(seconds)


def take_turn() -> float:
    """Return the seconds of one call."""
    _runner.take_turn()
    return float(_runner.timing.samples[-1])


def main() -> None:
    """Print each row's median ratio, with its quartiles."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", help="a folder that holds the package")
    parser.add_argument("new")
    parser.add_argument("patterns", nargs="+")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--turn", type=float, default=0.01, help="seconds")
    arguments = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    builds = [ProcessPoolExecutor(1, spawn, use_build, (folder,)) for folder in (arguments.old, arguments.new)]
    old_names, new_names = [future.result() for future in [build.submit(row_names) for build in builds]]
    for name in old_names:
        if name not in new_names or not any(fnmatchcase(name, pattern) for pattern in arguments.patterns):
            continue
        for future in [build.submit(prepare, name, arguments.turn) for build in builds]:
            future.result()
        times: tuple[list[float], list[float]] = [], []
        for number in range(arguments.rounds):
            for side in (0, 1) if number % 2 else (1, 0):
                times[side].append(builds[side].submit(take_turn).result())
        low, ratio, high = statistics.quantiles([old / new for old, new in zip(*times, strict=True)])
        old, new = (statistics.median(side) * 1e6 for side in times)
        print(f"{ratio:.3f} ({low:.2f} to {high:.2f}) {old:9.1f} {new:9.1f} us  {name}", flush=True)


if __name__ == "__main__":
    main()
