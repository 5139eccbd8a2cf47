"""The benchmark's rules, on contenders whose times are given and not measured."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from seqkern.cli._bench import cpu_meter, markdown, measure, race
from seqkern.cli._bench.estimates import median_interval
from seqkern.cli._bench.results import Result, Timing
from seqkern.cli._problems import Contender, Row


class GivenTimes:
    """A meter for calls that return their result and their time."""

    def input_sets(self, make_inputs):
        return [make_inputs()]

    def first_call(self, call):
        return call()[0], 0

    def sampler(self, calls, seconds):
        return lambda: (calls[0]()[1], None)


def contender(name, value, seconds):
    return Contender(name, lambda inputs: lambda: (np.array([value]), seconds))


def varying(name, times):
    """Its first call is the check, and the later ones take these times."""
    times = itertools.chain([1], times)
    return Contender(name, lambda inputs: lambda: (np.ones(1), next(times)))


def result_of(ours, *peers, ceiling=None):
    timings = [Timing(f"peer {number}", samples, difference=0) for number, samples in enumerate(peers)]
    return Result("op", "cpu", "case", "1", "f32", 1, "FLOP", Timing("seqkern", ours), timings, ceiling, "GEMM")


def refuse(inputs):
    raise RuntimeError("no such kernel")


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr(measure, "CpuMeter", GivenTimes)
    monkeypatch.setattr(cpu_meter, "_waits_for_a_core", dict)

    def run(ours, *peers, budget=0):
        row = Row("op", "cpu", "case", "1", "f32", 0, "FLOP", dict, ours, peers, 1e-3)
        return measure.Bench("cpu", budget).measure(row)

    return run


def test_the_ratio_is_against_the_fastest_peer_that_agrees(measured):
    peers = [
        contender("slow", 1, 100),
        contender("wrong", 2, 1),
        contender("best", 1.001, 6),
        Contender("picky", refuse),
    ]
    result = measured(contender("seqkern", 1, 2), *peers)
    assert (result.figures.peer, result.figures.ratio, result.figures.checked) == ("best", 3, True)
    assert {peer.name: len(peer.samples) for peer in result.peers} == {"slow": 1, "best": 6}
    assert result.notes == ["wrong differs from seqkern by 0.5", "picky cannot run: RuntimeError: no such kernel"]


def test_a_very_slow_row_gets_one_round(measured, monkeypatch):
    clock = itertools.count(step=40)
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert measured(contender("seqkern", 1, 2), contender("peer", 1, 8)).ours.samples == [2]


@pytest.mark.parametrize("ours", [contender("off", 1.01, 1), contender("nan", np.nan, 1), Contender("raises", refuse)])
def test_a_wrong_or_missing_result_gets_no_time(measured, ours):
    result = measured(ours, contender("peer", 1, 2))
    assert (result.ours, result.figures) == (None, None)
    assert "| failed " in markdown.row(result)
    assert result.notes


def test_the_contenders_take_turns_in_alternating_order(measured):
    clock = itertools.count(100)
    result = measured(varying("seqkern", clock), varying("peer", clock))
    assert result.ours.samples == [100, 103, 104, 107, 108, 111]


def test_a_drift_that_falls_on_both_leaves_the_ratio_steady():
    ours = [1, 5, 2, 9, 3, 7]
    figures = result_of(ours, [2 * seconds for seconds in ours]).figures
    assert (figures.ratio, figures.interval, figures.noisy) == (2, (2, 2), False)


def test_the_ratio_is_the_median_of_the_pairs_and_not_of_the_medians():
    assert result_of([1, 2, 4], [4, 1, 8]).figures.ratio == 2
    assert result_of([1, 2, 4], [3, 6, 2]).figures.ratio == 3


def test_a_peer_that_left_early_is_not_the_fastest_by_one_slow_round_of_ours():
    assert result_of([50, 1, 1], [10], [100, 2, 2]).figures.peer == "peer 1"


@pytest.mark.parametrize(("count", "interval"), [(5, None), (6, (1, 6)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))])
def test_the_interval_has_the_ranks_of_the_sign_test(count, interval):
    assert median_interval(range(count, 0, -1)) == interval


def test_the_interval_holds_the_median_of_a_skewed_distribution():
    intervals = map(median_interval, np.random.default_rng(0).exponential(size=(2000, 17)).tolist())
    assert 0.935 < np.mean([low <= math.log(2) <= high for low, high in intervals]) < 0.965


@pytest.mark.parametrize(
    ("peer", "outcome"),
    [
        ([2, 2, 2, 2, 2, 2.49], "ahead"),
        ([2, 2, 2, 2, 2, 2.51], "noisy"),
        ([2, 2, 2, 2, 2], "noisy"),
        ([0.99, 1.1, 1.1, 1.1, 1.1, 1.1], "level"),
        ([0.9] * 6, "behind"),
    ],
)
def test_a_wide_or_missing_interval_makes_a_row_noisy(peer, outcome):
    result = result_of([1] * len(peer), peer)
    assert ("noisy" in markdown.row(result)) == result.to_json()["noisy"] == (outcome == "noisy")
    assert markdown.summary([result]).strip() == f"- Rows: 1 {outcome}"


@pytest.mark.parametrize(("first_race", "seconds"), [([1, 1.1] * 3, 1.05), ([1, 3] * 3, 2.5)])
def test_only_a_noisy_row_is_measured_again(measured, first_race, seconds):
    ours = varying("seqkern", itertools.chain(first_race, itertools.repeat(2.5)))
    figures = measured(ours, contender("peer", 1, 2), budget=1e-9).figures
    assert (figures.seconds[0], figures.noisy) == (seconds, False)


def test_a_row_whose_threads_waited_for_cores_is_noisy_however_steady(measured, monkeypatch):
    waits = iter([{1: 500, 2: 3, 3: 900}, {1: 500.5, 2: 7}])
    monkeypatch.setattr(cpu_meter, "_waits_for_a_core", lambda: next(waits))
    monkeypatch.setattr(cpu_meter, "time", SimpleNamespace(perf_counter=iter([0, 10]).__next__))
    result = measured(contender("seqkern", 1, 1), contender("peer", 1, 2))
    assert (result.figures.interval, result.figures.noisy) == ((2, 2), True)
    assert "a thread waited for a core 40% of the time" in markdown.summary([result])


@pytest.mark.parametrize(("ours", "peer", "faster"), [(2, 4, None), (0.9, 4, "seqkern"), (2, 0.9, "peer 0")])
def test_a_ceiling_that_anyone_beats_gives_no_share(ours, peer, faster):
    result = result_of([ours] * 6, [peer] * 6, ceiling=1)
    assert result.figures.share == (None if faster else 0.5)
    assert (f"no share, as {faster} beat the ceiling" in markdown.summary([result])) == bool(faster)


def test_a_row_that_no_peer_has_checked_says_so(measured):
    yardstick = replace(contender("other problem", 7, 2), is_yardstick=True)
    for peers in ([], [yardstick]):
        assert "no peer has checked" in markdown.summary([measured(contender("seqkern", 1, 1), *peers)])
