"""The slow steps of a job with default settings: those beside a snapshot, and after a pause."""

import time
from collections.abc import Iterator

import stepwell
from bench.servers import recycle_logs, running_server
from bench.workers import MODEL, PythonWorker
from bench.workloads import WORKLOADS, Result, Workload

_WATCH_EVERY = 0.025  # Seconds. To ask after every step would give the server a rest.
_PATIENCE = 300
_PAUSE, _PAUSES = 2, 3


def measure() -> Iterator[Result]:
    for name in ("large", "many"):
        yield across_snapshots(WORKLOADS[name])
    yield from after_pauses(WORKLOADS["tiny"])


def across_snapshots(workload: Workload) -> Result:
    with running_server() as server:
        client = stepwell.connect(server.address)
        worker = PythonWorker(client, workload)
        # Until its first snapshot, a log has no files to recycle.
        warmups = _until_snapshot(client, worker)
        seconds = _until_snapshot(client, worker) + _until_snapshot(client, worker)
        workload.check(worker.final_params(), steps=len(warmups) + len(seconds))
        return Result.of_timed("snapshots", workload.name, seconds, server.pid)


def _until_snapshot(client: stepwell.Client, worker: PythonWorker) -> list[float]:
    """Takes steps until the server has finished another snapshot, and returns their times."""

    def snapshot_step() -> int:
        return client.status(MODEL).models[MODEL].snapshot_step

    seconds: list[float] = []
    last, deadline = snapshot_step(), time.monotonic() + _PATIENCE
    while snapshot_step() == last:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the server took no snapshot in {_PATIENCE} s")
        next_look = time.monotonic() + _WATCH_EVERY
        while time.monotonic() < next_look:
            seconds += worker.take_steps(1)
    return seconds


def after_pauses(workload: Workload) -> Iterator[Result]:
    with running_server() as server:
        client = stepwell.connect(server.address, transport="tcp")
        worker = PythonWorker(client, workload)
        worker.take_steps(workload.steps)
        recycle_logs(client)
        steady, paused = worker.take_steps(workload.repeats), []
        for _ in range(_PAUSES):
            time.sleep(_PAUSE)
            paused += worker.take_steps(1)
        workload.check(worker.final_params(), steps=workload.steps + len(steady) + len(paused))
    yield Result.of_timed("pause/none", workload.name, steady)
    yield Result.of_timed(f"pause/{_PAUSE}s", workload.name, paused)
