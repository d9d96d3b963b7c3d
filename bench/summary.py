"""One figure for each system and workload, from the results of all rounds."""

import collections
import math
import statistics
from collections.abc import Iterable

from bench.systems import PEERS
from bench.workloads import Result


class Summary:
    """A figure that was not measured is NaN."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._runs: dict[tuple[str, str], list[Result]] = {}
        for result in results:
            self._runs.setdefault((result.system, result.workload), []).append(result)

    def measured(self) -> list[tuple[str, str]]:
        """Each system and workload."""
        return list(self._runs)

    def ms(self, system: str, workload: str, field: str = "ms") -> float:
        """A peer's best round, and anything else's median round: noise must not flatter us."""
        if system in PEERS or system in ("torch-fused", "fbgemm"):
            return min(self._values(field, system, workload), default=math.nan)
        return self.median(field, system, workload)

    def counts(self, system: str, workload: str) -> dict[str, float]:
        """The median of each of the results' `counts`. Any other label gives NaN."""
        runs = self._runs.get((system, workload), [])
        labels = runs[0].counts if runs else {}
        medians = {label: statistics.median(run.counts[label] for run in runs) for label in labels}
        return collections.defaultdict(lambda: math.nan, medians)

    def median(self, field: str, system: str, workload: str) -> float:
        values = self._values(field, system, workload)
        return statistics.median(values) if values else math.nan

    def speedup(self, system: str, workload: str) -> float:
        """The fastest peer's time over the system's. On one host, a peer may use TCP too."""
        peers = [peer for peer in PEERS if "/local" in system or peer.endswith("/tcp")]
        times = [self.ms(peer, workload) for peer in peers if (peer, workload) in self._runs]
        return min(times, default=math.nan) / self.ms(system, workload)

    def _values(self, field: str, system: str, workload: str) -> list[float]:
        values = (getattr(run, field) for run in self._runs.get((system, workload), ()))
        return [value for value in values if value is not None]
