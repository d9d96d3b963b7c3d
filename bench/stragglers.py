"""The pace of three workers when a fourth is ten times slower, or a reader follows them.

A worker sleeps in place of computing, so that the workers do not compete for this machine's cores.
"""

import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor

import numpy as np

import stepwell
from bench.servers import running_server
from bench.workloads import Result

WORKLOAD = "50 ms of compute"
MODES: dict[str, stepwell.Elastic | stepwell.Async] = {
    "async": stepwell.Async(),
    "elastic": stepwell.Elastic(min_workers=3, grace=0.002),
    "elastic-long-grace": stepwell.Elastic(min_workers=3, grace=1),
}

_FAST_WORKERS = 3
_COMPUTE = 0.05
_SLOWDOWN = 10
_WARMUP, _DURATION = 0.5, 3.0
_SIZE = 65_536


def measure() -> Iterator[Result]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(_FAST_WORKERS + 1, spawn) as pool:
        list(pool.map(_start_up, range(_FAST_WORKERS + 1)))
        for mode in MODES:
            for company in ("alone", "straggler", "reader"):
                if company != "reader" or mode != "elastic-long-grace":
                    yield _run(pool, mode, company)


def _start_up(_: int) -> None:
    """Takes long enough that each process of the pool gets one."""
    time.sleep(1)


def _run(pool: Executor, mode: str, company: str) -> Result:
    with running_server() as server:
        job = (server.address, mode, time.monotonic() + _WARMUP)
        fast = [pool.submit(_work, *job, str(rank), _COMPUTE) for rank in range(_FAST_WORKERS)]
        if company == "straggler":
            pool.submit(_work, *job, "slow", _SLOWDOWN * _COMPUTE).result()
        elif company == "reader":
            pool.submit(_follow, server.address).result()
        ms = [1e3 * seconds for worker in fast for seconds in worker.result()]
        _check(stepwell.connect(server.address).read("bench"))
    # The mean, since a median would hide a wait that only some rounds have.
    return Result(f"pace/{mode}/{company}", WORKLOAD, statistics.mean(ms), max(ms))


def _work(address: str, mode: str, start: float, worker: str, compute: float) -> list[float]:
    """The seconds from each of its applied pushes to the next, from `start` on."""
    ones = {"w": np.ones(_SIZE, np.float32)}
    applied = []
    client = stepwell.connect(address, transport="tcp")
    sgd = stepwell.SGD(lr=1)
    with client.open("bench", ones, optimizer=sgd, mode=MODES[mode], worker=worker) as model:
        while time.monotonic() < start + _DURATION:
            time.sleep(compute)
            if model.step(ones).applied:
                applied.append(time.monotonic())
    return list(np.diff([moment for moment in applied if start < moment < start + _DURATION]))


def _follow(address: str) -> None:
    reader = stepwell.connect(address, transport="tcp").read("bench", wait=True)
    while not reader.finished:
        reader.pull(after=reader.global_step)
        _check(reader)


def _check(reader: stepwell.Reader) -> None:
    if not (reader.params["w"] == 1 - reader.global_step).all():
        raise RuntimeError("the parameters are wrong")
