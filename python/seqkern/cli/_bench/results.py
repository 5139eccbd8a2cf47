"""What was measured, and what follows from it. The JSON report holds these fields."""

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from seqkern.cli._bench.estimates import NOISY_ABOVE, median_interval, spread

_MAIN_FIGURES = ("ratio", "interval", "noisy", "share")
# Steady load from other processes leaves the interval narrow, but slows one library's threads more than another's.
_STARVED_ABOVE = 0.1


@dataclass
class Timing:
    """One contender's seconds for a call, in each round. On a GPU they are kernel time, beside `call_samples`."""

    name: str
    samples: list[float] = field(default_factory=list)
    call_samples: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    difference: float | None = None  # Of a peer's result from ours, relative to its largest element.

    @property
    def median(self) -> float:
        """The time that counts."""
        return statistics.median(self.samples)

    def ratios_to(self, other: "Timing") -> list[float]:
        """Return this time over the other's, in each round that both ran."""
        return [mine / theirs for mine, theirs in zip(self.samples, other.samples, strict=False)]


@dataclass(frozen=True)
class Figures:
    """What the report says of a row. A list holds our figure and then the fastest peer's."""

    seconds: list[float]
    noisy: bool
    checked: bool | None = None  # Whether a peer has given the same result, if that is known.
    peer: str | None = None
    ratio: float | None = None
    interval: tuple[float, float] | None = None  # Of the ratio, or of our time if there is no peer.
    spread: float | None = None  # Of our times.
    quartiles: tuple[float, float] | None = None  # Of the ratio, in a summary.
    share: float | None = None  # Of the ceiling.
    peak_mib: list[float] = field(default_factory=list)
    whole_seconds: list[float] = field(default_factory=list)


@dataclass
class Result:
    """A row of the report. It has no `figures` if we failed or were wrong, and then `notes` say how.

    One whose samples were not kept has a `summary` in their place.
    """

    operator: str
    backend: str
    case: str
    shape: str
    dtype: str
    work: int = 0
    unit: str = ""
    ours: Timing | None = None
    peers: list[Timing] = field(default_factory=list)
    ceiling: float | None = None  # In units a second.
    ceiling_name: str | None = None
    notes: list[str] = field(default_factory=list)
    starvation: float = 0  # The share of the time in which a thread had to wait for a core.
    summary: Figures | None = None
    other: dict[str, Any] = field(default_factory=dict)  # What else a loaded row held, to be saved again.

    @property
    def label(self) -> str:
        """The same words as its row's."""
        return f"{self.backend} {self.operator} {self.case} {self.shape} {self.dtype}"

    @property
    def is_starved(self) -> bool:
        """Whether other work has taken so much of the cores that the times do not count."""
        return self.starvation > _STARVED_ABOVE

    @property
    def beats_ceiling(self) -> list[str]:
        """The contenders that were faster than the ceiling, which is then none."""
        timings = [self.ours, *self.peers] if self.ours else []
        return [timing.name for timing in timings if self.ceiling and self.work / timing.median > self.ceiling]

    @property
    def figures(self) -> Figures | None:
        """The figures against the fastest of the peers that stayed to the last round."""
        ours = self.ours
        if ours is None:
            return self.summary
        peer = min(self.peers, key=lambda x: (-len(x.samples), statistics.median(x.ratios_to(ours))), default=None)
        pair = [ours, peer] if peer else [ours]
        samples = peer.ratios_to(ours) if peer else ours.samples
        median, interval = statistics.median(samples), median_interval(samples)
        return Figures(
            seconds=[timing.median for timing in pair],
            noisy=self.is_starved or interval is None or interval[1] - interval[0] > NOISY_ABOVE * median,
            checked=any(other.difference is not None for other in self.peers),
            peer=peer.name if peer else None,
            ratio=median if peer else None,
            interval=interval,
            spread=spread(ours.samples),
            share=self.work / ours.median / self.ceiling if self.ceiling and not self.beats_ceiling else None,
            peak_mib=[timing.peak_bytes / 2**20 for timing in pair if timing.peak_bytes is not None],
            whole_seconds=[statistics.median(timing.call_samples) for timing in pair if timing.call_samples],
        )

    def to_json(self) -> dict[str, Any]:
        """Return the fields, and the main figures that follow from them."""
        values, figures = asdict(self), self.figures
        del values["other"]
        return values | self.other | {name: getattr(figures, name, None) for name in _MAIN_FIGURES}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Undo `to_json`. The figures are worked out again wherever there are samples."""
        values = {name: saved[name] for name in cls.__dataclass_fields__ if name in saved}
        for name, kind in (("ours", Timing), ("summary", Figures)):
            values[name] = values.get(name) and kind(**values[name])
        values["peers"] = [Timing(**peer) for peer in values.get("peers", ())]
        return cls(**values, other={name: saved[name] for name in saved if name not in (*values, *_MAIN_FIGURES)})
