"""For context: two workers that all-reduce one flat gradient over gloo, and each step fused AdamW.

Usage: python -m bench.peers.gloo WORKLOAD...
"""

import os
import sys

import numpy as np
import torch
from torch import distributed

from bench.workloads import WORKLOADS, Result, Workload


def measure(workload: Workload) -> Result:
    params = [torch.nn.Parameter(torch.from_numpy(p)) for p in workload.initial()]
    optimizer = torch.optim.AdamW(params, fused=True)
    bucket = torch.from_numpy(np.concatenate(workload.gradients()))
    for param, view in zip(params, torch.split(bucket, workload.sizes), strict=True):
        param.grad = view

    def step() -> None:
        distributed.all_reduce(bucket.div_(2))
        optimizer.step()

    seconds = workload.time(step)
    workload.check(param.detach().numpy() for param in params)
    return Result.of("gloo", workload, seconds)


def main() -> None:
    torch.set_num_threads(1)
    peer = os.fork()
    distributed.init_process_group(
        "gloo", "tcp://127.0.0.1:29510", rank=int(not peer), world_size=2
    )
    for name in sys.argv[1:]:
        result = measure(WORKLOADS[name])
        if peer:
            result.print()
    distributed.destroy_process_group()
    if peer:
        os.waitpid(peer, 0)


if __name__ == "__main__":
    main()
