"""One of three sites that train an MLP on Fashion-MNIST, each on its own third of the images.

    python examples/pytorch/sites.py diloco 0     # and 1 and 2, on any machines

A site may be killed and started again at any moment. compare_modes.sh runs all three.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import torch
from fashion_mnist import load
from torch import nn

import stepwell
import stepwell.torch

SITES = 3
BATCH = 64
BATCHES = 1500  # For each site.
EVERY = 50
LR = 3e-3
LEASE = 1.0  # Short, as the whole job is.
DATA = Path("/usr/share/datasets/fashion-mnist")

NESTEROV = stepwell.SGD(lr=0.7, momentum=0.6, nesterov=True)
#: The options of each kind of DiLoCo.
DILOCOS: dict[str, dict[str, Any]] = {
    "diloco": {
        "outer": NESTEROV,
        "mode": stepwell.Elastic(min_workers=2, grace=0.25, lease=LEASE),
        "wire": "int8",
        "exact_resume": False,  # Adam's moments would be eight times the bytes of a push.
    },
    "float32": {"outer": NESTEROV, "mode": stepwell.Sync(SITES), "exact_resume": False},
    "topk": {
        # Sites mostly send different entries, each of which the mean divides by their number.
        # Momentum would keep weights moving after their turn, and so make each reply larger.
        "outer": stepwell.SGD(lr=2.5),
        "mode": stepwell.Sync(SITES),
        "wire": stepwell.TopK(density=0.02, bits=2),
    },
}

#: The global steps in which each mode sees the same number of images.
STEPS = {"sync": BATCHES, "elastic": BATCHES, "async": SITES * BATCHES}
STEPS |= dict.fromkeys(DILOCOS, BATCHES // EVERY)
RATES = dict.fromkeys(STEPS, LR) | {"async": LR / SITES, "topk": 5e-3}


def make_net() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 64), nn.ReLU(), nn.Linear(64, 10))


def wrap(
    net: nn.Module, mode: str, site: int, address: str | None
) -> stepwell.torch.DiLoCo | stepwell.torch.RemoteOptimizer:
    adam = torch.optim.Adam(net.parameters(), lr=RATES[mode], fused=True)
    if mode in DILOCOS:
        return stepwell.torch.DiLoCo(
            net,
            adam,
            name=mode,
            every=EVERY,
            worker=site,
            address=address,
            transport="tcp",
            **DILOCOS[mode],
        )
    rounds = {
        "sync": stepwell.Sync(SITES),
        "elastic": stepwell.Elastic(min_workers=2, grace=0.05, lease=LEASE),
        "async": stepwell.Async(max_staleness=10, lease=LEASE),
    }
    return stepwell.torch.RemoteOptimizer(
        net,
        adam,
        name=mode,
        worker=site,
        mode=rounds[mode],
        schedule=stepwell.CosineLR(STEPS[mode]),
        address=address,
        transport="tcp",
    )


def train(
    mode: str, site: int, images: torch.Tensor, labels: torch.Tensor, address: str | None = None
) -> None:
    images, labels = images[site::SITES], labels[site::SITES]
    torch.manual_seed(0)
    net = make_net()
    with wrap(net, mode, site, address) as optimizer:
        torch.manual_seed(site)
        start = optimizer.global_step
        while optimizer.global_step < STEPS[mode]:
            if mode in DILOCOS:  # The inner rate is the site's own business.
                progress = optimizer.global_step / STEPS[mode]
                optimizer.param_groups[0]["lr"] = (
                    RATES[mode] * (1 + math.cos(math.pi * progress)) / 2
                )
            batch = torch.randint(len(images), (BATCH,))
            loss = nn.functional.cross_entropy(net(images[batch] / 255), labels[batch])
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step(weight=BATCH)
    # In one write, since the sites may share an output.
    sys.stdout.write(f"{mode}: site {site} trained from step {start} to {optimizer.global_step}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains as one of three sites.")
    parser.add_argument("mode", choices=STEPS)
    parser.add_argument("site", type=int, choices=range(SITES))
    parser.add_argument("--data", type=Path, default=DATA, help="the IDX files")
    args = parser.parse_args()
    train(args.mode, args.site, *load(args.data, "train"))


if __name__ == "__main__":
    main()
