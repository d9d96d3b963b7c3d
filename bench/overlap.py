"""Whole PyTorch iterations, with and without sending gradients during the backward pass."""

import torch

import stepwell.torch
from bench.network import Link
from bench.servers import running_server
from bench.workloads import Result, Workload

_LAYERS, _WIDTH, _BATCH = 8, 1024, 512
WORKLOAD = Workload("mlp", [_WIDTH * _WIDTH, _WIDTH] * _LAYERS, 1, 5)


def measure(link: Link) -> list[Result]:
    torch.set_num_threads(1)
    results, weights = [], []
    for system, overlap in (("shaped/pytorch", False), ("shaped/pytorch+overlap", True)):
        torch.manual_seed(0)
        net = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
        with running_server(link) as server:
            results.append(Result.of(system, WORKLOAD, _train(net, server.address, overlap)))
        weights.append(torch.nn.utils.parameters_to_vector(net.parameters()))
    if not torch.equal(*weights):
        raise RuntimeError("overlap changed the parameters")
    return results


def _train(net: torch.nn.Module, address: str, overlap: bool) -> list[float]:
    batch = torch.randn(_BATCH, _WIDTH)
    adamw = torch.optim.AdamW(net.parameters())
    optimizer = stepwell.torch.RemoteOptimizer(
        net, adamw, "bench", address=address, transport="tcp", overlap=overlap
    )

    def iteration() -> None:
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()

    return WORKLOAD.time(iteration)
