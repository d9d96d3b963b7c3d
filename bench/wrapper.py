"""What `RemoteOptimizer.step` costs beyond `Model.step`, with default settings."""

import ctypes
import dataclasses
import gc
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import stepwell.torch
from bench.servers import recycle_logs, running_server
from bench.workers import PythonWorker, Transport
from bench.workloads import CORE, WORKLOADS, Result, Workload, seconds_of

_FROZEN = Workload("many+frozen", WORKLOADS["many"].sizes, 20, 60)
_FROZEN_SIZES = WORKLOADS["large"].sizes


def measure() -> Iterator[Result]:
    torch.set_num_threads(1)
    transports: dict[str, Transport] = {"tcp": "tcp", "local": "auto"}
    for label, transport in transports.items():
        for workload in (*(WORKLOADS[name] for name in CORE), _FROZEN):
            with running_server() as server:
                plain, wrapped, held = _take_turns(server.address, transport, workload)
            yield Result.of_timed(f"wrapper/{label}/model", workload.name, plain)
            result = Result.of_timed(f"wrapper/{label}/pytorch", workload.name, wrapped)
            yield dataclasses.replace(result, worker_mib=held)


def _take_turns(
    address: str, transport: Transport, workload: Workload
) -> tuple[list[float], list[float], float]:
    """The seconds of each one's timed steps, and the MiB that wrapping has added to the worker."""
    net = nn.ParameterList(map(torch.from_numpy, workload.initial()))
    adamw = torch.optim.AdamW(net.parameters())
    for param, gradient in zip(net, workload.gradients(), strict=True):
        param.grad = torch.from_numpy(gradient)
    if workload is _FROZEN:
        net.extend(nn.Parameter(torch.ones(size), requires_grad=False) for size in _FROZEN_SIZES)

    client = stepwell.connect(address, transport=transport)
    worker = PythonWorker(client, workload)
    worker.take_steps(1)
    before = _private_mib()
    optimizer = stepwell.torch.RemoteOptimizer(
        net, adamw, "pytorch", address=address, transport=transport
    )
    optimizer.step()
    for _ in range(workload.steps - 1):
        worker.take_steps(1)
        optimizer.step()
    recycle_logs(client)  # A long job's log is written over recycled files.
    plain, wrapped = [], []
    for _ in range(workload.repeats):
        plain += worker.take_steps(1)
        wrapped.append(seconds_of(optimizer.step))
    held = _private_mib() - before
    steps = workload.steps + workload.repeats
    workload.check(worker.final_params(), steps=steps)
    workload.check((param.detach().numpy() for param in net if param.requires_grad), steps=steps)
    return plain, wrapped, held


def _private_mib() -> float:
    """Resident, and not shared with the server, once the allocator has given back what is free."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024
