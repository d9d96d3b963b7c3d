"""Trains a small CNN on Fashion-MNIST, with one Stepwell worker for each process.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/pytorch/fashion_mnist.py

Kill a worker or the server at any moment, and the run still ends on the same hash.
"""

import argparse
import gzip
import hashlib
import os
from pathlib import Path

import torch
from torch import nn

import stepwell.torch


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Trains a small CNN on Fashion-MNIST.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--name", default="fashion-cnn", help="the model's name on the server")
    add("--steps", type=int, default=1000, help="the length of the run")
    add("--batch-size", type=int, default=64, help="images for each worker in each step")
    add("--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="the IDX files")
    return parser.parse_args()


def load(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The images and labels of "train" or "t10k"."""

    def read(kind: str, header_bytes: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header_bytes)

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def make_net() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, kernel_size=3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(
        block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 7 * 7, 10)
    )


@torch.no_grad()
def accuracy(net: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    net.eval()
    guesses = torch.cat([net(batch / 255).argmax(dim=1) for batch in torch.split(images, 100)])
    return (guesses == labels).float().mean().item()


def fingerprint(net: nn.Module) -> str:
    """A hash of every parameter and buffer."""
    digest = hashlib.sha256()
    for tensor in net.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]


def main() -> None:
    args = parse_args()
    rank = int(os.environ.get("RANK", "0"))
    images, labels = load(args.data, "train")

    # Each worker draws its own batches and dropout. All start from the first worker's weights.
    torch.manual_seed(rank)
    net = make_net()
    adamw = torch.optim.AdamW(net.parameters())

    with stepwell.torch.RemoteOptimizer(net, adamw, name=args.name) as optimizer:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=args.steps)

        # After a restart, the scheduler and the random numbers go on from where they were too.
        while optimizer.global_step < args.steps:
            batch = torch.randint(len(images), (args.batch_size,))
            loss = nn.functional.cross_entropy(net(images[batch] / 255), labels[batch])
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            scheduler.step()
            if rank == 0 and optimizer.global_step % 100 == 0:
                print(f"step {optimizer.global_step}: loss {loss.item():.3f}")

    print(f"worker {rank}: hash {fingerprint(net)}")
    if rank == 0:
        print(f"test accuracy {accuracy(net, *load(args.data, 't10k')):.2%}")


if __name__ == "__main__":
    main()
