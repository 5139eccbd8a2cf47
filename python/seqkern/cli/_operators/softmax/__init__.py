"""Softmax in `demo` and `bench`."""

from seqkern.cli._operators.softmax.demos import demos
from seqkern.cli._operators.softmax.rows import benchmarks

__all__ = ["benchmarks", "demos"]
