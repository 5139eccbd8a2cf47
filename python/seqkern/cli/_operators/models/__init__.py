"""Whole models of transformers in `bench`, patched and on PyTorch's own attention."""

from collections.abc import Iterator

from seqkern.cli._operators.models.rows import benchmarks
from seqkern.cli._problems import Demo

__all__ = ["benchmarks", "demos"]


def demos() -> Iterator[Demo]:
    """Yield nothing, since `demo` runs without PyTorch."""
    return iter(())
