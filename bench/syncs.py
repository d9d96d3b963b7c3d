"""How many flushes of the disk a step costs, for one model and for many that step at once."""

import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path

import stepwell
from bench.servers import recycle_logs, running_server
from bench.workers import cpp_workers
from bench.workloads import WORKLOADS, Result

_FLUSHES_FIELD = 15  # Of a block device's `stat`, since Linux 5.5.


def measure() -> Iterator[Result]:
    """Whatever else flushes the disk meanwhile is counted too."""
    workload = WORKLOADS["tiny"]
    for models in (1, 16):
        with (
            running_server() as server,
            cpp_workers(server.address, "tcp", workload.sizes, 1, models) as workers,
        ):
            workers.take_steps(workload.steps)
            recycle_logs(stepwell.connect(server.address))
            before, start = _flushes(server.data_dir), time.perf_counter()
            seconds = workers.take_steps(workload.repeats)
            elapsed, flushes = time.perf_counter() - start, _flushes(server.data_dir) - before
            workload.check(workers.final_params(), steps=workload.steps + workload.repeats)
        steps = models * workload.repeats
        counts = {"steps a second, of all models": steps / elapsed}
        if before > 0:
            counts["flushes of the disk a step"] = flushes / steps
        result = Result.of_timed(f"syncs/{models}", workload.name, seconds)
        yield dataclasses.replace(result, counts=counts)


def _flushes(path: Path) -> int:
    """Those of the disk that has `path`, so far. 0 if the kernel does not show them."""
    number = path.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    stat = (device.parent if (device / "partition").exists() else device) / "stat"
    fields = stat.read_text().split() if stat.exists() else []
    return int(fields[_FLUSHES_FIELD]) if len(fields) > _FLUSHES_FIELD else 0
