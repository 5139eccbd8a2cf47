"""Matmul in `demo` and `bench`."""

from seqkern.cli._operators.matmul.demos import demos
from seqkern.cli._operators.matmul.rows import benchmarks

__all__ = ["benchmarks", "demos"]
