"""A parameter server as a Ray actor with fused AdamW. Arrays go through the shared object store.

Usage: python -m bench.peers.ray_actor WORKLOAD...
"""

import os
import sys
import warnings
from typing import Any

import numpy as np
import ray

from bench.workloads import WORKLOADS, Floats, Result, Workload


class Host:
    def __init__(self, workload: Workload) -> None:
        import torch  # Only the actor needs it.

        warnings.simplefilter("ignore")  # The store's arrays are read-only, and are only read.
        torch.set_num_threads(1)
        self._wrap = torch.from_numpy
        self._params = [torch.nn.Parameter(self._wrap(p)) for p in workload.initial()]
        self._optimizer = torch.optim.AdamW(self._params, fused=True)

    def pid(self) -> int:
        return os.getpid()

    def apply(self, gradients: list[Floats]) -> list[Floats]:
        for param, gradient in zip(self._params, gradients, strict=True):
            param.grad = self._wrap(gradient)
        self._optimizer.step()
        return [param.detach().numpy() for param in self._params]


def measure(host: Any, workload: Workload) -> Result:
    gradients, own = workload.gradients(), workload.initial()

    def step() -> None:
        for param, fresh in zip(own, ray.get(host.apply.remote(gradients)), strict=True):
            np.copyto(param, fresh)

    seconds = workload.time(step)
    workload.check(own)
    return Result.of("ray/local", workload, seconds, ray.get(host.pid.remote()))


def main() -> None:
    ray.init(
        num_cpus=os.cpu_count(),
        object_store_memory=3 << 30,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    )
    for name in sys.argv[1:]:
        host: Any = ray.remote(Host).remote(WORKLOADS[name])
        measure(host, WORKLOADS[name]).print()
        ray.kill(host)
    ray.shutdown()


if __name__ == "__main__":
    main()
