"""The work on a table. A step looks up some ids, and pushes their gradients through Adagrad."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bench.workloads import GRADIENT, Floats, Result, Workload, seconds_of

Ids = NDArray[np.int64]

DIM = 64
LR = 1e-2
EXPONENT = 1.05
_SCATTER = 2_654_435_761


@dataclass(frozen=True)
class RowWorkload(Workload):
    rows: int = 4_000_000
    batch: int = 16_384
    distinct_batches: int = 64  # They are used over and over.
    #: NumPy's Zipf distribution has no end, and about half of its draws fall beyond the table.
    #: Those are wrapped around it, which spreads them evenly. Otherwise it stops at the last row.
    wrapped: bool = True
    rowwise: bool = False  # Adagrad keeps one sum for a row, and not one for each element.

    def batches(self) -> list[Ids]:
        """They have duplicates, and the popular ids are scattered."""
        random = np.random.default_rng(0)
        shape = (self.distinct_batches, self.batch)
        if self.wrapped:
            ranks = random.zipf(EXPONENT, shape) % self.rows
        else:
            mass = np.cumsum(np.arange(1, self.rows + 1) ** -EXPONENT)
            ranks = np.searchsorted(mass, random.random(shape) * mass[-1])
        return list(ranks * _SCATTER % self.rows)

    def round_trips(self) -> list[tuple[int, int]]:
        ids, rows = 8 * self.batch, 4 * DIM * self.batch
        return [(ids, rows), (ids + rows, 1)]


class RowJob:
    """Trains a table that has had no step, through a contestant's two calls."""

    def __init__(
        self,
        workload: RowWorkload,
        lookup: Callable[[Ids], Floats],
        push: Callable[[Ids, Floats], object],
    ) -> None:
        self.steps = 0
        self._workload = workload
        self._lookup, self._push = lookup, push
        self._batches = workload.batches()
        self._grads = np.tile(np.resize(GRADIENT, DIM), (workload.batch, 1))
        self._sample = np.unique(self._batches[0])
        self._before = lookup(self._sample)

    def take_steps(self, count: int) -> list[float]:
        """The seconds that each takes."""
        return [seconds_of(self._step) for _ in range(count)]

    def measure(self, system: str, server_pid: int | None = None) -> Result:
        """Takes the workload's timed steps. The caller takes the warm-ups, and checks."""
        before = time.process_time()
        seconds = self.take_steps(self._workload.repeats)
        cpu_ms = 1e3 * (time.process_time() - before) / len(seconds)
        result = Result.of_timed(system, self._workload.name, seconds, server_pid)
        return dataclasses.replace(result, worker_cpu_ms=cpu_ms)

    def run(self, system: str, server_pid: int | None = None) -> Result:
        """Warms up, measures and checks."""
        self.take_steps(self._workload.warmups)
        result = self.measure(system, server_pid)
        self.check()
        return result

    def check(self) -> None:
        """Raises unless a batch of rows is where the steps so far should have left it."""
        gradient = self._grads[0]
        size = np.sqrt(np.mean(gradient**2)) if self._workload.rowwise else np.abs(gradient)
        expected = self._before - LR * np.outer(self._distances(), gradient / size)
        if not np.abs(self._lookup(self._sample) - expected).max() < LR / 20:
            raise RuntimeError(f"{self._workload.name}: the rows are wrong")

    def _step(self) -> None:
        ids = self._batches[self.steps % len(self._batches)]
        self._lookup(ids)
        self._push(ids, self._grads)
        self.steps += 1

    def _distances(self) -> NDArray[np.float64]:
        """How many learning rates Adagrad has moved each row by, as all gradients are the same."""
        counts = [
            np.searchsorted(ids, self._sample, "right") - np.searchsorted(ids, self._sample, "left")
            for ids in map(np.sort, self._batches[: self.steps])
        ]
        distances, sums = np.zeros((2, len(self._sample)))
        for step in range(self.steps):
            sums += counts[step % len(counts)] ** 2
            distances += counts[step % len(counts)] / np.sqrt(np.maximum(sums, 1))
        return np.asarray(distances)


ROWS = RowWorkload("rows", [], 64, 100)
ROWWISE = dataclasses.replace(ROWS, name="rows, row-wise", rowwise=True)
