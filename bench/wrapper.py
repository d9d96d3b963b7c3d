"""What `RemoteOptimizer.step` costs beyond `Model.step`, with default settings."""

import ctypes
import dataclasses
import gc
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
from torch import nn

import stepwell.torch
from bench.contestant import running_server
from bench.network import LOOPBACK
from bench.workloads import WORKLOADS, Result, Workload

_Transport = Literal["tcp", "auto"]
_FROZEN = Workload("many+frozen", WORKLOADS["many"].sizes, 20, 60)
_FROZEN_SIZES = WORKLOADS["large"].sizes


def measure() -> Iterator[Result]:
    torch.set_num_threads(1)
    transports: dict[str, _Transport] = {"tcp": "tcp", "local": "auto"}
    for label, transport in transports.items():
        for workload in (*(WORKLOADS[name] for name in ("large", "many", "tiny")), _FROZEN):
            with running_server(LOOPBACK) as server:
                plain, wrapped, held = _take_turns(server.address, transport, workload)
            yield Result.of(f"wrapper/{label}/model", workload, plain)
            result = Result.of(f"wrapper/{label}/pytorch", workload, wrapped)
            yield dataclasses.replace(result, worker_mib=held)


def _take_turns(
    address: str, transport: _Transport, workload: Workload
) -> tuple[list[float], list[float], float]:
    """The seconds of each one's steps, and the MiB that wrapping has added to the worker."""
    net = nn.ParameterList(map(torch.from_numpy, workload.initial()))
    adamw = torch.optim.AdamW(net.parameters())
    gradients = {str(index): each for index, each in enumerate(workload.gradients())}
    for param, gradient in zip(net, gradients.values(), strict=True):
        param.grad = torch.from_numpy(gradient)
    if workload is _FROZEN:
        net.extend(nn.Parameter(torch.ones(size), requires_grad=False) for size in _FROZEN_SIZES)

    model = stepwell.connect(address, transport=transport).open(
        "model", dict(zip(gradients, workload.initial(), strict=True)), optimizer=stepwell.AdamW()
    )
    model.step(gradients)
    before = _private_mib()
    optimizer = stepwell.torch.RemoteOptimizer(
        net, adamw, "pytorch", address=address, transport=transport
    )
    optimizer.step()
    plain, wrapped = [], []
    for _ in range(workload.steps - 1):
        start = time.perf_counter()
        model.step(gradients)
        middle = time.perf_counter()
        optimizer.step()
        plain.append(middle - start)
        wrapped.append(time.perf_counter() - middle)
    held = _private_mib() - before
    workload.check(model.params.values())
    workload.check(param.detach().numpy() for param in net if param.requires_grad)
    return plain, wrapped, held


def _private_mib() -> float:
    """Resident, and not shared with the server, once the allocator has given back what is free."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1024
