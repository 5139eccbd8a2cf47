"""Contenders that take turns on one problem, so that a machine's drift falls on all alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Protocol

from seqkern.cli._bench.estimates import FEWEST_SAMPLES
from seqkern.cli._bench.results import Timing
from seqkern.cli._problems import Call, Contender, Inputs

_ROUNDS_PER_SECOND = 7  # Of the budget, so that a larger one steadies the slow rows too.
_PLANNED_ROUNDS = 12
_PATIENCE = 60  # Seconds, or budgets if that is more, after which no round starts even if there were few.
_LONGEST_TURN = 0.03  # Seconds. More time goes into more rounds.


class Meter(Protocol):
    """A back end's way to measure."""

    def input_sets(self, make_inputs: Callable[[], Inputs]) -> list[Inputs]:
        """Return the inputs to rotate through."""

    def first_call(self, call: Call) -> tuple[Any, int | None]:
        """Return a call's result and its peak of extra memory."""

    def sampler(self, calls: Sequence[Call], seconds: float) -> Callable[[], tuple[float, float | None]]:
        """Return a function that gives the time of a call and, where that is kernel time, its whole time."""


def has_module(name: str) -> bool:
    """Tell whether a module is installed. For a dotted name, that imports its package."""
    try:
        return find_spec(name) is not None
    except ImportError:
        return False


def is_installed(contender: Contender) -> bool:
    """Tell whether a contender has the modules that it needs."""
    return all(map(has_module, contender.needs))


class Runner:
    """A contender that is bound to its inputs and has run once, giving `result`."""

    def __init__(self, contender: Contender, meter: Meter, input_sets: Sequence[Inputs]) -> None:
        self._settings = contender.settings
        self._meter = meter
        with self._settings():
            self._calls = [contender.bind(inputs) for inputs in input_sets]
            self.result, peak = meter.first_call(self._calls[0])
        self.timing = Timing(contender.name, peak_bytes=peak)

    def prepare(self, seconds: float) -> None:
        """Get ready for turns of about this length, and forget those of an earlier race."""
        self.timing = replace(self.timing, samples=[], call_samples=[])
        with self._settings():
            self._sample = self._meter.sampler(self._calls, seconds)

    def take_turn(self) -> None:
        """Add a sample to `timing`."""
        with self._settings():
            seconds, whole_seconds = self._sample()
        self.timing.samples.append(seconds)
        if whole_seconds is not None:
            self.timing.call_samples.append(whole_seconds)


def race(regulars: Sequence[Runner], rivals: Sequence[Runner], budget: float) -> None:
    """Time all for about `budget` seconds. Only the fastest rival matters, so one that is far behind leaves early."""
    for runner in (*regulars, *rivals):
        runner.prepare(min(budget / _PLANNED_ROUNDS / (len(regulars) + len(rivals)), _LONGEST_TURN))
    start = time.perf_counter()
    rounds, fewest = 0, max(FEWEST_SAMPLES, min(_ROUNDS_PER_SECOND * budget, _PLANNED_ROUNDS))
    while time.perf_counter() - start < (_PATIENCE * max(budget, 1) if rounds < fewest else budget):
        order = [*regulars, *rivals]
        for runner in order[::-1] if rounds % 2 else order:
            runner.take_turn()
        rounds += 1
        # The margin is wide at first, so that one unlucky sample cannot remove the true best.
        limit = min((rival.timing.median for rival in rivals), default=0) * (1.25 + 2 / rounds)
        rivals = [rival for rival in rivals if min(rival.timing.samples) <= limit]
