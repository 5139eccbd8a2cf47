"""The linear cross-entropy in `demo` and `bench`."""

from seqkern.cli._operators.linear_cross_entropy.demos import demos
from seqkern.cli._operators.linear_cross_entropy.rows import benchmarks

__all__ = ["benchmarks", "demos"]
