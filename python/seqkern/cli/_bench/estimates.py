"""What a few samples say, whatever their distribution."""

import math
import statistics
from collections.abc import Sequence

_RISK = 0.05  # That an interval misses the true median.
FEWEST_SAMPLES = math.ceil(math.log2(2 / _RISK))
NOISY_ABOVE = 0.25  # An interval's width, as a share of the median.


def median_interval(samples: Sequence[float]) -> tuple[float, float] | None:
    """Return the narrowest pair of samples that holds the true median with 95% confidence, if there are enough.

    Each sample falls below the true median as a fair coin falls heads, which gives the risk of each pair.
    """
    count, ordered = len(samples), sorted(samples)
    interval, outcomes, ways = None, 0, 1
    for rank in range(count // 2):
        outcomes += ways  # Those with at most `rank` heads.
        if 2 * outcomes / 2**count > _RISK:
            break
        interval = ordered[rank], ordered[-1 - rank]
        ways = ways * (count - rank) // (rank + 1)
    return interval


def spread(samples: Sequence[float]) -> float | None:
    """Return the interquartile range, as a share of the median."""
    if len(samples) < 2:
        return None
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / median
