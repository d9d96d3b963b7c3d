"""A reader's small lookups beside heavy steps: of that table, of another, or of another model."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import stepwell
from bench.row_workloads import DIM, LR
from bench.servers import running_server
from bench.workers import MODEL
from bench.workloads import Result

WORKLOAD = "16 rows beside 300,000"
CONTROL = "another model"
#: What the steps are of: the model, and its table. The reader always reads the first.
BESIDE = {
    "the same table": (MODEL, "read"),
    "another table": (MODEL, "other"),
    CONTROL: ("other", "other"),
}
_STEP_IDS = np.arange(300_000)
_READ_IDS = _STEP_IDS[:: len(_STEP_IDS) // 16]
_TURNS, _WATCH, _PAUSE = 2, 2.5, 0.003


def measure() -> Iterator[Result]:
    table = stepwell.Table(DIM, stepwell.Adagrad(lr=LR), init=None)
    rows = stepwell.Rows(_STEP_IDS, np.ones((len(_STEP_IDS), DIM), np.float32))
    seconds: dict[str, list[float]] = {beside: [] for beside in BESIDE}
    # A process, so that the reader never waits for the trainer to give up Python's lock.
    spawn = multiprocessing.get_context("spawn")
    with running_server() as server, ProcessPoolExecutor(1, spawn) as reader:
        client = stepwell.connect(server.address, transport="tcp")
        with (
            client.open(MODEL, tables={"read": table, "other": table}) as read,
            client.open("other", tables={"other": table}) as other,
        ):
            models = {read.name: read, other.name: other}
            for model, name in BESIDE.values():
                models[model].step({name: rows})
            reader.submit(_read, server.address, 0.1).result()
            for _ in range(_TURNS):  # In turn, so that drift falls on all alike.
                for beside, (model, name) in BESIDE.items():
                    reading = reader.submit(_read, server.address, _WATCH)
                    while not reading.done():
                        models[model].step({name: rows})
                    seconds[beside] += reading.result()
    for beside in BESIDE:
        yield Result.of_timed(f"lookup/{beside}", WORKLOAD, seconds[beside])


def _read(address: str, duration: float) -> list[float]:
    """The seconds that each lookup takes."""
    reader = stepwell.connect(address, transport="tcp").read(MODEL)
    reader.lookup("read", _READ_IDS)  # It opens the stream.
    seconds, end = [], time.perf_counter() + duration
    while (start := time.perf_counter()) < end:
        rows = reader.lookup("read", _READ_IDS)
        seconds.append(time.perf_counter() - start)
        # Every step moves all rows alike.
        if not (rows[0, 0] < 0 and np.all(rows == rows[0, 0])):
            raise RuntimeError("a lookup's rows are not those of one step")
        time.sleep(_PAUSE)
    return seconds
