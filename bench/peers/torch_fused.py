"""PyTorch's fused optimizers on one thread, over as many floats as stepwell-bench-kernels takes.

Usage: python -m bench.peers.torch_fused
"""

from collections.abc import Callable

import torch

from bench.workloads import Result, Workload

_KERNELS: dict[str, Callable[[list[torch.Tensor]], torch.optim.Optimizer]] = {
    "Sgd": lambda params: torch.optim.SGD(params, fused=True),
    "Adam": lambda params: torch.optim.Adam(params, fused=True),
    "AdamW": lambda params: torch.optim.AdamW(params, fused=True),
    "Adagrad": lambda params: torch.optim.Adagrad(params, fused=True),
}


def main() -> None:
    torch.set_num_threads(1)
    for name, make in _KERNELS.items():
        workload = Workload(name, [1 << 26], 1, 5)
        param = torch.nn.Parameter(torch.from_numpy(workload.initial()[0]))
        param.grad = torch.from_numpy(workload.gradients()[0])
        Result.of("torch-fused", workload, workload.time(make([param]).step)).print()


if __name__ == "__main__":
    main()
