"""Ten times the model, the tensors, the workers and the models, and workers that only wait."""

import time
from collections.abc import Iterator

from bench.contestant import Stepwell
from bench.servers import cpu_seconds, running_server
from bench.workers import cpp_workers
from bench.workloads import WORKLOADS, Result, Workload

_LARGE, _MANY = WORKLOADS["large"], WORKLOADS["many"]
#: For the crowds. It is small enough for 500 workers' copies, and their logs, to fit.
SMALL = Workload("small", [4096] * 4, 5, 20)
WAITING_WORKERS = 500
_SETTLE, _WATCH = 2.0, 5.0


def measure() -> Iterator[Result]:
    alone = Stepwell("cpp", "tcp")
    yield alone.measure("model/1", Workload("large/10", [n // 10 for n in _LARGE.sizes], 5, 21))
    yield alone.measure("model/10", _LARGE)
    yield alone.measure("tensors/200", _MANY)
    yield alone.measure("tensors/2000", Workload("many*10", _MANY.sizes * 10, 5, 21))
    for count in (50, 500):
        yield Stepwell("cpp", "tcp", workers=count).measure(f"workers/{count}", SMALL)
    for count in (10, 100):
        yield Stepwell("cpp", "tcp", models=count).measure(f"models/{count}", SMALL)
    yield waiting()


def waiting() -> Result:
    """The server's CPU time in a second during which the workers wait for one more to push."""
    with (
        running_server() as server,
        cpp_workers(server.address, "tcp", SMALL.sizes, WAITING_WORKERS + 1) as workers,
    ):
        workers.take_steps(1)
        workers.start_steps(1, delay=_SETTLE + _WATCH + 1)
        time.sleep(_SETTLE)
        before = cpu_seconds(server)
        time.sleep(_WATCH)
        share = (cpu_seconds(server) - before) / _WATCH
        workers.await_steps()
        SMALL.check(workers.final_params(), steps=2)
    return Result("waiting", SMALL.name, 1e3, 1e3, server_cpu_ms=1e3 * share)
