"""From a row to its result: check, then time."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import seqkern as sk
from seqkern.cli._bench.arrays import peer_backend
from seqkern.cli._bench.ceilings import fastest_product, product_type, streams
from seqkern.cli._bench.cpu_meter import CpuMeter, starvation_during
from seqkern.cli._bench.race import Meter, Runner, is_installed, race
from seqkern.cli._bench.results import Result
from seqkern.cli._problems import Inputs, Row

_SECOND_BUDGET = 3  # Times the first, for a row that was noisy.


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


class Bench:
    """Measures the rows of one back end, in about `budget` seconds each."""

    def __init__(self, backend: str, budget: float) -> None:
        self._budget = budget
        self._products: dict[str, tuple[Runner, int] | None] = {}
        self._meter: Meter
        self._wall_meter: Meter
        self._profiling_meter: Meter
        self._peer_backend = peer_backend(backend)
        if self._peer_backend == "cuda":
            from seqkern.cli._bench.cuda_meter import CudaMeter, CudaProfilingMeter, CudaWallMeter

            self._meter, self._wall_meter, self._profiling_meter = CudaMeter(), CudaWallMeter(), CudaProfilingMeter()
        else:
            self._meter = self._wall_meter = self._profiling_meter = CpuMeter()
        self._opencl_meter = None
        if backend == "opencl":
            from seqkern.cli._bench.opencl_meter import OpenClMeter

            self._opencl_meter = OpenClMeter()
        threads = sk.get_num_threads()
        if find_spec("torch"):
            import torch

            torch.set_num_threads(threads)

    def measure(self, row: Row) -> Result:
        """Return the row's result, which has no times if ours fails or agrees with none of the peers."""
        result = Result(row.operator, row.backend, row.case, row.shape, row.dtype, row.work, row.unit)
        meter = self._wall_meter if row.waits_for_gpu else self._meter
        input_sets = meter.input_sets(row.make_inputs)
        if self._opencl_meter:
            # Peers and ceilings count only on the same device.
            row = replace(row, backend="cuda") if self._peer_backend == "cuda" else replace(row, peers=(), bound=None)
            row = replace(row, ours=self._opencl_meter.on_device(row.ours))
        try:
            ours = Runner(row.ours, self._opencl_meter or meter, input_sets)
        except (RuntimeError, MemoryError) as error:
            result.notes.append(f"seqkern failed: {_first_line(error)}")
            return result
        peers = self._agreeing_peers(row, ours, meter, input_sets, result.notes)
        if peers is None:
            return result

        ceilings = self._ceilings(row, input_sets)
        for budget in (self._budget, _SECOND_BUDGET * self._budget):
            starvation = starvation_during(partial(race, [ours, *ceilings], peers, budget))
            result.starvation = starvation if result.backend == "cpu" else 0
            result.ours, result.peers = ours.timing, [peer.timing for peer in peers]
            if not (budget and (figures := result.figures) and figures.noisy):
                break
        rates = [(work / runner.timing.median, runner.timing.name) for runner, work in ceilings.items()]
        result.ceiling, result.ceiling_name = max(rates, default=(None, None))
        return result

    def _agreeing_peers(
        self, row: Row, ours: Runner, meter: Meter, input_sets: list[Inputs], notes: list[str]
    ) -> list[Runner] | None:
        """Return the peers whose results are ours, or None if some ran and all of those differ."""
        peers, yardsticks, any_differs = [], [], False
        for contender in filter(is_installed, row.peers):
            try:
                peer = Runner(contender, self._profiling_meter if contender.waits_for_gpu else meter, input_sets)
            except Exception as error:  # Each library has its own way to refuse a problem.
                notes.append(f"{contender.name} cannot run: {_first_line(error)}")
                continue
            if contender.is_yardstick:
                yardsticks.append(peer)
                continue
            peer.timing.difference = row.difference(ours.result, peer.result)
            # Each side may be a tolerance away from the truth.
            if peer.timing.difference <= 2 * row.tolerance:
                peers.append(peer)
            else:
                any_differs = True
                notes.append(f"{contender.name} differs from seqkern by {peer.timing.difference:.2g}")
        return None if any_differs and not peers else peers + yardsticks

    def _ceilings(self, row: Row, input_sets: list[Inputs]) -> dict[Runner, int]:
        """Return the row's ceilings with their work, if it has any. They join the race, as a machine's speed drifts."""
        if not row.bound:
            return {}
        if row.bound != "product":
            usable = filter(is_installed, streams(row.bound, row.work, row.backend))
            return {Runner(stream, self._meter, input_sets): row.work for stream in usable}
        dtype = product_type(row.backend, row.dtype)
        if dtype not in self._products:
            self._products[dtype] = fastest_product(self._meter, row.backend, dtype, 2 * self._budget)
        product = self._products[dtype]
        return dict([product]) if product else {}
