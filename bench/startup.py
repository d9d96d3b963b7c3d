"""The time from a server's start until it is ready, with one stored model and with a hundred."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import stepwell
from bench.workloads import Result, Workload

_SIZES = [4096] * 20
#: Each, and its number of models.
WORKLOADS = {"1 model": 1, "100 models": 100}
_WARMUPS, _REPEATS = 1, 15


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for name, count in WORKLOADS.items():
            _store(Path(folder, name), count)
        seconds: dict[str, list[float]] = {name: [] for name in WORKLOADS}
        for _ in range(_WARMUPS + _REPEATS):  # In turn, so that drift falls on both alike.
            for name, count in WORKLOADS.items():
                seconds[name].append(_start(Path(folder, name), count))
    for name in WORKLOADS:
        yield Result.of("startup", Workload(name, _SIZES, _WARMUPS, _REPEATS), seconds[name])


def _store(data_dir: Path, count: int) -> None:
    ones = {f"w{i}": np.ones(size, np.float32) for i, size in enumerate(_SIZES)}
    with stepwell.serve(data_dir) as server:
        client = stepwell.connect(server.address)
        for number in range(count):
            with client.open(f"model-{number}", ones, optimizer=stepwell.AdamW()) as model:
                model.step(ones)


def _start(data_dir: Path, count: int) -> float:
    """Reads the log as it comes, since `stepwell.serve` polls too seldom to time this."""
    command = [os.environ["STEPWELL_SERVER"], f"--data-dir={data_dir}"]
    command += ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            ready = next((line for line in server.stderr if "ready: listening on " in line), None)
            elapsed = time.perf_counter() - start
            if ready is None:
                raise RuntimeError("the server did not start")
            address = ready.split("listening on ")[1].split(",")[0]
            models = stepwell.connect(address).status().models.values()
            if [model.global_step for model in models] != [1] * count:
                raise RuntimeError("the stored models are wrong")
        finally:
            server.terminate()
    return elapsed
