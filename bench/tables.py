"""Stepwell on the workloads of rows: on one server, and on shards behind slow links."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np

import stepwell
from bench.network import bridged_links, device_bytes
from bench.row_workloads import DIM, LR, ROWS, RowJob, RowWorkload
from bench.servers import cpu_seconds, recycle_logs, running_cluster, running_server
from bench.workers import MODEL, Transport
from bench.workloads import Result

Device = Literal["cpu", "disk"]

TABLE = "t"
DEVICES: tuple[Device, ...] = ("cpu", "disk")
#: Names in `Result.counts`.
LOGGED = "bytes logged a step"
LEAD_SHARE = "share of the worker's bytes that cross the lead's link"
_LOAD_ROWS = 100_000


def open_table(
    client: stepwell.Client, workload: RowWorkload, device: Device | None = None
) -> stepwell.Model:
    """On "disk", the cache has room for a tenth of the workload's rows."""
    optimizer = (stepwell.RowwiseAdagrad if workload.rowwise else stepwell.Adagrad)(lr=LR)
    table_bytes = workload.rows * DIM * 4 * 2  # With Adagrad's sums.
    cache_bytes = table_bytes // 10 if device == "disk" else None
    table = stepwell.Table(DIM, optimizer, device=device, cache_bytes=cache_bytes)
    return client.open(MODEL, tables={TABLE: table})


def store_every_row(model: stepwell.Model, workload: RowWorkload) -> None:
    values = np.random.default_rng(0).standard_normal((_LOAD_ROWS, DIM), np.float32)
    for start in range(0, workload.rows, _LOAD_ROWS):
        ids = np.arange(start, min(start + _LOAD_ROWS, workload.rows))
        model.load_rows(TABLE, ids, values[: len(ids)])


def job_of(model: stepwell.Model, workload: RowWorkload) -> RowJob:
    return RowJob(
        workload,
        lambda ids: model.lookup(TABLE, ids),
        lambda ids, grads: model.step({TABLE: stepwell.Rows(ids, grads)}),
    )


def table_bytes(client: stepwell.Client) -> int:
    """The size of the rows, with their optimizer state."""
    return client.status(MODEL).models[MODEL].tables[TABLE].bytes


def measure(system: str, workload: RowWorkload, transport: Transport) -> Result:
    with running_server() as server:
        client = stepwell.connect(server.address, transport=transport)
        with open_table(client, workload) as model:
            job = job_of(model, workload)
            job.take_steps(1)
            # Later, a snapshot may have cut the log short.
            logged = client.status(MODEL).models[MODEL].journal_bytes
            job.take_steps(workload.steps - 1)
            recycle_logs(client)  # A long job's log is written over recycled files.
            before = cpu_seconds(server)
            result = job.measure(system, server.pid)
            cpu_ms = 1e3 * (cpu_seconds(server) - before) / workload.repeats
            job.check()
    return dataclasses.replace(result, server_cpu_ms=cpu_ms, counts={LOGGED: logged})


def sharded() -> Iterator[Result]:
    """One server and then three, each behind its own link of 1 Gbit/s."""
    workload = dataclasses.replace(ROWS, warmups=10, repeats=30)
    with bridged_links(3, "1gbit") as links:
        for count in (1, 3):
            with running_cluster(links) if count > 1 else running_server(links[0]) as server:
                client = stepwell.connect(server.address, transport="tcp")
                with open_table(client, workload) as model:
                    # The bridge counts what the worker sends and gets, and its first port all
                    # that the lead does, with the worker or with other shards.
                    worker, lead = device_bytes("switch"), device_bytes("port0")
                    result = job_of(model, workload).run(f"shards/{count}/python/tcp")
                    share = (device_bytes("port0") - lead) / (device_bytes("switch") - worker)
            yield dataclasses.replace(result, counts={LEAD_SHARE: share})
