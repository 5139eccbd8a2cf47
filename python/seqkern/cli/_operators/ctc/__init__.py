"""CTC in `demo` and `bench`."""

from seqkern.cli._operators.ctc.demos import demos
from seqkern.cli._operators.ctc.rows import benchmarks

__all__ = ["benchmarks", "demos"]
