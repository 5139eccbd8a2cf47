"""`seqkern demo`: each operator on each back end, checked against NumPy."""

import argparse
import timeit
from functools import partial

import seqkern as sk
from seqkern.cli._accuracy import relative_error
from seqkern.cli._info import print_missing_backends
from seqkern.cli._operators import OPERATORS
from seqkern.cli._text import duration

_LINE = "{:<31}{:<42}{:<6}{:<10}{:>9}{:>10}{:>10}  {}"


def run(_: argparse.Namespace) -> int:
    """Print a line for each problem and back end. The status is 1 if any result is outside its bound."""
    print(_LINE.format("operator", "problem", "type", "back end", "time", "error", "bound", "").rstrip())
    failures = 0
    for demo in (demo for operator in OPERATORS for demo in operator.demos()):
        for backend in sk.backends():
            call = partial(demo.call, backend=backend)
            error = relative_error(call(), demo.expected)
            seconds = min(timeit.repeat(call, number=1, repeat=5))
            right = error <= demo.tolerance
            failures += not right
            figures = (duration(seconds), f"{error:.1e}", f"{demo.tolerance:.1e}", "ok" if right else "WRONG")
            print(_LINE.format(demo.operator, demo.problem, demo.dtype, backend, *figures), flush=True)
    print(f"\n{failures} results differ from" if failures else "\nAll results agree with", "NumPy in float64.")
    if sk.backends() != ["cpu"]:
        print("The arrays are on the host, so a device's times include the copies there and back.")
    print_missing_backends()
    return int(failures > 0)
