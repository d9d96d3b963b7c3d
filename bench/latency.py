"""The slow steps of a job with default settings: those beside a snapshot, and after a pause."""

import time
from collections.abc import Iterator

import stepwell
from bench.servers import recycle_logs, running_server, until_snapshot
from bench.workers import PythonWorker
from bench.workloads import WORKLOADS, Result, Workload

_WATCH_EVERY = 0.025  # Seconds.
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
        warmups, first, second = (
            until_snapshot(client, worker.take_steps, _WATCH_EVERY) for _ in range(3)
        )
        seconds = first + second
        workload.check(worker.final_params(), steps=len(warmups) + len(seconds))
        return Result.of_timed("snapshots", workload.name, seconds, server.pid)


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
