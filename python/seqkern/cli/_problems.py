"""What an operator's module hands to `demo` and to `bench`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from seqkern.cli._accuracy import relative_error

Inputs = dict[str, Any]
Call = Callable[[], Any]  # Returns an array, or a tuple of them.
# A large matrix product, or a stream through memory: one array read, one copied, or two added into a third.
Bound = Literal["product", "read", "copy", "add"]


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
class Row:
    """A line of the benchmark table. An extra is an odd shape, or one of a real model, there to show cliffs.

    `work` counts `unit`s in one call, and `bound` names what no kernel does that work faster than, if anything does.
    A row that measures only overhead, or a whole model, has neither. One whose calls wait for the GPU, and so cannot
    be captured in a graph, is timed by the wall clock.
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
    bound: Bound | None = None
    is_extra: bool = False
    waits_for_gpu: bool = False
    difference: Callable[[Any, Any], float] = relative_error  # Of our result from a peer's.

    @property
    def label(self) -> str:
        """The words that tell this row from all others."""
        return f"{self.backend} {self.operator} {self.case} {self.shape} {self.dtype}"
