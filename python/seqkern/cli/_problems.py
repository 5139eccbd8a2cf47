"""What an operator's module hands to `demo` and to `bench`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from seqkern.cli._accuracy import relative_error

Inputs = dict[str, Any]
Call = Callable[[], Any]  # Returns an array, or a tuple of them.


@dataclass(frozen=True)
class Demo:
    """A built-in problem with its float64 answer. `call` takes `backend=`."""

    operator: str
    problem: str
    dtype: str
    call: Callable[..., Any]
    expected: Any
    tolerance: float


@dataclass(frozen=True)
class Contender:
    """One library's way to compute a row.

    `bind` does all that a user would do once, and returns what is timed. `settings` is entered outside the timing.
    A contender is left out where one of the modules that it `needs` is not installed. One that `waits_for_gpu`
    cannot be captured in a graph, and a profiler finds its kernel time. A yardstick does as much work on another
    problem, so its result is not compared.
    """

    name: str
    bind: Callable[[Inputs], Call]
    needs: tuple[str, ...] = ()
    settings: Callable[[], AbstractContextManager[Any]] = nullcontext
    waits_for_gpu: bool = False
    is_yardstick: bool = False


@dataclass(frozen=True)
class Goal:
    """The least ratio of the fastest peer's time to ours, and the least share of the ceiling."""

    ratio: float
    share: float = 0


@dataclass(frozen=True)
class Row:
    """A line of the benchmark table. One without goals is an extra, there to show cliffs.

    `work` counts `unit`s in one call, which also names the ceiling: a matrix product for FLOP, a copy for B. A row
    that measures only overhead, or a whole model, has no work. One whose calls wait for the GPU, and so cannot be
    captured in a graph, is timed by the wall clock.
    """

    operator: str
    backend: str
    case: str
    shape: str
    dtype: str
    work: int
    unit: Literal["FLOP", "B"]
    make_inputs: Callable[[], Inputs]
    ours: Contender
    peers: Sequence[Contender]
    tolerance: float
    floor: Goal | None = None
    target: Goal | None = None
    waits_for_gpu: bool = False
    difference: Callable[[Any, Any], float] = relative_error  # Of our result from a peer's.

    @property
    def label(self) -> str:
        """The words that tell this row from all others."""
        return f"{self.backend} {self.operator} {self.case} {self.shape} {self.dtype}"
