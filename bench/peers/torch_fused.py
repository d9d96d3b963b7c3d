"""What stepwell-bench-kernels times, in PyTorch: matrix products on every core, and the fused
optimizers on one.

Usage: python -m bench.peers.torch_fused
"""

import functools
import os
from collections.abc import Callable

import torch

from bench.workloads import Result, Workload

_KERNELS: dict[str, Callable[[list[torch.Tensor]], torch.optim.Optimizer]] = {
    "Sgd": lambda params: torch.optim.SGD(params, fused=True),
    "Adam": lambda params: torch.optim.Adam(params, fused=True),
    "AdamW": lambda params: torch.optim.AdamW(params, fused=True),
    "Adagrad": lambda params: torch.optim.Adagrad(params, fused=True),
}
_PRODUCTS = [(256, 1024), (768, 3072), (1000, 1000), (2048, 2048)]


def main() -> None:
    torch.set_num_threads(os.cpu_count() or 1)
    for rows, columns in _PRODUCTS:
        workload = Workload(f"Multiply/{rows}/{columns}", [], 3, 15)
        left, right = torch.ones(rows, rows), torch.ones(rows, columns)
        multiply = functools.partial(torch.mm, left, right, out=torch.empty(rows, columns))
        Result.of("torch-product", workload, workload.time(multiply)).print()

    torch.set_num_threads(1)
    for name, make in _KERNELS.items():
        workload = Workload(name, [1 << 26], 1, 5)
        param = torch.nn.Parameter(torch.from_numpy(workload.initial()[0]))
        param.grad = torch.from_numpy(workload.gradients()[0])
        Result.of("torch-fused", workload, workload.time(make([param]).step)).print()


if __name__ == "__main__":
    main()
