"""The work on a table. A step looks up some ids, and pushes their gradients through Adagrad."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bench.workloads import GRADIENT, Floats, Workload

Ids = NDArray[np.int64]

DIM = 64
LR = 1e-2
_EXPONENT = 1.05
_SCATTER = 2_654_435_761


@dataclass(frozen=True)
class RowWorkload(Workload):
    rows: int = 4_000_000
    batch: int = 16_384
    distinct_batches: int | None = None  # If set, that many are used over and over.
    #: NumPy's Zipf distribution has no end, and about half of its draws fall beyond the table.
    #: Those are wrapped around it, which spreads them evenly. Otherwise it stops at the last row.
    wrapped: bool = True

    def batches(self) -> list[Ids]:
        """One for each step. They have duplicates, and the popular ids are scattered."""
        random = np.random.default_rng(0)
        shape = (self.distinct_batches or self.steps, self.batch)
        if self.wrapped:
            ranks = random.zipf(_EXPONENT, shape) % self.rows
        else:
            mass = np.cumsum(np.arange(1, self.rows + 1) ** -_EXPONENT)
            ranks = np.searchsorted(mass, random.random(shape) * mass[-1])
        ids = ranks * _SCATTER % self.rows
        return [ids[step % len(ids)] for step in range(self.steps)]

    def run(
        self, lookup: Callable[[Ids], Floats], push: Callable[[Ids, Floats], object]
    ) -> list[float]:
        """Times the steps, on a table that has had none, and checks a batch of its rows."""
        batches = self.batches()
        gradient = np.resize(GRADIENT, DIM)
        grads = np.tile(gradient, (self.batch, 1))
        sample = np.unique(batches[-1])
        before = lookup(sample)
        upcoming = iter(batches)

        def step() -> None:
            ids = next(upcoming)
            lookup(ids)
            push(ids, grads)

        seconds = self.time(step)
        expected = before - LR * np.outer(_distances(sample, batches), np.sign(gradient))
        if not np.abs(lookup(sample) - expected).max() < LR / 20:
            raise RuntimeError(f"{self.name}: the rows are wrong")
        return seconds


def _distances(sample: Ids, batches: list[Ids]) -> NDArray[np.float64]:
    """How many learning rates Adagrad moves each row by, when all gradients are the same."""
    distances, sums = np.zeros((2, len(sample)))
    for ids in map(np.sort, batches):
        counts = np.searchsorted(ids, sample, "right") - np.searchsorted(ids, sample, "left")
        sums += counts**2
        distances += counts / np.sqrt(np.maximum(sums, 1))
    return np.asarray(distances)


ROWS = RowWorkload("rows", [], 64, 100, distinct_batches=64)
#: For disk against cpu. The warm-ups fill the cache, and no batch comes twice.
FRESH = (
    RowWorkload("zipf", [], 60, 60, rows=1_000_000, wrapped=False),
    RowWorkload("zipf-wrapped", [], 30, 60, rows=1_000_000),
)
