"""A parameter server on torch.distributed.rpc, with fused AdamW, or sparse Adagrad for rows.

Usage: python -m bench.peers.torch_rpc WORKLOAD...
"""

import dataclasses
import functools
import os
import sys
from typing import Any

import torch
from torch.distributed import rpc

from bench.row_workloads import DIM, LR, ROWS, RowJob
from bench.workloads import WORKLOADS, Result, Workload, reset_peak

_TRANSPORTS: dict[str, dict[str, Any]] = {
    "torch-rpc/tcp": {"_transports": ["uv"], "_channels": ["basic"]},
    "torch-rpc/local": {},  # It picks shared memory and cross-process copies by itself.
}
_hosted: list[torch.optim.Optimizer] = []


def host(name: str) -> int:
    _hosted.clear()
    reset_peak(os.getpid())
    params = [torch.nn.Parameter(torch.from_numpy(p)) for p in WORKLOADS[name].initial()]
    _hosted.append(torch.optim.AdamW(params, fused=True))
    return os.getpid()


def apply(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    params = _hosted[0].param_groups[0]["params"]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient
    _hosted[0].step()
    return [param.detach() for param in params]


def measure(system: str, workload: Workload) -> Result:
    pid = rpc.rpc_sync("server", host, (workload.name,))
    gradients = [torch.from_numpy(gradient) for gradient in workload.gradients()]
    own = [torch.zeros(size) for size in workload.sizes]
    seconds = workload.time(
        lambda: torch._foreach_copy_(own, rpc.rpc_sync("server", apply, (gradients,)))
    )
    workload.check(param.numpy() for param in own)
    return Result.of(system, workload, seconds, pid)


def host_table() -> int:
    _hosted.clear()
    reset_peak(os.getpid())
    _hosted.append(torch.optim.Adagrad([torch.nn.Parameter(torch.randn(ROWS.rows, DIM))], lr=LR))
    return os.getpid()


def look_up(ids: torch.Tensor) -> torch.Tensor:
    table: torch.Tensor = _hosted[0].param_groups[0]["params"][0]
    return table.detach().index_select(0, ids)


def apply_rows(ids: torch.Tensor, grads: torch.Tensor) -> None:
    table = _hosted[0].param_groups[0]["params"][0]
    table.grad = torch.sparse_coo_tensor(ids[None], grads, table.shape, check_invariants=False)
    _hosted[0].step()


def measure_rows(system: str) -> Result:
    def call(function: Any, *arrays: Any) -> Any:
        return rpc.rpc_sync("server", function, tuple(map(torch.from_numpy, arrays)))

    pid = call(host_table)
    job = RowJob(ROWS, lambda ids: call(look_up, ids).numpy(), functools.partial(call, apply_rows))
    # The worker's CPU time would pass for the whole, since the server's is not measured.
    return dataclasses.replace(job.run(system, pid), worker_cpu_ms=None)


def main() -> None:
    torch.set_num_threads(1)
    server = os.fork()
    for port, (system, transport) in enumerate(_TRANSPORTS.items(), 29500):
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"tcp://127.0.0.1:{port}", **transport
        )
        role = "worker" if server else "server"
        rpc.init_rpc(role, rank=int(bool(server)), world_size=2, rpc_backend_options=options)  # type: ignore[no-untyped-call]
        for name in sys.argv[1:] if server else ():
            result = measure_rows(system) if name == ROWS.name else measure(system, WORKLOADS[name])
            result.print()
        rpc.shutdown()
    if server:
        os.waitpid(server, 0)


if __name__ == "__main__":
    main()
