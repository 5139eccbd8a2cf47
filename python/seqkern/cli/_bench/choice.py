"""Which rows and peers `seqkern bench` takes."""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import TypeVar

import seqkern as sk
from seqkern.cli._bench.race import is_installed
from seqkern.cli._bench.results import Result
from seqkern.cli._operators import OPERATORS
from seqkern.cli._problems import Row

_FILTERS = ("operator", "backend", "case", "shape", "dtype")
_Line = TypeVar("_Line", Row, Result)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that choose."""
    choice = parser.add_argument_group("choice of rows", "Each filter takes names or patterns such as 'train*'.")
    for name in _FILTERS:
        choice.add_argument(f"--{name}", nargs="+", metavar="NAME", help=f"only the rows with such a {name}")
    choice.add_argument("--peer", nargs="+", metavar="NAME", help="only these peers (default: all that are installed)")
    choice.add_argument("--no-extras", action="store_true", help="leave out odd shapes, and those of real models")
    choice.add_argument("--list", action="store_true", help="name the rows and their peers, and run nothing")


def _select(option: str, patterns: list[str] | None, names: Iterable[str]) -> list[str]:
    known = list(dict.fromkeys(names))
    chosen = []
    for pattern in patterns or ["*"]:
        matches = [name for name in known if fnmatchcase(name.lower(), pattern.lower())]
        if not matches:
            raise ValueError(f"bench: --{option} is {pattern!r}, expected one of {', '.join(map(repr, known))}")
        chosen += matches
    return chosen


def filtered(lines: list[_Line], arguments: argparse.Namespace) -> list[_Line]:
    """Return the rows, or the saved results, that pass every filter."""
    for option in _FILTERS:
        if patterns := getattr(arguments, option):
            chosen = _select(option, patterns, (getattr(line, option) for line in lines))
            lines = [line for line in lines if getattr(line, option) in chosen]
    return lines


def chosen_rows(arguments: argparse.Namespace) -> list[Row]:
    """Return the rows that the arguments ask for, each with the chosen peers only."""
    rows = [row for operator in OPERATORS for row in operator.benchmarks()]
    peers = _select("peer", arguments.peer, (peer.name for row in rows for peer in row.peers))
    rows = filtered([row for row in rows if not (row.is_extra and arguments.no_extras)], arguments)
    return [replace(row, peers=[peer for peer in row.peers if peer.name in peers]) for row in rows]


def runnable(rows: list[Row], backends_are_named: bool) -> list[Row]:
    """Return the rows that this machine can run. Lacking a back end that was asked for is an error."""
    missing = ", ".join(sorted({row.backend for row in rows} - set(sk.backends())))
    usable = [row for row in rows if row.backend in sk.backends() and is_installed(row.ours)]
    if any(row.backend == "opencl" for row in usable):
        if backends_are_named and not find_spec("pyopencl"):
            raise RuntimeError("bench: the OpenCL rows need pyopencl, which the package's `bench` extra installs")
        # Their sizes are meant for a GPU, so another device runs them only when asked to.
        if not backends_are_named and not (
            find_spec("pyopencl") and sk.opencl_devices()[sk.get_opencl_device()].is_gpu
        ):
            usable = [row for row in usable if row.backend != "opencl"]
    if missing and (backends_are_named or not usable):
        raise RuntimeError(f"bench: the back end {missing} is missing; this machine has {', '.join(sk.backends())}")
    if not usable:
        raise RuntimeError("bench: these rows need PyTorch or transformers, which the package's `bench` extra installs")
    return usable
