"""What a large table costs when little of it changes: in a checkpoint, and in a restart."""

import dataclasses
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import stepwell
from bench.network import LOOPBACK
from bench.row_workloads import DIM, LR, RowWorkload
from bench.servers import running_server, written_bytes
from bench.tables import DEVICES, TABLE, Device, open_table, store_every_row, table_bytes
from bench.workers import MODEL
from bench.workloads import Result, seconds_of

#: The name in `Result.counts`.
WRITTEN = "share of the table that a checkpoint writes"

CHANGED = RowWorkload("0.1% of 1 M rows", [], 0, 5, rows=1_000_000, batch=1000)
SMALLER = RowWorkload("200,000 rows", [], 1, 5, rows=200_000, batch=100)
LARGER = dataclasses.replace(SMALLER, name="2 M rows", rows=10 * SMALLER.rows)
_QUIET = 0.5  # Seconds.


def checkpoints() -> Iterator[Result]:
    return map(_checkpoint, DEVICES)


def restarts() -> Iterator[Result]:
    """From starting a server that was killed, until a worker has taken a step on its table."""
    seconds: dict[str, list[float]] = {SMALLER.name: [], LARGER.name: []}
    with tempfile.TemporaryDirectory() as folder:
        for workload in (SMALLER, LARGER):
            _store(Path(folder, workload.name), workload)
        for turn in range(SMALLER.steps):  # In turn, so that drift falls on both alike.
            for workload in (SMALLER, LARGER):
                seconds[workload.name].append(_restart(Path(folder, workload.name), workload, turn))
    for workload in (SMALLER, LARGER):
        yield Result.of("restart", workload, seconds[workload.name])


def _checkpoint(device: Device) -> Result:
    seconds, written = [], []
    with running_server() as server:
        client = stepwell.connect(server.address)
        with open_table(client, CHANGED, device) as model:
            store_every_row(model, CHANGED)
            client.checkpoint(MODEL, "whole")
            _await_quiet(server)
            for turn in range(CHANGED.repeats):
                _change_rows(model, CHANGED, turn)
                before = written_bytes(server)
                seconds.append(seconds_of(lambda: client.checkpoint(MODEL, str(model.global_step))))
                written.append(written_bytes(server) - before)
                ids = _ids(CHANGED, turn)
                kept = client.read(MODEL, checkpoint=str(model.global_step)).lookup(TABLE, ids)
                if not np.array_equal(kept, model.lookup(TABLE, ids)):
                    raise RuntimeError("the checkpoint's rows are wrong")
            if not all(written):
                raise RuntimeError("the kernel counted no writes; put $TMPDIR on a real disk")
            share = statistics.mean(written) / table_bytes(client)
    result = Result.of(f"checkpoint/{device}", CHANGED, seconds)
    return dataclasses.replace(result, counts={WRITTEN: share})


def _await_quiet(server: stepwell.Server) -> None:
    """Lets the compactions that loading began come to an end."""
    before = None
    while before != (now := written_bytes(server)):
        before = now
        time.sleep(_QUIET)


def _store(folder: Path, workload: RowWorkload) -> None:
    with running_server(LOOPBACK, folder) as server:
        client = stepwell.connect(server.address)
        with open_table(client, workload, "disk") as model:
            store_every_row(model, workload)
        _await_quiet(server)
        client.checkpoint(MODEL, "whole")  # It takes a snapshot, so that there is no log to replay.


def _restart(folder: Path, workload: RowWorkload, turn: int) -> float:
    start = time.perf_counter()
    with running_server(LOOPBACK, folder) as server:
        client = stepwell.connect(server.address)
        with open_table(client, workload, "disk") as model:
            _change_rows(model, workload, turn)
            elapsed = time.perf_counter() - start
            rows = client.status(MODEL).models[MODEL].tables[TABLE].rows
            if (model.global_step, rows) != (turn + 1, workload.rows):
                raise RuntimeError("the stored table is wrong")
    return elapsed


def _ids(workload: RowWorkload, turn: int) -> np.typing.NDArray[np.int64]:
    """A batch that is spread over the whole table, and shares no row with another turn's."""
    return np.arange(turn, workload.rows, workload.rows // workload.batch)


def _change_rows(model: stepwell.Model, workload: RowWorkload, turn: int) -> None:
    ids = _ids(workload, turn)
    before = model.lookup(TABLE, ids)
    model.step({TABLE: stepwell.Rows(ids, np.ones((len(ids), DIM), np.float32))})
    if not np.abs(model.lookup(TABLE, ids) - (before - LR)).max() < LR / 20:
        raise RuntimeError(f"{workload.name}: the rows are wrong")
