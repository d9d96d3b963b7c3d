"""A table on disk beside the same in memory, through compactions: its rate, and its files."""

import dataclasses
import time
from collections.abc import Iterator
from typing import NamedTuple

import stepwell
from bench.row_workloads import RowJob, RowWorkload
from bench.servers import disk_bytes, metric, running_server
from bench.tables import Device, job_of, open_table, store_every_row, table_bytes
from bench.workers import MODEL
from bench.workloads import Result

#: A batch comes again only when the cache has long since forgotten it.
ZIPF = RowWorkload("zipf", [], 0, 0, rows=1_000_000, distinct_batches=512, wrapped=False)
WRAPPED = dataclasses.replace(ZIPF, name="zipf-wrapped", wrapped=True)

#: Names in `Result.counts`. A size is over that of the table.
_COMPACTED = "size that compactions removed during the timed steps"
RECENT_FILES = "size of the files just after a checkpoint, at most"
_OLDER_FILES = "size of the files just before the next checkpoint, at most"
_JOURNAL = "size of the journal's files, at most"

_SPELL = 10  # The steps between two looks at the files.
_SPELLS_A_CHECKPOINT = 10
_ENOUGH = 0.4  # Compactions must remove this share of the table's size, in each phase.
_PATIENCE = 300


class _Spells(NamedTuple):
    warm: int
    timed: int


def measure(workload: RowWorkload) -> Iterator[Result]:
    """Every row is stored first. The table in memory takes as many steps as that on disk needed."""
    result, spells = _run(workload, "disk", None)
    yield result
    yield _run(workload, "cpu", spells)[0]


def _run(workload: RowWorkload, device: Device, spells: _Spells | None) -> tuple[Result, _Spells]:
    with running_server() as server:
        client = stepwell.connect(server.address, transport="tcp")
        with open_table(client, workload, device) as model:
            store_every_row(model, workload)
            job, size = job_of(model, workload), table_bytes(client)

            warm = _Phase(server, job, size)
            sizes = _keep_one_checkpoint(server, client, warm.run(spells.warm if spells else None))
            timed = _Phase(server, job, size)
            for _ in timed.run(spells.timed if spells else None):
                pass

            job.check()
            status = client.status(MODEL).models[MODEL].tables.values()
        result = Result.of_timed(f"tables/{device}", workload.name, timed.seconds, server.pid)
    counts = {name: value / size for name, value in sizes.items()}
    counts["timed steps"] = len(timed.seconds)
    if device == "disk":
        hits, misses = sum(t.cache_hits for t in status), sum(t.cache_misses for t in status)
        counts |= {_COMPACTED: timed.removed, "hit rate": hits / (hits + misses)}
    return dataclasses.replace(result, counts=counts), _Spells(warm.spells, timed.spells)


class _Phase:
    """Steps that end with a compaction, which shows as a fall in the size of RocksDB's files.

    A phase that follows another therefore has whole cycles of flushing and compacting.
    """

    def __init__(self, server: stepwell.Server, job: RowJob, size: int) -> None:
        self.spells = 0
        self.seconds: list[float] = []
        self.removed = 0.0  # As a share of `size`.
        self._server, self._job, self._size = server, job, size

    def run(self, spells: int | None) -> Iterator[int]:
        """Yields the number of spells so far, up to `spells` or else until enough is compacted."""
        deadline, files = time.monotonic() + _PATIENCE, self._files()
        while self.spells < spells if spells else self.removed < _ENOUGH:
            if time.monotonic() > deadline:
                raise RuntimeError(f"compactions removed too little in {_PATIENCE} s")
            self.seconds += self._job.take_steps(_SPELL)
            before, files = files, self._files()
            self.removed += max(0, before - files) / self._size
            self.spells += 1
            yield self.spells

    def _files(self) -> float:
        return metric(self._server, "stepwell_rocksdb_table_bytes")


def _keep_one_checkpoint(
    server: stepwell.Server, client: stepwell.Client, spells: Iterator[int]
) -> dict[str, int]:
    """Replaces a checkpoint now and then, and at the end. Returns the peaks of the disk's use."""
    peaks = dict.fromkeys((RECENT_FILES, _OLDER_FILES, _JOURNAL), 0)

    def look(name: str) -> None:
        journal = sum(map(disk_bytes, server.data_dir.glob("models/*/logs")))
        peaks[name] = max(peaks[name], disk_bytes(server.data_dir, but="logs"))
        peaks[_JOURNAL] = max(peaks[_JOURNAL], journal)

    def replace() -> None:
        look(_OLDER_FILES)
        client.delete_checkpoint(MODEL, "recent")
        client.checkpoint(MODEL, "recent")
        look(RECENT_FILES)

    client.checkpoint(MODEL, "recent")
    for spell in spells:
        if spell % _SPELLS_A_CHECKPOINT == 0:
            replace()
    replace()
    return peaks
