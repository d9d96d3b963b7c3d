"""Stepwell on the workloads of rows."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

import stepwell
from bench.row_workloads import DIM, FRESH, LR, RowWorkload
from bench.servers import running_server
from bench.workers import Transport
from bench.workloads import Result

_LOAD_ROWS = 100_000


def measure(
    system: str,
    workload: RowWorkload,
    transport: Transport = "tcp",
    loaded_on: Literal["cpu", "disk"] | None = None,
) -> Result:
    """With `loaded_on`, every row is stored beforehand, and a cache holds a tenth of them."""
    table_bytes = workload.rows * DIM * 4 * 2  # With Adagrad's sums.
    cache_bytes = table_bytes // 10 if loaded_on == "disk" else None
    table = stepwell.Table(DIM, stepwell.Adagrad(lr=LR), device=loaded_on, cache_bytes=cache_bytes)
    with running_server() as server:
        client = stepwell.connect(server.address, transport=transport)
        model = client.open("bench", tables={"t": table})
        if loaded_on:
            values = np.random.default_rng(0).standard_normal((_LOAD_ROWS, DIM), np.float32)
            for start in range(0, workload.rows, _LOAD_ROWS):
                ids = np.arange(start, min(start + _LOAD_ROWS, workload.rows))
                model.load_rows("t", ids, values[: len(ids)])
        seconds = workload.run(
            lambda ids: model.lookup("t", ids),
            lambda ids, grads: model.step({"t": stepwell.Rows(ids, grads)}),
        )
        return Result.of(system, workload, seconds, server.pid)


def disk_against_cpu() -> Iterator[Result]:
    for workload in FRESH:
        yield measure("tables/cpu", workload, loaded_on="cpu")
        yield measure("tables/disk", workload, loaded_on="disk")
