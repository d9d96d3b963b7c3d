"""A table of ten times the server's memory trains with flat memory and disk, to the right bits."""

import collections
import time

import numpy as np

import stepwell
from bench.servers import disk_bytes
from tests.soak import usage
from tests.soak.clients import connect
from tests.soak.reference import MOMENTUM
from tests.soak.steady import peaks_by_third
from tests.soak.usage import MIB

MODEL, TABLE = "large", "rows"
#: Every row and every gradient is a multiple of this. Powers of two change no rounding, so the
#: reference needs only one float for a row's values, and one for its momenta.
PATTERN = np.array([sign * 2.0**power for power in range(-8, 8) for sign in (1, -1)], "f")
ROW_BYTES = 2 * PATTERN.nbytes  # With the momenta.
BATCH = 4096
LOAD_ROWS = 20_000
#: It is odd, so multiplying by it scatters places over all 64 bits, and can be undone.
SCATTER = 0x9E3779B97F4A7C15
#: A checkpoint holds on to files. By default the first would come in the last third of the run, and
#: they would go on gathering for a day. This way every third has as many as the server will keep.
CHECKPOINTS = {"checkpoint_every": "3m", "keep_checkpoints": 1}
#: How to take each measure, and how far its peak may rise after the first third of the run, as a
#: share of the table's size. Compactions make the disk's use rise and fall by more than that.
MEASURES = {
    "memory": (usage.memory, 0.01),
    "disk": (usage.disk, 0.2),
    "disk less the journal": (lambda server: disk_bytes(server.data_dir, but="logs"), 0.2),
}


def ids_at(places):
    return (places.astype(np.uint64) * np.uint64(SCATTER)).view(np.int64)


def places_of(ids):
    return (ids.view(np.uint64) * np.uint64(pow(SCATTER, -1, 2**64))).view(np.int64)


class Job:
    """Trains the table on the server and in a reference."""

    def __init__(self, model, rows, seed):
        self._model = model
        self._dice = np.random.default_rng(seed)
        self._values = self._dice.standard_normal(rows, "f")
        self._momenta = np.zeros(rows, "f")

    def load(self):
        for start in range(0, len(self._values), LOAD_ROWS):
            places = np.arange(start, min(start + LOAD_ROWS, len(self._values)))
            self._model.load_rows(TABLE, ids_at(places), np.outer(self._values[places], PATTERN))

    def step(self):
        """About half of its ids are popular ones, and the rest fall evenly on the whole table."""
        places = self._dice.zipf(1.05, BATCH) % len(self._values)
        self._check(self._model.lookup(TABLE, ids_at(places)), self._values[places])

        grads = self._dice.integers(1, 50, BATCH) * self._dice.choice([-1, 1], BATCH)
        self._model.step(
            {TABLE: stepwell.Rows(ids_at(places), np.outer(grads.astype("f"), PATTERN))}
        )
        places, inverse = np.unique(places, return_inverse=True)
        total = np.bincount(inverse, grads).astype("f")
        self._momenta[places] = MOMENTUM * self._momenta[places] + total
        self._values[places] -= self._momenta[places]

    def check_all(self):
        """Compares every row's values, and the momenta of a sample. Returns how many rows came."""
        seen, count = np.zeros(len(self._values), bool), 0
        for batch in self._model.scan(TABLE):
            places = places_of(batch.ids)
            self._check(batch.values, self._values[places])
            seen[places] = True
            count += len(places)
        assert seen.all() and count == len(seen), (
            f"{count} rows came, {seen.sum()} of them distinct"
        )
        for places in np.arange(BATCH), *self._dice.integers(len(seen), size=(10, BATCH)):
            records = self._model.get_rows(TABLE, ids_at(places))
            self._check(records.state["momentum_buffer"], self._momenta[places])
        return count

    def _check(self, rows, multiples):
        step = self._model.global_step
        assert np.array_equal(rows, np.outer(multiples, PATTERN)), f"rows are wrong at step {step}"


def run(folder, seed, short):
    """The short form has a table of about its memory limit, and checks only the results."""
    rows, seconds, spell = (500_000, 3, 0.1) if short else (20_000_000, 30 * 60, 1)
    size = rows * ROW_BYTES
    limit = max(128, size // 10 // MIB)
    table = stepwell.Table(len(PATTERN), stepwell.SGD(lr=1, momentum=MOMENTUM), device="disk")
    samples = collections.defaultdict(list)
    with (
        stepwell.serve(folder / "data", memory_limit=f"{limit}MiB", **CHECKPOINTS) as server,
        connect(server.address).open(MODEL, tables={TABLE: table}) as model,
    ):
        job, began = Job(model, rows, seed), time.monotonic()
        job.load()
        loaded = time.monotonic()
        while len(samples["memory"]) < 3 or time.monotonic() < loaded + seconds:
            next_sample = time.monotonic() + spell
            while time.monotonic() < next_sample:
                job.step()
            for name, (measure, _) in MEASURES.items():
                samples[name].append(measure(server) // MIB)
        peaks = {name: peaks_by_third(values) for name, values in samples.items()}
        for name, values in peaks.items():  # Now, so that a failure does not lose them.
            print(f"large_table: peak MiB of {name}, by third: {values}", flush=True)
        checked, steps = job.check_all(), model.global_step
        peak = usage.peak_memory(server) // MIB

    assert peak < limit, f"the server's memory reached {peak} MiB, with a limit of {limit}"
    for name, (first, *later) in peaks.items():
        assert short or max(later) <= first + MEASURES[name][1] * size / MIB, f"{name} grew"
    return {
        "table MiB": size // MIB,
        "memory limit MiB": limit,
        "peak memory MiB, with loading and checking": peak,
        "seconds to load": round(loaded - began),
        f"steps of {BATCH} ids": steps,
        "rows checked at the end": checked,
    }
